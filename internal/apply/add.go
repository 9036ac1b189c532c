package apply

import (
	"context"
	"time"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// add puts the changes of one segment that follow a position into batches, dealing with each obstacle in its place.
// If only is set, just its tables take changes, each from its stamp on.
func (b *batcher) add(ctx context.Context, frames []*event.Frame, from event.LSN, only map[uint32]event.Stamp) error {
	span := event.After(from)
	spanOf := func(frame *event.Frame) event.Span {
		start, listed := only[frame.TableId]
		if only != nil && !listed {
			return event.Span{}
		}
		return notBefore(span, start)
	}
	for {
		span.Until = event.After(from).Until
		next := b.tables.firstObstacle(frames, spanOf)
		if next != nil {
			span.Until = next.at
		}
		if err := b.addClear(ctx, frames, spanOf); err != nil || next == nil {
			return err
		}
		span = notBefore(span, next.at)

		var err error
		switch next.kind {
		case misfit:
			if err = b.reconcile(ctx); err == nil {
				b.tables.follow(next)
				err = b.carryOut(ctx)
			}
		case undecidedTruncate:
			if err = b.tables.pass(next); err != nil && only == nil {
				return b.haltBefore(ctx, next.at.Commit, err)
			}
		case unwantedTruncate:
			b.tables.holdTruncated(b.tables.entries[next.frame.TableId], true)
			span.From.Ordinal++
			err = b.carryOut(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// addClear adds changes among which there is no obstacle.
func (b *batcher) addClear(ctx context.Context, frames []*event.Frame, spanOf func(*event.Frame) event.Span) error {
	if b.full() || len(frames) > 0 && len(b.batch.Tables) > 0 && frames[0].Encoding != b.batch.Encoding {
		if err := b.hand(ctx, job{batch: b.batch}); err != nil {
			return err
		}
	}
	for _, frame := range frames {
		table, span := b.tables.route(frame, spanOf(frame))
		if table == nil || !fits(frame, table) {
			continue
		}
		add := b.addWhole
		if frame.Partial || table.GetPolicy().GetSparse() {
			add = b.addFetching
		}
		if err := add(ctx, table, frame, span); err != nil {
			return err
		}
	}
	return nil
}

func (b *batcher) addWhole(ctx context.Context, table *event.Table, frame *event.Frame, span event.Span) error {
	size := b.batch.size
	rest := b.batch.Add(table, frame, span)
	if b.batch.size > size {
		b.cadence.gather(b.batch.size-size, time.Now())
		b.latest, b.replays = max(b.latest, b.batch.latest), b.replays || b.Ordered || b.replayed.Load()[table.Id]
	}
	// Values that were filled in or fetched can make one segment larger than any batch should be.
	if rest == nil && b.batch.size < 2*batchSize {
		return nil
	}
	if err := b.hand(ctx, job{batch: b.batch}); err != nil || rest == nil {
		return err
	}
	return b.addWhole(ctx, table, frame, *rest)
}

// haltBefore commits the transactions that precede one that the target must not apply, and returns the reason.
func (b *batcher) haltBefore(ctx context.Context, transaction event.LSN, reason error) error {
	if b.latest >= transaction {
		return reason
	}
	// All that ended before the transaction's commit record began is in the batches.
	b.next.Position = max(b.next.Position, transaction)
	if err := b.commitNow(ctx); err != nil {
		return err
	}
	return reason
}

func (b *batcher) reconcile(ctx context.Context) error {
	c, err := b.catalog(ctx, b.tables)
	if err == nil {
		err = b.tables.reconcile(c)
	}
	if err != nil {
		return err
	}
	b.catalogs[0] = c.Hash
	return b.carryOut(ctx)
}

// carryOut passes on what the table set has decided.
func (b *batcher) carryOut(ctx context.Context) error {
	b.mayWant = true
	b.await(b.tables.awaited())
	b.report.Tell(func(report *pb.TargetReport) { showTables(report, b.tables) })
	for name, reason := range b.tables.reloads {
		b.log.Info("loading a table again", "table", name.String(), "reason", reason)
	}
	clear(b.tables.reloads)
	alterations := b.tables.alterations
	b.tables.alterations = nil

	// A batch's alterations are simultaneous, so a table's second one starts another batch.
	altered := make(map[*event.Table]bool)
	for _, alteration := range alterations {
		if len(altered) == 0 && !b.batch.empty() || altered[alteration.From] {
			if err := b.hand(ctx, job{batch: b.batch}); err != nil {
				return err
			}
			clear(altered)
		}
		b.batch.Alterations, b.news = append(b.batch.Alterations, alteration), true
		b.cadence.gather(1, time.Now())
		if altered[alteration.From] = alteration.From != nil; alteration.To != nil {
			altered[alteration.To] = true
		}
		if alteration.From != nil && alteration.To != nil {
			b.warnOfWithheld(schema.Compare(alteration.From, alteration.To))
		}
	}
	return nil
}

func (b *batcher) warnOfWithheld(diff *schema.Diff) {
	for _, column := range diff.Withheld {
		b.log.Warn("a column is now excluded, but the target keeps the values that it has; to purge them, run there: "+b.DropColumnSQL(diff.To, column.Name),
			"table", event.NameOf(diff.To).String(), "column", column.Name)
	}
}
