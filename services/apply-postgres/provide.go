package applypostgres

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// provider gives the target the schemas, types, collations and extensions that tables need.
// It works from what the target has, so it can be repeated.
type provider struct {
	conn *pgx.Conn
	// createOnly leaves what exists as it is.
	createOnly bool
	// ran holds the statements that were run.
	ran     []string
	schemas []string
}

func (p *provider) run(ctx context.Context, statements ...string) error {
	if len(statements) == 0 {
		return nil
	}
	p.ran = append(p.ran, statements...)
	_, err := p.conn.Exec(ctx, strings.Join(statements, "; "))
	return err
}

// provide sees to the dependencies of all the loads' tables, and to the schemas of those that are to be created.
func (p *provider) provide(ctx context.Context, loads []apply.TableLoad, created []*event.Table) (err error) {
	rows, _ := p.conn.Query(ctx, "SELECT nspname FROM pg_namespace")
	if p.schemas, err = pgx.CollectRows(rows, pgx.RowTo[string]); err != nil {
		return err
	}
	for _, table := range created {
		if err := p.schema(ctx, table.Schema); err != nil {
			return explainProviding(err, "the schema "+postgres.QuoteIdentifier(table.Schema), table)
		}
	}
	// A change shows only in the tables that had the old definition, so they go first.
	done := make(map[string]bool)
	for _, changesOnly := range []bool{true, false} {
		for _, load := range loads {
			for _, dependency := range load.Table.Dependencies {
				what := strings.ToLower(strings.TrimPrefix(dependency.Kind.String(), "KIND_")) + " " + nameOf(dependency)
				earlier := schema.Earlier(load.Previous, dependency)
				if done[what] || dependency.Kind == pb.Dependency_KIND_TABLE || changesOnly && (earlier == nil || proto.Equal(earlier, dependency)) {
					continue
				}
				done[what] = true
				if err := p.dependency(ctx, dependency, earlier); err != nil {
					return explainProviding(err, "the "+what, load.Table)
				}
			}
		}
	}
	return nil
}

func explainProviding(err error, what string, table *event.Table) error {
	if !refused(err) && !errors.Is(err, errDiffers) {
		return postgres.Classify(err)
	}
	return fault.New("table %s needs %s, which cannot be set up in the target: %w", quotedName(table), what, postgres.Classify(err)).
		WithFix("have an administrator create or alter it there to match the source")
}

func nameOf(dependency *pb.Dependency) string {
	if dependency.Kind == pb.Dependency_KIND_EXTENSION {
		return postgres.QuoteIdentifier(dependency.Name)
	}
	return postgres.QuoteIdentifier(dependency.Schema, dependency.Name)
}

func (p *provider) schema(ctx context.Context, name string) error {
	if slices.Contains(p.schemas, name) {
		return nil
	}
	p.schemas = append(p.schemas, name)
	return p.run(ctx, "CREATE SCHEMA "+postgres.QuoteIdentifier(name))
}

// tablesFirst creates the missing tables ahead of their rows if some column names a table, as its type or in its
// values. It reports whether it did.
func (p *provider) tablesFirst(ctx context.Context, loads []apply.TableLoad, missing []*event.Table) (bool, error) {
	if !slices.ContainsFunc(loads, func(load apply.TableLoad) bool { return refersToTables(load.Table) }) {
		return false, nil
	}
	for _, table := range inCreationOrder(missing) {
		if err := p.run(ctx, createTableSQL(quotedName(table), table, true)); err != nil {
			return false, explainProviding(err, "its columns' types", table)
		}
		if err := addKeys(ctx, p.conn, table, missingKeys(quotedName(table), table, nil)); err != nil {
			return false, err
		}
	}
	return true, nil
}

func refersToTables(table *event.Table) bool {
	return slices.ContainsFunc(table.Dependencies, func(d *pb.Dependency) bool { return d.Kind == pb.Dependency_KIND_TABLE }) ||
		slices.ContainsFunc(table.Columns, func(c *pb.Column) bool {
			return strings.HasPrefix(c.UnmodifiedType, "regclass") || strings.HasPrefix(c.UnmodifiedType, "regtype")
		})
}

// inCreationOrder puts each table after those whose row types it uses, since it depends on all that they do.
func inCreationOrder(tables []*event.Table) []*event.Table {
	return slices.SortedStableFunc(slices.Values(tables), func(a, b *event.Table) int { return len(a.Dependencies) - len(b.Dependencies) })
}
