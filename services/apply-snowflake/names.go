package applysnowflake

import (
	"regexp"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
)

const bookkeepingSchema = "TAILRACE"

var (
	plainName   = regexp.MustCompile(`^[a-z_][a-z0-9_$]*$`)
	textEscaper = strings.NewReplacer(`\`, `\\`, `'`, `''`)
)

// snowflakeName gives a name that needs no quotes in PostgreSQL the spelling that needs none in Snowflake.
// Any other name stays as it is.
func snowflakeName(name string) string {
	if plainName.MatchString(name) {
		return strings.ToUpper(name)
	}
	return name
}

func quoteName(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

func quoteText(text string) string { return "'" + textEscaper.Replace(text) + "'" }

// tableName names a table in the target's database.
type tableName struct{ schema, table string }

func tableNameOf(source event.Name) tableName {
	return tableName{snowflakeName(source.Schema), snowflakeName(source.Table)}
}

func (n tableName) compare(other tableName) int { return strings.Compare(n.String(), other.String()) }

// String is the name in SQL.
func (n tableName) String() string { return quoteName(n.schema) + "." + quoteName(n.table) }

// DropColumnSQL returns the statement with which a person removes a column from the target's table.
func DropColumnSQL(table *event.Table, column string) string {
	name := tableNameOf(event.NameOf(table))
	return place{name.schema, name.table, snowflakeName(column)}.dropStatement()
}
