package applysnowflake

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
)

// UPDATE and DELETE have no documented alias for their table. It goes by its bare name, and what it is joined with
// by this one.
const joined = "_TAILRACE_JOINED"

func (n tableName) bare() string { return quoteName(n.table) }

// assignment is what a statement writes to a column.
type assignment struct{ name, sql string }

func timeLiteral(t time.Time) string {
	return t.UTC().Format("'2006-01-02 15:04:05.000000") + " +00:00'::TIMESTAMP_TZ"
}

func runConstants(now time.Time) []assignment {
	return []assignment{
		{loadedAtColumn.name, timeLiteral(now)},
		{runIDColumn.name, quoteText(apply.RunID)},
		{runStartedAtColumn.name, timeLiteral(apply.RunStartedAt)},
	}
}

func joinEach[T any](items []T, separator string, format func(index int, item T) string) string {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = format(i, item)
	}
	return strings.Join(parts, separator)
}

func definitions(columns []column) string {
	return joinEach(columns, ", ", func(_ int, c column) string { return c.definition() })
}

func nameList(values []assignment) string {
	return joinEach(values, ", ", func(_ int, a assignment) string { return quoteName(a.name) })
}

func valueList(values []assignment) string {
	return joinEach(values, ", ", func(_ int, a assignment) string { return a.sql })
}

func setList(values ...[]assignment) string {
	return joinEach(slices.Concat(values...), ", ", func(_ int, a assignment) string { return quoteName(a.name) + " = " + a.sql })
}

func insertClause(values []assignment) string {
	return "INSERT (" + nameList(values) + ") VALUES (" + valueList(values) + ")"
}

func (t *table) insertStatement(from string, values ...[]assignment) string {
	all := slices.Concat(values...)
	return fmt.Sprintf("INSERT INTO %s (%s) SELECT %s FROM %s", t.name, nameList(all), valueList(all), from)
}

func truncateStatement(name tableName) string { return "TRUNCATE TABLE " + name.String() }

// copyInto describes a COPY from a folder of the stage.
type copyInto struct {
	table  tableName
	folder string
	// columns are the leading ones of the files.
	columns   []column
	constants []assignment
}

func (c copyInto) statement(files []stagedFile) string {
	var values []assignment
	for i, column := range c.columns {
		values = append(values, assignment{column.name, column.read(fieldName(i))})
	}
	values = append(values, c.constants...)
	return fmt.Sprintf("COPY INTO %s (%s) FROM (SELECT %s FROM %s) FILES = (%s) "+
		"FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE USE_VECTORIZED_SCANNER = TRUE NULL_IF = ()) "+
		"ON_ERROR = ABORT_STATEMENT",
		c.table, nameList(values), valueList(values), c.folder,
		joinEach(files, ", ", func(_ int, f stagedFile) string { return quoteText(f.name()) }))
}

func (t *table) ref(alias string, index uint32) string {
	return alias + "." + quoteName(t.columns[index].name)
}

func (t *table) refs(alias string, indexes []uint32) string {
	return joinEach(indexes, ", ", func(_ int, i uint32) string { return t.ref(alias, i) })
}

func (t *table) valueNames(indexes []uint32) []string {
	names := make([]string, len(indexes))
	for i, index := range indexes {
		names[i] = valueName(int(index))
	}
	return names
}

// sameKey compares the key of the table's row with a work row's, which name gives as valueName or oldName.
func (t *table) sameKey(row, work string, name func(int) string) string {
	return joinEach(t.key, " AND ", func(_ int, k uint32) string { return t.ref(row, k) + " = " + work + "." + name(int(k)) })
}

// sameValues is like sameKey, for all columns.
func (t *table) sameValues(row, work string, name func(int) string) string {
	if len(t.columns) == 0 {
		return "TRUE"
	}
	return joinEach(t.everyColumn(), " AND ", func(_ int, i uint32) string {
		return fmt.Sprintf("EQUAL_NULL(%s, %s.%s)", t.ref(row, i), work, name(int(i)))
	})
}

// Snowflake has no row IDs, so the copies of a row are told apart by their metadata.
func identityList(prefix string) string {
	return joinEach(identityColumns, ", ", func(_ int, c column) string { return prefix + c.name })
}

func sameIdentity(a, b string) string {
	return joinEach(identityColumns, " AND ", func(_ int, c column) string { return fmt.Sprintf("%[1]s.%[3]s = %[2]s.%[3]s", a, b, c.name) })
}

func isDelete(alias string) string {
	return fmt.Sprintf("%s.%s = '%s'", alias, operationColumn.name, opDelete)
}

func latestFirst(alias string) string {
	return fmt.Sprintf("%[1]s.%[2]s DESC, %[1]s.%[3]s DESC", alias, positionColumn.name, sequenceColumn.name)
}

// isLive is true of the rows of a mirror that are not marked as deleted.
func (t *table) isLive(alias string) string {
	if event.MarksDeletes(t.source) {
		return "NOT " + alias + "." + deletedColumn.name
	}
	return "TRUE"
}

// selectRows selects the values, named as in a work table, and the identity of the rows t that meet a condition.
func (t *table) selectRows(where string) string {
	var selected []string
	for _, i := range t.everyColumn() {
		selected = append(selected, t.ref("t", i)+" AS "+valueName(int(i)))
	}
	return fmt.Sprintf("SELECT %s FROM %s t WHERE %s", strings.Join(append(selected, identityList("t.")), ", "), t.name, where)
}

// valuesFrom gives each column the value of a work row.
func (t *table) valuesFrom(work string) []assignment {
	values := make([]assignment, len(t.columns))
	for i, c := range t.columns {
		values[i] = assignment{c.name, work + "." + valueName(i)}
	}
	return values
}

// workStamp gives a row the stamp of the work row s.
func workStamp() []assignment {
	values := make([]assignment, len(stampColumns))
	for i, c := range stampColumns {
		values[i] = assignment{c.name, "s." + c.name}
	}
	return values
}

// stamped gives a row the metadata of something that happened to many.
func (t *table) stamped(operation []byte, stamp event.Stamp, sequence string) []assignment {
	values := []assignment{
		{operationColumn.name, quoteText(string(operation))},
		{positionColumn.name, strconv.FormatUint(uint64(stamp.Commit), 10)},
		{sequenceColumn.name, sequence},
		{committedAtColumn.name, timeLiteral(time.UnixMicro(stamp.Time))},
	}
	if event.MarksDeletes(t.source) {
		values = append(values, assignment{deletedColumn.name, strings.ToUpper(strconv.FormatBool(slices.Equal(operation, opDelete)))})
	}
	return values
}
