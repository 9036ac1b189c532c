package applypostgres

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
)

const maxLoaders = 4

// A load's own commits need not wait for the disk: the commit that activates it flushes all before it.
const loaderSQL = `SELECT pg_advisory_lock_shared(%d); SET synchronous_commit = off; SET maintenance_work_mem = '256MB'`

func (w *writer) Load(ctx context.Context, load *apply.Load) error {
	first, err := w.connectLoader(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(first)
	shadows, err := w.createShadows(ctx, first, tablesOf(load.Tables))
	if err != nil {
		return postgres.Classify(err)
	}
	byID := make(map[uint32]shadow, len(shadows))
	for _, s := range shadows {
		byID[s.table.Id] = s
	}

	// Each connection copies whatever frames come next. When all are done, they share out the keys.
	loaders := min(max(runtime.GOMAXPROCS(0), 2), maxLoaders)
	var copying sync.WaitGroup
	var nextKeys atomic.Int64
	copying.Add(loaders)
	group, ctx := errgroup.WithContext(ctx)
	for loader := range loaders {
		group.Go(func() (err error) {
			conn, done := first, sync.OnceFunc(copying.Done)
			defer done()
			if loader > 0 {
				if conn, err = w.connectLoader(ctx); err != nil {
					return err
				}
				defer postgres.Close(conn)
			}
			if err := copyFrames(ctx, conn, load.Frames, byID); err != nil {
				return err
			}
			done()
			copying.Wait()
			for i := nextKeys.Add(1) - 1; i < int64(len(shadows)); i = nextKeys.Add(1) - 1 {
				if err := shadows[i].buildKeys(ctx, conn); err != nil {
					return writeError(shadows[i].table, err)
				}
			}
			return nil
		})
	}
	return group.Wait()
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

// copyFrames keeps one COPY going for as long as the frames that it gets are of the same table.
func copyFrames(ctx context.Context, conn *pgx.Conn, frames <-chan *event.Frame, shadows map[uint32]shadow) error {
	receive := func() *event.Frame {
		select {
		case frame := <-frames:
			return frame
		case <-ctx.Done():
			return nil
		}
	}
	for frame := receive(); frame != nil; {
		into, encoder := shadows[frame.TableId], copyEncoder{encoding: frame.Encoding}
		pending := true
		err := copyIn(ctx, conn.PgConn(), into.name, into.table, frame.Encoding, func(dst []byte) ([]byte, bool) {
			if !pending {
				if frame = receive(); frame == nil || frame.TableId != into.table.Id {
					return dst, false
				}
			}
			pending = false
			if frame.Encoding == event.Binary {
				return append(dst, frame.Rows...), true
			}
			for row := range frame.LoadRows() {
				dst = encoder.appendRow(dst, row)
			}
			return dst, true
		})
		if err != nil {
			return writeError(into.table, err)
		}
	}
	return context.Cause(ctx)
}
