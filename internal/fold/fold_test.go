package fold_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// Pass -rapid.seed to explore other cases.
func init() { _ = flag.Set("rapid.seed", "1") }

// row is a row of the model. In the keyed table, columns 2 and 0 are the key, and 1 and 3 may be TOASTed.
type row [4]string

const null, unchanged = "NULL", "UNCHANGED"

func (r row) key() row { return row{r[0], null, r[2], null} }

func (r row) encode() event.Row {
	values := make([]event.Value, len(r))
	for i, text := range r {
		if values[i].Kind = map[string]event.Kind{null: event.Null, unchanged: event.Unchanged}[text]; values[i].Kind == event.Present {
			values[i].Data = []byte(text)
		}
	}
	return event.AppendRow(nil, values...)
}

func decode(encoded event.Row) (r row) {
	for i, value := range encoded.Values(nil) {
		r[i] = map[event.Kind]string{event.Present: string(value.Data), event.Null: null, event.Unchanged: unchanged}[value.Kind]
	}
	return r
}

// model is a source table that makes random changes to itself.
type model struct {
	keyed bool
	rows  []row
}

func (m *model) identity(r row) row {
	if m.keyed {
		return r.key()
	}
	return r
}

func (m *model) find(rows []row, r row) int {
	return slices.IndexFunc(rows, func(other row) bool { return m.identity(other) == m.identity(r) })
}

// change returns nil for a change that the key forbids. There are so few keys that rows often trade them.
func (m *model) change(t *rapid.T) *event.Change {
	// Keys such as ("a", "") and ("", "a") differ only in where their columns end.
	keys, values := rapid.SampledFrom([]string{"", "a", "aa"}), rapid.SampledFrom([]string{"", "x", "y", null})
	if !m.keyed {
		keys, values = rapid.Just("a"), rapid.SampledFrom([]string{"", null})
	}
	next := row{keys.Draw(t, "key"), values.Draw(t, "value"), keys.Draw(t, "key"), values.Draw(t, "value")}
	op := event.Operation(rapid.SampledFrom([]byte("UIUUDUIUUUIDUUIUUDIT")).Draw(t, "operation"))
	switch {
	case op == event.Truncate:
		m.rows = nil
		return &event.Change{Operation: op}
	case op == event.Insert || len(m.rows) == 0:
		if m.keyed && m.find(m.rows, next) >= 0 {
			return nil
		}
		m.rows = append(m.rows, next)
		return &event.Change{Operation: event.Insert, New: next.encode()}
	}
	i := rapid.IntRange(0, len(m.rows)-1).Draw(t, "row")
	old := m.rows[i]
	change := &event.Change{Operation: op, Old: m.identity(old).encode()}
	if op == event.Delete {
		m.rows = slices.Delete(m.rows, i, i+1)
		return change
	}
	if m.keyed && m.find(m.rows, next) >= 0 {
		next[0], next[2] = old[0], old[2]
		if rapid.Bool().Draw(t, "omit the old key") {
			change.Old = nil
		}
	}
	sent := next
	for _, column := range []int{1, 3} {
		if m.keyed && rapid.Bool().Draw(t, "unchanged") {
			next[column], sent[column], change.Partial = old[column], unchanged, true
		}
	}
	m.rows[i], change.New = next, sent.encode()
	return change
}

// write does to target what the contract of fold.Row asks of a writer.
func (m *model) write(t *rapid.T, target []row, set *fold.Set) []row {
	if set.Truncated {
		target = nil
	}
	var written []row
	for folded := range set.Rows() {
		var before row
		if folded.Before != nil {
			i := m.find(target, decode(folded.Before))
			if i < 0 {
				t.Fatalf("the target has no row %q", decode(folded.Before))
			}
			before = target[i]
			target = slices.Delete(target, i, i+1)
		}
		if folded.After == nil {
			continue
		}
		after := decode(folded.After)
		moved := folded.Before != nil && m.identity(before) != m.identity(after)
		if folded.Moved != moved || folded.Partial != slices.Contains(after[:], unchanged) || folded.Partial && folded.Before == nil {
			t.Fatalf("%q became %q with Moved %v and Partial %v", before, after, folded.Moved, folded.Partial)
		}
		for i := range after {
			if after[i] == unchanged {
				after[i] = before[i]
			}
		}
		written = append(written, after)
	}
	return append(target, written...)
}

func sorted(rows []row) string {
	lines := make([]string, len(rows))
	for i, r := range rows {
		lines[i] = fmt.Sprintf("%q", r)
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestFoldedBatchesKeepATargetEqualToItsSource(t *testing.T) {
	for name, key := range map[string][]uint32{"keyed": {2, 0}, "keyless": nil} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			source := &model{keyed: key != nil}
			var target []row
			for range 6 {
				set := fold.New(&event.Table{Key: key})
				for range rapid.IntRange(1, 40).Draw(t, "changes") {
					if change := source.change(t); change != nil {
						set.Add(change)
					}
				}
				if target = source.write(t, target, set); sorted(target) != sorted(source.rows) {
					t.Fatalf("the target has\n%s\nand the source\n%s", sorted(target), sorted(source.rows))
				}
			}
		}))
	}
}

func TestSwappedKeysFoldToTwoMovesWithTheirLastStamps(t *testing.T) {
	set := fold.New(&event.Table{Key: []uint32{0}})
	for i, move := range [][2]string{{"a", "spare"}, {"b", "a"}, {"spare", "b"}} {
		set.Add(&event.Change{
			Stamp: event.Stamp{Ordinal: uint64(i)}, Operation: event.Update, Partial: true,
			Old: row{move[0]}.encode(), New: row{move[1], unchanged}.encode(),
		})
	}
	var got []string
	for r := range set.Rows() {
		got = append(got, fmt.Sprintf("%s>%s at %d", decode(r.Before)[0], decode(r.After)[0], r.Ordinal))
	}
	if want := []string{"a>b at 2", "b>a at 1"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
