package postgres

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// readBufferSize replaces the driver's 8 KiB, which costs a system call every few rows.
	readBufferSize = 256 << 10
	cancelTimeout  = 2 * time.Second
)

// tuneWire sets up buffering and cancellation. The config then serves one connection only.
func tuneWire(config *pgconn.Config) {
	streaming := new(atomic.Bool)
	config.BuildFrontend = func(r io.Reader, w io.Writer) *pgproto3.Frontend {
		return pgproto3.NewFrontend(bufio.NewReaderSize(r, readBufferSize), queryObserver{w, streaming})
	}
	config.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return canceller{&pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn()}, conn, streaming}
	}
}

// canceller interrupts a call as the driver does, and has the server cancel the statement
// before the call returns. The driver asks in the background, too late for a process that exits.
type canceller struct {
	ctxwatch.Handler
	conn      *pgconn.PgConn
	streaming *atomic.Bool
}

func (c canceller) HandleUnwatchAfterCancel() {
	if !c.streaming.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), cancelTimeout)
		defer cancel()
		_ = c.conn.CancelRequest(ctx) // a server out of reach ends the statement by its keepalives
	}
	c.Handler.HandleUnwatchAfterCancel()
}

// queryObserver notes whether the latest query started a replication stream.
type queryObserver struct {
	io.Writer
	streaming *atomic.Bool
}

func (o queryObserver) Write(message []byte) (int, error) {
	const headerSize = 5 // type and length
	if len(message) > headerSize && message[0] == 'Q' {
		o.streaming.Store(bytes.HasPrefix(message[headerSize:], []byte("START_REPLICATION")))
	}
	return o.Writer.Write(message)
}
