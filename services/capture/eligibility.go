package capture

import (
	"slices"
	"unicode/utf8"

	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	orExclude = ", or list the table under exclude:"
	orReplace = ", or give the table mode: replace, or list it under exclude:"
)

// skip says why a selected table is outside what the source offers at all.
func (b *catalogBuilder) skip(relation relationRow) error {
	name := postgres.QuoteIdentifier(relation.Schema, relation.Name)
	if relation.Persistence == "u" {
		return fault.New("table %s is unlogged, so its changes are not in the WAL", name).
			WithFix("run ALTER TABLE %s SET LOGGED"+orReplace, name)
	}
	if _, published := b.published[relation.ID]; !b.rules.Source.ManagePublication && !published {
		publication := postgres.QuoteIdentifier(b.rules.Source.Publication)
		return fault.New("table %s is not in the publication %s", name, publication).
			WithFix("run ALTER PUBLICATION %s ADD TABLE %s"+orExclude, publication, name)
	}
	return nil
}

func generated(c columnRow) bool { return c.Expression != "" }

// sent reports whether pgoutput sends a column. Our own publication has it send stored generated columns where it
// can, since PostgreSQL 18 otherwise refuses to update a table with a full identity.
func (b *catalogBuilder) sent(c columnRow) bool {
	if b.publication == nil {
		return !generated(c) || c.Stored && b.rules.version >= 18
	}
	return !generated(c) || c.Stored && b.publication.SendsComputed
}

// refuse says why a table cannot be copied exactly, or cannot be published without breaking the application's writes.
func (b *catalogBuilder) refuse(relation relationRow, streamed bool) error {
	name := postgres.QuoteIdentifier(relation.Schema, relation.Name)
	columns, identity := b.columns[relation.ID], b.identity(relation)
	published, isPublished := b.published[relation.ID]
	unreadable := func(c columnRow) bool {
		return !utf8.ValidString(c.Name+c.Type+c.Expression) || c.InitialValue != nil && !utf8.ValidString(*c.InitialValue)
	}
	switch {
	case !utf8.ValidString(name) || slices.ContainsFunc(columns, unreadable):
		return fault.New("table %q has a name or column that is not valid UTF-8", name).WithFix("rename it" + orExclude)
	case !slices.ContainsFunc(columns, func(c columnRow) bool { return !generated(c) }):
		return fault.New("table %s has no columns to copy", name).WithFix("add a column" + orExclude)
	case !relation.Readable && !isPublished:
		return fault.New("the source's role may not read table %s", name).
			WithFix("grant it USAGE on the schema and SELECT on %s"+orExclude, name)
	case relation.Filtered && !isPublished: // A table that is streaming goes on until it needs a load.
		return fault.New("row-level security would hide rows of table %s from a load", name).
			WithFix("give the source's role BYPASSRLS" + orExclude)
	case !streamed && (relation.Kind != "p" || b.rules.version >= 12):
		return nil
	case len(identity) == 0:
		return fault.New("table %s has no primary key or other replica identity, so publishing it would make its updates and deletes fail", name).
			WithFix("add a primary key, or run ALTER TABLE %s REPLICA IDENTITY FULL"+orReplace, name)
	case relation.Identity != "f" && slices.ContainsFunc(columns, func(c columnRow) bool { return generated(c) && slices.Contains(identity, c.Name) }):
		return fault.New("the key of table %s includes a generated column, which is not replicated but computed again", name).
			WithFix("run ALTER TABLE %s REPLICA IDENTITY FULL"+orReplace, name)
	case relation.Identity == "f" && b.rules.version >= 18 && slices.ContainsFunc(columns, func(c columnRow) bool { return !b.sent(c) }):
		return fault.New("table %s has a full replica identity and a generated column that is not published, so publishing it would make its updates fail", name).
			WithFix("run ALTER TABLE %s REPLICA IDENTITY USING INDEX with a unique index on other columns"+orReplace, name)
	case b.rules.Source.ManagePublication && !relation.Owned && !isPublished:
		return fault.New("the source's role does not own table %s, so it cannot publish it", name).
			WithFix("grant it the owner's role, or have the owner create the publication and set source.manage_publication: false")
	case published.HasColumnList:
		return fault.New("the publication has a column list for table %s", name).
			WithFix("publish the whole table, and list its columns under columns: instead")
	case relation.Kind == "p":
		return b.refusePartitions(relation, identity)
	}
	return nil
}

func (b *catalogBuilder) refusePartitions(root relationRow, identity []string) error {
	name := postgres.QuoteIdentifier(root.Schema, root.Name)
	if b.rules.version < 13 || b.publication != nil && !b.publication.ViaRoot {
		return fault.New("table %s is partitioned, and the publication does not send its changes as the table's own", name).
			WithFix("set publish_via_partition_root on the publication (PostgreSQL 13 or later)" + orReplace)
	}
	for _, leaf := range b.leaves(root) {
		partition := postgres.QuoteIdentifier(leaf.Schema, leaf.Name)
		if leaf.Kind != "r" || leaf.Persistence != "p" {
			return fault.New("partition %s of table %s is foreign or unlogged, so its changes are not in the WAL", partition, name).
				WithFix("detach it or make it an ordinary table" + orReplace)
		}
		has := b.identity(leaf)
		if b.rules.version >= 18 && slices.ContainsFunc(b.columns[leaf.ID], func(c columnRow) bool { return !b.sent(c) && slices.Contains(has, c.Name) }) {
			return fault.New("the replica identity of partition %s has a generated column that is not published, so publishing table %s would make its updates fail", partition, name).
				WithFix("give the partition the same replica identity as the table" + orReplace)
		}
		if slices.ContainsFunc(identity, func(column string) bool { return !slices.Contains(has, column) }) {
			return fault.New("the replica identity of partition %s lacks columns of that of table %s", partition, name).
				WithFix("run ALTER TABLE %s REPLICA IDENTITY FULL"+orExclude, partition)
		}
	}
	return nil
}
