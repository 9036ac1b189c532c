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
	// replays says that the batch has changes that will be written one by one.
	replays bool
	// next is what a commit would record now. It counts only while the last segment was not open.
	next commit
	open bool
	// news says that something has arrived since the last commit that was not lazy.
	news bool
	// latest is the last transaction of which a change has gone into a batch.
	latest event.LSN
	// awaited is the position that a load or a change of definition last waited for.
	awaited event.LSN
	// catalogs are the hashes of the catalog as last fetched and as last announced.
	catalogs [2]uint64
	recent   recentKeys

	// While a load runs, the changes of the tables in spooled go to spool. Its outcome arrives on loads,
	// and waits in finished until the stream has reached its position.
	spooled  map[uint32]bool
	spool    *spool
	loads    chan *loaded
	finished *loaded
	// mayWant says that a table may have been sent to be loaded.
	mayWant bool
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
			b.cadence.eager = b.cadence.eager || b.cadence.urgent(b.next.Position, b.awaited)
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
			b.await(b.finished.snapshot.Commit)
		case <-timer.C:
		case <-replanned:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (b *batcher) full() bool {
	return b.batch.size >= batchSize || b.replays && b.batch.size >= orderedBatchSize
}

func (b *batcher) pendingCommit(flush event.LSN) *commit {
	pending := b.next
	pending.changes += b.batch.changes
	pending.urgent = b.cadence.urgent(pending.Position, flush)
	pending.Lazy = b.cadence.lazy(pending.Position, flush, time.Now())
	b.tables.fill(&pending.Checkpoint)
	return &pending
}

// fill adds to a checkpoint what the outbox has for it.
func (o *outbox) fill(checkpoint *Checkpoint) {
	checkpoint.Forgotten, checkpoint.Log = o.forgotten, o.log
	if len(o.changed) > 0 {
		checkpoint.Tables = slices.Collect(maps.Values(o.changed))
	}
}

// stored empties the outbox of what fill has taken.
func (o *outbox) stored() {
	o.forgotten, o.log = nil, nil
	clear(o.changed)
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
	b.batch, b.replays = NewBatch(b.Ordered), false
	if j.commit != nil {
		b.next.changes, b.next.loadedRows, b.news = 0, 0, j.commit.Lazy
		b.tables.stored()
		b.recent.age()
		b.cadence.commit(j.commit.Position, j.commit.Lazy, time.Now())
	}
}

// commitNow commits what there is, and returns when the writer has.
func (b *batcher) commitNow(ctx context.Context) error {
	b.cadence.eager = true
	if err := b.hand(ctx, job{batch: b.batch, commit: b.pendingCommit(0)}); err != nil {
		return err
	}
	return b.hand(ctx, job{batch: b.batch})
}

func (b *batcher) await(position event.LSN) {
	if position > b.awaited {
		b.awaited = position
		b.report.Tell(func(report *pb.TargetReport) { report.AwaitedLsn = uint64(position) })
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
	if err := b.add(ctx, next.frames, next.from, nil); err != nil {
		return err
	}
	b.open, b.news = next.open, true
	b.next.Position, b.next.CommitTime = next.to, max(b.next.CommitTime, next.commitTime)
	if next.open {
		return nil
	}
	if next.receipt.Sequence != 0 {
		b.next.receipt = next.receipt
	}
	if b.tables.advance(next.to); len(b.tables.alterations) == 0 {
		return nil
	}
	return b.carryOut(ctx)
}
