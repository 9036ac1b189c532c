package applypostgres

import (
	"context"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
)

// copyChunk is how much COPY data is prepared at a time.
const copyChunk = 64 << 10

// copyEncoder writes rows as COPY reads them.
type copyEncoder struct {
	encoding event.Encoding
	values   []event.Value
}

func (e *copyEncoder) appendRow(dst []byte, row event.Row) []byte {
	if e.encoding == event.Binary {
		return append(dst, row...)
	}
	e.values = row.Values(e.values)
	return postgres.AppendCopyText(dst, e.values)
}

func (e *copyEncoder) appendFrame(dst []byte, frame *event.Frame) []byte {
	if e.encoding == event.Binary {
		return append(dst, frame.Rows...)
	}
	for row := range frame.LoadRows() {
		dst = e.appendRow(dst, row)
	}
	return dst
}

// copyIn copies rows of table into a relation. It calls fill for more of them until that returns false.
func copyIn(ctx context.Context, conn *pgconn.PgConn, into string, table *event.Table, encoding event.Encoding, fill func([]byte) ([]byte, bool)) error {
	source := &copySource{fill: fill, more: true}
	if encoding == event.Binary {
		source.unread, source.trailer = []byte(postgres.CopyBinaryHeader), postgres.CopyBinaryTrailer
	}
	_, err := conn.CopyFrom(ctx, source, fmt.Sprintf("COPY %s (%s) FROM STDIN (FORMAT %s)", into, columnList(table), postgres.CopyFormat(encoding)))
	return err
}

type copySource struct {
	fill           func([]byte) ([]byte, bool)
	more           bool
	trailer        string
	buffer, unread []byte
}

func (s *copySource) Read(p []byte) (int, error) {
	for len(s.unread) == 0 {
		if !s.more {
			return 0, io.EOF
		}
		if s.buffer, s.more = s.fill(s.buffer[:0]); !s.more {
			s.buffer = append(s.buffer, s.trailer...)
		}
		s.unread = s.buffer
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}
