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
//
// For a lenient table (see event.Lenient) that does not append, every Row has an After:
//   - With a key, a Row says what is to be under the key of After, whether or not the target has that key. Before only
//     says where Unchanged values come from, and a Partial Row whose Before the target lacks is left out. Several
//     Rows may have equal keys; then one that is not Deleted wins, and otherwise the latest.
//   - Without a key, a Row removes one copy of Before that is not marked as deleted, if there is one, and adds After.
//   - A Deleted Row is marked, kept or removed, as the table's policy says.
type Row struct {
	// Before holds the key under which the target has the row now. It is nil for a new row.
	Before event.Row
	// After is the row's final state. It is nil for a deleted row, unless the table is lenient.
	After event.Row
	// Stamp is that of the last change to the row.
	event.Stamp
	// Partial says that After has Unchanged values, which the target's row supplies. Before is then set.
	Partial bool
	// Moved says that Before and After are both set and have different keys.
	Moved bool
	// Deleted says that the source no longer has the row under this key, and that After is its last state.
	Deleted bool

	// next is the following row, plus one, whose key has the same hash.
	next int32
}

// Set is the net effect of a series of changes to one table, all in one encoding.
type Set struct {
	// Truncated says that all of the target's rows count as deleted before the Rows are applied.
	// No Row then takes values from the target, unless it is Deleted.
	Truncated bool
	// Copied counts the bytes that filling in unchanged values has taken.
	Copied int

	table *event.Table
	// lenient keeps deleted rows, and tracked matches rows by all their values.
	lenient, tracked bool
	width            int // how many leading values hold the whole key
	rows             pagedRows
	// byKey finds the live rows among the first indexed, by the hash of their current key. Rows are indexed only
	// when an update or delete looks for one, so a run of inserts costs no hashing.
	byKey   map[uint64]int32
	indexed int
	seed    maphash.Seed

	values, others   []event.Value
	wanted, compared []byte
}

// New returns an empty set for a table.
func New(table *event.Table) *Set {
	s := &Set{
		table: table, seed: maphash.MakeSeed(),
		lenient: event.Lenient(table) && !event.Appends(table), tracked: len(table.Key) == 0 || table.KeyUnenforced,
	}
	if len(table.Key) > 0 {
		s.width = int(slices.Max(table.Key)) + 1
	}
	return s
}

// Len returns at least the number of Rows.
func (s *Set) Len() int { return s.rows.count }

// Rows yields every row that the changes affect, in order of first appearance.
func (s *Set) Rows() iter.Seq[*Row] {
	return func(yield func(*Row) bool) {
		for i := range s.rows.count {
			if row := s.rows.at(i); (row.Before != nil || row.After != nil) && !yield(row) {
				return
			}
		}
	}
}

// Add folds in the next change. The set keeps the change's rows, but not the change. An Insert must be whole.
func (s *Set) Add(change *event.Change) {
	switch change.Operation {
	case event.Insert:
		s.rows.add(Row{After: change.New, Stamp: change.Stamp})
	case event.Truncate:
		s.truncate(change.Stamp)
	default:
		s.modify(change)
	}
}

func (s *Set) truncate(stamp event.Stamp) {
	if !s.lenient || !event.Retains(s.table) {
		s.rows = pagedRows{}
	}
	for i := range s.rows.count {
		if row := s.rows.at(i); !row.Deleted {
			row.Deleted, row.Stamp = true, stamp
		}
	}
	s.Truncated, s.byKey, s.indexed = true, nil, s.rows.count
}

// modify folds in an update or delete, and returns its row.
func (s *Set) modify(change *event.Change) Row {
	if s.byKey == nil {
		s.byKey = make(map[uint64]int32)
	}
	for ; s.indexed < s.rows.count; s.indexed++ {
		s.link(s.indexed, s.hash(s.rows.at(s.indexed).After))
	}

	hash := s.hash(change.Identity())
	i, found := s.find(hash)
	if !found {
		i = s.rows.count
		s.rows.add(Row{Before: change.Identity()})
		s.indexed++
	}
	staysPut := change.Operation == event.Update && change.Old == nil
	if found && !staysPut {
		s.unlink(i, hash)
	}

	row := s.rows.at(i)
	row.Stamp = change.Stamp
	if s.lenient && (change.New == nil || !staysPut && len(s.table.Key) > 0 && !s.sameKey(change.Old, change.New)) {
		last := *row
		if last.Deleted = true; !found {
			last.After, last.Partial = s.identityOnly(change.Old, event.Unchanged)
		}
		if change.New == nil {
			*row = last
			return last
		}
		s.rows.add(last)
		s.indexed++
		row = s.rows.at(i)
	}
	if found && change.Partial {
		row.After, row.Partial = s.overlay(row.After, change.New)
	} else {
		row.After, row.Partial = change.New, change.Partial
	}

	switch {
	case row.After == nil:
		row.Moved = false
	case !staysPut:
		s.link(i, s.hash(row.After))
		row.Moved = row.Before != nil && !s.sameKey(row.Before, row.After)
	case !found:
		s.link(i, hash)
	}
	return *row
}

// identityOnly returns an old row with the values that the source did not send set to another kind.
func (s *Set) identityOnly(old event.Row, others event.Kind) (row event.Row, replaced bool) {
	s.values = old.Values(s.values)
	for i, column := range s.table.Columns {
		if !column.Identity {
			s.values[i], replaced = event.Value{Kind: others}, true
		}
	}
	return event.AppendRow(make([]byte, 0, len(old)), s.values...), replaced
}

// hash returns the hash of what identifies a row, and leaves that in s.wanted.
func (s *Set) hash(row event.Row) uint64 {
	s.wanted = s.appendIdentity(s.wanted[:0], row)
	return maphash.Bytes(s.seed, s.wanted)
}

func (s *Set) isWanted(row event.Row) bool {
	s.compared = s.appendIdentity(s.compared[:0], row)
	return bytes.Equal(s.compared, s.wanted)
}

func (s *Set) appendIdentity(dst []byte, row event.Row) []byte {
	if s.tracked {
		return append(dst, row...)
	}
	s.values = row.FirstValues(s.values, s.width)
	return event.AppendKey(dst, s.table, s.values)
}

func (s *Set) sameKey(a, b event.Row) bool {
	if len(s.table.Key) == 0 {
		return bytes.Equal(a, b)
	}
	s.values, s.others = a.FirstValues(s.values, s.width), b.FirstValues(s.others, s.width)
	return !slices.ContainsFunc(s.table.Key, func(k uint32) bool { return !bytes.Equal(s.values[k].Data, s.others[k].Data) })
}

func (s *Set) find(hash uint64) (int, bool) {
	for next := s.byKey[hash]; next != 0; next = s.rows.at(int(next - 1)).next {
		if s.isWanted(s.rows.at(int(next - 1)).After) {
			return int(next - 1), true
		}
	}
	return 0, false
}

func (s *Set) link(i int, hash uint64) {
	s.rows.at(i).next, s.byKey[hash] = s.byKey[hash], int32(i+1)
}

func (s *Set) unlink(i int, hash uint64) {
	at := s.byKey[hash]
	if at == int32(i+1) {
		s.byKey[hash] = s.rows.at(i).next
		return
	}
	for s.rows.at(int(at-1)).next != int32(i+1) {
		at = s.rows.at(int(at - 1)).next
	}
	s.rows.at(int(at - 1)).next = s.rows.at(i).next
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
	s.Copied += filled
	return event.AppendRow(make([]byte, 0, len(newer)+filled), s.values...), partial
}
