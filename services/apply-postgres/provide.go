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
	// A rename shows only in the tables that had the old name, so they go first.
	done := make(map[string]bool)
	for _, renamesOnly := range []bool{true, false} {
		for _, load := range loads {
			for _, dependency := range load.Table.Dependencies {
				what := strings.ToLower(strings.TrimPrefix(dependency.Kind.String(), "KIND_")) + " " + nameOf(dependency)
				earlier := schema.Earlier(load.Previous, dependency)
				if done[what] || dependency.Kind == pb.Dependency_KIND_TABLE || renamesOnly && (earlier == nil || nameOf(earlier) == nameOf(dependency) && !renamesMembers(earlier, dependency)) {
					continue
				}
				done[what] = true
				err := p.setAside(ctx, dependency, load.Previous)
				if err == nil {
					err = p.dependency(ctx, dependency, earlier)
				}
				if err != nil {
					return explainProviding(err, "the "+what, load.Table)
				}
			}
		}
	}
	return nil
}

func explainProviding(err error, what string, table *event.Table) error {
	if !refused(err) {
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

// presenceSQL says whether a dependency exists, and lists its labels or attributes.
const presenceSQL = `
SELECT CASE $1::int WHEN 1 THEN EXISTS (SELECT FROM pg_extension WHERE extname = $3)
         WHEN 2 THEN EXISTS (SELECT FROM pg_collation WHERE collnamespace = n.oid AND collname = $3) ELSE t.oid IS NOT NULL END,
       ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
       || ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM (SELECT) AS always LEFT JOIN pg_namespace n ON n.nspname = $2 LEFT JOIN pg_type t ON t.typnamespace = n.oid AND t.typname = $3`

func (p *provider) presence(ctx context.Context, d *pb.Dependency) (exists bool, members []string, err error) {
	err = p.conn.QueryRow(ctx, presenceSQL, int(d.Kind), d.Schema, d.Name).Scan(&exists, &members)
	return exists, members, err
}

// setAside makes way for a type that the source has dropped and created again as something else.
// An enum needs none: it just gains the new labels.
func (p *provider) setAside(ctx context.Context, wanted *pb.Dependency, previous *event.Table) error {
	for _, old := range previous.GetDependencies() {
		if p.createOnly || nameOf(old) != nameOf(wanted) || old.Oid == wanted.Oid || old.Kind == pb.Dependency_KIND_EXTENSION ||
			old.Kind == wanted.Kind && old.Kind != pb.Dependency_KIND_COMPOSITE && old.Definition == wanted.Definition {
			continue
		}
		aside := &pb.Dependency{Kind: old.Kind, Schema: old.Schema, Name: schema.AsideName(old.Name, event.LSN(old.Oid), maxNameBytes)}
		if done, _, err := p.presence(ctx, aside); err != nil || done {
			return err
		}
		return p.run(ctx, renameDependencySQL(old, aside)...)
	}
	return nil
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
		if _, err := addKeys(ctx, p.conn, table, missingKeys(quotedName(table), table, nil)); err != nil {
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

func (p *provider) dependency(ctx context.Context, wanted, earlier *pb.Dependency) error {
	exists, members, err := p.presence(ctx, wanted)
	if err != nil {
		return err
	}
	if !exists {
		if err := p.schema(ctx, wanted.Schema); err != nil {
			return err
		}
		if earlier != nil && wanted.Kind != pb.Dependency_KIND_EXTENSION && !p.createOnly {
			if exists, members, err = p.presence(ctx, earlier); err != nil {
				return err
			}
		}
		if !exists {
			return p.run(ctx, createDependencySQL(wanted))
		}
		if err := p.run(ctx, renameDependencySQL(earlier, wanted)...); err != nil {
			return err
		}
	}
	if p.createOnly {
		return nil
	}
	return p.run(ctx, memberChanges(wanted, earlier, members)...)
}

func createDependencySQL(d *pb.Dependency) string {
	members := make([]string, len(d.Members))
	for i, member := range d.Members {
		members[i] = strings.TrimSpace(memberName(d, member.Name) + " " + member.Type)
	}
	switch d.Kind {
	case pb.Dependency_KIND_EXTENSION:
		return "CREATE EXTENSION " + nameOf(d) + " SCHEMA " + postgres.QuoteIdentifier(d.Schema) + " CASCADE"
	case pb.Dependency_KIND_COLLATION:
		return "CREATE COLLATION " + nameOf(d) + " " + d.Definition
	case pb.Dependency_KIND_DOMAIN:
		return "CREATE DOMAIN " + nameOf(d) + " " + d.Definition
	case pb.Dependency_KIND_ENUM:
		return "CREATE TYPE " + nameOf(d) + " AS ENUM (" + strings.Join(members, ", ") + ")"
	case pb.Dependency_KIND_COMPOSITE:
		return "CREATE TYPE " + nameOf(d) + " AS (" + strings.Join(members, ", ") + ")"
	default:
		return "CREATE TYPE " + nameOf(d) + " " + d.Definition
	}
}

func renameDependencySQL(from, to *pb.Dependency) (statements []string) {
	alter := "ALTER TYPE "
	if to.Kind == pb.Dependency_KIND_COLLATION {
		alter = "ALTER COLLATION "
	}
	if from.Name != to.Name {
		statements = append(statements, alter+nameOf(from)+" RENAME TO "+postgres.QuoteIdentifier(to.Name))
	}
	if from.Schema != to.Schema {
		statements = append(statements, alter+postgres.QuoteIdentifier(from.Schema, to.Name)+" SET SCHEMA "+postgres.QuoteIdentifier(to.Schema))
	}
	return statements
}

func memberName(d *pb.Dependency, name string) string {
	if d.Kind == pb.Dependency_KIND_ENUM {
		return postgres.QuoteLiteral(name)
	}
	return postgres.QuoteIdentifier(name)
}

func earlierName(earlier *pb.Dependency, member *pb.Dependency_Member) (string, bool) {
	i := slices.IndexFunc(earlier.GetMembers(), func(m *pb.Dependency_Member) bool { return m.Id == member.Id })
	if i < 0 {
		return "", false
	}
	return earlier.Members[i].Name, true
}

func renamesMembers(earlier, now *pb.Dependency) bool {
	return slices.ContainsFunc(now.Members, func(m *pb.Dependency_Member) bool {
		name, known := earlierName(earlier, m)
		return known && name != m.Name
	})
}

// memberChanges returns what gives an enum or composite type the wanted members, given those that it has.
// Labels that the source lacks stay, since rows may use them.
func memberChanges(wanted, earlier *pb.Dependency, have []string) []string {
	names := make([]string, len(wanted.Members))
	for i, member := range wanted.Members {
		names[i] = member.Name
	}
	// An attribute that was dropped is another than one added under its name.
	replaced := func(name string) bool {
		i := slices.Index(names, name)
		_, known := earlierName(earlier, wanted.Members[i])
		return wanted.Kind == pb.Dependency_KIND_COMPOSITE && earlier != nil && !known &&
			slices.ContainsFunc(earlier.Members, func(m *pb.Dependency_Member) bool { return m.Name == name })
	}
	if slices.Equal(names, have) && !slices.ContainsFunc(names, replaced) || wanted.Kind != pb.Dependency_KIND_ENUM && wanted.Kind != pb.Dependency_KIND_COMPOSITE {
		return nil
	}
	enum, alter, noun := wanted.Kind == pb.Dependency_KIND_ENUM, "ALTER TYPE "+nameOf(wanted)+" ", "ATTRIBUTE "
	if enum {
		noun = "VALUE "
	}
	// Members may trade names, so each goes by way of a spare one.
	var statements, second []string
	have = slices.Clone(have)
	renamed := make(map[int]string)
	for _, member := range wanted.Members {
		if old, known := earlierName(earlier, member); known && old != member.Name && slices.Contains(have, old) {
			spare := memberName(wanted, fmt.Sprint("_tailrace_", member.Id))
			statements = append(statements, alter+"RENAME "+noun+memberName(wanted, old)+" TO "+spare)
			second = append(second, alter+"RENAME "+noun+spare+" TO "+memberName(wanted, member.Name))
			renamed[slices.Index(have, old)] = member.Name
		}
	}
	for i, name := range renamed {
		have[i] = name
	}
	statements = append(statements, second...)
	have = slices.DeleteFunc(have, func(name string) bool {
		gone := !enum && (!slices.Contains(names, name) || replaced(name))
		if gone {
			statements = append(statements, alter+"DROP ATTRIBUTE "+memberName(wanted, name))
		}
		return gone
	})
	for i, member := range wanted.Members {
		if slices.Contains(have, member.Name) {
			continue
		}
		place := member.Type
		if enum && i > 0 {
			place = "AFTER " + memberName(wanted, names[i-1])
		} else if enum && len(have) > 0 {
			place = "BEFORE " + memberName(wanted, have[0])
		}
		statements = append(statements, alter+"ADD "+noun+memberName(wanted, member.Name)+" "+place)
	}
	return statements
}
