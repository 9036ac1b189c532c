package applypostgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// ownMark is the comment on the types that we create.
const ownMark = "Created by Tailrace"

var errDiffers = errors.New("the target's type of that name is defined otherwise")

// presence is what the target has under a dependency's name.
type presence struct {
	exists, ours bool
	oid          uint32
	// kind is pg_type.typtype, and base a domain's base type or a range's subtype.
	kind, base string
	// members are labels or attributes, and types those of the attributes.
	members, types []string
}

const presenceSQL = `
SELECT CASE $1::text WHEN 'KIND_EXTENSION' THEN EXISTS (SELECT FROM pg_extension WHERE extname = $3)
         WHEN 'KIND_COLLATION' THEN EXISTS (SELECT FROM pg_collation WHERE collnamespace = n.oid AND collname = $3) ELSE t.oid IS NOT NULL END,
       obj_description(t.oid, 'pg_type') IS NOT DISTINCT FROM $4, coalesce(t.oid, 0), coalesce(t.typtype::text, ''),
       coalesce((SELECT format_type(rngsubtype, NULL) FROM pg_range WHERE rngtypid = t.oid), format_type(t.typbasetype, t.typtypmod), ''),
       ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) || attributes.names, attributes.types
FROM (SELECT) AS always LEFT JOIN pg_namespace n ON n.nspname = $2 LEFT JOIN pg_type t ON t.typnamespace = n.oid AND t.typname = $3,
LATERAL (SELECT array_agg(attname::text ORDER BY attnum) AS names, array_agg(format_type(atttypid, atttypmod) ORDER BY attnum) AS types
         FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped) AS attributes`

func (p *provider) presence(ctx context.Context, d *pb.Dependency) (found presence, err error) {
	err = p.conn.QueryRow(ctx, presenceSQL, d.Kind.String(), d.Schema, d.Name, ownMark).
		Scan(&found.exists, &found.ours, &found.oid, &found.kind, &found.base, &found.members, &found.types)
	return found, err
}

// holds reports whether a type takes the values of a dependency unchanged. An enum can be given any label.
func (found presence) holds(d *pb.Dependency) bool {
	// A type is followed by nothing, a collation or the next option.
	startsWith := func(definition, sql string) bool {
		rest, has := strings.CutPrefix(definition, sql)
		return has && (rest == "" || rest == ")" || strings.HasPrefix(rest, " COLLATE ") || strings.HasPrefix(rest, ", "))
	}
	switch d.Kind {
	case pb.Dependency_KIND_ENUM:
		return found.kind == "e"
	case pb.Dependency_KIND_DOMAIN:
		return found.kind == "d" && startsWith(d.Definition, "AS "+found.base)
	case pb.Dependency_KIND_RANGE:
		return found.kind == "r" && startsWith(d.Definition, "AS RANGE (subtype = "+found.base)
	case pb.Dependency_KIND_COMPOSITE:
		return found.kind == "c" &&
			slices.EqualFunc(d.Members, found.members, func(m *pb.Dependency_Member, name string) bool { return m.Name == name }) &&
			slices.EqualFunc(d.Members, found.types, func(m *pb.Dependency_Member, sql string) bool { return startsWith(m.Type, sql) })
	default:
		return true
	}
}

// dependency gives the target one thing that a table needs. earlier is the same thing as the table last had it.
func (p *provider) dependency(ctx context.Context, wanted, earlier *pb.Dependency) error {
	found, err := p.presence(ctx, wanted)
	moved := earlier != nil && (earlier.Name != wanted.Name || earlier.Schema != wanted.Schema) && !p.createOnly
	if err == nil && (!found.exists || moved) {
		err = p.schema(ctx, wanted.Schema)
	}
	if err == nil && moved && (!found.exists || wanted.Kind == pb.Dependency_KIND_EXTENSION) {
		if found, err = p.presence(ctx, earlier); err == nil && found.exists {
			err = p.run(ctx, renameDependencySQL(earlier, wanted)...)
		}
	}
	switch {
	case err != nil:
		return err
	case !found.exists:
		return p.create(ctx, wanted)
	case found.holds(wanted) || earlier != nil && found.kind == "c" && wanted.Kind == pb.Dependency_KIND_COMPOSITE:
		if p.createOnly {
			return nil
		}
		return p.run(ctx, memberChanges(wanted, earlier, found.members)...)
	case !found.ours:
		return errDiffers
	case p.createOnly:
		return nil
	}
	// The source has dropped the type and made another under its name. Columns of the old one are converted later.
	aside := &pb.Dependency{Schema: wanted.Schema, Name: schema.AsideName(wanted.Name, event.LSN(found.oid), maxNameBytes)}
	if err := p.run(ctx, renameDependencySQL(wanted, aside)...); err != nil {
		return err
	}
	return p.create(ctx, wanted)
}

func (p *provider) create(ctx context.Context, d *pb.Dependency) error {
	if d.Kind == pb.Dependency_KIND_EXTENSION || d.Kind == pb.Dependency_KIND_COLLATION {
		return p.run(ctx, createDependencySQL(d))
	}
	return p.run(ctx, createDependencySQL(d), "COMMENT ON TYPE "+nameOf(d)+" IS "+postgres.QuoteLiteral(ownMark))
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
	if to.Kind == pb.Dependency_KIND_EXTENSION {
		return []string{"ALTER EXTENSION " + nameOf(to) + " SET SCHEMA " + postgres.QuoteIdentifier(to.Schema)}
	}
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
