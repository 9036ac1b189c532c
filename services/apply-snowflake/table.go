package applysnowflake

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/schema"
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

// The metadata columns.
var (
	operationColumn    = column{"_TAILRACE_OPERATION", columnType{sql: "VARCHAR(16)", parquet: textType.parquet}}
	positionColumn     = column{"_TAILRACE_POSITION", bigintType}
	sequenceColumn     = column{"_TAILRACE_SEQUENCE", bigintType}
	committedAtColumn  = column{"_TAILRACE_COMMITTED_AT", timestampType}
	loadedAtColumn     = column{"_TAILRACE_LOADED_AT", timestampType}
	runIDColumn        = column{"_TAILRACE_RUN_ID", columnType{sql: "VARCHAR(64)"}}
	runStartedAtColumn = column{"_TAILRACE_RUN_STARTED_AT", timestampType}
	deletedColumn      = column{"_TAILRACE_DELETED", nativeTypes[pgtype.BoolOID]}

	// identityColumns together are unique among the live rows of a mirror.
	identityColumns = []column{positionColumn, sequenceColumn, operationColumn}
	// stampColumns come with each change.
	stampColumns    = []column{operationColumn, positionColumn, sequenceColumn, committedAtColumn}
	metadataColumns = slices.Concat(stampColumns, []column{loadedAtColumn, runIDColumn, runStartedAtColumn})
)

func isMetadata(name string) bool {
	return name == deletedColumn.name || slices.ContainsFunc(metadataColumns, func(c column) bool { return c.name == name })
}

// The values of operationColumn.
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
	// key lists the columns by which rows are found. It is empty if they are found by all their values.
	key []uint32
}

func newTable(source *event.Table) *table {
	t := &table{source: source, name: tableNameOf(event.NameOf(source))}
	// Rows may share a key that nothing enforces, so an exact mirror does without it.
	if !source.KeyUnenforced || event.Lenient(source) {
		t.key = source.Key
	}
	for _, c := range source.Columns {
		t.columns = append(t.columns, column{snowflakeName(c.Name), typeOf(c)})
	}
	return t
}

func (t *table) String() string { return event.NameOf(t.source).String() }

func (t *table) keyed() bool { return len(t.key) > 0 }

func (t *table) everyColumn() []uint32 {
	indexes := make([]uint32, len(t.columns))
	for i := range indexes {
		indexes[i] = uint32(i)
	}
	return indexes
}

// identifying lists the columns that tell one of the source's rows from another.
func (t *table) identifying() []uint32 {
	if t.keyed() {
		return t.key
	}
	return t.everyColumn()
}

func (t *table) metadata() []column {
	if event.MarksDeletes(t.source) {
		return slices.Concat(metadataColumns, []column{deletedColumn})
	}
	return metadataColumns
}

func (t *table) allColumns() []column { return slices.Concat(t.columns, t.metadata()) }

// checkNames refuses a table that would get a reserved name, or the same name for two columns.
func (t *table) checkNames() error {
	if t.name.schema == bookkeepingSchema || t.name.schema == "INFORMATION_SCHEMA" {
		return fault.New("table %s would go into the reserved schema %s", t, t.name.schema).
			WithFix("move it to another schema, or list it under exclude")
	}
	taken := make(map[string]string)
	for _, c := range t.metadata() {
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
	if len(t.source.Key) > 0 {
		parts := make([]string, len(t.source.Key))
		for i, k := range t.source.Key {
			c := t.source.Columns[k]
			parts[i] = fmt.Sprintf("%s=%.200s", c.Name, display(c.ValueTypeOid, encoding, row[k].Data))
		}
		where = "key (" + strings.ToValidUTF8(strings.Join(parts, ", "), "\uFFFD") + ")"
	}
	return fault.New("table %s, column %s, %s: the value %w", t, t.source.Columns[index].Name, where, reason).
		WithFix("correct the value in the source and %s; or list the table under exclude", t.reloadFix())
}

// reloadFix says how to get past a change that cannot be written. A table that retains rows would go on taking
// changes through a resync.
func (t *table) reloadFix() string {
	if event.Retains(t.source) {
		return fmt.Sprintf("rename %s in Snowflake, which has it loaded again", t.name)
	}
	return fmt.Sprintf(fixResync, schema.SourceName(t.source))
}

// checkKey refuses a row that has NULL in a key which the source does not enforce.
func (t *table) checkKey(row []event.Value) error {
	for _, k := range t.source.Key {
		if row[k].Kind == event.Null {
			return fault.New("table %s has a row with NULL in column %s, which is part of its configured key", t, t.source.Columns[k].Name).
				WithFix("correct the row in the source and %s; or configure another key", t.reloadFix())
		}
	}
	return nil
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
