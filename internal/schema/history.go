package schema

import (
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// The catalog shows only where a table has got to, not how. A difference is followed in place only if every history
// that leads to it has the same effect on the rows; otherwise the table is loaded again.

// ReloadReason says why the rows cannot be brought from one description to the other by the stream alone, or "".
func (d *Diff) ReloadReason() string {
	was, is := d.From.GetStorage(), d.To.GetStorage()
	sameFiles := was.GetFileNode() == is.GetFileNode() && maps.Equal(was.GetPartitions(), is.GetPartitions())
	switch {
	case !d.Followable():
		return "its definition has changed in a way that the stream cannot be followed through"
	case !sameFiles && was.GetColumnsVersion() != is.GetColumnsVersion():
		// TRUNCATE and VACUUM FULL bring a new file but leave the columns alone; ALTER COLUMN TYPE does both.
		return "its rows may have been rewritten"
	case !sameFiles && len(was.GetPartitions())+len(is.GetPartitions()) > 0 || len(d.partitionChanges()) > 0:
		return "its partitions have changed"
	case was.GetPublicationEntry() != is.GetPublicationEntry() && !d.To.Unpublished || d.From.Filter != d.To.Filter && len(d.Renamed) == 0:
		return "its row filter has changed, or it was out of the publication for a while"
	case slices.ContainsFunc(d.Added, func(c *pb.Column) bool { return c.InitialValueVaries }):
		return "its partitions have different values in a new column"
	case forgets(d.From, d.To):
		return "its policy has changed"
	}
	return ""
}

// forgets reports whether rows that were right under one policy may be wrong under the other.
func forgets(from, to *event.Table) bool {
	was, is := from.GetPolicy(), to.GetPolicy()
	return was.GetMode() == pb.Mode_MODE_REPLACE && is.GetMode() != pb.Mode_MODE_REPLACE ||
		was.GetDeletes() != is.GetDeletes() && was.GetDeletes() != pb.Deletes_DELETES_UNSPECIFIED ||
		was.GetKeepsTruncated() && !is.GetKeepsTruncated()
}

// PartitionsEmptied reports whether a partition that both descriptions have has a new file, as TRUNCATE gives it.
// A rewrite does too, and may hide a truncate.
func (d *Diff) PartitionsEmptied() bool {
	is := d.To.GetStorage().GetPartitions()
	for id, file := range d.From.GetStorage().GetPartitions() {
		if now, kept := is[id]; kept && now != file && !d.Recreated {
			return true
		}
	}
	return false
}

// OnlyPartitionsEmptied reports whether new files for partitions are all that has happened to the table's storage.
func (d *Diff) OnlyPartitionsEmptied() bool {
	return d.PartitionsEmptied() && d.From.Storage.ColumnsVersion == d.To.Storage.ColumnsVersion && len(d.partitionChanges()) == 0
}

// Followable reports whether frames from before, between and after the two descriptions can be told apart and
// matched with columns.
func (d *Diff) Followable() bool {
	was, is := d.From.GetStorage(), d.To.GetStorage()
	// A column that is dropped and one that is added may look alike in the stream.
	additive := was.GetDroppedColumns() == is.GetDroppedColumns() && len(d.Withheld) == 0
	computed := func(p Pair) bool {
		// A rename rewords the expressions that mention the column.
		return (p.From.Expression == "") != (p.To.Expression == "") || p.From.Expression != p.To.Expression && len(d.Renamed) == 0
	}
	return !d.Recreated && !d.Rekeyed && event.Appends(d.From) == event.Appends(d.To) && d.From.KeyUnenforced == d.To.KeyUnenforced &&
		!slices.ContainsFunc(d.Kept, computed) &&
		!slices.ContainsFunc(d.Added, func(c *pb.Column) bool { return !additive || c.Expression != "" || c.Number <= was.GetLastColumn() }) &&
		!d.Respelt()
}

// Respelt reports whether a type's values are written differently from some point in the stream on. Nothing there marks it.
func (d *Diff) Respelt() bool {
	return slices.ContainsFunc(d.To.Dependencies, func(now *pb.Dependency) bool {
		earlier := Earlier(d.From, now)
		return earlier != nil && !sameMembers(earlier.Members, now.Members) && !onlyGainsLabels(earlier, now)
	})
}

// Relabelled returns d.From under d.To's names for the table and its types, which mean nothing to the stream.
func (d *Diff) Relabelled() *event.Table {
	table := proto.CloneOf(d.From)
	table.Schema, table.Name, table.SourceSchema = d.To.Schema, d.To.Name, d.To.SourceSchema
	for _, column := range Columns(table) {
		if i := slices.IndexFunc(d.Retyped, func(p Pair) bool { return p.From.Number == column.Number }); i >= 0 {
			if now := d.Retyped[i].To; now.TypeOid == column.TypeOid && now.UnmodifiedType != column.UnmodifiedType {
				column.Type, column.UnmodifiedType = now.Type, now.UnmodifiedType
			}
		}
	}
	for _, dependency := range table.Dependencies {
		if now := Earlier(d.To, dependency); now != nil {
			dependency.Schema, dependency.Name = now.Schema, now.Name
		}
	}
	return table
}

// Step returns the description that a frame was written under, if that is d.To or lies on the way there. d must be
// Followable, and d.To newer than the frame.
func (d *Diff) Step(frame *event.Frame) *event.Table {
	if frame.Layout == d.To.Layout {
		return d.To
	}
	last := slices.IndexFunc(d.To.Columns, func(c *pb.Column) bool { return c.Shape == frame.Shape })
	if last+1 < len(d.From.Columns) || d.From.GetStorage().GetDroppedColumns() != d.To.GetStorage().GetDroppedColumns() || len(d.Withheld) > 0 {
		return nil
	}
	step := proto.CloneOf(d.To)
	step.Layout, step.Columns = frame.Layout, step.Columns[:last+1]
	step.Storage = proto.CloneOf(d.From.Storage)
	step.Storage.LastColumn = max(step.Storage.LastColumn, step.Columns[last].Number)
	// What is left of the way must not be mistaken for having been gone.
	step.Version = 0
	return step
}

// Fingerprint identifies what a person accepts when they accept a table's description.
func Fingerprint(t *event.Table) uint64 {
	text := fmt.Append(nil, t.Id, SourceName(t), t.Key, t.GetStorage().GetPartitions())
	for _, id := range slices.Sorted(maps.Keys(t.GetStorage().GetAttachments())) {
		text = fmt.Appendf(text, "%x ", t.Storage.Attachments[id].Version)
	}
	for _, c := range Columns(t) {
		text = fmt.Appendf(text, "%d %q %q", c.Number, c.Name, c.Type)
	}
	for _, dependency := range t.Dependencies {
		for _, member := range dependency.Members {
			text = fmt.Appendf(text, "%q %q", member.Name, member.Type)
		}
	}
	return event.Hash(text)
}
