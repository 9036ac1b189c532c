package applypostgres

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const maxNameBytes = 63

// shadow is a table that a load fills out of sight. It lies in the table's own schema,
// so that it gets that schema's default privileges.
type shadow struct {
	table *event.Table
	// name is quoted SQL.
	name string
	// becomesTable says that the target has no such table, so the shadow is renamed instead of copied.
	becomesTable bool
}

func (w *writer) shadowPrefix() string { return "_tailrace_load" + hashSuffix(w.pipeline) + "_" }

// dropLeftoverShadows drops shadows one at a time, since a transaction can lock only so many tables.
func (w *writer) dropLeftoverShadows(ctx context.Context) error {
	rows, _ := w.conn.Query(ctx, `SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relname BETWEEN $1::text::name AND ($1 || '~')::name`, w.shadowPrefix())
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for i := 0; i < len(names) && err == nil; i++ {
		_, err = w.conn.Exec(ctx, "DROP TABLE IF EXISTS "+names[i])
	}
	return err
}

func (w *writer) createShadows(ctx context.Context, conn *pgx.Conn, tables []*event.Table) ([]shadow, error) {
	shapes, err := readShapes(ctx, conn, tables)
	if err != nil {
		return nil, err
	}
	rows, _ := conn.Query(ctx, "SELECT nspname FROM pg_namespace")
	schemas, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return nil, err
	}
	shadows := make([]shadow, len(tables))
	for i, table := range tables {
		name := fmt.Sprintf("%s%d_%d", w.shadowPrefix(), w.epoch, table.Id)
		s := shadow{table: table, name: postgres.QuoteIdentifier(table.Schema, name), becomesTable: shapes[i] == nil}
		sql := "DROP TABLE IF EXISTS " + s.name + "; " + s.createSQL()
		if !slices.Contains(schemas, table.Schema) {
			sql, schemas = "CREATE SCHEMA IF NOT EXISTS "+postgres.QuoteIdentifier(table.Schema)+"; "+sql, append(schemas, table.Schema)
		}
		if _, err := conn.Exec(ctx, sql); err != nil {
			return nil, fmt.Errorf("creating table %s: %w", event.NameOf(table), err)
		}
		shadows[i] = s
		w.mu.Lock()
		w.shadows[event.NameOf(table)] = s
		w.mu.Unlock()
	}
	return shadows, nil
}

func (s shadow) createSQL() string {
	columns, persistence := s.table.Columns, "UNLOGGED "
	if s.becomesTable {
		columns, persistence = slices.Concat(columns, s.table.GeneratedColumns), ""
		slices.SortFunc(columns, func(a, b *pb.Column) int { return cmp.Compare(a.Number, b.Number) })
	}
	definitions := make([]string, len(columns))
	for i, column := range columns {
		definitions[i] = postgres.QuoteIdentifier(column.Name) + " " + column.Type
		if column.Collation != "" {
			definitions[i] += " COLLATE " + column.Collation
		}
		if column.Expression != "" {
			definitions[i] += " GENERATED ALWAYS AS (" + column.Expression + ") STORED"
		}
		if column.NotNull {
			// Named, because PostgreSQL 18 would name the constraint after the shadow.
			definitions[i] += " CONSTRAINT " + derivedName(column.Name, "_not_null") + " NOT NULL"
		}
	}
	return "CREATE " + persistence + "TABLE " + s.name + " (" + strings.Join(definitions, ", ") + ")"
}

// buildKeys indexes a shadow that will become the table. Doing so after the rows are in is far quicker.
func (s shadow) buildKeys(ctx context.Context, conn *pgx.Conn) error {
	if !s.becomesTable {
		return nil
	}
	create := func(suffix string, sql func(name string) string) error {
		_, err := conn.Exec(ctx, sql(derivedName(s.table.Name, suffix)))
		if postgres.HasCode(err, codeDuplicateName, codeUnique) {
			_, err = conn.Exec(ctx, sql(derivedName(s.table.Name, hashSuffix(s.name)+suffix)))
		}
		return err
	}
	primary, key := s.table.PrimaryKey, keyNames(s.table)
	if len(primary) > 0 {
		deferrable := ""
		if s.table.PrimaryKeyDeferrable {
			deferrable = " DEFERRABLE INITIALLY DEFERRED"
		}
		err := create("_pkey", func(name string) string {
			return "ALTER TABLE " + s.name + " ADD CONSTRAINT " + name + " PRIMARY KEY (" + quotedList(primary) + ")" + deferrable
		})
		if err != nil {
			return err
		}
	}
	if len(key) == 0 || slices.Equal(key, primary) {
		return nil
	}
	return create("_key", func(name string) string {
		return "CREATE UNIQUE INDEX " + name + " ON " + s.name + " (" + quotedList(key) + ")"
	})
}

// derivedName returns base and suffix as a quoted name, shortened with a hash if it is too long.
func derivedName(base, suffix string) string {
	if len(base)+len(suffix) > maxNameBytes {
		suffix = hashSuffix(base) + suffix
		base = strings.ToValidUTF8(base[:maxNameBytes-len(suffix)], "")
	}
	return postgres.QuoteIdentifier(base + suffix)
}

func hashSuffix(text string) string { return fmt.Sprintf("_%08x", uint32(event.Hash([]byte(text)))) }

// activate makes each shadow the table's contents. An existing table keeps its views, grants and policies,
// and its readers see the old rows until the commit.
func (w *writer) activate(ctx context.Context, loads []apply.TableLoad) error {
	if err := w.startPipeline(ctx).finish(); err != nil {
		return err
	}
	clear(w.tables)
	for _, load := range loads {
		w.mu.Lock()
		s := w.shadows[event.NameOf(load.Table)]
		w.mu.Unlock()
		if err := w.activateShadow(ctx, s, load.Previous != nil); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) activateShadow(ctx context.Context, s shadow, ours bool) error {
	name, columns := quotedName(s.table), columnList(s.table)
	sql := "ALTER TABLE " + s.name + " RENAME TO " + postgres.QuoteIdentifier(s.table.Name)
	if !s.becomesTable {
		if err := w.learnTables(ctx, []*apply.TableChanges{{Table: s.table}}); err != nil {
			return err
		}
		sql = "INSERT INTO " + name + " (" + columns + ") OVERRIDING SYSTEM VALUE SELECT " + columns + " FROM " + s.name + "; DROP TABLE " + s.name
		if ours {
			sql = "DELETE FROM " + w.tables[s.table].only + "; " + sql
		} else if err := w.checkUnclaimed(ctx, w.conn, s.table); err != nil {
			return err
		}
	}
	if _, err := w.conn.Exec(ctx, sql); err != nil {
		return writeError(s.table, err)
	}
	return nil
}
