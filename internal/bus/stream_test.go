package bus

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const testMaxBytes = 1 << 20

// must turns a failure of the set-up into a panic, which fails the test.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start starts a server, and returns a context that bounds the test and a way to connect.
func start(t *testing.T) (ctx context.Context, connect func() *Bus) {
	t.Parallel()
	embedded := must(StartEmbedded(t.TempDir(), testMaxBytes, slog.New(slog.DiscardHandler)))
	t.Cleanup(embedded.Stop)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx, func() *Bus {
		b := must(Connect("test", config.Bus{MaxBytes: testMaxBytes}, embedded))
		t.Cleanup(b.Close)
		return b
	}
}

func eventually(ctx context.Context, t *testing.T, what string, holds func() bool) {
	t.Helper()
	for ; !holds(); time.Sleep(2 * time.Millisecond) {
		if ctx.Err() != nil {
			t.Fatal("timed out waiting until", what)
		}
	}
}

// frames returns events with the indexes from first to last. Every other one is empty, so that it would fit
// where its predecessor does not.
func frames(first, last uint64, size int) (events []Addressed) {
	for index := first; index <= last; index++ {
		body := &pb.Event_Frame{Frame: &pb.Frame{Rows: make([]byte, size*int(index%2))}}
		events = append(events, Addressed{Event: &pb.Event{Index: index, Body: body}, Table: event.Name{Schema: "a.b", Table: "> *"}})
	}
	return events
}

func publish(ctx context.Context, t *testing.T, p *Publisher, events []Addressed) {
	t.Helper()
	if err := p.Publish(ctx, events); err != nil {
		t.Error(err)
	}
}

// expect reads the events with the indexes from first to last, and returns the last receipt.
func expect(t *testing.T, c *Consumer, first, last uint64) (receipt Receipt) {
	t.Helper()
	for index := first; index <= last; index++ {
		e, r, err := c.Next()
		if receipt = r; e.GetIndex() != index || err != nil {
			t.Fatalf("got event %d, want %d: %v", e.GetIndex(), index, err)
		}
	}
	return receipt
}

func TestFullStreamHoldsThePublisherBackAndDropsNothing(t *testing.T) {
	ctx, connect := start(t)
	// Five large frames fill the stream.
	const count, room, size = 40, 10, 200_000
	stream := must(connect().Stream(ctx))
	publisher, consumer := must(stream.Publisher(ctx)), must(stream.Consumer(ctx, "a"))
	defer consumer.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		publish(ctx, t, publisher, frames(1, count, size))
	}()
	for first := uint64(1); first < count; first += room {
		receipt := expect(t, consumer, first, first+room-1)
		time.Sleep(2 * fullStreamPause)
		if usage := must(stream.Usage(ctx)); usage.First != first || usage.Messages != room {
			t.Fatalf("the full stream is %+v, want %d messages from %d", usage, room, first)
		}
		if err := stream.Trim(ctx, receipt.Sequence); err != nil {
			t.Fatal(err)
		}
	}
	<-done
}

func TestConsumerResumesAfterItsLastAck(t *testing.T) {
	ctx, connect := start(t)
	stream := must(connect().Stream(ctx))
	publisher := must(stream.Publisher(ctx))
	publish(ctx, t, publisher, frames(1, 10, 1))
	first := must(stream.Consumer(ctx, "a"))
	defer first.Close()
	first.Ack(expect(t, first, 1, 4))
	expect(t, first, 5, 10)
	eventually(ctx, t, "the ack counts", func() bool { return must(stream.stream.Consumer(ctx, "a")).CachedInfo().AckFloor.Stream == 4 })

	// Neither a reader that is still there nor one that acked nothing moves the start.
	for _, last := range []uint64{11, 12} {
		next := must(stream.Consumer(ctx, "a"))
		publish(ctx, t, publisher, frames(last, last, 1))
		if expect(t, next, 5, last); next.Start.Sequence != 4 {
			t.Errorf("it starts after %d, want 4", next.Start.Sequence)
		}
		next.Close()
	}
	if e, _, err := first.Next(); err == nil {
		t.Errorf("the replaced reader got %v", e)
	}
	other := must(stream.Consumer(ctx, "b"))
	defer other.Close()
	expect(t, other, 1, 12)
}

func TestOvertakenPublisherFails(t *testing.T) {
	ctx, connect := start(t)
	stream := must(connect().Stream(ctx))
	// The first round starts on an empty stream. In the last, the rival's lead is shorter than the stale flight.
	for _, flight := range []uint64{1, 1, 3} {
		stale, rival := must(stream.Publisher(ctx)), must(must(connect().Stream(ctx)).Publisher(ctx))
		publish(ctx, t, rival, frames(1, 1, 1))
		if err := stale.Publish(ctx, frames(1, flight, 1)); err == nil {
			t.Errorf("an overtaken publisher stored a flight of %d", flight)
		}
	}
}

func TestStoredMessageOfAnotherFormatIsUnreadable(t *testing.T) {
	ctx, connect := start(t)
	b := connect()
	stream := must(b.Stream(ctx))
	publish(ctx, t, must(stream.Publisher(ctx)), []Addressed{{Event: &pb.Event{Index: 1, Body: &pb.Event_Marker{Marker: &pb.Marker{ToLsn: 9}}}}})
	if marker := must(stream.LastMarker(ctx)); marker.GetToLsn() != 9 {
		t.Errorf("the last marker is %v", marker)
	}
	must(b.js.PublishMsg(ctx, &nats.Msg{Subject: b.commitSubject(), Header: nats.Header{versionHeader: {"0"}}}))
	consumer := must(stream.Consumer(ctx, "a"))
	defer consumer.Close()
	expect(t, consumer, 1, 1)
	if _, receipt, err := consumer.Next(); !errors.Is(err, ErrUnreadable) || receipt.Sequence != 2 {
		t.Errorf("got %v at %d", err, receipt.Sequence)
	}
	if marker := must(stream.LastMarker(ctx)); marker != nil {
		t.Errorf("the last marker is %v", marker)
	}
}
