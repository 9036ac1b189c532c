package apply

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// errRegranted ends a session whose grant has changed, or that a decision waits for. It is no failure.
var errRegranted = errors.New("the grant has changed")

// session lasts from connecting to a target until the first error.
type session struct {
	*applier
	writer     Writer
	deployment string
	// shadows are those that the next load may resume.
	shadows []*pb.Shadow
	// replayed holds the tables whose changes the writer applies one by one.
	replayed watch.Value[map[uint32]bool]
}

func (s *session) run(ctx context.Context) error {
	// Capture answers only while it holds the pipeline's lock, so from here on no other run moves the target.
	if _, err := s.sourceTables(ctx, nil, true); err != nil {
		return err
	}
	state, err := s.writer.State(ctx)
	if err != nil {
		return err
	}
	tables := newTableSet(state.Checkpoint, s.policyOf, s.refreshed)
	c, err := s.sourceTables(ctx, tables.rules(), false)
	if err != nil {
		return err
	}
	s.report.Tell(func(report *pb.TargetReport) {
		describe(report, state)
		report.AheadOfSource = uint64(state.Position) > c.HeadLsn
	})
	offered := c.tables
	if c.tables, err = s.View(offered, tables.descriptions()); err != nil {
		return err
	}
	if state.Position == 0 {
		// Checking first keeps a target that cannot work off the roster, where it would hold WAL.
		if err := s.admit(ctx, c, offered, tables); err != nil {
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
	s.claimed, s.deployment, s.shadows = true, membership.Deployment, state.Shadows
	s.report.Tell(func(report *pb.TargetReport) { describe(report, state) })
	tables = newTableSet(state.Checkpoint, s.policyOf, s.refreshed)
	if err := s.storeDecisions(ctx, c, tables, state.Checkpoint); err != nil {
		return err
	}
	if err := tables.reconcile(c); err != nil {
		return err
	}
	tables.judgeOutdated(s.outdated)
	s.report.Tell(func(report *pb.TargetReport) {
		showTables(report, tables)
		report.AckedLsn, report.AwaitedLsn = uint64(state.Position), uint64(tables.awaited())
		report.Phase = pb.TargetPhase_TARGET_PHASE_STREAMING
		if state.Position == 0 {
			report.Phase = pb.TargetPhase_TARGET_PHASE_LOADING
		}
	})

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.watchGrant(ctx, membership) })
	group.Go(func() error { return s.decisions.interrupt(ctx) })
	group.Go(func() error { return s.follow(ctx, group, state.Checkpoint, tables, c.Hash) })
	return group.Wait()
}

// admit checks a target that has never been loaded.
func (s *session) admit(ctx context.Context, c *catalog, offered []*event.Table, tables *tableSet) error {
	if err := s.checkSelection(offered); err != nil {
		return err
	}
	if err := s.storeDecisions(ctx, c, tables, Checkpoint{}); err != nil {
		return err
	}
	if err := tables.reconcile(c); err != nil {
		return err
	}
	return s.checkFirstLoad(ctx, tables.loads())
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
		cadence:  cadence{freshness: s.Freshness, synced: from.Position, committedAt: time.Now()},
		batch:    NewBatch(s.Ordered),
		next:     commit{Checkpoint: Checkpoint{Position: from.Position, CommitTime: from.CommitTime}},
		catalogs: [2]uint64{catalog, catalog},
		loads:    make(chan *loaded),
	}
	// After a failure, find out soon whether it is over.
	s.report.Update(func(report *pb.TargetReport) { b.cadence.eager = report.Failure != nil })
	if from.Position == 0 {
		var err error
		loads := tables.loads()
		request := s.loadRequest(loads)
		request.WithoutRows = !s.Settings.Source.InitialLoad
		if b.finished, err = s.load(ctx, loads, request); err != nil {
			return err
		}
		b.next.Position = b.finished.snapshot.Commit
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
	// A table that is about to be altered may not fit the target until it has been.
	from.Tables = slices.DeleteFunc(from.Tables, func(state *pb.TableState) bool {
		return tables.changed[event.NameOf(state.Table)] != nil || slices.Contains(tables.forgotten, event.NameOf(state.Table))
	})
	group.Go(func() error { return s.write(ctx, jobs, consumer, from) })
	group.Go(func() error {
		if err := b.carryOut(ctx); err != nil {
			return err
		}
		return b.run(ctx)
	})
	<-ctx.Done()
	return nil
}
