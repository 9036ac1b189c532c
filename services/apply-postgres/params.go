package applypostgres

import (
	"encoding/binary"

	"github.com/tailrace/tailrace/internal/event"
)

// rowParams lays out a row's values as the parameters of a variant. It reuses its storage from row to row.
type rowParams struct {
	values, old, new []event.Value
	unchanged        []byte
}

func (r *rowParams) of(v variant, identity []uint32, before, after event.Row) []event.Value {
	r.values = r.values[:0]
	if v.action != insertRows {
		r.old = before.Values(r.old)
		for _, column := range identity {
			r.values = append(r.values, r.old[column])
		}
	}
	if v.action == deleteRows {
		return r.values
	}
	r.new, r.unchanged = after.Values(r.new), r.unchanged[:0]
	if !v.partial {
		r.values = append(r.values, r.new...)
		return r.values
	}
	for _, value := range r.new {
		flag := byte(0)
		if value.Kind == event.Unchanged {
			value.Kind, flag = event.Null, 1
		}
		r.values, r.unchanged = append(r.values, value), append(r.unchanged, flag)
	}
	r.values = append(r.values, event.Value{Data: r.unchanged})
	return r.values
}

// arrayParams builds one array in PostgreSQL's binary form for each parameter of a statement.
// An element is laid out as a value of a row is.
type arrayParams struct {
	arrays     [][]byte
	rows, size int
}

// arrayLengthAt is where an array's header has its length: after the dimension count, the NULL flag and the type.
const arrayLengthAt = 12

func (a *arrayParams) reset(s *statement) {
	a.rows, a.size = 0, 0
	for len(a.arrays) < len(s.types) {
		a.arrays = append(a.arrays, nil)
	}
	for i, element := range s.elementTypes {
		a.arrays[i] = a.arrays[i][:0]
		for _, field := range [...]uint32{1, 1, element, 0, 1} {
			a.arrays[i] = binary.BigEndian.AppendUint32(a.arrays[i], field)
		}
	}
}

func (a *arrayParams) add(values []event.Value) {
	for i, value := range values {
		a.arrays[i] = event.AppendValue(a.arrays[i], value)
		a.size += len(value.Data)
	}
	a.rows++
}

func (a *arrayParams) finish(s *statement) [][]byte {
	arrays := a.arrays[:len(s.types)]
	for _, array := range arrays {
		binary.BigEndian.PutUint32(array[arrayLengthAt:], uint32(a.rows))
	}
	return arrays
}
