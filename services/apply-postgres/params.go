package applypostgres

import "github.com/tailrace/tailrace/internal/event"

// rowParams lays out a row's values as the parameters of a variant. It reuses its storage from row to row.
type rowParams struct {
	values, old, new []event.Value
	unchanged        []byte
}

var null = event.Value{Kind: event.Null}

func boolValue(b bool) event.Value {
	if b {
		return event.Value{Data: boolBytes[1:]}
	}
	return event.Value{Data: boolBytes[:1]}
}

var boolBytes = []byte{0, 1}

// of returns the parameters for one row. before may be nil if after is whole.
func (r *rowParams) of(t *targetTable, v variant, before, after event.Row, extra ...event.Value) []event.Value {
	r.values = r.values[:0]
	if v.needsIdentity() {
		if before != nil {
			r.old = before.Values(r.old)
		}
		for _, column := range t.identity {
			if before == nil {
				r.values = append(r.values, null)
			} else {
				r.values = append(r.values, r.old[column])
			}
		}
	}
	if v.action == deleteRows {
		return r.values
	}
	if r.new = after.Values(r.new); v.partial {
		r.unchanged = append(r.unchanged[:0], make([]byte, len(r.new))...)
		mask := null
		for i, value := range r.new {
			if value.Kind == event.Unchanged {
				r.new[i], r.unchanged[i], mask = null, 1, event.Value{Data: r.unchanged}
			}
		}
		r.new = append(r.new, mask)
	}
	r.values = append(append(r.values, r.new...), extra...)
	return r.values
}
