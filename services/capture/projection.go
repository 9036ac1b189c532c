package capture

import (
	"math"
	"slices"

	"github.com/tailrace/tailrace/internal/event"
)

const noneDropped = math.MaxInt32

// projection is what becomes of the rows of a table as pgoutput has described it.
type projection struct {
	ignored bool
	// kept lists the positions of the values that go on the bus, or is nil for all. Where it cannot be told which
	// are safe it is empty, which fits no table and so has this one loaded again.
	kept []int
}

// columnMask says which of a table's columns stay off the bus.
type columnMask struct {
	// listed are the numbers of the only columns that go if allows is set, and otherwise of those that do not.
	listed []int32
	allows bool
	// computed are the generated columns, which targets compute for themselves.
	computed []columnRow
	// sent are the columns that pgoutput sends at present, under sentLayout.
	sent       []sentColumn
	sentLayout uint64
	// firstDropped is the lowest number of a dropped column.
	firstDropped int32
}

type sentColumn struct {
	number  int32
	typeOID uint32
}

func (m *columnMask) withholds(number int32) bool {
	return slices.Contains(m.listed, number) != m.allows
}

// keep returns the positions that go on the bus. numbers are those of the relation's columns if they are known,
// and the mask must otherwise be newer than the relation.
//
// pgoutput names columns as they were called at the time, so names prove nothing. But it lists them by number,
// and below the first that has been dropped, a position has always meant the same column.
func (m *columnMask) keep(r relation, numbers []int32) []int {
	const unknown = -1
	if numbers == nil {
		numbers = slices.Repeat([]int32{unknown}, len(r.columns))
		for i, column := range m.sent[:min(len(m.sent), len(r.columns))] {
			if column.number >= m.firstDropped || column.typeOID != r.columns[i].Type && len(m.computed) > 0 {
				break
			}
			numbers[i] = column.number
		}
		if slices.Contains(numbers, unknown) && slices.ContainsFunc(m.listed, func(n int32) bool { return !slices.Contains(numbers, n) }) {
			return []int{}
		}
	}
	kept := []int{}
	for i, number := range numbers {
		// A wrong guess at a generated column only makes a frame that fits no table.
		computed := slices.ContainsFunc(m.computed, func(c columnRow) bool {
			return int32(c.Number) == number || number == unknown && c.Name == r.columns[i].Name
		})
		if !computed && !m.withholds(number) {
			kept = append(kept, i)
		}
	}
	if len(kept) == len(numbers) {
		return nil
	}
	return kept
}

// project reads the catalog again if it needs to, since a column that must not be seen may just have been renamed.
func (s *session) project(r relation) (projection, error) {
	table := s.catalog.Load().byID[r.id]
	// Our own publication holds only what is wanted. Another may hold anything.
	if !s.settings.Source.ManagePublication && (table == nil && !s.settings.Streams(r.name.Schema, r.name.Table) || table != nil && table.Unpublished) {
		return projection{ignored: true}, nil
	}
	rule, _ := ruleFor(s.settings, r.name.Schema, r.name.Table, s.source.memory.rule(r.id))
	private := listsColumns(rule) || table != nil && len(table.mask.listed) > 0
	// Another's publication may send a table before the catalog has shown whose column list it inherits.
	unseen := table == nil && !s.settings.Source.ManagePublication && s.settings.HasColumnLists()
	if !private && !unseen && (table == nil || len(table.mask.computed) == 0) {
		return projection{}, nil
	}

	layout := event.Layout(r.fullIdentity, r.columns)
	if table == nil || table.mask.sentLayout != layout || listsColumns(rule) && len(table.mask.listed) == 0 {
		c, err := s.refreshCatalog()
		if err != nil {
			return projection{}, err
		}
		if table = c.byID[r.id]; table == nil {
			return projection{kept: s.keepOfGone(r, layout, private || unseen && slices.Contains(c.unfit, r.id))}, nil
		}
	}
	numbers := s.source.memory.numbers(r.id, layout)
	if layout == table.mask.sentLayout {
		numbers = make([]int32, len(table.mask.sent))
		for i, column := range table.mask.sent {
			numbers[i] = column.number
		}
	}
	return projection{kept: table.mask.keep(r, numbers)}, nil
}

// keepOfGone decides for a table that the catalog no longer offers.
func (s *session) keepOfGone(r relation, layout uint64, private bool) []int {
	remembered, numbers := s.source.memory.rule(r.id), s.source.memory.numbers(r.id, layout)
	if !private {
		return nil
	}
	if numbers == nil {
		return []int{}
	}
	rule, _ := ruleFor(s.settings, r.name.Schema, r.name.Table, remembered)
	if len(rule.Columns) > 0 && len(rule.ExcludeColumns) > 0 {
		return []int{}
	}
	mask := columnMask{allows: len(rule.Columns) > 0}
	for _, name := range slices.Concat(rule.Columns, rule.ExcludeColumns) {
		before := len(mask.listed)
		for _, column := range remembered.Columns {
			if column.Name == name && (!mask.allows || len(mask.listed) == before) {
				mask.listed = append(mask.listed, column.Number)
			}
		}
		if len(mask.listed) == before {
			return []int{}
		}
	}
	if len(mask.listed) == 0 {
		return []int{}
	}
	return mask.keep(r, numbers)
}

// projector cuts rows down, into buffers that it reuses.
type projector struct {
	old, new []byte
	values   []event.Value
}

func (p *projector) apply(change *event.Change, kept []int) {
	cut := func(dst []byte, row event.Row) []byte {
		p.values, dst = row.Values(p.values), event.AppendCount(dst[:0], len(kept))
		for _, position := range kept {
			dst = event.AppendValue(dst, p.values[position])
		}
		return dst
	}
	if change.Old != nil {
		p.old = cut(p.old, change.Old)
		change.Old = p.old
	}
	if change.New != nil {
		p.new = cut(p.new, change.New)
		change.New = p.new
	}
}

// lacksAny reports whether a row has an unchanged value at one of some positions.
func (p *projector) lacksAny(row event.Row, positions []int) bool {
	p.values = row.Values(p.values)
	return slices.ContainsFunc(positions, func(i int) bool { return p.values[i].Kind == event.Unchanged })
}
