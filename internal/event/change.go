package event

import (
	"cmp"
	"math"

	"github.com/jackc/pglogrepl"
)

// LSN is a place in the source's WAL. As a position, it stands for all transactions that end at or before it,
// which are those whose commit record starts before it.
type LSN = pglogrepl.LSN

// Operation is what a change does.
type Operation byte

// The operations. Their values are the bytes that frames hold.
const (
	Insert   Operation = 'I'
	Update   Operation = 'U'
	Delete   Operation = 'D'
	Truncate Operation = 'T'

	// updateWithOld is how a frame spells an Update that has an old row.
	updateWithOld Operation = 'M'
)

// Stamp places a change in source order.
type Stamp struct {
	// Commit is where the transaction's commit record starts.
	Commit LSN
	// Ordinal is the change's place in its transaction.
	Ordinal uint64
	// Time is the commit time in microseconds since 1970.
	Time int64
}

// Compare orders stamps as the source did.
func (s Stamp) Compare(other Stamp) int {
	return cmp.Or(cmp.Compare(s.Commit, other.Commit), cmp.Compare(s.Ordinal, other.Ordinal))
}

// Before reports whether s comes before other.
func (s Stamp) Before(other Stamp) bool {
	return s.Commit < other.Commit || s.Commit == other.Commit && s.Ordinal < other.Ordinal
}

// Span is the changes from one stamp up to, but not including, another.
type Span struct{ From, Until Stamp }

// After returns the span of all the changes that a position does not include.
func After(position LSN) Span {
	return Span{From: Stamp{Commit: position}, Until: Stamp{Commit: math.MaxUint64}}
}

// Change is one row change, or a truncate.
type Change struct {
	Stamp
	Operation Operation
	// Partial says that New has Unchanged values. Key columns never are, and nor is any column of a keyless table.
	Partial bool
	// Old identifies the row of a Delete, and of an Update that may have changed the key. It has all the table's
	// columns, but only those of the key can be relied on (all of them, in a keyless table).
	Old Row
	// New is the row after an Insert or Update.
	New Row
}

// Identity returns the row whose key identifies what an Update or Delete acts on.
func (c *Change) Identity() Row {
	if c.Old != nil {
		return c.Old
	}
	return c.New
}
