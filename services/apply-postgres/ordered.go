package applypostgres

import (
	"context"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
)

// writeOrdered replays every change in source order, through pipelined prepared statements.
func (w *writer) writeOrdered(ctx context.Context, batch *apply.Batch) error {
	p := w.startPipeline(ctx)
	var row rowParams
	var params [][]byte
	for table, change := range batch.InOrder() {
		t := w.tables[table]
		send := func(what action) {
			v := variant{action: what, encoding: batch.Encoding, partial: change.Partial}
			params = params[:0]
			for _, value := range row.of(v, t.identity(), change.Identity(), change.New) {
				params = append(params, value.Data)
			}
			p.send(t.statement(v), params, expectation{table, 1})
		}
		switch {
		case change.Operation == event.Truncate:
			p.truncate(t)
		case change.Operation == event.Insert:
			send(insertRows)
		case len(t.Key) == 0:
			p.withFreePlanner(true, func() { send(deleteRows) })
			if change.Operation == event.Update {
				send(insertRows)
			}
		case change.Operation == event.Delete:
			send(deleteRows)
		default:
			send(t.updateAction(change.Old != nil, false))
		}
	}
	return p.finish()
}
