package apply

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// errRegranted ends a session whose grant has changed. It is no failure.
var errRegranted = errors.New("the grant has changed")

// session lasts from connecting to a target until the first error.
type session struct {
	*applier
	writer     Writer
	deployment string
}

func (s *session) run(ctx context.Context) error {
	// Capture answers only while it holds the pipeline's lock, so from here on no other run moves the target.
	catalog, summary, err := s.catalog(ctx)
	if err != nil {
		return err
	}
	state, err := s.writer.State(ctx)
	if err != nil {
		return err
	}
	s.report.Tell(func(report *pb.TargetReport) {
		describe(report, state)
		report.AheadOfSource = uint64(state.Position) > summary.GetHeadLsn()
	})
	// Checking first keeps a target that cannot work off the roster, where it would hold WAL.
	tables := newTableSet(state.Tables)
	tables.reconcile(catalog)
	if len(tables.wanted) > 0 {
		if err := s.writer.Check(ctx, loadsOf(tables.wantedTables(), tables.stored)); err != nil {
			return err
		}
	}
	s.setPhase(pb.TargetPhase_TARGET_PHASE_READY)

	membership, err := s.awaitGrant(ctx, state)
	if err != nil {
		return err
	}
	if state, err = s.writer.Claim(ctx, membership); err != nil {
		return err
	}
	s.claimed, s.deployment = true, membership.Deployment
	tables = newTableSet(state.Tables)
	tables.reconcile(catalog)
	s.report.Tell(func(report *pb.TargetReport) {
		describe(report, state)
		showWanted(report, tables)
		report.AckedLsn, report.Phase = uint64(state.Position), pb.TargetPhase_TARGET_PHASE_STREAMING
		if state.Position == 0 {
			report.Phase = pb.TargetPhase_TARGET_PHASE_LOADING
		}
	})

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.watchGrant(ctx, membership) })
	group.Go(func() error { return s.follow(ctx, group, state.Checkpoint, tables, summary.GetHash()) })
	return group.Wait()
}

// awaitGrant returns the membership under which control lets this process write.
func (s *session) awaitGrant(ctx context.Context, state State) (*pb.Membership, error) {
	// A plan from before this session's report speaks of an older state.
	_, replanned := s.plan.Get()
	s.report.Repeat()
	select {
	case <-replanned:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	plan, err := s.plan.Await(ctx, func(plan *pb.Plan) bool {
		grant := s.grantIn(plan)
		offered, stored := grant.GetMembership(), state.Membership
		// Rows from one deployment never pass to another.
		fits := offered != nil && (state.Position == 0 ||
			offered.Deployment == stored.GetDeployment() && offered.Member == stored.GetMember())
		return fits || s.revoked(grant) != nil
	})
	if err != nil {
		return nil, err
	}
	grant := s.grantIn(plan)
	return grant.Membership, s.revoked(grant)
}

// watchGrant returns when control wants something other than what was claimed. Silence changes nothing.
func (s *session) watchGrant(ctx context.Context, claimed *pb.Membership) error {
	var reason error
	_, err := s.plan.Await(ctx, func(plan *pb.Plan) bool {
		grant := s.grantIn(plan)
		if reason = s.revoked(grant); reason == nil && grant.GetMembership() != nil && !proto.Equal(grant.Membership, claimed) {
			reason = errRegranted
		}
		return reason != nil
	})
	return errors.Join(err, reason)
}

func (s *session) revoked(grant *pb.Grant) error {
	switch {
	case grant == nil:
		return nil
	case grant.Instance != s.instance:
		return errRegranted
	case grant.Refusal != "":
		return errors.New(grant.Refusal)
	}
	return nil
}

// follow does the first load if there has been none, then runs reader, batcher and writer side by side.
func (s *session) follow(ctx context.Context, group *errgroup.Group, from Checkpoint, tables *tableSet, catalog uint64) error {
	segments, jobs := make(chan *segment, 1), make(chan job)
	b := &batcher{
		session: s, group: group, segments: segments, jobs: jobs, tables: tables,
		cadence:  cadence{freshness: s.Freshness, committed: from.Position, committedAt: time.Now()},
		batch:    NewBatch(s.Ordered),
		next:     commit{Checkpoint: Checkpoint{Position: from.Position, CommitTime: from.CommitTime}},
		catalogs: [2]uint64{catalog, catalog},
		loads:    make(chan *loaded),
	}
	// After a failure, find out soon whether it is over.
	s.report.Update(func(report *pb.TargetReport) { b.cadence.eager = report.Failure != nil })
	if from.Position == 0 {
		var err error
		if b.finished, err = s.load(ctx, tables.wantedTables(), tables.stored); err != nil {
			return err
		}
		b.next.Position = b.finished.at
	}

	stream, err := s.Bus.Stream(ctx)
	if err != nil {
		return err
	}
	consumer, err := stream.Consumer(ctx, s.Name)
	if err != nil {
		return err
	}
	defer consumer.Close()
	s.report.Tell(func(report *pb.TargetReport) {
		report.Phase = pb.TargetPhase_TARGET_PHASE_STREAMING
		report.AckedSequence, report.ReceivedSequence = consumer.Start.Sequence, consumer.Start.Sequence
	})
	start := b.next.Position
	group.Go(func() error { return (&reader{session: s, consumer: consumer, out: segments}).run(ctx, start) })
	group.Go(func() error { return s.write(ctx, jobs, consumer, from.Position) })
	group.Go(func() error { return b.run(ctx) })
	<-ctx.Done()
	return nil
}

// write carries out jobs, and acks what has been committed.
func (s *session) write(ctx context.Context, jobs <-chan job, consumer *bus.Consumer, stored event.LSN) error {
	written := false
	for {
		var next job
		select {
		case next = <-jobs:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if !next.batch.empty() {
			if err := s.writer.Write(ctx, next.batch); err != nil {
				return err
			}
			written = true
		}
		done := next.commit
		if done == nil {
			continue
		}
		if written || done.Position > stored || len(done.Tables) > 0 {
			if err := s.writer.Commit(ctx, done.Checkpoint); err != nil {
				return err
			}
		}
		written, stored = false, done.Position
		consumer.Ack(done.receipt)
		s.progress.committed(done)
	}
}
