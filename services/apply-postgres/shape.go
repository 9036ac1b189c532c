package applypostgres

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// shape is what the target's catalog says of a table.
type shape struct {
	// Kind is pg_class.relkind.
	Kind string
	// Reactive says that triggers, rules or foreign keys would act on a write.
	Reactive bool
	Writable bool
	Columns  []shapeColumn
	Indexes  []shapeIndex
}

type shapeColumn struct {
	Name, Type                                     string
	NotNull, Generated, AlwaysIdentity, HasDefault bool
}

type shapeIndex struct {
	// Exclusive says that the index can refuse a row, and Searchable that it finds any row by its columns.
	Exclusive, Searchable bool
	// Columns has an empty name for an expression. Equals holds each one's equality operator as SQL.
	Columns, Equals []string
}

const shapesSQL = `
SELECT (SELECT json_build_object(
  'Kind', c.relkind,
  'Reactive', EXISTS (
    SELECT FROM (SELECT c.oid AS id UNION SELECT relid FROM pg_partition_tree(c.oid)) AS tree
    WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = id AND tgenabled = 'O' AND tgfoid <> 'unique_key_recheck'::regproc)
       OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = id AND ev_enabled = 'O')),
  'Writable', has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
          AND has_table_privilege(c.oid, 'UPDATE') AND has_table_privilege(c.oid, 'DELETE') AND NOT row_security_active(c.oid),
  'Columns', (
    SELECT json_agg(json_build_object('Name', attname, 'Type', format_type(atttypid, atttypmod), 'NotNull', attnotnull,
      'Generated', attgenerated <> '', 'AlwaysIdentity', attidentity = 'a', 'HasDefault', atthasdef OR attidentity <> '') ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  'Indexes', (
    SELECT json_agg((
      SELECT json_build_object('Exclusive', i.indisunique OR i.indisexclusion,
        'Searchable', i.indisvalid AND i.indpred IS NULL AND bool_and(o.oid IS NOT NULL),
        'Columns', json_agg(coalesce(a.attname, '') ORDER BY k),
        'Equals', json_agg(format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) ORDER BY k))
      FROM generate_series(0, i.indnkeyatts - 1) AS k
      LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[k]
      LEFT JOIN pg_opclass oc ON oc.oid = i.indclass[k] AND oc.opcmethod = (SELECT oid FROM pg_am WHERE amname = 'btree')
      LEFT JOIN pg_amop m ON m.amopfamily = oc.opcfamily AND m.amoplefttype = oc.opcintype AND m.amoprighttype = oc.opcintype AND m.amopstrategy = 3
      LEFT JOIN pg_operator o ON o.oid = m.amopopr))
    FROM pg_index i WHERE i.indrelid = c.oid))
  FROM pg_class c WHERE c.oid = to_regclass(name))
FROM unnest($1::text[]) WITH ORDINALITY AS wanted (name, place) ORDER BY place`

// readShapes returns the shape of each table, or nil for one that the target does not have.
func readShapes(ctx context.Context, conn *pgx.Conn, tables []*event.Table) ([]*shape, error) {
	names := make([]string, len(tables))
	for i, table := range tables {
		names[i] = quotedName(table)
	}
	rows, _ := conn.Query(ctx, shapesSQL, names)
	shapes, err := pgx.CollectRows(rows, pgx.RowTo[*shape])
	if err != nil {
		return nil, fmt.Errorf("reading the target's tables: %w", err)
	}
	return shapes, nil
}

// targetTable is how a source table's changes are written to the table that the target has.
type targetTable struct {
	*event.Table
	// only names the table in SQL, with its partitions but without tables that inherit from it.
	only        string
	partitioned bool
	// equals is the operator that the key's index answers, for each column of the key.
	equals []string
	// contested says that rows can pass a unique value to one another, so a set of them cannot be updated in place.
	contested bool
	// frozen marks the columns that UPDATE may not set.
	frozen map[int]bool
	// extra lists the target's own columns, quoted, which must survive when a row is deleted and inserted again.
	extra []string

	statements map[variant]*statement
}

