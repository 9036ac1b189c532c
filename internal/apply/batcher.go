package apply

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// batchSize bounds the memory of a batch. One is written while the next is built.
	batchSize = 32 << 20
	// orderedBatchSize is one segment's worth. Within a transaction the target cannot prune a row's old versions,
	// so replaying many updates of a hot row in one gets slower with each.
	orderedBatchSize = 1 << 20
)

// job is one step for the writer: a batch, then a commit if there is one.
type job struct {
	batch  *Batch
	commit *commit
}

type commit struct {
	Checkpoint
	receipt             bus.Receipt
	changes, loadedRows uint64
	urgent              bool
}

// batcher gathers segments into jobs while the writer is busy, so that batches grow under load and a lone
// transaction goes through at once. It also runs the loads that tables need.
type batcher struct {
	*session
	group    *errgroup.Group
	segments <-chan *segment
	jobs     chan<- job
	tables   *tableSet
	cadence  cadence

	batch *Batch
	// next is what a commit would record now. It counts only while the last segment was not open.
	next commit
	open bool
	// news says that something has arrived since the last commit.
	news bool
	// catalogs are the hashes of the catalog as last fetched and as last announced.
	catalogs [2]uint64

	// While a load runs, the changes of the tables in spooled go to spool. Its outcome arrives on loads,
	// and waits in finished until the stream has reached its position.
	spooled  map[uint32]bool
	spool    *spool
	loads    chan *loaded
	finished *loaded
}

func (b *batcher) run(ctx context.Context) error {
	defer b.dropSpool()
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		if err := b.manageLoads(ctx); err != nil {
			return err
		}
		plan, replanned := b.plan.Get()
		flush := event.LSN(plan.GetFlushLsn())
		timer.Stop()
		committing := false
		if !b.open && b.news {
			wait := time.Until(b.cadence.due(b.next.Position, flush))
			if committing = wait <= 0; !committing {
				timer.Reset(wait)
			}
		}

		var segments <-chan *segment
		var jobs chan<- job
		offer := job{batch: b.batch}
		if !b.full() {
			segments = b.segments
		}
		if committing {
			offer.commit = b.pendingCommit(flush)
		}
		if committing || b.full() {
			jobs = b.jobs
		}

		select {
		case next := <-segments:
			if next.open && offer.commit != nil {
				// What is complete must not wait for a transaction of unknown length.
				if err := b.hand(ctx, offer); err != nil {
					return err
				}
			}
			if err := b.take(ctx, next); err != nil {
				return err
			}
		case jobs <- offer:
			b.handed(offer)
		case b.finished = <-b.loads:
			b.report.Tell(func(report *pb.TargetReport) { report.AwaitedLsn = uint64(b.finished.at) })
		case <-timer.C:
		case <-replanned:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (b *batcher) full() bool {
	return b.batch.size >= batchSize || b.Ordered && b.batch.size >= orderedBatchSize
}

func (b *batcher) pendingCommit(flush event.LSN) *commit {
	pending := b.next
	pending.changes += b.batch.changes
	pending.urgent = b.cadence.urgent(pending.Position, flush)
	if len(b.tables.changed) > 0 {
		pending.Tables = slices.Collect(maps.Values(b.tables.changed))
	}
	return &pending
}

func (b *batcher) hand(ctx context.Context, j job) error {
	err := send(ctx, b.jobs, j)
	if err == nil {
		b.handed(j)
	}
	return err
}

// handed starts a new batch after the writer has taken j.
func (b *batcher) handed(j job) {
	b.next.changes += j.batch.changes
	b.batch = NewBatch(b.Ordered)
	if j.commit != nil {
		b.next.changes, b.next.loadedRows, b.news = 0, 0, false
		clear(b.tables.changed)
		b.cadence.commit(j.commit.Position, time.Now())
	}
}

func (b *batcher) take(ctx context.Context, next *segment) error {
	if next.catalog != b.catalogs[1] {
		if b.catalogs[1] = next.catalog; next.catalog != b.catalogs[0] {
			if err := b.reconcile(ctx); err != nil {
				return err
			}
		}
	}
	if b.spool != nil {
		held := slices.DeleteFunc(slices.Clone(next.frames), func(f *event.Frame) bool { return !b.spooled[f.TableId] })
		if len(held) > 0 {
			if err := b.spool.add(held, next.from); err != nil {
				return err
			}
		}
	}
	b.open, b.news = next.open, true
	b.next.Position, b.next.CommitTime = next.to, max(b.next.CommitTime, next.commitTime)
	if !next.open && next.receipt.Sequence != 0 {
		b.next.receipt = next.receipt
	}
	return b.add(ctx, next.frames, next.from)
}

// add puts the frames of one segment into the batch.
func (b *batcher) add(ctx context.Context, frames []*event.Frame, from event.LSN) error {
	if b.full() || len(frames) > 0 && len(b.batch.Tables) > 0 && frames[0].Encoding != b.batch.Encoding {
		if err := b.hand(ctx, job{batch: b.batch}); err != nil {
			return err
		}
	}
	size, wanted := b.batch.size, len(b.tables.wanted)
	for _, frame := range frames {
		if table, after := b.tables.route(frame, from); table != nil {
			b.batch.Add(table, frame, after)
		}
	}
	if b.batch.size > size {
		b.cadence.gather(b.batch.size-size, time.Now())
	}
	if len(b.tables.wanted) != wanted {
		b.showWanted()
	}
	return nil
}
