package capture

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// catalogRows is what the catalog queries return, before any decision is made.
type catalogRows struct {
	relations   []relationRow
	columns     []columnRow
	types       []typeRow
	definitions []definitionRow
	indexes     []indexRow
	publication []publicationRow
	published   []publishedRow
	// badFilters says, by table, why a configured row filter cannot be used.
	badFilters map[uint32]error
}

type relationRow struct {
	ID           uint32
	Schema, Name string
	// Kind, Persistence and Identity are pg_class's codes.
	Kind, Persistence, Identity string
	FileNode                    uint32
	// Parent is the partitioned table of which this is a partition, or zero.
	Parent                    uint32
	Rows                      float64
	Readable, Filtered, Owned bool
	// Inherits lists the parents of a table that is no partition.
	Inherits   []uint32
	LastColumn int16
	// AttachedByTransaction is set for a partition.
	AttachedByTransaction string
}

const relationsSQL = `
SELECT c.oid, n.nspname, c.relname, c.relkind::text, c.relpersistence::text, c.relreplident::text, c.relfilenode,
       CASE WHEN c.relispartition THEN (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid) ELSE 0 END,
       greatest(c.reltuples, pg_stat_get_live_tuples(c.oid))::float8,
       coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'), false),
       row_security_active(c.oid), pg_has_role(c.relowner, 'USAGE'),
       ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid AND NOT c.relispartition ORDER BY inhseqno), c.relnatts,
       CASE WHEN c.relispartition THEN (SELECT xmin::text FROM pg_inherits WHERE inhrelid = c.oid) ELSE '' END
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE (c.relkind IN ('r', 'p') OR c.relkind = 'f' AND c.relispartition) AND c.relpersistence <> 't'
  AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'tailrace') AND c.relname !~ '^_tailrace_'
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e')
ORDER BY n.nspname, c.relname`

type columnRow struct {
	Table                    uint32
	Number                   int16
	Name                     string
	TypeOID                  uint32
	Modifier                 int32
	Type, UnmodifiedType     string
	NotNull                  bool
	Collation, Expression    string
	Stored                   bool
	LastWrittenByTransaction string
	CollationOID             uint32
	InitialValue             *string
}

// The argument is how a column is generated, which PostgreSQL 11 does not have.
const columnsSQL = `
SELECT a.attrelid, a.attnum, a.attname, a.atttypid, a.atttypmod,
       format_type(a.atttypid, a.atttypmod), format_type(a.atttypid, -1), a.attnotnull,
       coalesce(CASE WHEN a.attcollation <> t.typcollation THEN
         (SELECT format('%%s.%%I', collnamespace::regnamespace, collname) FROM pg_collation WHERE oid = a.attcollation) END, ''),
       coalesce(CASE WHEN %[1]s <> '' THEN
         (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum) END, ''),
       %[1]s = 's', a.xmin::text, a.attcollation, CASE WHEN a.atthasmissing THEN array_to_string(a.attmissingval, '') END
FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = ANY ($1) AND a.attnum > 0 AND NOT a.attisdropped
ORDER BY a.attrelid, a.attnum`

// typeRow is a domain, or an enum if Base is zero.
type typeRow struct {
	OID, Base uint32
	Modifier  int32
}

const typesSQL = `SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype IN ('d', 'e')`

type indexRow struct {
	Table                        uint32
	Primary, Identity, Immediate bool
	Columns                      []int16
	// Equals holds the operator that the index answers, for each column.
	Equals []string
}

const indexesSQL = `
SELECT indrelid, indisprimary, indisreplident, indimmediate, (indkey::int2[])[0:indnkeyatts - 1],
       ARRAY(SELECT coalesce(` + postgres.IndexEqualsSQL + `, '=') FROM generate_series(0, i.indnkeyatts - 1) AS k ORDER BY k)
FROM pg_index i WHERE indrelid = ANY ($1) AND (indisprimary OR indisreplident) AND indisvalid`

type publicationRow struct {
	Comment                               string
	AllOperations, ViaRoot, SendsComputed bool
}

