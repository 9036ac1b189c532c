package applysnowflake

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

// column is a column of a table in Snowflake.
type column struct {
	name string
	columnType
}

// definition declares text without a collation, so that no account default makes different keys equal.
func (c column) definition() string {
	if strings.HasPrefix(c.sql, "VARCHAR") {
		return quoteName(c.name) + " " + c.sql + " COLLATE ''"
	}
	return quoteName(c.name) + " " + c.sql
}

// The metadata columns. The first three together are unique in a table.
var (
	operationColumn    = column{"_TAILRACE_OPERATION", columnType{sql: "VARCHAR(16)", parquet: textType.parquet}}
	positionColumn     = column{"_TAILRACE_POSITION", bigintType}
	sequenceColumn     = column{"_TAILRACE_SEQUENCE", bigintType}
	committedAtColumn  = column{"_TAILRACE_COMMITTED_AT", timestampType}
	loadedAtColumn     = column{"_TAILRACE_LOADED_AT", timestampType}
	runIDColumn        = column{"_TAILRACE_RUN_ID", columnType{sql: "VARCHAR(64)"}}
	runStartedAtColumn = column{"_TAILRACE_RUN_STARTED_AT", timestampType}

	// stampColumns come with each change.
	stampColumns    = []column{operationColumn, positionColumn, sequenceColumn, committedAtColumn}
	metadataColumns = slices.Concat(stampColumns, []column{loadedAtColumn, runIDColumn, runStartedAtColumn})
)

// The values of operationColumn. A row is never stored with opDelete.
var (
	opLoad   = []byte("load")
	opInsert = []byte("insert")
	opUpdate = []byte("update")
	opDelete = []byte("delete")
)

// table is a source table as Snowflake holds it.
type table struct {
	source *event.Table
	name   tableName
	// columns match those of the source.
	columns []column
}

func newTable(source *event.Table) *table {
	t := &table{source: source, name: tableNameOf(event.NameOf(source))}
	for _, c := range source.Columns {
		t.columns = append(t.columns, column{snowflakeName(c.Name), typeOf(c)})
	}
	return t
}

func (t *table) String() string { return event.NameOf(t.source).String() }

func (t *table) keyed() bool { return len(t.source.Key) > 0 }

func (t *table) allColumns() []column { return slices.Concat(t.columns, metadataColumns) }

// checkNames refuses a table that would get a reserved name, or the same name for two columns.
func (t *table) checkNames() error {
	if t.name.schema == bookkeepingSchema || t.name.schema == "INFORMATION_SCHEMA" {
		return fault.New("table %s would go into the reserved schema %s", t, t.name.schema).
			WithFix("move it to another schema, or list it under exclude")
	}
	taken := make(map[string]string)
	for _, c := range metadataColumns {
		taken[c.name] = "Tailrace's own column"
	}
	for i, c := range t.columns {
		described := "column " + quoteName(t.source.Columns[i].Name)
		if other, collides := taken[c.name]; collides {
			return fault.New("in table %s, %s and %s would both be named %s in Snowflake", t, other, described, c.name).
				WithFix("rename the column, or list the table under exclude")
		}
		taken[c.name] = described
	}
	return nil
}

// unfit reports a value that Snowflake cannot hold. The reason comes from a decoder.
func (t *table) unfit(row []event.Value, encoding event.Encoding, index int, reason error) error {
	where := "a row without a key"
	if t.keyed() {
		parts := make([]string, len(t.source.Key))
		for i, k := range t.source.Key {
			c := t.source.Columns[k]
			parts[i] = fmt.Sprintf("%s=%.200s", c.Name, display(c.ValueTypeOid, encoding, row[k].Data))
		}
		where = "key (" + strings.ToValidUTF8(strings.Join(parts, ", "), "\uFFFD") + ")"
	}
	return fault.New("table %s, column %s, %s: the value %w", t, t.source.Columns[index].Name, where, reason).
		WithFix("correct the value in the source and drop %s in Snowflake, which has it loaded again; or list the table under exclude", t.name)
}

// display gives a value for a message.
func display(oid uint32, encoding event.Encoding, data []byte) string {
	if encoding == event.Text {
		return string(data)
	}
	types := pgtype.NewMap()
	if t, known := types.TypeForOID(oid); known && oid != pgtype.ByteaOID {
		if value, err := t.Codec.DecodeDatabaseSQLValue(types, oid, pgtype.BinaryFormatCode, data); err == nil {
			return fmt.Sprint(value)
		}
	}
	return fmt.Sprintf(`\x%x`, data)
}
