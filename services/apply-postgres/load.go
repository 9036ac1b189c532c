package applypostgres

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// A load's own commits need not wait for the disk: the commit that activates it flushes all before it.
const loaderSQL = compressionSQL + `SELECT pg_advisory_lock_shared(%d); SET synchronous_commit = off; SET maintenance_work_mem = '256MB'`

var errFenced = fault.Transient(errors.New("another writer has taken over the target"))

func (w *writer) Load(ctx context.Context, load *apply.Load) error {
	first, err := w.connectLoader(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(first)
	shadows, err := w.createShadows(ctx, first, load.Tables)
	for i := 0; i < len(load.Forget) && err == nil; i++ {
		err = shadows[load.Forget[i].TableId].forget(ctx, first, load.Forget[i])
	}
	if err != nil {
		return postgres.Classify(err)
	}

	// Each connection copies one lane. When all are done, they share out the keys.
	var copying sync.WaitGroup
	var next atomic.Int64
	copying.Add(len(load.Lanes))
	group, ctx := errgroup.WithContext(ctx)
	for lane := range max(len(load.Lanes), 1) {
		group.Go(func() (err error) {
			conn := first
			if lane > 0 {
				if conn, err = w.connectLoader(ctx); err == nil {
					defer postgres.Close(conn)
				}
			}
			if lane < len(load.Lanes) {
				if err == nil {
					err = w.copyLane(ctx, conn, load.Lanes[lane], shadows, load.Stamp.Commit)
				}
				if copying.Done(); err != nil {
					return err
				}
			}
			copying.Wait()
			for i := next.Add(1) - 1; i < int64(len(load.Tables)) && err == nil; i = next.Add(1) - 1 {
				err = shadows[load.Tables[i].Table.Id].buildKeys(ctx, conn, load.Tables[i].Resume)
			}
			return postgres.Classify(err)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.shadows = shadows
	return nil
}

func (w *writer) connectLoader(ctx context.Context) (*pgx.Conn, error) {
	conn, err := w.endpoint.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Exec(ctx, fmt.Sprintf(loaderSQL, w.lockKey())); err != nil {
		postgres.Close(conn)
		return nil, postgres.Classify(err)
	}
	return conn, nil
}

const storeRangeSQL = `
INSERT INTO tailrace.loads (pipeline, table_id, version, since, shadow, first_page, end_page)
SELECT pipeline, $3, $4, $5::text::pg_lsn, $6::text::regclass, $7, $8 FROM tailrace.position WHERE pipeline = $1 AND epoch = $2`

// copyLane commits each whole of a lane together with the record of its pages.
func (w *writer) copyLane(ctx context.Context, conn *pgx.Conn, lane <-chan apply.LoadStep, shadows map[uint32]*shadow, position event.LSN) error {
	receive := func() (step apply.LoadStep) {
		select {
		case step = <-lane:
		case <-ctx.Done():
		}
		return step
	}
	for step := receive(); step.TableID != 0; step = receive() {
		into := shadows[step.TableID]
		// recent holds the frames that the server may not have got to yet, in which a refused value must be.
		var recent []*event.Frame
		err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			if step.Rows != nil {
				encoder, sent := copyEncoder{encoding: step.Rows.Encoding}, false
				err := copyIn(ctx, conn.PgConn(), into.name, into.table, encoder.encoding, func(dst []byte) ([]byte, bool) {
					if sent {
						step = receive()
					}
					if sent = true; step.Rows == nil || step.TableID != into.table.Id {
						return dst, false
					}
					recent = append(recent[max(0, len(recent)-framesUnderWay):], step.Rows)
					return encoder.appendFrame(dst, step.Rows), true
				})
				if err != nil {
					return err
				}
			}
			switch {
			case step.TableID != into.table.Id:
				return fault.Transient(errors.New("the load broke off"))
			case step.Range == nil:
				return nil
			}
			tag, err := tx.Exec(ctx, storeRangeSQL, w.pipeline, w.epoch, into.table.Id, int64(into.table.Version), position.String(), into.name, step.Range.Start, step.Range.End)
			if err == nil && tag.RowsAffected() != 1 {
				return errFenced
			}
			return err
		})
		if err != nil {
			return explainLoading(err, into.table, recent)
		}
	}
	return context.Cause(ctx)
}

const framesUnderWay = 32

func explainLoading(err error, table *event.Table, frames []*event.Frame) error {
	err = fmt.Errorf("loading table %s: %w", event.NameOf(table), postgres.Classify(err))
	if !postgres.HasCode(err, codeUntranslatable) || len(frames) == 0 {
		return err
	}
	return explainUntranslatable(err, frames[0].Encoding, func(yield func(*event.Table, event.Row) bool) {
		for _, frame := range frames {
			for row := range frame.LoadRows() {
				if !yield(table, row) {
					return
				}
			}
		}
	})
}
