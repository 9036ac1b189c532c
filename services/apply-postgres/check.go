package applypostgres

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

func (w *writer) Check(ctx context.Context, loads []apply.TableLoad) error {
	conn, err := w.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	return postgres.Classify(w.check(ctx, conn, loads))
}

func (w *writer) check(ctx context.Context, conn *pgx.Conn, loads []apply.TableLoad) error {
	tables := tablesOf(loads)
	if err := checkNeeds(ctx, conn, tables); err != nil {
		return err
	}
	shapes, err := readShapes(ctx, conn, tables)
	if err != nil {
		return err
	}
	for i, load := range loads {
		if shapes[i] == nil {
			continue
		}
		if _, err := fit(load.Table, shapes[i], w.replica); err != nil {
			return err
		}
		if load.Previous == nil {
			if err := w.checkUnclaimed(ctx, conn, load.Table); err != nil {
				return err
			}
		}
	}
	return nil
}

func tablesOf(loads []apply.TableLoad) []*event.Table {
	tables := make([]*event.Table, len(loads))
	for i, load := range loads {
		tables[i] = load.Table
	}
	return tables
}

// needsSQL finds the first thing that creating the tables would lack. A type in a missing schema is simply missing.
const needsSQL = `
SELECT kind, name, wanted_by FROM unnest($1::text[], $2::text[], $3::text[]) AS needs (kind, name, wanted_by)
WHERE CASE kind
  WHEN 'type' THEN to_regtype(name) IS NULL
  WHEN 'collation' THEN to_regcollation(name) IS NULL
  ELSE NOT coalesce(has_schema_privilege(to_regnamespace(name)::oid, 'CREATE'), has_database_privilege(current_database(), 'CREATE'))
END LIMIT 1`

func checkNeeds(ctx context.Context, conn *pgx.Conn, tables []*event.Table) error {
	var kinds, names, wantedBy []string
	seen := make(map[[2]string]bool)
	need := func(kind, name string, table *event.Table) {
		if key := [2]string{kind, name}; name != "" && !seen[key] {
			seen[key], kinds, names, wantedBy = true, append(kinds, kind), append(names, name), append(wantedBy, quotedName(table))
		}
	}
	for _, table := range tables {
		need("schema", postgres.QuoteIdentifier(table.Schema), table)
		for _, column := range slices.Concat(table.Columns, table.GeneratedColumns) {
			need("type", column.Type, table)
			need("collation", column.Collation, table)
		}
	}
	var kind, name, table string
	switch err := conn.QueryRow(ctx, needsSQL, kinds, names, wantedBy).Scan(&kind, &name, &table); {
	case errors.Is(err, pgx.ErrNoRows):
		return nil
	case err != nil:
		return fmt.Errorf("checking the target's schemas and types: %w", err)
	case kind == "schema":
		return fault.New("the target's role may not create tables in the schema %s, as loading %s needs", name, table).
			WithFix("grant it CREATE on that schema, or on the database if the schema does not exist")
	default:
		return fault.New("the target lacks the %s %s, which table %s uses", kind, name, table).
			WithFix("create it, or its extension, in the target as it is in the source")
	}
}

// checkUnclaimed makes sure that a table which this pipeline has not filled holds nobody's rows.
func (w *writer) checkUnclaimed(ctx context.Context, conn *pgx.Conn, table *event.Table) error {
	name := quotedName(table)
	var hasRows, hasBookkeeping bool
	err := conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM `+name+`), to_regclass('tailrace.tables') IS NOT NULL`, pgx.QueryExecModeExec).
		Scan(&hasRows, &hasBookkeeping)
	var others []string
	if err == nil && hasBookkeeping {
		err = conn.QueryRow(ctx, `SELECT array_agg(pipeline) FROM tailrace.tables WHERE pipeline <> $1 AND relation = to_regclass($2)`, w.pipeline, name).
			Scan(&others)
	}
	switch {
	case err != nil:
		return fmt.Errorf("checking table %s: %w", name, err)
	case len(others) > 0:
		return fault.New("table %s in the target belongs to the pipeline %s", name, others[0]).
			WithFix("use that name as pipeline:, or list the table under exclude:")
	case hasRows:
		return fault.New("table %s in the target holds rows that this pipeline did not write", name).
			WithFix("empty, rename or drop it there, or list it under exclude:")
	}
	return nil
}
