package applypostgres

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// shadow is a table that a load fills out of sight.
type shadow struct {
	table *event.Table
	// name is quoted SQL.
	name string
	// becomesTable says that the target has no such table, so the shadow gets its keys and is renamed instead of
	// copied. It then lies in the table's own schema, and so has that schema's default privileges.
	becomesTable bool
}

func (w *writer) shadowPrefix() string { return "_tailrace_load" + hashSuffix(w.pipeline) + "_" }

func (w *writer) shadowName(table *event.Table) string { return fmt.Sprint(w.shadowPrefix(), table.Id) }

// findShadows returns the schema of each of the pipeline's shadows, by its name.
func (w *writer) findShadows(ctx context.Context, conn *pgx.Conn) (map[string]string, error) {
	rows, _ := conn.Query(ctx, `SELECT relname, nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
		WHERE relkind = 'r' AND relname BETWEEN $1::text::name AND ($1 || '~')::name`, w.shadowPrefix())
	found := make(map[string]string)
	var name, schema string
	_, err := pgx.ForEachRow(rows, []any{&name, &schema}, func() error {
		found[name] = schema
		return nil
	})
	return found, err
}

// dropShadows drops the shadows but those kept, one at a time, since a transaction can lock only so many tables.
func (w *writer) dropShadows(ctx context.Context, conn *pgx.Conn, found map[string]string, kept map[string]bool) error {
	for name, schema := range found {
		if kept[name] {
			continue
		}
		if _, err := conn.Exec(ctx, w.dropShadowSQL(postgres.QuoteIdentifier(schema, name))); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) forgetShadowSQL(name string) string {
	return "DELETE FROM tailrace.loads WHERE shadow = to_regclass(" + postgres.QuoteLiteral(name) + ")"
}

func (w *writer) dropShadowSQL(name string) string {
	return w.forgetShadowSQL(name) + "; DROP TABLE IF EXISTS " + name
}

func (w *writer) createShadows(ctx context.Context, conn *pgx.Conn, loads []apply.TableLoad) (map[uint32]*shadow, error) {
	found, err := w.findShadows(ctx, conn)
	if err != nil {
		return nil, err
	}
	resumed := make(map[string]bool)
	for _, load := range loads {
		resumed[w.shadowName(load.Table)] = load.Resume
	}
	if err := w.dropShadows(ctx, conn, found, resumed); err != nil {
		return nil, err
	}
	shapes, err := readShapes(ctx, conn, tablesOf(loads))
	if err != nil {
		return nil, err
	}
	var missing []*event.Table
	for i, load := range loads {
		if shapes[i] == nil {
			missing = append(missing, load.Table)
		}
	}
	p := &provider{conn: conn}
	if err := p.provide(ctx, loads, missing); err != nil {
		return nil, err
	}
	created, err := p.tablesFirst(ctx, loads, missing)
	if err != nil {
		return nil, err
	}

	shadows := make(map[uint32]*shadow, len(loads))
	var statements []string
	for i, load := range loads {
		s, name, schema := &shadow{table: load.Table}, w.shadowName(load.Table), "tailrace"
		if s.becomesTable = shapes[i] == nil && !created && !event.Appends(load.Table); s.becomesTable {
			schema = load.Table.Schema
		}
		s.name, shadows[load.Table.Id] = postgres.QuoteIdentifier(schema, name), s
		switch {
		case !load.Resume:
			statements = append(statements, createTableSQL(s.name, load.Table, false))
		case found[name] == "":
			return nil, fault.Transient(errors.New("the table of an interrupted load has been dropped"))
		case found[name] != schema:
			statements = append(statements, "ALTER TABLE "+postgres.QuoteIdentifier(found[name], name)+" SET SCHEMA "+postgres.QuoteIdentifier(schema))
		}
		const tablesPerTransaction = 50
		if len(statements) == tablesPerTransaction || i == len(loads)-1 {
			if _, err := conn.Exec(ctx, strings.Join(statements, "; ")); err != nil {
				return nil, fmt.Errorf("creating tables: %w", err)
			}
			statements = nil
		}
	}
	return shadows, nil
}

// forget removes the rows with some keys. It compares how they print, since the shadow may have no index yet.
func (s *shadow) forget(ctx context.Context, conn *pgx.Conn, keys *event.Frame) error {
	set := postgres.NewKeySet(s.table, keys)
	given := make([]string, len(s.table.Key))
	for i := range given {
		given[i] = fmt.Sprint("k", i)
	}
	sql := "DELETE FROM " + s.name + " WHERE ROW(" + quotedList(event.KeyNames(s.table)) + ")::text IN (SELECT ROW(" + strings.Join(given, ", ") + ")::text FROM " + set.SQL + ")"
	_, err := set.Query(ctx, conn.PgConn(), sql).Close()
	return err
}

// buildKeys indexes a shadow that will become the table. Doing so after the rows are in is far quicker.
func (s *shadow) buildKeys(ctx context.Context, conn *pgx.Conn, resumed bool) error {
	if !s.becomesTable {
		_, err := conn.Exec(ctx, "ANALYZE "+s.name) // It will be joined with the table.
		return err
	}
	var has *shape
	if resumed {
		if err := conn.QueryRow(ctx, shapesSQL, []string{s.name}).Scan(&has); err != nil {
			return err
		}
	}
	return addKeys(ctx, conn, s.table, missingKeys(s.name, s.table, has))
}
