// Package fold reduces a table's changes to their net effect on each row.
//
// It follows each row through its key changes, so the result says where a row was and what it has become.
// Keys are compared as bytes. That is exact even for keys with a looser equality, such as citext or numeric,
// because the source sends the old key whenever its bytes change.
package fold

import (
	"bytes"
	"hash/maphash"
	"iter"
	"slices"

	"github.com/tailrace/tailrace/internal/event"
)

// Row is the net effect on one row.
//
// No two Rows of a keyed table have the same key in Before, nor in After, but one's After may have the key of
// another's Before: a writer must match all of them against the table as it was.
// In a keyless table, each Row with a Before removes one copy of exactly that row.
type Row struct {
	// Before holds the key under which the target has the row now. It is nil for a new row.
	Before event.Row
	// After is the row's final state. It is nil for a deleted row.
	After event.Row
	// Stamp is that of the last change to the row.
	event.Stamp
	// Partial says that After has Unchanged values, which the target's row supplies. Before is then set.
	Partial bool
	// Moved says that Before and After are both set and have different keys.
	Moved bool

	// next is the following row, plus one, whose key has the same hash.
	next int32
}

// Set is the net effect of a series of changes to one table, all in one encoding.
type Set struct {
	// Truncated says that the table must be emptied before the rows are applied.
	Truncated bool

	key   []uint32
	width int // how many leading values hold the whole key
	rows  []Row
	// byKey finds the live rows among rows[:indexed], by the hash of their current key. Rows are indexed only
	// when an update or delete looks for one, so a run of inserts costs no hashing.
	byKey   map[uint64]int32
	indexed int
	seed    maphash.Seed

	values, others   []event.Value
	wanted, compared []byte
}

// New returns an empty set for a table.
func New(table *event.Table) *Set {
	s := &Set{key: table.Key, seed: maphash.MakeSeed()}
	if len(s.key) > 0 {
		s.width = int(slices.Max(s.key)) + 1
	}
	return s
}

// Rows yields every row that the changes affect, in order of first appearance.
func (s *Set) Rows() iter.Seq[*Row] {
	return func(yield func(*Row) bool) {
		for i := range s.rows {
			if row := &s.rows[i]; (row.Before != nil || row.After != nil) && !yield(row) {
				return
			}
		}
	}
}

// Add folds in the next change. The set keeps the change's rows, but not the change.
func (s *Set) Add(change *event.Change) {
	switch change.Operation {
	case event.Insert:
		s.append(Row{After: change.New, Stamp: change.Stamp})
	case event.Truncate:
		s.Truncated, s.rows, s.byKey, s.indexed = true, nil, nil, 0
	default:
		s.modify(change)
	}
}

func (s *Set) append(row Row) {
	if len(s.rows) == cap(s.rows) {
		// Doubling copies far less than append's growth of a quarter.
		s.rows = slices.Grow(s.rows, max(4, len(s.rows)))
	}
	s.rows = append(s.rows, row)
}

func (s *Set) modify(change *event.Change) {
	if s.byKey == nil {
		s.byKey = make(map[uint64]int32)
	}
	for ; s.indexed < len(s.rows); s.indexed++ {
		s.link(s.indexed, s.hash(s.rows[s.indexed].After))
	}

	hash := s.hash(change.Identity())
	i, found := s.find(hash)
	if !found {
		i = len(s.rows)
		s.append(Row{Before: change.Identity()})
		s.indexed++
	}
	keepsKey := change.Operation == event.Update && change.Old == nil
	if found && !keepsKey {
		s.unlink(i, hash)
	}

	row := &s.rows[i]
	row.Stamp = change.Stamp
	if found && change.Partial {
		row.After, row.Partial = s.overlay(row.After, change.New)
	} else {
		row.After, row.Partial = change.New, change.Partial
	}

	switch {
	case row.After == nil:
		row.Moved = false
	case !keepsKey:
		s.link(i, s.hash(row.After))
		row.Moved = row.Before != nil && !s.hasWantedKey(row.Before)
	case !found:
		s.link(i, hash)
	}
}

// hash returns the hash of a row's key, and leaves the key in s.wanted.
func (s *Set) hash(row event.Row) uint64 {
	s.wanted = s.appendKey(s.wanted[:0], row)
	return maphash.Bytes(s.seed, s.wanted)
}

func (s *Set) hasWantedKey(row event.Row) bool {
	s.compared = s.appendKey(s.compared[:0], row)
	return bytes.Equal(s.compared, s.wanted)
}

func (s *Set) appendKey(dst []byte, row event.Row) []byte {
	if len(s.key) == 0 {
		return append(dst, row...)
	}
	s.values = row.FirstValues(s.values, s.width)
	for _, column := range s.key {
		dst = event.AppendValue(dst, s.values[column])
	}
	return dst
}

func (s *Set) find(hash uint64) (int, bool) {
	for next := s.byKey[hash]; next != 0; next = s.rows[next-1].next {
		if s.hasWantedKey(s.rows[next-1].After) {
			return int(next - 1), true
		}
	}
	return 0, false
}

func (s *Set) link(i int, hash uint64) {
	s.rows[i].next, s.byKey[hash] = s.byKey[hash], int32(i+1)
}

func (s *Set) unlink(i int, hash uint64) {
	at := s.byKey[hash]
	if at == int32(i+1) {
		s.byKey[hash] = s.rows[i].next
		return
	}
	for s.rows[at-1].next != int32(i+1) {
		at = s.rows[at-1].next
	}
	s.rows[at-1].next = s.rows[i].next
}

// overlay fills the Unchanged values of newer from older, and reports whether any remain.
func (s *Set) overlay(older, newer event.Row) (merged event.Row, partial bool) {
	s.values, s.others = newer.Values(s.values), older.Values(s.others)
	filled := 0
	for i, value := range s.values {
		if value.Kind != event.Unchanged {
			continue
		}
		s.values[i] = s.others[i]
		filled += len(s.others[i].Data)
		partial = partial || s.others[i].Kind == event.Unchanged
	}
	return event.AppendRow(make([]byte, 0, len(newer)+filled), s.values...), partial
}
