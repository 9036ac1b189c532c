package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// A flight is the messages sent before their acks are awaited. It stays far below the server's ingest queue,
	// which drops what it cannot hold.
	flightMessages = 1000
	flightBytes    = 4 << 20

	fullStreamPause = 20 * time.Millisecond
	errStoreFailed  = jetstream.ErrorCode(10077)
)

// Addressed is an event and, for a frame, the table whose subject it goes to.
type Addressed struct {
	Event *pb.Event
	Table event.Name
}

// Publisher appends events to the stream, in order and without holes.
//
// Each message names the sequence that it must follow. So a refused message takes its successors with it,
// and a publisher that another has overtaken fails within a flight. Readers discard what two epochs have interleaved.
type Publisher struct {
	bus    *Bus
	last   uint64
	buffer []byte
}

// Publisher returns a publisher that continues after the stream's present end.
func (s *Stream) Publisher(ctx context.Context) (*Publisher, error) {
	usage, err := s.Usage(ctx)
	return &Publisher{bus: s.bus, last: usage.Last}, err
}

// Publish returns when the stream has all the events. It waits for as long as the stream is full.
// After an error the publisher is useless, and some of the events may have been stored.
func (p *Publisher) Publish(ctx context.Context, events []Addressed) error {
	limit := flightMessages
	for len(events) > 0 {
		stored, err := p.fly(ctx, events[:min(len(events), limit)])
		events, limit = events[stored:], flightMessages
		if refusal, ok := errors.AsType[*jetstream.APIError](err); ok && refusal.ErrorCode == errStoreFailed && refusal.Description == server.ErrMaxBytes.Error() {
			// Probe with a single message until there is room again.
			limit, err = 1, retry.Sleep(ctx, fullStreamPause)
		}
		if err != nil {
			return lost(fmt.Errorf("publishing: %w", err))
		}
	}
	return nil
}

// fly sends a flight from the start of events, and returns how many were stored.
func (p *Publisher) fly(ctx context.Context, events []Addressed) (stored int, err error) {
	var acks []jetstream.PubAckFuture
	for size := 0; len(acks) < len(events) && size < flightBytes; {
		msg, err := p.message(events[len(acks)])
		if err != nil {
			return 0, err
		}
		ack, err := p.bus.js.PublishMsgAsync(msg,
			jetstream.WithExpectLastSequence(p.last+uint64(len(acks))), jetstream.WithRetryAttempts(0))
		if err != nil {
			return 0, err
		}
		acks, size, p.buffer = append(acks, ack), size+len(msg.Data), msg.Data
	}
	// Await every answer, so that no message of this flight is still under way when it is sent again.
	for _, ack := range acks {
		select {
		case <-ack.Ok():
			if err != nil {
				return stored, errors.New("another process is publishing to the stream")
			}
			stored++
			p.last++
		case refusal := <-ack.Err():
			if err == nil {
				err = refusal
			}
		case <-ctx.Done():
			return stored, context.Cause(ctx)
		}
	}
	return stored, err
}

func (p *Publisher) message(e Addressed) (*nats.Msg, error) {
	frame := e.Event.GetFrame()
	if frame == nil {
		return encode(p.bus.commitSubject(), e.Event, p.buffer)
	}
	msg, err := encode(p.bus.tableSubject(e.Table.Schema, e.Table.Table), e.Event, p.buffer)
	if err == nil {
		msg.Header.Set(tableHeader, strconv.FormatUint(uint64(frame.TableId), 10))
	}
	return msg, err
}
