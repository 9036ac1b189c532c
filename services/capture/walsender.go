package capture

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// heartbeatInterval is how often a marker flows on a quiet source, and the walsender is asked where it is.
	heartbeatInterval = time.Second
	// walsenderSilence is how long the walsender may say nothing. While it decodes changes that it does not send,
	// it answers only after half of its own timeout.
	walsenderSilence = 2 * time.Minute
	// groupLinger is the longest that a whole transaction waits for its group to close while more keep coming.
	groupLinger = 5 * time.Millisecond
	// xLogDataHeader is the size of what precedes a pgoutput message.
	xLogDataHeader = 25
)

// errLeaveStream ends streaming between transactions, to stop or to change gear.
var errLeaveStream = errors.New("leaving the stream")

// stream reads from a walsender until the stop position, or until the backlog is worth reading in chunks.
func (f *feed) stream(ctx context.Context) error {
	conn, err := f.source.endpoint.ConnectReplication(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	slot := f.settings.Slot()
	if f.replay && !f.borrows {
		slot = temporarySlotName()
		var confirmed string
		results, err := conn.Exec(ctx, f.copySlotSQL(slot)).ReadAll()
		if err == nil {
			confirmed = string(results[0].Rows[0][0])
		}
		if err := f.checkCopy(confirmed, err); err != nil {
			return err
		}
	}
	// Otherwise the driver may still have a read under way, and swallow the start of the stream.
	if err := conn.SyncConn(ctx); err != nil {
		return err
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return err
	}
	defer func() { _ = hijacked.Conn.Close() }()

	w := &walsender{feed: f, conn: hijacked.Conn}
	w.input = newPacedReader(hijacked.Conn, w.idle)
	group, ctx := errgroup.WithContext(ctx)
	defer context.AfterFunc(ctx, func() { _ = hijacked.Conn.Close() })()
	group.Go(func() error { return w.receive(ctx, group, slot) })
	if err := group.Wait(); !errors.Is(err, errLeaveStream) {
		return err
	}
	return nil
}

// walsender is one replication stream. One goroutine reads it, and another writes status updates,
// so that the server hears from us even while the bus holds the reader back.
type walsender struct {
	*feed
	conn  net.Conn
	input *pacedReader
	// closedAt is when a group was last closed.
	closedAt time.Time
	// asked is set to the server's position whenever it asks for a reply.
	asked watch.Value[event.LSN]
}

func (f *feed) startReplication(slot string, from event.LSN) *pgproto3.Query {
	var options []string
	for rest := f.pluginOptions(); len(rest) > 0; rest = rest[2:] {
		options = append(options, postgres.QuoteIdentifier(rest[0])+" "+postgres.QuoteLiteral(rest[1]))
	}
	return &pgproto3.Query{String: fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (%s)", postgres.QuoteIdentifier(slot), from, strings.Join(options, ", "))}
}

func (w *walsender) receive(ctx context.Context, group *errgroup.Group, slot string) error {
	frontend := pgproto3.NewFrontend(w.input, w.conn)
	frontend.Send(w.startReplication(slot, w.assembler.reached))
	if err := frontend.Flush(); err != nil {
		return fault.Transient(fmt.Errorf("starting replication: %w", err))
	}
	for {
		message, err := frontend.Receive()
		if w.input.idleErr != nil {
			return w.input.idleErr
		}
		if err != nil {
			return fault.Transient(fmt.Errorf("the replication connection broke: %w", err))
		}
		switch message := message.(type) {
		case *pgproto3.CopyData:
			err = w.copyData(message.Data)
		case *pgproto3.CopyBothResponse:
			if err = w.started(); err == nil {
				group.Go(func() error { return w.sendStatus(ctx) })
			}
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(message)
			if postgres.HasCode(err, codeInUse) {
				err = fault.Transient(err)
			}
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = fault.Transient(errors.New("the source ended replication, as it does when it shuts down"))
		}
		if err != nil {
			return err
		}
	}
}

// started runs once the slot is held, when nobody else can move it any more.
func (w *walsender) started() error {
	w.log.Debug("streaming", "from", w.assembler.reached)
	if w.replay {
		return nil
	}
	if err := w.refreshWAL(); err != nil {
		return err
	}
	return w.checkSlotBehind(event.LSN(w.wal.Load().slot.GetConfirmedLsn()))
}

func (w *walsender) copyData(data []byte) error {
	switch {
	case len(data) > xLogDataHeader && data[0] == pglogrepl.XLogDataByteID:
		if err := w.assembler.message(data[xLogDataHeader:]); err != nil || w.assembler.inTransaction {
			return err
		}
	case len(data) > 0 && data[0] == pglogrepl.PrimaryKeepaliveMessageByteID:
		keepalive, err := pglogrepl.ParsePrimaryKeepaliveMessage(data[1:])
		if err != nil {
			return err
		}
		if keepalive.ReplyRequested {
			w.asked.Set(keepalive.ServerWALEnd)
		}
		if w.assembler.advance(keepalive.ServerWALEnd); w.assembler.inTransaction {
			return nil
		}
	default:
		return errors.New("the walsender sent an unknown message")
	}
	return w.betweenTransactions()
}

// betweenTransactions closes the group if that is due, and decides whether to go on.
func (w *walsender) betweenTransactions() error {
	a := w.assembler
	age := w.input.readAt.Sub(w.closedAt)
	flush := event.LSN(w.plan.Load().GetFlushLsn())
	stopping := a.reached >= w.stop()
	due := a.holdsChanges() && age >= groupLinger ||
		age >= heartbeatInterval*9/10 || a.closed < flush && flush <= a.reached
	if !stopping && !due {
		return nil
	}
	if err := w.closeGroup(); err != nil {
		return err
	}
	if stopping || w.prefersChunks() {
		return errLeaveStream
	}
	return nil
}

// idle runs when everything received has been read.
func (w *walsender) idle() error {
	if w.assembler.holdsChanges() {
		return w.closeGroup()
	}
	return nil
}

func (w *walsender) closeGroup() error {
	w.closedAt = w.input.readAt
	return w.assembler.closeGroup()
}

// sendStatus relays the release position, and keeps asking the server for its own.
func (w *walsender) sendStatus(ctx context.Context) error {
	ticker := time.NewTicker(heartbeatInterval)
	defer ticker.Stop()
	output := pgproto3.NewFrontend(nil, w.conn)
	var confirmed event.LSN
	var previous *pb.Plan
	for tick := true; ; {
		plan, replanned := w.plan.Get()
		received, asked := w.asked.Get()
		if release := w.releaseIn(plan); release > confirmed && !w.replay {
			output.Send(status(release, release, false))
			confirmed = release
		}
		// A flush position of zero confirms nothing, and lets a source that is shutting down go by what we received.
		output.Send(status(received, 0, tick || plan.GetFlushLsn() != previous.GetFlushLsn()))
		if err := output.Flush(); err != nil {
			return nil // The reader has the better account of what happened.
		}
		previous, tick = plan, false
		select {
		case <-ticker.C:
			tick = true
		case <-replanned:
		case <-asked:
		case <-ctx.Done():
			return nil
		}
	}
}

// status encodes a standby status update. The library's encoder would turn a flush position of zero
// into a confirmation of all that was received.
func status(received, flushed event.LSN, wantReply bool) *pgproto3.CopyData {
	body := []byte{pglogrepl.StandbyStatusUpdateByteID}
	for _, field := range []uint64{uint64(received), uint64(flushed), uint64(flushed), uint64(time.Now().UnixMicro() - postgresEpoch)} {
		body = binary.BigEndian.AppendUint64(body, field)
	}
	if body = append(body, 0); wantReply {
		body[len(body)-1] = 1
	}
	return &pgproto3.CopyData{Data: body}
}
