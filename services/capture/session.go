package capture

import (
	"context"
	"errors"
	"slices"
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

const (
	catalogInterval = 2 * time.Second
	// catalogRest is how many times longer than a read of the catalog the pause after it is, at least.
	catalogRest = 100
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
	rewind watch.Value[event.LSN]
	loads  loadGroups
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
	for _, reason := range found.catalog.leftOut() {
		s.log.Warn("left out: " + reason)
	}
	s.report.Tell(func(report *pb.SourceReport) { found.describe(report, s.settings) })

	if chosen := s.plan.Load().GetCaptureInstance(); chosen != "" && chosen != s.instance {
		s.log.Info("standing by: another process captures this pipeline")
	}
	if _, err := s.plan.Await(ctx, func(plan *pb.Plan) bool { return plan.GetCaptureInstance() == s.instance }); err != nil {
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
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.BarrierRequests, n.serveBarrier) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.LoadRequests, n.serveLoad) })
	group.Go(func() error { return bus.Serve(ctx, s.bus, bus.ReplayRequests, n.replay) })
	group.Go(func() error { return n.deploy(ctx, found) })
	_ = group.Wait()
	return context.Cause(ctx)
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
	if _, err := s.refreshCatalogFor(plan.Deployment); err != nil {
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

func (s *session) watchCatalog() error {
	for pause := catalogInterval; ; {
		if err := retry.Sleep(s.lifetime, pause); err != nil {
			return err
		}
		started := time.Now()
		_, err := s.refreshCatalog()
		switch {
		case errors.Is(err, errCatalogMoved):
			pause = catalogInterval
		case err != nil:
			return err
		default:
			pause = min(max(catalogInterval, catalogRest*time.Since(started)), 15*catalogInterval)
		}
	}
}

// refreshCatalog reads the catalog, having brought a managed publication into line with it.
func (s *session) refreshCatalog() (*catalog, error) { return s.refreshCatalogFor(s.deployment.Load()) }

func (s *session) refreshCatalogFor(deployment string) (*catalog, error) {
	s.refreshingCatalog.Lock()
	defer s.refreshingCatalog.Unlock()
	c, err := s.source.readCatalog(s.lifetime)
	if err == nil {
		err = checkPublication(c, s.settings)
	}
	if err != nil {
		return nil, err
	}
	if deployment != "" && s.settings.Source.ManagePublication {
		statements := publicationChanges(c, s.settings, deployment, s.source.version)
		for _, statement := range statements {
			if err := s.source.alterPublication(s.lifetime, statement); err != nil {
				return nil, err
			}
		}
		if len(statements) > 0 {
			if c, err = s.source.readCatalog(s.lifetime); err != nil {
				return nil, err
			}
		}
	}
	known := s.catalog.Swap(c).leftOut()
	for _, reason := range c.leftOut() {
		if !slices.Contains(known, reason) {
			s.log.Warn("left out: " + reason)
		}
	}
	s.report.Update(func(report *pb.SourceReport) { c.describe(report, s.settings) })
	return c, nil
}

func (s *session) serveCatalog(ctx context.Context, _ *pb.CatalogRequest, sender *bus.Sender) error {
	c, err := s.refreshCatalog()
	if err != nil {
		return err
	}
	for _, table := range c.tables {
		if err := sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Table{Table: table.Table}}); err != nil {
			return err
		}
	}
	if err := s.refreshWAL(); err != nil {
		return err
	}
	summary := &pb.CatalogSummary{Hash: c.hash, HeadLsn: uint64(s.wal.Load().head)}
	return sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Catalog{Catalog: summary}})
}

// serveBarrier reads the catalog first, so that the marker that reaches the barrier tells of all DDL before it.
func (s *session) serveBarrier(ctx context.Context, request *pb.BarrierRequest, sender *bus.Sender) error {
	if _, err := s.refreshCatalog(); err != nil {
		return err
	}
	if request.FreeWal && s.wal.Load().slot != nil {
		if err := s.source.logRestartPoint(s.lifetime); err != nil {
			return err
		}
	}
	position, err := s.source.barrier(s.lifetime)
	if err != nil {
		return err
	}
	return sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Barrier{Barrier: uint64(position)}})
}

// encoding returns the encoding for a new feed. It is one for the whole connection.
func (s *session) encoding() event.Encoding {
	textual := func(table *sourceTable) bool { return !event.SupportsBinary(table.Table) }
	if s.source.version < 14 || s.textOnly.Load() || slices.ContainsFunc(s.catalog.Load().tables, textual) {
		return event.Text
	}
	return event.Binary
}

func (s *session) hash() uint64 { return s.catalog.Load().hash }

// replicates keeps what others put into a publication off the bus. Our own holds only what is wanted.
func (s *session) replicates(id uint32, name event.Name) bool {
	return s.settings.Source.ManagePublication || s.catalog.Load().byID[id] != nil || s.settings.Tables.Includes(name.Schema, name.Table)
}

func (s *session) allowsBinary(typeOID uint32) bool {
	valueType, _ := s.catalog.Load().valueType(typeOID, -1)
	_, allowed := event.BinaryArrayType(valueType)
	return allowed
}
