// Package schema compares two descriptions of a table, and says whether the stream alone can explain the difference.
package schema

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Pair is a column before and after.
type Pair struct{ From, To *pb.Column }

// Diff is how one description of a table differs from an earlier one. It covers generated columns too.
type Diff struct {
	From, To *event.Table
	// Recreated says that this is another table of the source under the same name. Columns are then matched by name.
	Recreated bool
	// Kept has every column that both have. Renamed and Retyped are parts of it. Renamed columns may trade names.
	Kept, Renamed, Retyped []Pair
	Added, Dropped         []*pb.Column
	// Withheld are columns that the source still has, but that the configuration now keeps back.
	Withheld []*pb.Column
	// Rekeyed says that rows are now identified by other columns.
	Rekeyed bool
}

// Columns returns all of a table's columns in the source's order.
func Columns(t *event.Table) []*pb.Column {
	columns := slices.Concat(t.Columns, t.GeneratedColumns)
	slices.SortStableFunc(columns, func(a, b *pb.Column) int { return int(a.Number - b.Number) })
	return columns
}

// Compare returns how to differs from from.
func Compare(from, to *event.Table) *Diff {
	d := &Diff{From: from, To: to, Recreated: from.Id != to.Id}
	identify := func(c *pb.Column) string {
		if d.Recreated {
			return c.Name
		}
		return fmt.Sprint(c.Number)
	}
	earlier := make(map[string]*pb.Column)
	for _, column := range Columns(from) {
		earlier[identify(column)] = column
	}
	for _, column := range Columns(to) {
		pair := Pair{earlier[identify(column)], column}
		if delete(earlier, identify(column)); pair.From == nil {
			d.Added = append(d.Added, column)
			continue
		}
		d.Kept = append(d.Kept, pair)
		if pair.From.Name != column.Name {
			d.Renamed = append(d.Renamed, pair)
		}
		if pair.From.Type != column.Type || pair.From.TypeOid != column.TypeOid || pair.From.Collation != column.Collation {
			d.Retyped = append(d.Retyped, pair)
		}
	}
	for _, column := range Columns(from) {
		switch {
		case earlier[identify(column)] == nil:
		case !d.Recreated && slices.Contains(to.Withheld, column.Number):
			d.Withheld = append(d.Withheld, column)
		default:
			d.Dropped = append(d.Dropped, column)
		}
	}
	d.Rekeyed = !slices.EqualFunc(from.Key, to.Key, func(a, b uint32) bool { return identify(from.Columns[a]) == identify(to.Columns[b]) })
	return d
}

// Change is one line of the log of schema changes.
type Change struct {
	// Kind is such as "add column".
	Kind, Detail string
	// Addition says that it takes nothing away and changes nothing that exists.
	Addition bool
}

func (c Change) String() string { return strings.TrimSpace(c.Kind + " " + c.Detail) }

// Changes lists what the source has done to the table's definition.
func (d *Diff) Changes() []Change {
	var changes []Change
	note := func(addition bool, kind, format string, args ...any) {
		changes = append(changes, Change{kind, fmt.Sprintf(format, args...), addition})
	}
	if d.Recreated {
		note(false, "recreate table", "%s", SourceName(d.To))
	} else if SourceName(d.From) != SourceName(d.To) {
		note(false, "rename table", "%s to %s", SourceName(d.From), SourceName(d.To))
	}
	for _, column := range d.Dropped {
		note(false, "drop column", "%s", column.Name)
	}
	for _, pair := range d.Renamed {
		note(false, "rename column", "%s to %s", pair.From.Name, pair.To.Name)
	}
	for _, pair := range d.Retyped {
		note(false, "change type", "of %s from %s to %s", pair.To.Name, pair.From.Type, pair.To.Type)
	}
	for _, column := range d.Added {
		note(true, "add column", "%s %s", column.Name, column.Type)
	}
	if d.Rekeyed {
		note(false, "change key", "from (%s) to (%s)", strings.Join(event.KeyNames(d.From), ", "), strings.Join(event.KeyNames(d.To), ", "))
	}
	changes = append(changes, d.partitionChanges()...)
	for _, now := range d.To.Dependencies {
		if was := Earlier(d.From, now); was != nil && !sameMembers(was.Members, now.Members) {
			names := make([]string, len(now.Members))
			for i, member := range now.Members {
				names[i] = member.Name
			}
			note(onlyGainsLabels(was, now), "alter type", "%s.%s to (%s)", now.Schema, now.Name, strings.Join(names, ", "))
		}
	}
	return changes
}

func (d *Diff) partitionChanges() (changes []Change) {
	if d.Recreated {
		return nil
	}
	was, is := d.From.GetStorage().GetAttachments(), d.To.GetStorage().GetAttachments()
	for _, id := range slices.Sorted(maps.Keys(was)) {
		if now := is[id]; now == nil {
			changes = append(changes, Change{"remove partition", was[id].Name, false})
		} else if now.Version != was[id].Version {
			changes = append(changes, Change{"reattach partition", now.Name, false})
		}
	}
	for _, id := range slices.Sorted(maps.Keys(is)) {
		if was[id] == nil {
			changes = append(changes, Change{"add partition", is[id].Name, true})
		}
	}
	return changes
}

// SourceName returns a table's name in the source.
func SourceName(t *event.Table) event.Name {
	if t.SourceSchema == "" {
		return event.NameOf(t)
	}
	return event.Name{Schema: t.SourceSchema, Table: t.Name}
}

// CommandLineName spells a table's name in the source so that it can be pasted into a shell.
func CommandLineName(t *event.Table) string {
	name := SourceName(t)
	plain := func(part string) bool { return strings.Trim(part, "abcdefghijklmnopqrstuvwxyz0123456789_") == "" }
	if plain(name.Schema) && plain(name.Table) {
		return name.String()
	}
	escape := strings.NewReplacer(`"`, `""`, `'`, `'\''`).Replace
	return `'"` + escape(name.Schema) + `"."` + escape(name.Table) + `"'`
}

// Earlier returns a dependency as an earlier description of a table, which may be nil, had it. It may be nil too.
func Earlier(table *event.Table, dependency *pb.Dependency) *pb.Dependency {
	for _, earlier := range table.GetDependencies() {
		if earlier.Kind == dependency.Kind && earlier.Oid == dependency.Oid {
			return earlier
		}
	}
	return nil
}

func sameMember(a, b *pb.Dependency_Member) bool { return proto.Equal(a, b) }

func sameMembers(a, b []*pb.Dependency_Member) bool { return slices.EqualFunc(a, b, sameMember) }

func onlyGainsLabels(was, now *pb.Dependency) bool {
	kept := make(map[uint32]*pb.Dependency_Member, len(now.Members))
	for _, member := range now.Members {
		kept[member.Id] = member
	}
	return now.Kind == pb.Dependency_KIND_ENUM && !slices.ContainsFunc(was.Members, func(old *pb.Dependency_Member) bool { return !sameMember(old, kept[old.Id]) })
}

// AsideName returns the name under which a target keeps a table or column that the source dropped at a position,
// in at most limit bytes.
func AsideName(name string, at event.LSN, limit int) string {
	const prefix = "_tailrace_dropped_"
	suffix := fmt.Sprintf("_%x", uint64(at))
	if len(prefix)+len(name)+len(suffix) > limit {
		suffix = fmt.Sprintf("_%08x%s", uint32(event.Hash([]byte(name))), suffix)
		name = strings.ToValidUTF8(name[:limit-len(prefix)-len(suffix)], "")
	}
	return prefix + name + suffix
}