// fit says how to write a table of this shape, or why it cannot hold the source's rows exactly.
func fit(table *event.Table, s *shape, replica bool) (*targetTable, error) {
	name := quotedName(table)
	t := &targetTable{Table: table, only: "ONLY " + name, frozen: make(map[int]bool), statements: make(map[variant]*statement)}
	switch {
	case s.Kind == "p":
		t.only, t.partitioned = name, true
	case s.Kind != "r":
		return nil, fault.New("%s exists in the target and is not a table", name).WithFix("rename it")
	}
	if !s.Writable {
		return nil, fault.New("the target's role may not write all rows of table %s", name).
			WithFix("grant it SELECT, INSERT, UPDATE and DELETE on the table, and BYPASSRLS if that has row-level security")
	}
	if s.Reactive && !replica {
		return nil, fault.New("table %s has triggers, rules or foreign keys in the target, which would act on rows that the source's have already seen", name).
			WithFix("let the target's role turn them off (GRANT SET ON PARAMETER session_replication_role, or a superuser before PostgreSQL 15), or drop them")
	}
	if err := t.fitColumns(s.Columns); err != nil {
		return nil, err
	}
	return t, t.fitIndexes(s.Indexes)
}

func (t *targetTable) fitColumns(columns []shapeColumn) error {
	unmatched := make(map[string]shapeColumn, len(columns))
	for _, column := range columns {
		unmatched[column.Name] = column
	}
	differs := func(column, how string) error {
		return fault.New("column %s of table %s %s", postgres.QuoteIdentifier(column), quotedName(t.Table), how).
			WithFix("alter the target's table to match the source's, or %s", reloadFix(t.Table))
	}
	for i, wanted := range slices.Concat(t.Columns, t.GeneratedColumns) {
		found, exists := unmatched[wanted.Name]
		delete(unmatched, wanted.Name)
		switch {
		case !exists:
			return differs(wanted.Name, "is missing in the target")
		case found.Type != wanted.Type:
			return differs(wanted.Name, fmt.Sprintf("is %s in the source and %s in the target", wanted.Type, found.Type))
		case found.Generated != (wanted.Expression != ""):
			return differs(wanted.Name, "is generated on one side only")
		case found.NotNull && !wanted.NotNull:
			return differs(wanted.Name, "is NOT NULL in the target only")
		case found.AlwaysIdentity:
			t.frozen[i] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unmatched)) {
		if column := unmatched[name]; column.NotNull && !column.HasDefault {
			return differs(name, "exists in the target only, and is NOT NULL with no default")
		} else if !column.Generated {
			t.extra = append(t.extra, postgres.QuoteIdentifier(name))
		}
	}
	return nil
}

func (t *targetTable) fitIndexes(indexes []shapeIndex) error {
	key := keyNames(t.Table)
	for _, index := range indexes {
		hasKey := func(columns []string) bool {
			return !slices.ContainsFunc(key, func(name string) bool { return !slices.Contains(columns, name) })
		}
		t.contested = t.contested || index.Exclusive && !hasKey(index.Columns)
		if t.equals == nil && index.Searchable && len(index.Columns) >= len(key) && hasKey(index.Columns[:len(key)]) {
			for _, name := range key {
				t.equals = append(t.equals, index.Equals[slices.Index(index.Columns, name)])
			}
		}
	}
	if len(t.equals) != len(key) {
		return fault.New("table %s has no index on its key in the target", quotedName(t.Table)).
			WithFix("run CREATE UNIQUE INDEX ON %s (%s) there", quotedName(t.Table), quotedList(key))
	}
	return nil
}

func keyNames(table *event.Table) []string {
	names := make([]string, len(table.Key))
	for i, column := range table.Key {
		names[i] = table.Columns[column].Name
	}
	return names
}
