package apply

import (
	"container/heap"
	"iter"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// changeOverhead approximates the memory that a change takes beyond its rows: its stamp and its folded entry.
const changeOverhead = 128

// Batch is a run of changes in one encoding. It may end inside a source transaction; a Commit never does.
type Batch struct {
	// Activate lists loaded tables whose shadow becomes the table's contents, before any change is applied.
	Activate []TableLoad
	Encoding event.Encoding
	// Tables has an entry for each table with at least one change.
	Tables []*TableChanges

	ordered bool
	byID    map[uint32]*TableChanges
	changes uint64
	size    int
}

// TableChanges is what a batch does to one table.
type TableChanges struct {
	Table *event.Table
	// Folded is the net effect. It is nil for a target that applies in source order.
	Folded *fold.Set

	cursors []event.Cursor
}

// NewBatch returns an empty batch. An ordered one does not fold.
func NewBatch(ordered bool) *Batch {
	return &Batch{ordered: ordered, byID: make(map[uint32]*TableChanges)}
}

// Add takes the changes of a frame that the position from does not include.
// The frame must fit the table, and have the encoding of those added before it.
func (b *Batch) Add(table *event.Table, frame *event.Frame, from event.LSN) {
	cursor := frame.Changes(from)
	if !cursor.Next() {
		return
	}
	changes := b.byID[table.Id]
	if changes == nil {
		changes = &TableChanges{Table: table}
		if !b.ordered {
			changes.Folded = fold.New(table)
		}
		b.byID[table.Id] = changes
		b.Tables = append(b.Tables, changes)
	}
	if b.ordered {
		changes.cursors = append(changes.cursors, cursor)
	}
	for more := true; more; more = cursor.Next() {
		if !b.ordered {
			changes.Folded.Add(&cursor.Change)
		}
		b.changes++
	}
	b.Encoding = frame.Encoding
	b.size += len(frame.Rows) + frame.Count*changeOverhead
}

func (b *Batch) empty() bool { return len(b.Tables) == 0 && len(b.Activate) == 0 }

// InOrder yields the changes of an ordered batch as the source made them. It can be used once,
// and each change is valid until the next.
func (b *Batch) InOrder() iter.Seq2[*event.Table, *event.Change] {
	return func(yield func(*event.Table, *event.Change) bool) {
		waiting := append(byNextChange(nil), b.Tables...)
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
	return h[i].cursors[0].Compare(h[j].cursors[0].Stamp) < 0
}
func (h *byNextChange) Push(any) { panic("tables only ever leave the heap") }
func (h *byNextChange) Pop() any {
	*h = (*h)[:len(*h)-1]
	return nil
}
