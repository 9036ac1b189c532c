package apply

import (
	"context"
	"maps"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// manageLoads moves a finished load into the stream once that is possible, and starts the next if one is needed.
func (b *batcher) manageLoads(ctx context.Context) error {
	if b.finished != nil && !b.open && b.next.Position >= b.finished.at {
		if err := b.activate(ctx); err != nil {
			return err
		}
	}
	if b.spool != nil || len(b.tables.wanted) == 0 {
		return nil
	}
	// Spooling starts before the snapshot is taken, so it holds every change that the snapshot lacks.
	var err error
	if b.spool, err = newSpool(b.SpoolDir); err != nil {
		return err
	}
	wanted, stored := b.tables.wantedTables(), maps.Clone(b.tables.stored)
	b.spooled = make(map[uint32]bool, len(wanted))
	for _, table := range wanted {
		b.spooled[table.Id] = true
	}
	b.group.Go(func() error {
		result, err := b.reload(ctx, wanted, stored)
		if err != nil {
			return err
		}
		return send(ctx, b.loads, result)
	})
	return nil
}

// activate swaps the loaded tables in and brings them level with the rest, all within one commit.
func (b *batcher) activate(ctx context.Context) error {
	result := b.finished
	b.finished = nil
	if err := b.hand(ctx, job{batch: b.batch}); err != nil {
		return err
	}
	b.batch.Activate = result.tables
	for _, load := range result.tables {
		b.tables.activate(load.Table, result.at)
	}
	if b.spool != nil {
		if err := b.spool.drain(func(frames []*event.Frame, from event.LSN) error { return b.add(ctx, frames, from) }); err != nil {
			return err
		}
		b.dropSpool()
	}
	b.next.loadedRows += result.rows
	// The source may have changed a table since the snapshot.
	if err := b.reconcile(ctx); err != nil {
		return err
	}
	// The next load replaces shadows, so it must not start before the writer is done with these.
	b.cadence.eager = true
	if err := b.hand(ctx, job{batch: b.batch, commit: b.pendingCommit(0)}); err != nil {
		return err
	}
	return b.hand(ctx, job{batch: b.batch})
}

func (b *batcher) dropSpool() {
	if b.spool != nil {
		b.spool.close()
		b.spool, b.spooled = nil, nil
	}
}

func (b *batcher) reconcile(ctx context.Context) error {
	catalog, summary, err := b.catalog(ctx)
	if err != nil {
		return err
	}
	b.catalogs[0] = summary.GetHash()
	b.tables.reconcile(catalog)
	b.showWanted()
	return nil
}

func (b *batcher) showWanted() {
	b.report.Tell(func(report *pb.TargetReport) { showWanted(report, b.tables) })
}
