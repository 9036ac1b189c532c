package capture

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// copyReader gathers the output of COPY TO into frames. The server sends each row in a message of its own,
// and each message comes in one call of Write.
type copyReader struct {
	table    *event.Table
	encoding event.Encoding
	emit     func(*pb.Frame) error
	rows     []byte
	started  bool
}

// newCopyReader returns a reader whose frames are valid only during the call of emit.
func newCopyReader(table *event.Table, emit func(*pb.Frame) error) *copyReader {
	r := &copyReader{table: table, encoding: event.Text, emit: emit}
	if event.SupportsBinary(table) {
		r.encoding = event.Binary
	}
	return r
}

func (r *copyReader) format() string { return postgres.CopyFormat(r.encoding) }

func (r *copyReader) formatCode() int16 {
	if r.encoding == event.Binary {
		return pgtype.BinaryFormatCode
	}
	return pgtype.TextFormatCode
}

// readResult takes the rows of a query instead of a COPY, and flushes.
func (r *copyReader) readResult(result *pgconn.ResultReader) error {
	var err error
	for err == nil && result.NextRow() {
		r.rows = event.AppendCount(r.rows, len(result.Values()))
		for _, data := range result.Values() {
			value := event.Value{Data: data}
			if data == nil {
				value.Kind = event.Null
			}
			r.rows = event.AppendValue(r.rows, value)
		}
		if len(r.rows) > event.FrameSize/2 {
			err = r.flush()
		}
	}
	if _, failure := result.Close(); err != nil || failure != nil {
		return cmp.Or(err, failure)
	}
	return r.flush()
}

func (r *copyReader) Write(message []byte) (int, error) {
	if len(r.rows)+len(message) > event.FrameSize-event.FrameSize/8 {
		if err := r.flush(); err != nil {
			return 0, err
		}
	}
	if r.encoding == event.Text {
		var err error
		if r.rows, err = postgres.AppendRowFromCopyText(r.rows, message); err != nil {
			return 0, fmt.Errorf("reading COPY output: %w", err)
		}
		return len(message), nil
	}
	row := message
	if !r.started {
		if row, r.started = bytes.CutPrefix(message, []byte(postgres.CopyBinaryHeader)); !r.started {
			return 0, errors.New("COPY output has an unknown header")
		}
	}
	if string(row) != postgres.CopyBinaryTrailer {
		r.rows = append(r.rows, row...)
	}
	return len(message), nil
}

func (r *copyReader) flush() error {
	if len(r.rows) == 0 {
		return nil
	}
	frame := &pb.Frame{TableId: r.table.Id, Layout: r.table.Layout, Encoding: r.encoding, Rows: r.rows}
	r.rows = r.rows[:0]
	return r.emit(frame)
}
