package capture

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// errReassigned ends a session that control no longer wants. It is no failure.
var errReassigned = errors.New("control has changed its plan for capture")

// session lasts as long as the connection that holds the pipeline's lock in the source.
type session struct {
	*service
	source *source
	// lifetime bounds work that must outlive whoever asked for it: statements on the shared connection,
	// and loads that feed several targets.
	lifetime context.Context //nolint:containedctx // See above.
	end      context.CancelCauseFunc

	// deployment is set once the publication is ready for it.
	deployment watch.Value[string]
	wal        watch.Value[walState]
	catalog    atomic.Pointer[catalog]
	// refreshingWAL and refreshingCatalog keep an older read from overwriting a newer one.
	refreshingWAL, refreshingCatalog sync.Mutex
	// textOnly is set when the WAL has shown a type that the catalog no longer, or not yet, has.
	textOnly atomic.Bool
	// rewind, unless zero, is where the stream must start again.
	rewind  watch.Value[event.LSN]
	loads   loadGroups
	fetcher fetcher

	// These belong to refreshingCatalog. The catalog with the hash stamped was read before the position stamp.
	stamped uint64
	stamp   event.LSN
	warned  []string
}

func (s *service) serve(ctx context.Context) error {
	src, err := connectSource(ctx, s.settings)
	if err != nil {
		return err
	}
	defer src.close()
	found, err := takeSurvey(ctx, src)
	if err != nil {
		return err
	}
	if err := found.check(s.settings); err != nil {
		return err
	}
	s.report.Tell(func(report *pb.SourceReport) { found.describe(report, s.settings) })

	if err := s.awaitRole(ctx, src); err != nil {
		return err
	}
	if time.Since(found.wal.at) > bus.ReportInterval {
		return errReassigned // What was found is out of date.
	}
	if err := src.lock(ctx); err != nil {
		return err
	}

	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	group, ctx := errgroup.WithContext(ctx)
	n := &session{service: s, source: src, lifetime: ctx, end: end}
	n.wal.Set(found.wal)
	n.catalog.Store(found.catalog)
	group.Go(n.watchWAL)
	group.Go(n.watchCatalog)
	group.Go(n.watchPlan)
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.CatalogRequests, n.serveCatalog) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.BarrierRequests, n.serveBarrierUnlessRestored) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.LoadRequests, n.serveLoad) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.ReplayRequests, n.replay) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.FetchRequests, n.serveFetch) })
	defer n.fetcher.close()
	group.Go(func() error { return n.deploy(ctx, found) })
	_ = group.Wait()
	return context.Cause(ctx)
}

// awaitRole returns once control has chosen this process. It keeps the report fresh meanwhile, since control judges
// the slot by it from the moment of a takeover.
func (s *service) awaitRole(ctx context.Context, src *source) error {
	for standingBy := false; ; {
		if chosen := s.plan.Load().GetCaptureInstance(); !standingBy && chosen != "" && chosen != s.instance {
			standingBy = true
			s.working.Store(true)
			s.report.Tell(func(report *pb.SourceReport) { report.Failure = nil })
			s.log.Info("standing by: another process captures this pipeline")
		}
		beat, cancel := context.WithTimeout(ctx, bus.ReportInterval)
		_, err := s.plan.Await(beat, func(plan *pb.Plan) bool { return plan.GetCaptureInstance() == s.instance })
		if cancel(); err == nil || ctx.Err() != nil {
			return err
		}
		wal, err := src.walState(ctx)
		if err != nil {
			return err
		}
		s.report.Tell(wal.describe)
	}
}

// deploy waits for control to prove the slot ours, or to allow a new one, and then publishes.
func (s *session) deploy(ctx context.Context, found survey) error {
	s.report.Tell(func(report *pb.SourceReport) { report.Failure = nil })
	plan, err := s.plan.Await(ctx, func(plan *pb.Plan) bool { return plan.GetDeployment() != "" })
	if err != nil {
		return err
	}
	if s.wal.Load().slot == nil {
		if err := s.confirm(ctx, found.creations(s.settings)); err != nil {
			return err
		}
	}
	// The targets have said by now what the options once meant, so what still fits nothing is a mistake.
	if err := summarize(s.catalog.Load().misconfigured); err != nil && !s.working.Load() {
		return err
	}
	if _, _, err := s.refreshCatalogFor(plan.Deployment); err != nil {
		return err
	}
	s.deployment.Set(plan.Deployment)
	// A broken stream is mended without breaking off the loads.
	return retry.Forever(ctx, s.log, s.publish, s.failed)
}

func (s *session) awaitDeployment(ctx context.Context) error {
	_, err := s.deployment.Await(ctx, func(id string) bool { return id != "" })
	return err
}

func (s *session) watchPlan() error {
	_, err := s.plan.Await(s.lifetime, func(plan *pb.Plan) bool {
		differs := func(wanted, have string) bool { return wanted != "" && have != "" && wanted != have }
		return differs(plan.CaptureInstance, s.instance) || differs(plan.Deployment, s.deployment.Load())
	})
	if err != nil {
		return err
	}
	return errReassigned
}

func (s *session) watchWAL() error {
	for {
		if err := retry.Sleep(s.lifetime, bus.ReportInterval); err != nil {
			return err
		}
		if err := s.refreshWAL(); err != nil {
			return err
		}
	}
}

func (s *session) refreshWAL() error {
	s.refreshingWAL.Lock()
	defer s.refreshingWAL.Unlock()
	wal, err := s.source.walState(s.lifetime)
	if err == nil {
		s.wal.Set(wal)
		s.report.Tell(wal.describe)
	}
	return err
}
