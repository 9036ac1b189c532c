package applypostgres

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
	"github.com/tailrace/tailrace/internal/postgres"
)

// postgresEpoch is 2000-01-01 in microseconds since 1970.
const postgresEpoch = 946_684_800_000_000

var operationNames = map[event.Operation][]byte{event.Insert: []byte("insert"), event.Update: []byte("update"), event.Delete: []byte("delete")}

// runSQL gives the last three columns of a table in append mode.
func runSQL() string {
	return "statement_timestamp(), " + postgres.QuoteLiteral(apply.RunID) + ", " + timeSQL(apply.RunStartedAt)
}

func stampSQL(operation string, stamp event.Stamp, sequence uint64) string {
	return fmt.Sprintf("'%s', '%s'::pg_lsn, %d, %s, %s", operation, stamp.Commit, sequence, timeSQL(time.UnixMicro(stamp.Time)), runSQL())
}

// liveRowsSQL is a query for the rows that the source had, going by those entries of a log that meet a condition.
func (t *targetTable) liveRowsSQL(condition string) string {
	entries := "SELECT * FROM " + t.only + " AS t WHERE " + condition
	if len(t.Key) == 0 {
		return "SELECT r.* FROM " + t.surplus(entries+" AND "+t.live(), entries+" AND NOT "+t.live())
	}
	key := quotedList(event.KeyNames(t.Table))
	return "SELECT * FROM (SELECT DISTINCT ON (" + key + ") * FROM (" + entries + ") AS t ORDER BY " + key + ", " + latestFirst("t") + ") AS t WHERE " + t.live()
}

func (t *targetTable) syncLogSQL(shadow string, snapshot event.Stamp) string {
	live := "SELECT " + t.columnsOf("l") + " FROM (" + t.liveRowsSQL(fmt.Sprintf("%s < '%s'", positionColumn, snapshot.Commit)) + ") AS l"
	sql := t.insertInto(writtenColumns(t.Table)) + "SELECT " + t.columnsOf("r") + ", " + stampSQL("load", snapshot, 0) + " FROM "
	if len(t.Key) > 0 {
		sql += shadow + " AS r WHERE NOT EXISTS (SELECT FROM (" + live + ") AS l WHERE " + t.sameKey("l", "r") + " AND " + t.image("l") + " = " + t.image("r") + ")"
	} else {
		sql += t.surplus("TABLE "+shadow, live)
	}
	if event.KeepsAbsent(t.Table) {
		return sql
	}
	sql += " UNION ALL SELECT " + t.columnsOf("r") + ", " + stampSQL("delete", snapshot, 0) + " FROM "
	if len(t.Key) > 0 {
		return sql + "(" + live + ") AS r WHERE NOT EXISTS (SELECT FROM " + shadow + " AS s WHERE " + t.sameKey("s", "r") + ")"
	}
	return sql + t.surplus(live, "TABLE "+shadow)
}

// sendLog appends entries. A truncate becomes a delete of each row that is live at that point.
func (s *setSender) sendLog(t *targetTable, entries []fold.Entry) {
	for len(entries) > 0 {
		end := slices.IndexFunc(entries, func(e fold.Entry) bool { return e.Operation == event.Truncate })
		if end < 0 {
			s.sendEntries(t, entries)
			return
		}
		s.sendEntries(t, entries[:end])
		s.withFreePlanner(true, func() {
			s.sendOnce(t.Table, t.insertInto(writtenColumns(t.Table))+"SELECT "+t.columnsOf("l")+", "+
				stampSQL("delete", entries[end].Stamp, entries[end].Sequence)+" FROM ("+t.liveRowsSQL("true")+") AS l")
		})
		entries = entries[end+1:]
	}
}

func (s *setSender) sendEntries(t *targetTable, entries []fold.Entry) {
	v := variant{action: appendRows, encoding: s.encoding, set: true}
	v.partial = slices.ContainsFunc(entries, func(e fold.Entry) bool { return e.Base != nil })
	var commit event.LSN
	var position, numbers []byte
	// Unchanged values are those from before the whole log, so it must then be one statement.
	s.sendSet(t, v, len(entries), !v.partial, func(i int) []event.Value {
		entry := &entries[i]
		if entry.Commit != commit {
			commit, position = entry.Commit, append(position[:0], entry.Commit.String()...)
		}
		numbers = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(numbers[:0], entry.Sequence), uint64(entry.Time-postgresEpoch))
		return s.row.of(t, v, entry.Base, entry.Row,
			event.Value{Data: operationNames[entry.Operation]}, event.Value{Data: position}, event.Value{Data: numbers[:8]}, event.Value{Data: numbers[8:]})
	})
}
