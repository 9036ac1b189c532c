package applypostgres

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	// copyThreshold is the number of new rows from which COPY is worth its round trips.
	copyThreshold = 1000
	// A set is sent in slices of at most so many rows and bytes, which stay in the processor's cache.
	sliceRows  = 2048
	sliceBytes = 512 << 10
)

// rowSets are a table's folded rows by what has to be done with them, in the order in which it is safe.
type rowSets struct {
	deleted, updated, replaced, inserted []sortedRow
}

// writeCollapsed writes each table's net changes as sets: in one round trip, and one COPY for each large insert.
func (w *writer) writeCollapsed(ctx context.Context, batch *apply.Batch) error {
	// Updating in place is far cheaper than replacing, and fails only if rows do hand over a unique value.
	hopeful := !w.handedOver && slices.ContainsFunc(batch.Tables, func(c *apply.TableChanges) bool { return w.tables[c.Table].contested != "" })
	copies, err := w.sendSets(ctx, batch, hopeful)
	if hopeful && postgres.HasCode(err, codeUnique, codeExclusion) {
		w.handedOver, w.statements = true, nil
		if err := w.exec(ctx, "ROLLBACK TO hopeful", "RELEASE hopeful"); err != nil {
			return postgres.Classify(err)
		}
		copies, err = w.sendSets(ctx, batch, false)
	}
	if err != nil {
		return err
	}
	for table, rows := range copies {
		encoder := copyEncoder{encoding: batch.Encoding}
		err := copyIn(ctx, w.conn.PgConn(), quotedName(table), table, batch.Encoding, func(dst []byte) ([]byte, bool) {
			for ; len(rows) > 0 && len(dst) < copyChunk; rows = rows[1:] {
				dst = encoder.appendRow(dst, rows[0].After)
			}
			return dst, len(rows) > 0
		})
		if err != nil {
			return writeError(table, err)
		}
	}
	return nil
}

// sendSets writes all but the large inserts, which it returns.
func (w *writer) sendSets(ctx context.Context, batch *apply.Batch, hopeful bool) (map[*event.Table][]sortedRow, error) {
	s := setSender{pipeline: w.startPipeline(ctx), encoding: batch.Encoding, copies: make(map[*event.Table][]sortedRow)}
	if hopeful {
		s.sendText("SAVEPOINT hopeful")
	}
	for _, changes := range batch.Tables {
		if t := w.tables[changes.Table]; changes.Log != nil {
			s.sendLog(t, changes.Log.Entries)
		} else {
			s.sendFolded(t, changes.Folded)
		}
	}
	if hopeful {
		s.sendText("RELEASE hopeful")
	}
	return s.copies, s.finish()
}

type setSender struct {
	*pipeline
	encoding event.Encoding
	// copies takes the large inserts, unless it is nil.
	copies map[*event.Table][]sortedRow
	row    rowParams
	arrays postgres.Arrays
}

func (s *setSender) sendFolded(t *targetTable, folded *fold.Set) {
	if folded.Truncated {
		s.truncate(t)
	}
	if len(t.Key) > 0 && event.Lenient(t.Table) {
		s.sendUpserts(t, slices.Collect(folded.Rows()))
		return
	}
	sets := t.classify(folded, s.encoding, s.w.handedOver)
	s.withFreePlanner(len(t.Key) == 0 && len(sets.deleted) > 0, func() { s.sendRows(t, deleteRows, sets.deleted) })
	s.sendRows(t, t.updateAction(false, true), sets.updated)
	s.sendRows(t, replaceRows, sets.replaced)
	if len(sets.inserted) < copyThreshold || s.copies == nil || event.MarksDeletes(t.Table) {
		s.sendRows(t, insertRows, sets.inserted)
	} else {
		s.copies[t.Table] = sets.inserted
	}
}

