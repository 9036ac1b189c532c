package applysnowflake

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A run is the life of this process.
var runID, runStartedAt = rand.Text(), time.Now()

// constant is a column that has the same value in all the rows that a statement writes.
type constant struct {
	column
	sql string
}

func timeLiteral(t time.Time) string {
	return t.UTC().Format("'2006-01-02 15:04:05.000000") + " +00:00'::TIMESTAMP_TZ"
}

func runConstants(now time.Time) []constant {
	return []constant{
		{loadedAtColumn, timeLiteral(now)},
		{runIDColumn, quoteText(runID)},
		{runStartedAtColumn, timeLiteral(runStartedAt)},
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

// copyInto describes a COPY from a folder of the stage.
type copyInto struct {
	table  tableName
	folder string
	// columns are those of the files.
	columns   []column
	constants []constant
}

func (c copyInto) statement(files []stagedFile) string {
	var names, values []string
	for i, column := range c.columns {
		names, values = append(names, quoteName(column.name)), append(values, column.read(fieldName(i)))
	}
	for _, constant := range c.constants {
		names, values = append(names, quoteName(constant.name)), append(values, constant.sql)
	}
	return fmt.Sprintf("COPY INTO %s (%s) FROM (SELECT %s FROM %s) FILES = (%s) "+
		"FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE USE_VECTORIZED_SCANNER = TRUE NULL_IF = ()) "+
		"ON_ERROR = ABORT_STATEMENT",
		c.table, strings.Join(names, ", "), strings.Join(values, ", "), c.folder,
		joinEach(files, ", ", func(_ int, f stagedFile) string { return quoteText(f.name()) }))
}

// mergeStatement applies a step's changes to a keyed table. Each change finds its row by the old key in the table
// as it was, so keys may swap, and a value that was not sent moves with its row.
func (t *table) mergeStatement(number int, s *step, constants []constant) string {
	on := joinEach(t.source.Key, " AND ", func(i int, k uint32) string {
		return fmt.Sprintf("t.%s = s.%s", quoteName(t.columns[k].name), keyName(i))
	})
	var set []string
	for i, c := range t.columns {
		value := "s." + valueName(i)
		if s.unchanged[i] {
			value = fmt.Sprintf("IFF(SUBSTR(s.%s, %d, 1) = '1', t.%s, %s)", maskColumn.name, i+1, quoteName(c.name), value)
		}
		set = append(set, quoteName(c.name)+" = "+value)
	}
	for _, c := range stampColumns {
		set = append(set, c.name+" = s."+c.name)
	}
	for _, c := range constants {
		set = append(set, c.name+" = "+c.sql)
	}
	return fmt.Sprintf("MERGE INTO %s t USING (SELECT * FROM %s WHERE %s = %d) s ON %s "+
		"WHEN MATCHED AND s.%s = '%s' THEN DELETE WHEN MATCHED THEN UPDATE SET %s",
		t.name, t.workName(), stepColumn.name, number, on, operationColumn.name, opDelete, strings.Join(set, ", "))
}

// deleteStatement applies a step's changes to a keyless table: each removes one copy of its row.
// Snowflake has no row IDs, so the copies are told apart by their metadata.
func (t *table) deleteStatement(number int) string {
	group, equal := []string{stepColumn.name}, []string{"TRUE"}
	for i, c := range t.columns {
		group = append(group, valueName(i))
		equal = append(equal, fmt.Sprintf("EQUAL_NULL(t.%s, s.%s)", quoteName(c.name), valueName(i)))
	}
	identity := []column{positionColumn, sequenceColumn, operationColumn}
	return fmt.Sprintf("DELETE FROM %[1]s USING (SELECT %[2]s FROM %[1]s t "+
		"JOIN (SELECT %[3]s, COUNT(*) AS copies FROM %[4]s WHERE %[5]s = %[6]d GROUP BY %[3]s) s ON %[7]s "+
		"QUALIFY ROW_NUMBER() OVER (PARTITION BY s.%[8]s ORDER BY %[9]s) <= s.copies) _TAILRACE_GONE WHERE %[10]s",
		t.name,
		joinEach(identity, ", ", func(i int, c column) string { return "t." + c.name + " AS " + goneName(i) }),
		strings.Join(group, ", "), t.workName(), stepColumn.name, number,
		strings.Join(slices.Delete(equal, 0, min(1, len(t.columns))), " AND "),
		strings.Join(group, ", s."),
		joinEach(identity, ", ", func(_ int, c column) string { return "t." + c.name }),
		joinEach(identity, " AND ", func(i int, c column) string { return c.name + " = _TAILRACE_GONE." + goneName(i) }))
}

func goneName(index int) string { return fmt.Sprintf("_TAILRACE_GONE_%d", index) }
