package applypostgres

import (
	"context"
	"fmt"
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
	// Firing holds pg_trigger.tgenabled for each trigger, rule and foreign key.
	Firing []string
	// Cascades says that a foreign key deletes or changes the table's rows.
	Cascades           bool
	Writable, Policied bool
	// Secured says that row-level security is on, and Policied that it applies to our role.
	Secured bool
	Columns []shapeColumn
	Indexes []shapeIndex
}

type shapeColumn struct {
	Name, Type                                     string
	NotNull, Generated, AlwaysIdentity, HasDefault bool
}

type shapeIndex struct {
	// Name is qualified SQL. Constraint is the name of the constraint that the index serves, if any.
	Name, Constraint string
	// Exclusive says that the index can refuse a row, and Searchable that it finds any row by its columns.
	Primary, Exclusive, Searchable bool
	// Predicate is the WHERE of a partial index.
	Predicate string
	// Columns has an empty name for an expression. Equals holds each one's equality operator as SQL.
	Columns, Equals []string
}

func (s *shape) column(name string) *shapeColumn {
	if i := slices.IndexFunc(s.Columns, func(c shapeColumn) bool { return c.Name == name }); i >= 0 {
		return &s.Columns[i]
	}
	return nil
}

func containsAll(columns, names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(columns, name) })
}

// keyOperators returns the operator for each column of a key, if an index finds rows by it.
func (s *shape) keyOperators(key []string) (equals []string, found bool) {
	for _, index := range s.Indexes {
		if index.Searchable && len(index.Columns) >= len(key) && containsAll(index.Columns[:len(key)], key) {
			for _, name := range key {
				equals = append(equals, index.Equals[slices.Index(index.Columns, name)])
			}
			return equals, true
		}
	}
	return nil, len(key) == 0
}

const shapesSQL = `
SELECT (SELECT json_build_object(
  'Kind', c.relkind,
  'Firing', (
    SELECT json_agg(DISTINCT enabled) FROM (SELECT c.oid AS id UNION SELECT relid FROM pg_partition_tree(c.oid)) AS tree,
    LATERAL (SELECT tgenabled::text FROM pg_trigger WHERE tgrelid = id AND tgfoid <> 'unique_key_recheck'::regproc
             UNION ALL SELECT ev_enabled::text FROM pg_rewrite WHERE ev_class = id) AS actions (enabled)),
  'Cascades', EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND (confdeltype = 'c' OR confupdtype = 'c')),
  'Writable', has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
          AND has_table_privilege(c.oid, 'UPDATE') AND has_table_privilege(c.oid, 'DELETE'),
  'Policied', row_security_active(c.oid), 'Secured', c.relrowsecurity,
  'Columns', (
    SELECT json_agg(json_build_object('Name', attname, 'Type', format_type(atttypid, atttypmod), 'NotNull', attnotnull,
      'Generated', attgenerated <> '', 'AlwaysIdentity', attidentity = 'a', 'HasDefault', atthasdef OR attidentity <> '') ORDER BY attnum)
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  'Indexes', (
    SELECT json_agg((
      SELECT json_build_object('Name', i.indexrelid::regclass::text,
        'Constraint', (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND conindid = i.indexrelid AND contype <> 'f'),
        'Primary', i.indisprimary, 'Exclusive', i.indisunique OR i.indisexclusion, 'Predicate', pg_get_expr(i.indpred, c.oid),
        'Searchable', i.indisvalid AND i.indpred IS NULL AND (i.indisunique OR bool_and(equals IS NOT NULL)),
        'Columns', json_agg(coalesce(a.attname, '') ORDER BY k), 'Equals', json_agg(coalesce(equals, '=') ORDER BY k))
      FROM generate_series(0, i.indnkeyatts - 1) AS k
      LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[k]
      LEFT JOIN LATERAL ` + postgres.IndexEqualsSQL + ` AS operator (equals) ON true))
    FROM pg_index i WHERE i.indrelid = c.oid))
  FROM pg_class c WHERE c.oid = to_regclass(name))
FROM unnest($1::text[]) WITH ORDINALITY AS wanted (name, place) ORDER BY place`

// readShapes returns the shape of each table, or nil for one that the target does not have.
func readShapes(ctx context.Context, conn *pgx.Conn, tables []*event.Table) ([]*shape, error) {
	names := make([]string, len(tables))
	for i, table := range tables {
		names[i] = quotedName(table)
	}
	// Types must be spelt as the source spells them, whatever the search path that triggers need.
	var shapes []*shape
	batch := new(pgx.Batch)
	batch.Queue("SELECT set_config('tailrace.search_path', current_setting('search_path'), true), set_config('search_path', 'pg_catalog', true)")
	batch.Queue(shapesSQL, names).Query(func(rows pgx.Rows) (err error) {
		shapes, err = pgx.CollectRows(rows, pgx.RowTo[*shape])
		return err
	})
	batch.Queue("SELECT set_config('search_path', current_setting('tailrace.search_path'), true)")
	switch err := postgres.Classify(conn.SendBatch(ctx, batch).Close()); {
	case postgres.HasCode(err, codeForbidden):
		return nil, fault.New("reading the target's tables: %w", err).WithFix("grant the target's role USAGE on that schema, and CREATE for new tables")
	case err != nil:
		return nil, fmt.Errorf("reading the target's tables: %w", err)
	}
	return shapes, nil
}
