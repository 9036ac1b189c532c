package capture

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// releaseInterval is how often the slot is advanced while no walsender holds it.
	releaseInterval = 2 * time.Second
	// releaseRest is how many times longer than an advance, which rereads WAL, the pause after it is, at least.
	releaseRest = 20
)

// releaseIn returns the position up to which a plan lets the slot be confirmed.
func (s *session) releaseIn(plan *pb.Plan) event.LSN {
	if plan.GetDeployment() != s.deployment.Load() {
		return 0
	}
	return event.LSN(plan.GetReleaseLsn())
}

// release advances the slot, which no walsender of ours may be holding, to control's release position.
func (s *session) release(ctx context.Context) error {
	position := s.releaseIn(s.plan.Load())
	if position == 0 {
		return nil
	}
	s.log.Debug("advancing the slot", "to", position)
	conn, err := s.source.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	// Advancing moves the restart position, which is what frees WAL, only through what was confirmed beforehand.
	// So unless the position was, it takes a second pass.
	deadline := time.Now().Add(lockPatience)
	for again := true; again; {
		err := conn.QueryRow(ctx, `SELECT confirmed_flush_lsn < (pg_replication_slot_advance(slot_name, greatest($2::text::pg_lsn, confirmed_flush_lsn))).end_lsn
			FROM pg_replication_slots WHERE slot_name = $1`, s.settings.Slot(), position.String()).Scan(&again)
		if postgres.HasCode(err, codeInUse) && time.Now().Before(deadline) {
			// The walsender that we have just left is still on its way out.
			err = retry.Sleep(ctx, time.Millisecond)
		}
		if err != nil {
			return fmt.Errorf("advancing the slot: %w", postgres.Classify(err))
		}
	}
	return s.refreshWAL()
}

// releaseMeanwhile calls release now and then, until the function that it returns is called.
func (s *session) releaseMeanwhile(ctx context.Context) (stop func()) {
	waiting, stopWaiting := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for pause := releaseInterval; retry.Sleep(waiting, pause) == nil; {
			if s.releaseIn(s.plan.Load()) <= event.LSN(s.wal.Load().slot.GetConfirmedLsn()) {
				continue
			}
			started := time.Now()
			if err := s.release(ctx); err != nil && ctx.Err() == nil {
				s.log.Warn("could not release WAL; trying again soon", "error", err)
			}
			pause = max(releaseInterval, releaseRest*time.Since(started))
		}
	})
	return func() {
		stopWaiting()
		running.Wait()
	}
}
