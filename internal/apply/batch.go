package apply

import (
	"container/heap"
	"iter"
	"slices"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// changeOverhead approximates the memory that a change takes beyond its rows: its stamp and its folded entry.
const changeOverhead = 128

// Batch is a run of changes in one encoding. It may end inside a source transaction; a Commit never does.
type Batch struct {
	// Alterations come before any change. They count as simultaneous, so tables may trade names.
	Alterations []Alteration
	Encoding    event.Encoding
	// Tables has an entry for each table with at least one change.
	Tables []*TableChanges

	ordered bool
	byID    map[uint32]*TableChanges
	changes uint64
	latest  event.LSN
	size    int
}

// TableChanges is what a batch does to one table.
type TableChanges struct {
	Table *event.Table
	// Log is set for a table in append mode.
	Log *fold.Log
	// Folded is the net effect on any other table. It is nil for a target that applies all in source order.
	Folded *fold.Set

	cursors []event.Cursor
}

// NewBatch returns an empty batch. An ordered one does not fold.
func NewBatch(ordered bool) *Batch {
	return &Batch{ordered: ordered, byID: make(map[uint32]*TableChanges)}
}

// Add takes the changes of a frame that lie within a span.
// The frame must fit the table, and have the encoding of those added before it.
//
// Many small updates of a row with a large value can make a batch far larger than its frames. Add then stops short,
// and returns the rest of the span for another batch, where the target supplies that value.
func (b *Batch) Add(table *event.Table, frame *event.Frame, span event.Span) (rest *event.Span) {
	cursor := frame.ChangesIn(span)
	if !cursor.Next() {
		return nil
	}
	changes := b.byID[table.Id]
	if changes == nil {
		changes = &TableChanges{Table: table}
		if event.Appends(table) {
			changes.Log = fold.NewLog(table)
		} else if !b.ordered {
			changes.Folded = fold.New(table)
		}
		b.byID[table.Id] = changes
		b.Tables = append(b.Tables, changes)
	}
	first, copied := cursor, changes.copied()
	for more := true; more; more = cursor.Next() {
		if cursor.Partial && changes.copied()-copied > batchSize {
			rest = &event.Span{From: cursor.Stamp, Until: span.Until}
			first = frame.ChangesIn(event.Span{From: span.From, Until: cursor.Stamp})
			first.Next()
			break
		}
		if changes.Folded != nil {
			changes.Folded.Add(&cursor.Change)
		} else if changes.Log != nil {
			changes.Log.Add(&cursor.Change)
		}
		b.changes++
		b.latest = max(b.latest, cursor.Commit)
	}
	changes.cursors, b.Encoding = append(changes.cursors, first), frame.Encoding
	b.size += len(frame.Rows) + frame.Count*changeOverhead + changes.copied() - copied
	return rest
}

func (c *TableChanges) copied() int {
	switch {
	case c.Folded != nil:
		return c.Folded.Copied
	case c.Log != nil:
		return c.Log.Copied()
	}
	return 0
}

func (b *Batch) empty() bool { return len(b.Tables) == 0 && len(b.Alterations) == 0 }

// InOrder yields the changes to some of a batch's tables as the source made them.
// Each is valid until the next.
func InOrder(tables []*TableChanges) iter.Seq2[*event.Table, *event.Change] {
	return func(yield func(*event.Table, *event.Change) bool) {
		waiting := make(byNextChange, len(tables))
		for i, changes := range tables {
			waiting[i] = &TableChanges{Table: changes.Table, cursors: slices.Clone(changes.cursors)}
		}
		heap.Init(&waiting)
		for len(waiting) > 0 {
			first := waiting[0]
			if !yield(first.Table, &first.cursors[0].Change) {
				return
			}
			if !first.cursors[0].Next() {
				first.cursors = first.cursors[1:]
			}
			if len(first.cursors) == 0 {
				heap.Pop(&waiting)
			} else {
				heap.Fix(&waiting, 0)
			}
		}
	}
}

// byNextChange is a heap of tables, with the one whose next change is oldest on top.
type byNextChange []*TableChanges

func (h byNextChange) Len() int      { return len(h) }
func (h byNextChange) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h byNextChange) Less(i, j int) bool {
	return h[i].cursors[0].Before(h[j].cursors[0].Stamp)
}
func (h *byNextChange) Push(any) { panic("tables only ever leave the heap") }
func (h *byNextChange) Pop() any {
	*h = (*h)[:len(*h)-1]
	return nil
}
