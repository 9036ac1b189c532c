package capture

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// ownerPrefix starts the comment that marks a publication as made by a pipeline. The deployment's ID follows.
func ownerPrefix(pipeline string) string {
	return "Managed by Tailrace: pipeline " + pipeline + ", deployment "
}

// publicationOwner returns the deployment that made the publication for this pipeline, if one did.
func publicationOwner(c *catalog, pipeline string) string {
	if c.publication == nil {
		return ""
	}
	owner, ours := strings.CutPrefix(c.publication.Comment, ownerPrefix(pipeline))
	if !ours {
		return ""
	}
	owner, _, _ = strings.Cut(owner, "\n")
	return owner
}

// checkPublication says why the publication, or its absence, rules out replication.
func checkPublication(c *catalog, settings *config.Config) error {
	name := postgres.QuoteIdentifier(settings.Source.Publication)
	switch managed := settings.Source.ManagePublication; {
	case c.publication == nil && managed:
	case c.publication == nil:
		return fault.New("the publication %s does not exist in the source", name).
			WithFix("run CREATE PUBLICATION %s FOR TABLE …, or remove source.manage_publication: false", name)
	case managed && publicationOwner(c, settings.Pipeline) == "":
		return fault.New("the publication %s exists, and this pipeline did not create it", name).
			WithFix("set source.manage_publication: false to use it as it is, or name another in source.publication")
	case !c.publication.AllOperations:
		return fault.New("the publication %s leaves out some kinds of change, so a copy would drift", name).
			WithFix("run ALTER PUBLICATION %s SET (publish = 'insert, update, delete, truncate')", name)
	}
	return nil
}

// filterNote is the line of the publication's comment that says which configured filter a table was published with.
// The server keeps a filter in other words.
func filterNote(table *sourceTable) string {
	return fmt.Sprintf("\nfilter of table %d: %x.", table.Id, event.Hash([]byte(table.Filter)))
}

// publishes reports whether the publication has the table as it should.
func (c *catalog) publishes(table *sourceTable, managed bool) bool {
	published, listed := c.published[table.Id]
	return listed && (!managed || !table.Unpublished && (published.Filter == "") == (table.Filter == "") &&
		(table.Filter == "" || strings.Contains(c.publication.Comment, filterNote(table))))
}

// publicationChanges returns the statements that make a managed publication hold exactly the catalog's tables.
// Withdrawals come first, since a table that must not be published may be failing the application's writes.
func publicationChanges(c *catalog, settings *config.Config, deployment string, version int) []string {
	name := postgres.QuoteIdentifier(settings.Source.Publication)
	var statements, added []string
	for _, id := range slices.Sorted(maps.Keys(c.published)) {
		if c.byID[id] == nil || !c.publishes(c.byID[id], true) {
			statements = append(statements, fmt.Sprintf("ALTER PUBLICATION %s DROP TABLE ONLY %s", name, c.published[id].Name))
		}
	}
	var comment strings.Builder
	comment.WriteString(ownerPrefix(settings.Pipeline) + deployment)
	for _, table := range c.tables {
		if table.Unpublished {
			continue
		}
		entry := "ONLY " + table.quoted()
		if table.Filter != "" {
			comment.WriteString(filterNote(table))
			entry += " WHERE " + table.where()
		}
		if !c.publishes(table, true) {
			added = append(added, entry)
		}
	}
	if c.publication == nil || c.publication.Comment != comment.String() {
		statement := fmt.Sprintf("COMMENT ON PUBLICATION %s IS %s", name, postgres.QuoteLiteral(comment.String()))
		if c.publication == nil {
			// One transaction, so that the publication never exists without its mark.
			statement = "CREATE PUBLICATION " + name + publicationOptions(version) + "; " + statement
		}
		statements = append(statements, statement)
	}
	// Each table is locked until its statement ends, and a server has room for only so many locks.
	const tablesPerStatement = 100
	for some := range slices.Chunk(added, tablesPerStatement) {
		statements = append(statements, fmt.Sprintf("ALTER PUBLICATION %s ADD TABLE %s", name, strings.Join(some, ", ")))
	}
	return statements
}

func publicationOptions(version int) string {
	switch {
	case version >= 18:
		return " WITH (publish_via_partition_root = true, publish_generated_columns = stored)"
	case version >= 13:
		return " WITH (publish_via_partition_root = true)"
	default:
		return ""
	}
}
