package capture

import (
	"slices"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const collationKind = "collation"

// definitionID names a collation, or else a type.
type definitionID struct {
	collation bool
	oid       uint32
}

// definitionRow is a type or collation that is not PostgreSQL's own.
type definitionRow struct {
	OID uint32
	// Kind is collationKind, "extension" for a member of one (whose name and schema follow), or pg_type.typtype.
	Kind, Schema, Name, Definition           string
	Types, Collations                        []uint32
	MemberIDs                                []uint32
	MemberNames, MemberTypes, MemberVersions []string
}

// Domains are described without their constraints: the source has enforced those, and may drop them at any time.
// Going through JSON reads columns that only later versions have.
const definitionsSQL = `
WITH RECURSIVE used (oid) AS (
  SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1) AND atttypid >= 16384
  UNION
  SELECT needed FROM used, LATERAL unnest(` + neededTypesSQL + `) AS needed WHERE needed >= 16384
), collations AS (
  SELECT oid, format(' COLLATE %s.%I', collnamespace::regnamespace, collname) AS clause FROM pg_collation WHERE collname <> 'default'
)
SELECT t.oid, CASE WHEN e.oid IS NOT NULL THEN 'extension' WHEN t.typrelid <> 0 AND c.relkind <> 'c' THEN 'table' ELSE t.typtype::text END,
       (SELECT nspname FROM pg_namespace WHERE oid = coalesce(e.extnamespace, t.typnamespace)), coalesce(e.extname, t.typname),
       coalesce(CASE t.typtype
         WHEN 'd' THEN 'AS ' || format_type(t.typbasetype, t.typtypmod) || coalesce((SELECT clause FROM collations WHERE oid = t.typcollation), '')
         WHEN 'r' THEN 'AS RANGE (subtype = ' || format_type(r.rngsubtype, NULL)
           || coalesce((SELECT ', collation =' || substr(clause, 9) FROM collations WHERE oid = r.rngcollation), '')
           || coalesce(', multirange_type_name = ' || format_type((to_jsonb(r) ->> 'rngmultitypid')::oid, NULL), '') || ')'
       END, ''),
       ` + neededTypesSQL + `,
       ARRAY[t.typcollation, coalesce(r.rngcollation, 0)] || ARRAY(SELECT attcollation FROM pg_attribute WHERE attrelid = t.typrelid),
       members.ids, members.names, members.types, members.versions
FROM used JOIN pg_type t ON t.oid = used.oid LEFT JOIN pg_class c ON c.oid = t.typrelid LEFT JOIN pg_range r ON r.rngtypid = t.oid
LEFT JOIN pg_depend d ON d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e' LEFT JOIN pg_extension e ON e.oid = d.refobjid,
LATERAL (
  SELECT array_agg(id ORDER BY place) AS ids, array_agg(name ORDER BY place) AS names, array_agg(type ORDER BY place) AS types,
         array_agg(version ORDER BY place) AS versions FROM (
    SELECT oid AS id, enumlabel::text AS name, '' AS type, xmin::text AS version, enumsortorder AS place FROM pg_enum WHERE enumtypid = t.oid
    UNION ALL
    SELECT attnum::int::oid, attname::text, format_type(atttypid, atttypmod) || coalesce((SELECT clause FROM collations WHERE oid = attcollation), ''), '', attnum
    FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped) AS member) AS members
UNION ALL
SELECT c.oid, 'collation', n.nspname, c.collname,
       '(' || concat_ws(', ', 'provider = ' || CASE c.collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END,
         CASE c.collprovider WHEN 'c' THEN format('lc_collate = %L, lc_ctype = %L', c.collcollate, c.collctype)
         ELSE format('locale = %L', coalesce(j ->> 'colllocale', j ->> 'colliculocale', j ->> 'collcollate')) END,
         'rules = ' || quote_literal(j ->> 'collicurules'), 'deterministic = ' || nullif(j ->> 'collisdeterministic', 'true')) || ')',
       NULL, NULL, NULL, NULL, NULL, NULL
FROM pg_collation c JOIN pg_namespace n ON n.oid = c.collnamespace, to_jsonb(c) AS j WHERE c.oid >= 16384 AND n.nspname <> 'pg_catalog'`

// neededTypesSQL lists the types that the type used.oid is made of.
const neededTypesSQL = `ARRAY(
    SELECT unnest(ARRAY[typelem, typbasetype]) FROM pg_type WHERE oid = used.oid
    UNION ALL SELECT atttypid FROM pg_attribute JOIN pg_type part ON attrelid = part.typrelid WHERE part.oid = used.oid AND attnum > 0
    UNION ALL SELECT rngsubtype FROM pg_range WHERE rngtypid = used.oid
    UNION ALL SELECT rngtypid FROM pg_range whole WHERE (to_jsonb(whole) ->> 'rngmultitypid')::oid = used.oid)`

// Arrays and multiranges come with their element's type.
var dependencyKinds = map[string]pb.Dependency_Kind{
	"extension": pb.Dependency_KIND_EXTENSION, collationKind: pb.Dependency_KIND_COLLATION, "e": pb.Dependency_KIND_ENUM,
	"d": pb.Dependency_KIND_DOMAIN, "c": pb.Dependency_KIND_COMPOSITE, "r": pb.Dependency_KIND_RANGE, "table": pb.Dependency_KIND_TABLE,
}

// dependencies collects what a table needs, each thing after those that it needs itself.
type dependencies struct {
	definitions map[definitionID]definitionRow
	visited     []definitionID
	ordered     []*pb.Dependency
}

func (d *dependencies) add(ids ...definitionID) {
	for _, id := range ids {
		row, defined := d.definitions[id]
		if !defined || slices.Contains(d.visited, id) {
			continue
		}
		d.visited = append(d.visited, id)
		dependency := &pb.Dependency{Kind: dependencyKinds[row.Kind], Oid: row.OID, Schema: row.Schema, Name: row.Name}
		if dependency.Kind != pb.Dependency_KIND_EXTENSION {
			for _, oid := range row.Collations {
				d.add(definitionID{true, oid})
			}
			for _, oid := range row.Types {
				d.add(definitionID{false, oid})
			}
			dependency.Definition = row.Definition
			for i, member := range row.MemberIDs {
				dependency.Members = append(dependency.Members, &pb.Dependency_Member{Id: member, Name: row.MemberNames[i], Type: row.MemberTypes[i], Version: row.MemberVersions[i]})
			}
		}
		if dependency.Kind != pb.Dependency_KIND_UNSPECIFIED {
			d.ordered = append(d.ordered, dependency)
		}
	}
}
