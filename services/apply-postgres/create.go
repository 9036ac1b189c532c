package applypostgres

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const maxNameBytes = 63

func typeSQL(column *pb.Column) string {
	if column.Collation == "" {
		return column.Type
	}
	return column.Type + " COLLATE " + column.Collation
}

func columnSQL(column *pb.Column) string {
	definition := postgres.QuoteIdentifier(column.Name) + " " + typeSQL(column)
	if column.Expression != "" {
		definition += " GENERATED ALWAYS AS (" + column.Expression + ") STORED"
	}
	return definition
}

// createTableSQL creates a table's columns under a name, with those of its policy if withPolicy is set.
func createTableSQL(name string, table *event.Table, withPolicy bool) string {
	var definitions []string
	for _, column := range schema.Columns(table) {
		definition := columnSQL(column)
		if column.NotNull && (!withPolicy || !event.Appends(table)) {
			// Named, because PostgreSQL 18 would name the constraint after a shadow.
			definition += " CONSTRAINT " + derivedName(column.Name, "_not_null") + " NOT NULL"
		}
		definitions = append(definitions, definition)
	}
	for _, column := range metaColumns(table) {
		if withPolicy {
			definitions = append(definitions, column.name+" "+column.definition)
		}
	}
	return "CREATE TABLE " + name + " (" + strings.Join(definitions, ", ") + ")"
}

// keyDefinition is an index that a table needs, whose name is still to be chosen.
type keyDefinition struct {
	suffix string
	sql    func(indexName string) string
}

// missingKeys returns the keys that a relation which holds a table's rows lacks. s is nil for a new one.
func missingKeys(relation string, table *event.Table, s *shape) (keys []keyDefinition) {
	if s == nil {
		s = new(shape)
	}
	constraint := func(suffix, kind string, columns []string, deferrable bool) keyDefinition {
		kind += " (" + quotedList(columns) + ")"
		if deferrable {
			kind += " DEFERRABLE INITIALLY DEFERRED"
		}
		return keyDefinition{suffix, func(name string) string { return "ALTER TABLE " + relation + " ADD CONSTRAINT " + name + " " + kind }}
	}
	index := func(kind, columns string) keyDefinition {
		return keyDefinition{"_key", func(name string) string {
			return "CREATE " + kind + " " + name + " ON " + relation + " (" + columns + ")"
		}}
	}
	key := event.KeyNames(table)
	_, indexed := s.keyOperators(key)
	hasPrimary := slices.ContainsFunc(s.Indexes, func(i shapeIndex) bool { return i.Primary })
	switch {
	case event.Appends(table) && indexed:
		return nil
	case event.Appends(table):
		return []keyDefinition{index("INDEX", quotedList(key)+", "+positionColumn+", "+sequenceColumn)}
	// Rows that a policy keeps are unique under the key alone.
	case !hasPrimary && len(table.PrimaryKey) > 0 && (!event.Lenient(table) || slices.Equal(key, table.PrimaryKey)):
		keys, hasPrimary = append(keys, constraint("_pkey", "PRIMARY KEY", table.PrimaryKey, table.PrimaryKeyDeferrable)), true
		indexed = indexed || slices.Equal(key, table.PrimaryKey)
	}
	switch {
	case indexed:
		return keys
	case table.KeyUnenforced && !hasPrimary:
		return append(keys, constraint("_pkey", "PRIMARY KEY", key, true))
	case table.KeyUnenforced:
		return append(keys, constraint("_key", "UNIQUE", key, true))
	default:
		return append(keys, index("UNIQUE INDEX", quotedList(key)))
	}
}

// indexName returns the usual name for a table's index if that is free, and otherwise one with a hash.
func indexName(ctx context.Context, conn *pgx.Conn, table *event.Table, suffix string) (string, error) {
	for attempt := ""; ; attempt = hashSuffix(attempt + table.Name) {
		name := derivedName(table.Name, attempt+suffix)
		var taken bool
		err := conn.QueryRow(ctx, "SELECT to_regclass($1) IS NOT NULL", postgres.QuoteIdentifier(table.Schema)+"."+name).Scan(&taken)
		if err != nil || !taken {
			return name, err
		}
	}
}

func addKeys(ctx context.Context, conn *pgx.Conn, table *event.Table, keys []keyDefinition) error {
	for _, key := range keys {
		name, err := indexName(ctx, conn, table, key.suffix)
		if err == nil {
			_, err = conn.Exec(ctx, key.sql(name))
		}
		if postgres.HasCode(err, codeUnique, codeNotNull) && table.KeyUnenforced {
			return fault.New("the key configured for table %s is not unique, or is NULL: %w", event.NameOf(table), postgres.Classify(err)).
				WithFix("correct the rows in the source, or choose another key:")
		}
		if err != nil {
			return fmt.Errorf("building the key of table %s: %w", event.NameOf(table), postgres.Classify(err))
		}
	}
	return nil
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

// Prepare works in one transaction for a dry run, which it rolls back.
func (w *writer) Prepare(ctx context.Context, tables []*event.Table, dryRun bool) (ran []string, err error) {
	if dryRun {
		if _, err := w.conn.Exec(ctx, "BEGIN"); err != nil {
			return nil, postgres.Classify(err)
		}
		defer func() { _, _ = w.conn.Exec(ctx, "ROLLBACK") }() // Closing would too.
	}
	tables = inCreationOrder(tables)
	shapes, err := readShapes(ctx, w.conn, tables)
	if err != nil {
		return nil, err
	}
	var loads []apply.TableLoad
	for i, table := range tables {
		if shapes[i] == nil {
			loads = append(loads, apply.TableLoad{Table: table})
		}
	}
	p := &provider{conn: w.conn, createOnly: true}
	if err := p.provide(ctx, loads, tablesOf(loads)); err != nil {
		return nil, err
	}
	// A dry run only lists the rest, which could take long and lock tables.
	run := p.run
	if dryRun {
		run = func(_ context.Context, statements ...string) error {
			p.ran = append(p.ran, statements...)
			return nil
		}
	}
	for i, table := range tables {
		statements := missingMetaSQL(table, shapes[i])
		if shapes[i] == nil {
			statements = []string{createTableSQL(quotedName(table), table, true)}
		}
		for _, key := range missingKeys(quotedName(table), table, shapes[i]) {
			name, err := indexName(ctx, w.conn, table, key.suffix)
			if err != nil {
				return nil, postgres.Classify(err)
			}
			statements = append(statements, key.sql(name))
		}
		if err := run(ctx, statements...); err != nil {
			return nil, fmt.Errorf("preparing table %s: %w", event.NameOf(table), postgres.Classify(err))
		}
	}
	return p.ran, nil
}

// missingMetaSQL adds the columns of a table's policy that it lacks.
func missingMetaSQL(table *event.Table, s *shape) (statements []string) {
	for _, column := range metaColumns(table) {
		if s == nil || s.column(column.name) == nil {
			statements = append(statements, "ALTER TABLE "+quotedName(table)+" ADD COLUMN "+column.name+" "+column.definition)
		}
	}
	return statements
}
