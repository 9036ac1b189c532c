package capture

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	// minChunk is small, because nothing of a chunk arrives before all of it is decoded.
	minChunk = 4 << 20
	// headMargin keeps a chunk away from the flush position, which may lie inside a record and block the read.
	headMargin = 1 << 20
	// barrenStride is how far a chunk reaches after one that held nothing.
	barrenStride = 256 << 20
)

// decodingMemorySQL lets a large transaction be decoded in memory, since spilling it costs system calls for each change.
// It leaves a setting that somebody has chosen, and takes no more than shared_buffers or 256 MB.
const decodingMemorySQL = `SELECT set_config(name, greatest(setting::bigint, least(pg_size_bytes(current_setting('shared_buffers')) / 1024, 262144))::text, false)
	FROM pg_settings WHERE name = 'logical_decoding_work_mem' AND source = 'default'`

// readChunks works off a backlog through SQL, and returns near the head or at the stop position.
// The function that it reads with confirms what it returns, so it reads from a temporary copy of the slot.
func (f *feed) readChunks(ctx context.Context) error {
	conn, err := f.source.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	if _, err := conn.Exec(ctx, decodingMemorySQL); err != nil {
		return err
	}
	slot := &slotCopy{conn: conn, name: temporarySlotName()}
	var confirmed string
	err = conn.QueryRow(ctx, f.copySlotSQL(slot.name)).Scan(&confirmed)
	if err := f.checkCopy(confirmed, err); err != nil {
		return err
	}
	if confirmed != f.assembler.reached.String() {
		if err := slot.advance(ctx, f.assembler.reached); err != nil {
			return err
		}
	}
	if !f.replay {
		defer f.releaseMeanwhile(ctx)()
	}

	barren := false
	for previous := event.LSN(0); ; previous = slot.restart {
		if err := slot.inspect(ctx); err != nil {
			return err
		}
		f.assembler.advance(slot.confirmed)
		if err := f.assembler.closeGroup(); err != nil {
			return err
		}
		// One read moves the restart position to the first point that it passes. A second, cheap one takes it to the last.
		if previous != 0 && slot.restart > previous && f.assembler.closed < f.stop() {
			if err := slot.advance(ctx, slot.confirmed); err != nil {
				return err
			}
			if err := slot.inspect(ctx); err != nil {
				return err
			}
		}
		end, more := nextChunk(slot.restart, f.assembler.closed, slot.head, f.stop())
		if !more {
			if f.assembler.closed-slot.restart > maxReread || previous == 0 {
				f.chunksFailedAt = slot.head
			}
			return f.refreshWAL()
		}
		if barren {
			// This may be inside one large transaction, which each further chunk would decode again for nothing.
			end = max(end, min(chunkGoal(slot.head, f.stop()), f.assembler.closed+barrenStride))
		}
		f.log.Debug("reading a chunk", "from", f.assembler.closed, "to", end, "decoding_from", slot.restart)
		messages, err := f.readChunk(ctx, conn.PgConn(), slot.name, end)
		if err != nil {
			return err
		}
		barren = messages == 0
	}
}

// nextChunk returns where the chunk after position should end, or false if it is time to stream or stop.
// Each chunk decodes again from restart, so it must be at least that long for the total to stay linear.
func nextChunk(restart, position, head, stop event.LSN) (end event.LSN, more bool) {
	reread := position - min(restart, position)
	goal := chunkGoal(head, stop)
	if position >= goal || reread > maxReread || stop > head && goal < position+backlogThreshold/2 {
		return 0, false
	}
	// The last chunk costs most, so the ends are laid out backwards from the goal, at a half, an eighth and so on.
	for end, parts := goal, event.LSN(2); ; parts = 4 {
		nearer := position - reread + (end-position+reread)/parts
		if nearer < position+max(minChunk, reread) {
			return end, true
		}
		end = nearer
	}
}

// chunkGoal returns the furthest that a chunk may reach.
func chunkGoal(head, stop event.LSN) event.LSN {
	if stop > head {
		return head - min(head, headMargin)
	}
	return stop
}

func (f *feed) readChunk(ctx context.Context, conn *pgconn.PgConn, slot string, end event.LSN) (messages int, err error) {
	options, err := pgtype.NewMap().Encode(pgtype.TextArrayOID, pgtype.TextFormatCode, f.pluginOptions(), nil)
	if err != nil {
		return 0, err
	}
	result := conn.ExecParams(ctx, "SELECT data FROM pg_logical_slot_get_binary_changes($1, $2, NULL, VARIADIC $3::text[])",
		[][]byte{[]byte(slot), []byte(end.String()), options}, nil, nil, []int16{pgtype.BinaryFormatCode})
	for ; result.NextRow(); messages++ {
		if err := f.assembler.message(result.Values()[0]); err != nil {
			_ = conn.Conn().Close() // Spares reading the rest.
			_, _ = result.Close()
			return 0, err
		}
	}
	if _, err := result.Close(); err != nil {
		return 0, fmt.Errorf("reading changes up to %s: %w", end, err)
	}
	return messages, nil
}

// slotCopy is a temporary copy of the slot, and where it stood when last inspected.
type slotCopy struct {
	conn                     *pgx.Conn
	name                     string
	confirmed, restart, head event.LSN
}

func (s *slotCopy) advance(ctx context.Context, to event.LSN) error {
	_, err := s.conn.Exec(ctx, "SELECT pg_replication_slot_advance($1, $2::text::pg_lsn)", s.name, to.String())
	return err
}

func (s *slotCopy) inspect(ctx context.Context) error {
	return s.conn.QueryRow(ctx, `SELECT confirmed_flush_lsn::text, restart_lsn::text, pg_current_wal_flush_lsn()::text
		FROM pg_replication_slots WHERE slot_name = $1`, s.name).Scan(&s.confirmed, &s.restart, &s.head)
}