func (t *targetTable) classify(folded *fold.Set, encoding event.Encoding, handsOver bool) rowSets {
	var sets rowSets
	order := keyOrder{table: t.Table, encoding: encoding}
	keyed, retains := len(t.Key) > 0, event.Retains(t.Table)
	replacesAll := t.updateAction(false, true) == replaceRows || handsOver && t.contested != ""
	add := func(set *[]sortedRow, row *fold.Row) {
		if len(*set) == sliceRows {
			*set = slices.Grow(*set, folded.Len())
		}
		*set = append(*set, sortedRow{Row: row})
	}
	for row := range folded.Rows() {
		switch {
		case !keyed || row.Before == nil || row.After == nil:
			if row.Before != nil {
				add(&sets.deleted, row)
			}
			if row.After != nil && (!row.Deleted || retains) {
				add(&sets.inserted, row)
			}
		case row.Moved || replacesAll:
			add(&sets.replaced, row)
		default:
			add(&sets.updated, row)
		}
	}
	for _, set := range [][]sortedRow{sets.deleted, sets.updated, sets.replaced, sets.inserted} {
		if keyed {
			order.sort(set)
		}
	}
	return sets
}

func (s *setSender) sendRows(t *targetTable, what action, rows []sortedRow) {
	v := variant{action: what, encoding: s.encoding, set: true}
	v.partial = what != deleteRows && slices.ContainsFunc(rows, func(row sortedRow) bool { return row.Partial })
	// Rows that trade keys must be in one statement, and a keyless table is scanned once for each.
	divisible := what != replaceRows && (what == insertRows || len(t.Key) > 0)
	marks := what == insertRows && event.MarksDeletes(t.Table)
	s.sendSet(t, v, len(rows), divisible, func(i int) []event.Value {
		if marks {
			return s.row.of(t, v, nil, rows[i].After, boolValue(rows[i].Deleted))
		}
		return s.row.of(t, v, rows[i].Before, rows[i].After)
	})
}

func (s *setSender) sendUpserts(t *targetTable, rows []*fold.Row) {
	v := variant{action: upsertRows, encoding: s.encoding, set: true}
	v.partial = slices.ContainsFunc(rows, func(row *fold.Row) bool { return row.Partial })
	// Only live rows are sure to have different keys, and to need no values that an earlier slice has overwritten.
	divisible := !slices.ContainsFunc(rows, func(row *fold.Row) bool { return row.Deleted })
	if !divisible {
		slices.SortFunc(rows, func(a, b *fold.Row) int { return b.Compare(a.Stamp) })
	}
	var age [4]byte
	s.sendSet(t, v, len(rows), divisible, func(i int) []event.Value {
		binary.BigEndian.PutUint32(age[:], uint32(i))
		var base event.Row
		if rows[i].Partial {
			base = rows[i].Before
		}
		return s.row.of(t, v, base, rows[i].After, boolValue(rows[i].Deleted), event.Value{Data: age[:]})
	})
}

// sendSet sends a statement for so many rows, in slices if it is divisible.
func (s *setSender) sendSet(t *targetTable, v variant, rows int, divisible bool, params func(row int) []event.Value) {
	if rows == 0 {
		return
	}
	statement := t.statement(v)
	s.arrays.Reset(statement.elementTypes)
	for i := range rows {
		s.arrays.Add(params(i))
		if i == rows-1 || divisible && (s.arrays.Rows >= sliceRows || s.arrays.Size >= sliceBytes) {
			s.send(statement, s.arrays.Parameters(), t.expect(s.arrays.Rows))
			s.arrays.Reset(statement.elementTypes)
		}
	}
}

// truncate deletes, because TRUNCATE would show an empty table to readers with an older snapshot.
func (p *pipeline) truncate(t *targetTable) {
	if !event.SkipsDeletes(t.Table) {
		p.withFreePlanner(true, func() { p.sendOnce(t.Table, t.removeSQL(t.live())) })
	}
}
