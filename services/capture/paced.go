package capture

import (
	"net"
	"time"
)

const (
	readBufferSize = 1 << 20
	// shortRead is a read that shows the walsender to be slower than we are.
	shortRead = 64 << 10
	// readPause is the least time from a short read to the next. Waking up for every message costs the sender more
	// than it costs us, and makes groups of a single transaction.
	readPause = 2 * time.Millisecond
)

// pacedReader buffers a replication connection, and tells when the buffer has run dry.
type pacedReader struct {
	conn   net.Conn
	idle   func() error
	buffer []byte
	unread []byte

	// readAt is when the buffer was last filled, and backlogged says that plenty was waiting.
	readAt     time.Time
	backlogged bool
	// idleErr is the error with which idle ended reading.
	idleErr error
}

func newPacedReader(conn net.Conn, idle func() error) *pacedReader {
	return &pacedReader{conn: conn, idle: idle, buffer: make([]byte, readBufferSize)}
}

func (r *pacedReader) Read(p []byte) (int, error) {
	if len(r.unread) == 0 {
		if r.idleErr = r.idle(); r.idleErr != nil {
			return 0, r.idleErr
		}
		if !r.backlogged {
			time.Sleep(readPause - time.Since(r.readAt))
		}
		if err := r.conn.SetReadDeadline(time.Now().Add(walsenderSilence)); err != nil {
			return 0, err
		}
		n, err := r.conn.Read(r.buffer)
		if n == 0 {
			return 0, err
		}
		r.unread, r.readAt, r.backlogged = r.buffer[:n], time.Now(), n > shortRead
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}
