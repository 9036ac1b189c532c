package capture

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	catalogInterval = 2 * time.Second
	// catalogRest is how many times longer than a read of the catalog the pause after it is, at least.
	catalogRest = 100
)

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
func (s *session) refreshCatalog() (*catalog, error) {
	c, _, err := s.refreshCatalogFor(s.deployment.Load())
	return c, err
}

// refreshCatalogFor also returns a position that follows all the DDL which the catalog shows.
func (s *session) refreshCatalogFor(deployment string) (*catalog, event.LSN, error) {
	s.refreshingCatalog.Lock()
	defer s.refreshingCatalog.Unlock()
	c, err := s.source.readCatalog(s.lifetime)
	if err == nil {
		err = checkPublication(c, s.settings)
	}
	if err != nil {
		return nil, 0, err
	}
	if deployment != "" && s.settings.Source.ManagePublication {
		statements := publicationChanges(c, s.settings, deployment, s.source.version)
		for _, statement := range statements {
			if err := s.source.alterPublication(s.lifetime, statement); err != nil {
				return nil, 0, err
			}
		}
		if len(statements) > 0 {
			if c, err = s.source.readCatalog(s.lifetime); err != nil {
				return nil, 0, err
			}
		}
	}
	if c.hash != s.stamped || s.stamp == 0 {
		if s.stamp, err = s.source.barrier(s.lifetime); err != nil {
			return nil, 0, err
		}
		s.stamped = c.hash
	}
	s.catalog.Store(c)
	if deployment != "" {
		for _, reason := range c.leftOut() {
			if !slices.Contains(s.warned, reason) {
				s.log.Warn("left out: " + reason)
			}
		}
		s.warned = c.leftOut()
	}
	s.report.Update(func(report *pb.SourceReport) { c.describe(report, s.settings) })
	return c, s.stamp, nil
}

func (s *session) serveCatalog(ctx context.Context, request *pb.CatalogRequest, sender *bus.Sender) error {
	if request.Probe {
		return sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Catalog{Catalog: new(pb.CatalogSummary)}})
	}
	for _, rule := range request.Rules {
		s.source.memory.remember(rule, true)
	}
	c, stamp, err := s.refreshCatalogFor(s.deployment.Load())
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
	summary := &pb.CatalogSummary{Hash: c.hash, HeadLsn: uint64(s.wal.Load().head), StampLsn: uint64(stamp), ExistingTableIds: c.existing, UnfitTableIds: c.unfit}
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
	textual := func(table *sourceTable) bool { return !table.Unpublished && !event.SupportsBinary(table.Table) }
	if s.source.version < 14 || s.textOnly.Load() || slices.ContainsFunc(s.catalog.Load().tables, textual) {
		return event.Text
	}
	return event.Binary
}

func (s *session) hash(after event.LSN) (uint64, error) {
	c := s.catalog.Load()
	if after < c.head {
		return c.hash, nil
	}
	fresh, err := s.refreshCatalog()
	if errors.Is(err, errCatalogMoved) {
		return c.hash, nil // The next read is only seconds away, and streaming must not wait for somebody's lock.
	}
	if err != nil {
		return 0, err
	}
	return fresh.hash, nil
}

func (s *session) allowsBinary(typeOID uint32) bool {
	valueType, _ := s.catalog.Load().valueType(typeOID, -1)
	_, allowed := event.BinaryArrayType(valueType)
	return allowed
}
