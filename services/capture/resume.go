package capture

import (
	"context"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// An interrupted load resumes by pages. As long as a table keeps its file, a row that nothing has touched stays where
// it is. So the shadow forgets every key that the WAL shows touched since its snapshot, those that now lie in the
// pages that it has are read again, and the other pages are read as usual.

// maxTouchedBytes bounds the keys held for one load. A table with more starts over.
const maxTouchedBytes = 32 << 20

// resumption is what a table's shadow has, and which of that is out of date.
type resumption struct {
	since event.LSN
	done  []*pb.PageRange
	// keys holds rows of just the key's values.
	keys     map[string]struct{}
	encoding event.Encoding
}

func (r *resumption) keyFrame(table uint32) *pb.Frame {
	frame := &pb.Frame{TableId: table, Encoding: r.encoding}
	for key := range r.keys {
		frame.Rows = append(frame.Rows, key...)
	}
	return frame
}

// resume sets resumed on each table whose shadow can be brought to a position.
func (s *session) resume(ctx context.Context, tables []*tableLoad, shadows []*pb.Shadow, position event.LSN) error {
	byID := make(map[uint32]*tableLoad, len(tables))
	for _, table := range tables {
		byID[table.Id] = table
	}
	from, scan := position, touchedKeys{tables: make(map[uint32]*tableLoad)}
	for _, shadow := range shadows {
		table := byID[shadow.TableId]
		if table != nil && table.Version == shadow.Version && !table.Unpublished && len(shadow.Ranges) > 0 &&
			shadow.Since >= s.wal.Load().slot.GetConfirmedLsn() {
			table.resumed = &resumption{since: event.LSN(shadow.Since), done: mergeRanges(shadow.Ranges), keys: make(map[string]struct{})}
			from, scan.tables[table.Id] = min(from, table.resumed.since), table
		}
	}
	if len(scan.tables) == 0 {
		return nil
	}
	f := s.newFeed(from, func() event.LSN { return position }, scan.take)
	f.replay = true
	err := f.run(ctx)
	if errors.Is(err, errNoCopy) && s.plan.Load().GetStartLsn() == 0 {
		err = s.borrowSlot(ctx, f)
	}
	if err != nil && ctx.Err() == nil {
		s.log.Info("starting an interrupted load over", "reason", err)
		for _, table := range scan.tables {
			table.resumed = nil
		}
	}
	return ctx.Err()
}

// borrowSlot runs a feed on the slot itself, which is idle until some target has a position.
func (s *session) borrowSlot(ctx context.Context, f *feed) error {
	f.borrows = true
	for deadline := time.Now().Add(lockPatience); ; {
		// Another target's load may be borrowing it.
		if err := f.run(ctx); !postgres.HasCode(err, codeInUse) || time.Now().After(deadline) {
			return err
		}
		if err := retry.Sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
}

// touchedKeys collects, from the stream, the keys that resumed tables must forget.
type touchedKeys struct {
	tables map[uint32]*tableLoad
	joiner event.Joiner
	size   int
	values []event.Value
	key    []byte
}

func (t *touchedKeys) take(events []bus.Addressed) error {
	for _, e := range events {
		piece := e.Event.GetFrame()
		if t.tables[piece.GetTableId()] == nil {
			continue
		}
		frame, err := t.joiner.Add(piece)
		if err != nil {
			return err
		}
		if table := t.tables[piece.TableId]; frame != nil && !t.note(table, frame) {
			table.resumed = nil
			delete(t.tables, table.Id)
		}
	}
	return nil
}

// note reports whether the table can still be resumed.
func (t *touchedKeys) note(table *tableLoad, frame *event.Frame) bool {
	r := table.resumed
	for cursor := frame.Changes(r.since); cursor.Next(); {
		if len(table.Key) == 0 || table.KeyUnenforced || frame.Layout != table.Layout || cursor.Operation == event.Truncate || t.size > maxTouchedBytes {
			return false
		}
		r.encoding = frame.Encoding
		for _, row := range []event.Row{cursor.Old, cursor.New} {
			if row == nil {
				continue
			}
			t.values = row.Values(t.values)
			t.key = event.AppendKey(t.key[:0], table.Table, t.values)
			if _, known := r.keys[string(t.key)]; !known {
				r.keys[string(t.key)], t.size = struct{}{}, t.size+len(t.key)+changeSize
			}
		}
	}
	return true
}
