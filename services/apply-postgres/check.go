package applypostgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
)

// Check creates what the tables need in a transaction that it rolls back, so the server itself says what is lacking.
func (w *writer) Check(ctx context.Context, loads []apply.TableLoad) error {
	conn, err := w.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	if _, err = conn.Exec(ctx, "BEGIN; SET LOCAL row_security = on"); err == nil {
		err = w.check(ctx, conn, loads)
	}
	_, _ = conn.Exec(ctx, "ROLLBACK") // Closing would too, but later.
	return postgres.Classify(err)
}

func (w *writer) check(ctx context.Context, conn *pgx.Conn, loads []apply.TableLoad) error {
	shapes, err := readShapes(ctx, conn, tablesOf(loads))
	if err != nil {
		return err
	}
	var missing []*event.Table
	for i, load := range loads {
		switch {
		case shapes[i] == nil && !w.createTables:
			err = fault.New("table %s does not exist in the target, and create_tables is false", quotedName(load.Table)).WithFix("run tailrace prepare")
		case shapes[i] == nil:
			missing = append(missing, load.Table)
		case load.Previous != nil:
			// It is altered to fit when the load is activated.
			err = shapes[i].checkAccess(load.Table, w.triggers)
		default:
			if _, err = fit(load.Table, shapes[i], w.triggers); err == nil {
				err = w.checkUnclaimed(ctx, conn, load.Table, shapes[i], load.Overwrite)
			}
		}
		if err != nil {
			return err
		}
	}
	p := &provider{conn: conn, createOnly: true}
	if err := p.provide(ctx, loads, missing); err != nil {
		return err
	}
	if _, err := p.tablesFirst(ctx, loads, missing); err != nil {
		return err
	}
	if err := checkNeeds(ctx, conn, tablesOf(loads), missing); err != nil {
		return err
	}
	for _, table := range missing {
		if len(table.GeneratedColumns) == 0 {
			continue
		}
		const trial = "pg_temp.tailrace_trial"
		if _, err := conn.Exec(ctx, createTableSQL(trial, table, false)+"; DROP TABLE "+trial); err != nil {
			return fault.New("the generated columns of table %s cannot be created in the target: %w", quotedName(table), err).
				WithFix("create there what their expressions use, or list them under exclude_columns:")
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

const needsSQL = `
SELECT kind, name, wanted_by FROM unnest($1::text[], $2::text[], $3::text[]) AS needs (kind, name, wanted_by)
WHERE CASE kind
  WHEN 'type' THEN to_regtype(name) IS NULL
  WHEN 'collation' THEN to_regcollation(name) IS NULL
  ELSE NOT has_schema_privilege(to_regnamespace(name)::oid, 'CREATE')
END LIMIT 1`

// checkNeeds finds the first thing that the tables lack and that cannot be created.
func checkNeeds(ctx context.Context, conn *pgx.Conn, tables, missing []*event.Table) error {
	var kinds, names, wantedBy []string
	seen := make(map[[2]string]bool)
	need := func(kind, name string, table *event.Table) {
		if key := [2]string{kind, name}; name != "" && !seen[key] {
			seen[key], kinds, names, wantedBy = true, append(kinds, kind), append(names, name), append(wantedBy, quotedName(table))
		}
	}
	for _, table := range missing {
		need("schema", postgres.QuoteIdentifier(table.Schema), table)
	}
	for _, table := range tables {
		for _, column := range schema.Columns(table) {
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
		return fault.New("the target's role may not create table %s", table).
			WithFix("grant it CREATE on the schema %s, or give the target a schema: of its own", name)
	default:
		return fault.New("the target lacks the %s %s, which table %s uses", kind, name, table).WithFix("create it in the target as it is in the source")
	}
}

// checkUnclaimed makes sure that loading a table which this pipeline has not filled takes nobody's rows.
func (w *writer) checkUnclaimed(ctx context.Context, conn *pgx.Conn, table *event.Table, s *shape, overwrite bool) error {
	name := quotedName(table)
	var hasRows, hasBookkeeping bool
	err := conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM `+s.only(table)+`), to_regclass('tailrace.tables') IS NOT NULL`, pgx.QueryExecModeExec).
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
			WithFix("give this target a schema: of its own, or list the table under exclude:")
	case hasRows && !overwrite && !table.GetPolicy().GetSparse():
		return fault.New("table %s in the target %w", name, apply.ErrForeignRows).
			WithFix("empty, rename or exclude it; to have its rows replaced, %s --yes", resyncFix(table))
	}
	return nil
}
