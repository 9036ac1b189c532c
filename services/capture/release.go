package capture

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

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
func (f *feed) release(ctx context.Context) error {
	position := f.releaseIn(f.plan.Load())
	if position == 0 {
		return nil
	}
	f.log.Debug("advancing the slot", "to", position)
	if position > event.LSN(f.wal.Load().slot.GetRestartLsn())+backlogThreshold {
		f.confirmAtOnce(ctx, position)
	}
	conn, err := f.source.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	// Advancing moves the restart position, which is what frees WAL, only through what was confirmed beforehand.
	// So unless the position was, it takes a second pass.
	deadline := time.Now().Add(lockPatience)
	for again := true; again; {
		err := conn.QueryRow(ctx, `SELECT confirmed_flush_lsn < (pg_replication_slot_advance(slot_name, greatest($2::text::pg_lsn, confirmed_flush_lsn))).end_lsn
			FROM pg_replication_slots WHERE slot_name = $1`, f.settings.Slot(), position.String()).Scan(&again)
		if postgres.HasCode(err, codeInUse) && time.Now().Before(deadline) {
			// The walsender that we have just left is still on its way out.
			err = retry.Sleep(ctx, time.Millisecond)
		}
		if err != nil {
			return fmt.Errorf("advancing the slot: %w", postgres.Classify(err))
		}
	}
	return f.refreshWAL()
}

// confirmAtOnce has a walsender confirm a position, which takes no reading of WAL. It is only a shortcut, so it may fail.
func (f *feed) confirmAtOnce(ctx context.Context, position event.LSN) {
	ctx, cancel := context.WithTimeout(ctx, lockPatience)
	defer cancel()
	conn, err := f.source.endpoint.ConnectReplication(ctx)
	if err != nil {
		return
	}
	defer postgres.Close(conn)
	conn.Frontend().Send(f.startReplication(f.settings.Slot(), never))
	for conn.Frontend().Flush() == nil {
		switch message, _ := conn.ReceiveMessage(ctx); message.(type) {
		case *pgproto3.CopyBothResponse:
			conn.Frontend().Send(status(position, position, true))
		case *pgproto3.NoticeResponse:
		default:
			return // The reply that was asked for, or a failure.
		}
	}
}

// releaseMeanwhile calls release now and then, until the function that it returns is called.
func (f *feed) releaseMeanwhile(ctx context.Context) (stop func()) {
	waiting, stopWaiting := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for pause := releaseInterval; retry.Sleep(waiting, pause) == nil; {
			if f.releaseIn(f.plan.Load()) <= event.LSN(f.wal.Load().slot.GetConfirmedLsn()) {
				continue
			}
			started := time.Now()
			if err := f.release(ctx); err != nil && ctx.Err() == nil {
				f.log.Warn("could not release WAL; trying again soon", "error", err)
			}
			pause = max(releaseInterval, releaseRest*time.Since(started))
		}
	})
	return func() {
		stopWaiting()
		running.Wait()
	}
}
