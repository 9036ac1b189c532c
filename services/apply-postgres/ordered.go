package applypostgres

import (
	"context"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// replayer writes changes in source order, through pipelined prepared statements.
type replayer struct {
	setSender
	params [][]byte
	// run holds inserts or deletes that followed one another in one table and transaction. They share a statement,
	// as they may have in the source, where a foreign key is checked only at its end.
	run       []fold.Row
	runTable  *targetTable
	runAction action
	// truncated holds tables whose truncates followed one another, and whose triggers are to see them.
	truncated []*targetTable
}

func (w *writer) writeOrdered(ctx context.Context, batch *apply.Batch) error {
	r := replayer{setSender: setSender{pipeline: w.startPipeline(ctx), encoding: batch.Encoding}}
	var replayed []*apply.TableChanges
	for _, changes := range batch.Tables {
		switch t := w.tables[changes.Table]; {
		case changes.Log != nil:
			r.sendLog(t, changes.Log.Entries)
		case t.KeyUnenforced && event.Lenient(t.Table):
			// Rows that share a key for a moment would overwrite one another.
			folded := fold.New(t.Table)
			for _, change := range apply.InOrder([]*apply.TableChanges{changes}) {
				folded.Add(change)
			}
			r.sendFolded(t, folded)
		default:
			replayed = append(replayed, changes)
		}
	}
	for table, change := range apply.InOrder(replayed) {
		r.replay(w.tables[table], change)
	}
	r.endRun()
	r.endTruncates()
	return r.finish()
}

func (r *replayer) replay(t *targetTable, change *event.Change) {
	what, lenient := insertRows, event.Lenient(t.Table)
	if change.Operation == event.Delete {
		what = deleteRows
	}
	joinsRun := !lenient && (change.Operation == event.Insert || change.Operation == event.Delete)
	if len(r.run) > 0 && (!joinsRun || t != r.runTable || what != r.runAction || change.Commit != r.run[0].Commit) {
		r.endRun()
	}
	if change.Operation == event.Truncate && (t.reactive && r.w.triggers == triggersFire || t.policied) && !event.Retains(t.Table) {
		if !slices.Contains(r.truncated, t) {
			r.truncated = append(r.truncated, t)
		}
		return
	}
	r.endTruncates()
	switch {
	case joinsRun:
		r.run, r.runTable, r.runAction = append(r.run, fold.Row{Before: change.Old, After: change.New, Stamp: change.Stamp}), t, what
	case lenient || change.Operation == event.Truncate:
		one := fold.New(t.Table)
		one.Add(change)
		r.sendFolded(t, one)
	case len(t.Key) == 0 && len(t.frozen) == 0:
		r.withFreePlanner(true, func() { r.sendOne(t, rekeyRows, change.Old, change.New, false) })
	case len(t.Key) == 0:
		r.withFreePlanner(true, func() { r.sendOne(t, deleteRows, change.Old, nil, false) })
		r.sendOne(t, insertRows, nil, change.New, false)
	default:
		r.sendOne(t, t.updateAction(change.Old != nil, false), change.Identity(), change.New, change.Partial)
	}
}

func (r *replayer) sendOne(t *targetTable, what action, before, after event.Row, partial bool) {
	v := variant{action: what, encoding: r.encoding, partial: partial}
	r.params = r.params[:0]
	for _, value := range r.row.of(t, v, before, after) {
		r.params = append(r.params, value.Data)
	}
	r.send(t.statement(v), r.params, t.expect(1))
}

func (r *replayer) endRun() {
	if len(r.run) == 0 {
		return
	}
	t := r.runTable
	r.withFreePlanner(len(t.Key) == 0 && r.runAction == deleteRows, func() {
		if len(r.run) == 1 {
			r.sendOne(t, r.runAction, r.run[0].Before, r.run[0].After, false)
			return
		}
		v := variant{action: r.runAction, encoding: r.encoding, set: true}
		r.sendSet(t, v, len(r.run), false, func(i int) []event.Value { return r.row.of(t, v, r.run[i].Before, r.run[i].After) })
	})
	r.run = r.run[:0]
}

// endTruncates uses TRUNCATE, which fails where a DELETE would cascade to a table that is not replicated,
// and reaches the rows that a policy would hide from it.
func (r *replayer) endTruncates() {
	if len(r.truncated) == 0 {
		return
	}
	names := make([]string, len(r.truncated))
	for i, t := range r.truncated {
		names[i] = t.only
	}
	r.sendText("SET CONSTRAINTS ALL IMMEDIATE")
	r.sendOnce(r.truncated[0].Table, "TRUNCATE "+strings.Join(names, ", "))
	r.sendText("SET CONSTRAINTS ALL DEFERRED")
	r.truncated = nil
}
