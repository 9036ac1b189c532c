package applypostgres

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

const (
	// copyThreshold is the number of new rows from which COPY is worth its round trips.
	copyThreshold = 1000
	// A set is sent in slices of at most so many rows and bytes, which stay in the processor's cache.
	sliceRows  = 2048
	sliceBytes = 512 << 10
)

// sortedRow is a folded row with the start of its key, by which rows are put in about the index's order.
type sortedRow struct {
	prefix uint64
	*fold.Row
}

// rowSets are a table's folded rows by what has to be done with them, in the order in which it is safe.
type rowSets struct {
	deleted, updated, replaced, inserted []sortedRow
}

// writeCollapsed writes each table's net changes as sets: in one round trip, and one COPY for each large insert.
func (w *writer) writeCollapsed(ctx context.Context, batch *apply.Batch) error {
	p := w.startPipeline(ctx)
	sender := setSender{pipeline: p, encoding: batch.Encoding}
	copies := make(map[*event.Table][]sortedRow)
	for _, changes := range batch.Tables {
		t := w.tables[changes.Table]
		if changes.Folded.Truncated {
			p.truncate(t)
		}
		sets := t.classify(changes.Folded, batch.Encoding)
		p.withFreePlanner(len(t.Key) == 0 && len(sets.deleted) > 0, func() { sender.send(t, deleteRows, sets.deleted) })
		sender.send(t, t.updateAction(false, true), sets.updated)
		sender.send(t, replaceRows, sets.replaced)
		if len(sets.inserted) < copyThreshold {
			sender.send(t, insertRows, sets.inserted)
		} else {
			copies[t.Table] = sets.inserted
		}
	}
	if err := p.finish(); err != nil {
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

func (t *targetTable) classify(folded *fold.Set, encoding event.Encoding) rowSets {
	var sets rowSets
	var values []event.Value
	keyed, replacesAll := len(t.Key) > 0, t.updateAction(false, true) == replaceRows
	add := func(set *[]sortedRow, row *fold.Row, by event.Row) {
		var prefix uint64
		if keyed {
			values = by.FirstValues(values, int(t.Key[0])+1)
			prefix = keyPrefix(values[t.Key[0]].Data, encoding, t.Columns[t.Key[0]].ValueTypeOid)
		}
		*set = append(*set, sortedRow{prefix, row})
	}
	for row := range folded.Rows() {
		switch {
		case !keyed || row.Before == nil || row.After == nil:
			if row.Before != nil {
				add(&sets.deleted, row, row.Before)
			}
			if row.After != nil {
				add(&sets.inserted, row, row.After)
			}
		case row.Moved || replacesAll:
			add(&sets.replaced, row, row.Before)
		default:
			add(&sets.updated, row, row.Before)
		}
	}
	for _, set := range [][]sortedRow{sets.deleted, sets.updated, sets.replaced, sets.inserted} {
		slices.SortFunc(set, func(a, b sortedRow) int { return cmp.Compare(a.prefix, b.prefix) })
	}
	return sets
}

// keyPrefix orders keys well enough for neighbours in the index to be written together. Nothing depends on more.
func keyPrefix(key []byte, encoding event.Encoding, valueType uint32) uint64 {
	var prefix [8]byte
	if encoding == event.Text && (valueType == pgtype.Int4OID || valueType == pgtype.Int8OID) {
		var number uint64
		for _, digit := range key {
			number = number*10 + uint64(digit-'0')
		}
		return number
	}
	copy(prefix[:], key)
	return binary.BigEndian.Uint64(prefix[:])
}

type setSender struct {
	*pipeline
	encoding event.Encoding
	row      rowParams
	arrays   arrayParams
}

func (s *setSender) send(t *targetTable, what action, rows []sortedRow) {
	if len(rows) == 0 {
		return
	}
	v := variant{action: what, encoding: s.encoding, set: true}
	v.partial = what != deleteRows && slices.ContainsFunc(rows, func(row sortedRow) bool { return row.Partial })
	// Rows that trade keys must be in one statement, and a keyless table is scanned once for each.
	divisible := what != replaceRows && (what == insertRows || len(t.Key) > 0)
	statement, identity := t.statement(v), t.identity()
	s.arrays.reset(statement)
	for i, row := range rows {
		s.arrays.add(s.row.of(v, identity, row.Before, row.After))
		if i == len(rows)-1 || divisible && (s.arrays.rows >= sliceRows || s.arrays.size >= sliceBytes) {
			s.pipeline.send(statement, s.arrays.finish(statement), expectation{t.Table, s.arrays.rows})
			s.arrays.reset(statement)
		}
	}
}

// truncate deletes, because TRUNCATE would show an empty table to readers with an older snapshot.
func (p *pipeline) truncate(t *targetTable) {
	p.withFreePlanner(true, func() { p.send(&statement{sql: "DELETE FROM " + t.only}, nil, expectation{t.Table, anyCount}) })
}

// withFreePlanner lifts the session's preference for index loops, if needed, from the statements that send queues.
func (p *pipeline) withFreePlanner(needed bool, send func()) {
	const sql = `SELECT set_config('plan_cache_mode', $2, true), set_config('enable_seqscan', $1, true), set_config('enable_hashjoin', $1, true)`
	if needed {
		p.sendText(sql, "on", "force_custom_plan")
		defer p.sendText(sql, "off", "force_generic_plan")
	}
	send()
}
