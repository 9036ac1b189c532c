package apply

import (
	"context"
	"maps"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// manageLoads moves a finished load into the stream once that is possible, and starts the next if one is needed.
func (b *batcher) manageLoads(ctx context.Context) error {
	if b.finished != nil && !b.open && b.next.Position >= b.finished.snapshot.Commit {
		if err := b.activate(ctx); err != nil {
			return err
		}
	}
	if b.spool != nil || !b.mayWant {
		return nil
	}
	b.mayWant = false
	loads := b.tables.loads()
	if len(loads) == 0 && len(b.shadows) == 0 {
		return nil
	}
	// Spooling starts before the snapshot is taken, so it holds every change that the snapshot lacks.
	var err error
	if b.spool, err = newSpool(b.SpoolDir); err != nil {
		return err
	}
	b.spooled = make(map[uint32]bool, len(loads))
	for _, load := range loads {
		e := b.tables.entries[load.Table.Id]
		b.spooled[load.Table.Id], e.stepped = true, false
		// Without a key, changes that are applied again after the load would count twice.
		if len(load.Table.Key) == 0 && !event.Appends(load.Table) || b.superseding {
			b.tables.suspend(e)
		}
		b.streamsWhileLoading = b.streamsWhileLoading || e.live
	}
	b.report.Tell(func(report *pb.TargetReport) {
		if report.HoldLsn == 0 {
			report.HoldLsn = uint64(b.next.Position)
		}
	})
	request := b.loadRequest(loads)
	b.group.Go(func() error {
		result, err := b.reload(ctx, loads, request)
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
	// The source may have changed a table since the snapshot.
	c, err := b.catalog(ctx, b.tables)
	if err != nil {
		return err
	}
	b.catalogs[0] = c.Hash
	if err := b.tables.reconcile(c); err != nil {
		return err
	}
	if err := b.carryOut(ctx); err != nil {
		return err
	}
	b.tables.advance(b.next.Position)
	missed := b.tables.activate(result.tables, result.snapshot)
	for _, alteration := range b.tables.alterations {
		if alteration.Activate != nil {
			b.next.loadedRows += result.rows[alteration.To.Id]
		}
	}
	if err := b.carryOut(ctx); err != nil {
		return err
	}
	if b.spool != nil {
		if err := b.spool.drain(func(frames []*event.Frame, from event.LSN) error { return b.add(ctx, frames, from, missed) }); err != nil {
			return err
		}
		b.dropSpool()
		c, err = b.catalog(ctx, b.tables)
	}
	if err == nil {
		err = b.tables.reconcile(c)
	}
	if err != nil {
		return err
	}
	b.tables.advance(b.next.Position)
	if err := b.carryOut(ctx); err != nil {
		return err
	}
	// The next load drops all shadows, so it must not start before the writer is done with these.
	if err := b.commitNow(ctx); err != nil {
		return err
	}
	b.overwriteAll.Store(false)
	b.superseding, b.streamsWhileLoading = false, false
	for id := range missed {
		delete(b.outdated, id)
	}
	maps.Copy(b.refreshed, b.tables.refreshed)
	b.report.Tell(func(report *pb.TargetReport) { report.HoldLsn = 0 })
	return nil
}

func (b *batcher) dropSpool() {
	if b.spool != nil {
		b.spool.close()
		b.spool, b.spooled = nil, nil
	}
}
