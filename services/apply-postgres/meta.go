package applypostgres

import (
	"strings"

	"github.com/tailrace/tailrace/internal/event"
)

// The columns that policies add to a table.
const (
	deletedColumn   = "_tailrace_deleted"
	operationColumn = "_tailrace_operation"
	positionColumn  = "_tailrace_position"
	sequenceColumn  = "_tailrace_sequence"
)

type metaColumn struct{ name, definition string }

var (
	softColumns = []metaColumn{{deletedColumn, "boolean NOT NULL DEFAULT false"}}
	logColumns  = []metaColumn{
		{operationColumn, "text"},
		{positionColumn, "pg_lsn"},
		{sequenceColumn, "bigint"},
		{"_tailrace_committed_at", "timestamptz"},
		{"_tailrace_loaded_at", "timestamptz"},
		{"_tailrace_run_id", "text"},
		{"_tailrace_run_started_at", "timestamptz"},
	}
)

func metaColumns(table *event.Table) []metaColumn {
	switch {
	case event.Appends(table):
		return logColumns
	case event.MarksDeletes(table):
		return softColumns
	}
	return nil
}

// writtenColumns lists the columns that an INSERT sets: the source's, then the policy's.
func writtenColumns(table *event.Table) string {
	names := []string{columnList(table)}
	for _, column := range metaColumns(table) {
		names = append(names, column.name)
	}
	return strings.Join(names, ", ")
}

// live returns the condition that the row t does not stand for a deleted one.
func (t *targetTable) live() string {
	switch {
	case event.Appends(t.Table):
		return "t." + operationColumn + " <> 'delete'"
	case event.MarksDeletes(t.Table):
		return "NOT t." + deletedColumn
	}
	return "true"
}

func latestFirst(row string) string {
	return row + "." + positionColumn + " DESC, " + row + "." + sequenceColumn + " DESC"
}
