package capture

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// slowSnapshot is when a user starts to wonder.
const slowSnapshot = 5 * time.Second

// snapshot is a view of the source at a position. It lasts while its connection stays open and unused.
type snapshot struct {
	conn     *pgconn.PgConn
	name     string
	position event.LSN
	taken    time.Time
}

// takeSnapshot creates the pipeline's slot if there is none yet, and otherwise a temporary one.
func (s *session) takeSnapshot(ctx context.Context) (*snapshot, error) {
	s.loads.creatingSlot.Lock()
	defer s.loads.creatingSlot.Unlock()
	if err := s.refreshWAL(); err != nil {
		return nil, err
	}
	slot, first := temporarySlotName(), s.wal.Load().slot == nil
	if first {
		if plan := s.plan.Load(); plan.SlotExists || plan.Deployment == "" {
			return nil, fault.Transient(fmt.Errorf("the slot %s has disappeared", s.settings.Slot()))
		}
		slot = s.settings.Slot()
	}
	conn, err := s.source.endpoint.ConnectReplication(ctx)
	if err != nil {
		return nil, err
	}
	defer time.AfterFunc(slowSnapshot, func() {
		s.log.Info("waiting for write transactions that are open on the source's server to end; see pg_stat_activity")
	}).Stop()
	created, err := pglogrepl.CreateReplicationSlot(ctx, conn, slot, "pgoutput",
		pglogrepl.CreateReplicationSlotOptions{Temporary: !first, SnapshotAction: "EXPORT_SNAPSHOT"})
	taken := &snapshot{conn: conn, name: created.SnapshotName, taken: time.Now()}
	switch {
	case postgres.HasCode(err, codeLimitExceeded):
		err = errNoFreeSlot
	case err != nil:
		err = fmt.Errorf("creating a replication slot: %w", postgres.Classify(err))
	default:
		taken.position, err = pglogrepl.ParseLSN(created.ConsistentPoint)
	}
	if err == nil {
		s.working.Store(true)
		err = s.refreshWAL()
	} else if first {
		s.end(err)
	}
	if err != nil {
		postgres.Close(conn)
		return nil, err
	}
	return taken, nil
}

// beginSQL starts a transaction that sees the snapshot.
func (s *snapshot) beginSQL() string {
	return "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT " + postgres.QuoteLiteral(s.name)
}