// Going through JSON reads columns that only later versions have.
const publicationSQL = `
SELECT coalesce(obj_description(p.oid, 'pg_publication'), ''), pubinsert AND pubupdate AND pubdelete AND pubtruncate,
       coalesce((to_jsonb(p) ->> 'pubviaroot')::bool, false), coalesce(to_jsonb(p) ->> 'pubgencols', 'n') <> 'n'
FROM pg_publication p WHERE pubname = $1`

type publishedRow struct {
	Table uint32
	// Name is quoted SQL.
	Name string
	// Entry is zero for a table that is published without being listed.
	Entry uint32
	// Filter is its row filter as SQL, if it has one.
	Filter        string
	HasColumnList bool
}

// The arguments are the row filter and the column list, which came with PostgreSQL 15.
const listedSQL = `
SELECT r.prrelid, r.prrelid::regclass::text, r.oid, coalesce(%s, ''), %s IS NOT NULL
FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid WHERE p.pubname = $1`

const impliedSQL = `
SELECT c.oid, c.oid::regclass::text, 0::oid, '', false
FROM pg_publication_tables t JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename WHERE t.pubname = $1`

// readCatalog reads the catalog as the transaction's snapshot sees it.
func readCatalog(ctx context.Context, tx pgx.Tx, rules catalogRules) (*catalog, error) {
	var rows catalogRows
	var implied []publishedRow
	batch := new(pgx.Batch)
	queue(batch, &rows.relations, relationsSQL)
	queue(batch, &rows.types, typesSQL)
	queue(batch, &rows.publication, publicationSQL, rules.Source.Publication)
	filter, columnList := "pg_get_expr(r.prqual, r.prrelid)", "r.prattrs"
	if rules.version < 15 {
		filter, columnList = "NULL", "NULL"
	}
	queue(batch, &rows.published, fmt.Sprintf(listedSQL, filter, columnList), rules.Source.Publication)
	if !rules.Source.ManagePublication {
		queue(batch, &implied, impliedSQL, rules.Source.Publication)
	}
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return nil, fmt.Errorf("reading the source's tables: %w", postgres.Classify(err))
	}
	rows.published = append(implied, rows.published...)

	var selected []uint32
	for _, relation := range rows.relations {
		if relation.Parent != 0 || rules.Taken(relation.Schema, relation.Name) || rules.remembered[relation.ID].GetListedTable() != "" {
			selected = append(selected, relation.ID)
		}
		selected = append(selected, relation.Inherits...)
	}
	generated := "a.attgenerated"
	if rules.version < 12 {
		generated = "''"
	}
	batch = new(pgx.Batch)
	queue(batch, &rows.columns, fmt.Sprintf(columnsSQL, generated), selected)
	queue(batch, &rows.indexes, indexesSQL, selected)
	queue(batch, &rows.definitions, definitionsSQL, selected)
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return nil, fmt.Errorf("reading the source's columns: %w", postgres.Classify(err))
	}
	c := buildCatalog(&rows, rules)
	rows.badFilters = make(map[uint32]error)
	for _, table := range c.tables {
		if table.Filter == "" || !rules.Source.ManagePublication && !table.Unpublished {
			continue
		}
		// The nested transaction outlives the server's refusal.
		err := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, err := tx.Conn().PgConn().Prepare(ctx, "", table.filterTrial, nil)
			return err
		})
		if _, refused := errors.AsType[*pgconn.PgError](err); refused && !fault.IsTransient(postgres.Classify(err)) {
			rows.badFilters[table.Id] = err
		} else if err != nil {
			return nil, fmt.Errorf("checking a row filter: %w", postgres.Classify(err))
		}
	}
	if len(rows.badFilters) > 0 {
		c = buildCatalog(&rows, rules)
	}
	return c, nil
}

func queue[T any](batch *pgx.Batch, into *[]T, sql string, args ...any) {
	batch.Queue(sql, args...).Query(func(rows pgx.Rows) (err error) {
		*into, err = pgx.CollectRows(rows, pgx.RowToStructByPos[T])
		return err
	})
}
