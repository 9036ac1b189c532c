package applypostgres

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// sortedRow is a folded row with the start of its key.
type sortedRow struct {
	prefix uint64
	*fold.Row
}

// keyOrder sorts a keyed table's rows well enough for neighbours in the index to be written together.
// Nothing depends on more.
type keyOrder struct {
	table    *event.Table
	encoding event.Encoding
	values   []event.Value
	keys     []byte
}

func (o *keyOrder) sort(rows []sortedRow) {
	for i := range rows {
		var prefix [8]byte
		o.keys = o.appendKey(o.keys[:0], rows[i].Row)
		copy(prefix[:], o.keys)
		rows[i].prefix = binary.BigEndian.Uint64(prefix[:])
	}
	slices.SortFunc(rows, func(a, b sortedRow) int { return cmp.Compare(a.prefix, b.prefix) })
	for len(rows) > 0 {
		tied := 1
		for tied < len(rows) && rows[tied].prefix == rows[0].prefix {
			tied++
		}
		if tied > 1 {
			o.sortByWholeKey(rows[:tied])
		}
		rows = rows[tied:]
	}
}

func (o *keyOrder) sortByWholeKey(rows []sortedRow) {
	type keyed struct {
		start, end int
		row        *fold.Row
	}
	all := make([]keyed, len(rows))
	o.keys = o.keys[:0]
	for i, row := range rows {
		start := len(o.keys)
		o.keys = o.appendKey(o.keys, row.Row)
		all[i] = keyed{start, len(o.keys), row.Row}
	}
	slices.SortFunc(all, func(a, b keyed) int { return bytes.Compare(o.keys[a.start:a.end], o.keys[b.start:b.end]) })
	for i := range rows {
		rows[i].Row = all[i].row
	}
}

// appendKey appends the key by which the target will look the row up, as bytes that sort about as the values do.
func (o *keyOrder) appendKey(dst []byte, row *fold.Row) []byte {
	by := row.Before
	if by == nil {
		by = row.After
	}
	o.values = by.FirstValues(o.values, int(slices.Max(o.table.Key))+1)
	for _, column := range o.table.Key {
		value, valueType := o.values[column].Data, o.table.Columns[column].ValueTypeOid
		if o.encoding == event.Binary || valueType != pgtype.Int4OID && valueType != pgtype.Int8OID {
			dst = append(append(dst, value...), 0)
			continue
		}
		var number uint64
		for _, digit := range value {
			number = number*10 + uint64(digit-'0')
		}
		dst = binary.BigEndian.AppendUint64(dst, number)
	}
	return dst
}
