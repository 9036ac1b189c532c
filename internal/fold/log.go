package fold

import "github.com/tailrace/tailrace/internal/event"

// Entry is a row of a table in append mode, or a truncate.
//
// A change of key is a Delete and an Insert, so that the latest entry under each key tells the table's state.
// So is every update of a keyless table.
type Entry struct {
	// Operation is Truncate for an entry that stands for a Delete of each row that is live at that point.
	Operation event.Operation
	event.Stamp
	// Sequence orders the entries of a transaction. It is never zero, which is kept for the rows of a load.
	Sequence uint64
	// Row has NULL for what the source does not send of a deleted row.
	Row event.Row
	// Base is set if Row has Unchanged values. They are those of the latest row under Base's key in the target as
	// it was before this log. If there is no such row, or it is a delete, the entry is left out.
	Base event.Row
}

// Log is the entries for a series of changes to one table, all in one encoding.
type Log struct {
	Entries []Entry
	// lineage knows where each row's unchanged values are.
	lineage *Set
}

// NewLog returns an empty log for a table.
func NewLog(table *event.Table) *Log { return &Log{lineage: New(table)} }

// Copied counts the bytes that filling in unchanged values has taken.
func (l *Log) Copied() int { return l.lineage.Copied }

// Add appends the entries for a change. The log keeps the change's rows, but not the change. An Insert must be whole.
func (l *Log) Add(change *event.Change) {
	entry := Entry{Operation: change.Operation, Stamp: change.Stamp, Sequence: 2 * (change.Ordinal + 1), Row: change.New}
	if change.Operation == event.Insert || change.Operation == event.Truncate {
		l.lineage.Add(change)
	} else if row := l.lineage.modify(change); row.Partial {
		entry.Row, entry.Base = row.After, row.Before
	} else {
		entry.Row = row.After
	}

	moves := change.Operation == event.Update && change.Old != nil && (len(l.lineage.table.Key) == 0 || !l.lineage.sameKey(change.Old, change.New))
	if moves {
		l.add(l.deletion(change, entry.Sequence-1))
		entry.Operation = event.Insert
	} else if change.Operation == event.Delete {
		entry = l.deletion(change, entry.Sequence)
	}
	l.add(entry)
}

func (l *Log) deletion(change *event.Change, sequence uint64) Entry {
	old, _ := l.lineage.identityOnly(change.Old, event.Null)
	return Entry{Operation: event.Delete, Stamp: change.Stamp, Sequence: sequence, Row: old}
}

func (l *Log) add(entry Entry) {
	if deletes := entry.Operation == event.Delete || entry.Operation == event.Truncate; !deletes || !event.SkipsDeletes(l.lineage.table) {
		l.Entries = append(l.Entries, entry)
	}
}
