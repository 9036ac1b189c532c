package bus

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// serve answers load requests until the test ends. It does not wait for its subscription, since Ask must.
func serve(ctx context.Context, t *testing.T, b *Bus, answer func(context.Context, *pb.LoadRequest, *Sender) error) {
	ctx, stop := context.WithCancel(ctx)
	var serving sync.WaitGroup
	serving.Go(func() { _ = Serve(ctx, b, LoadRequests, answer) })
	t.Cleanup(func() {
		stop()
		serving.Wait()
	})
}

func rows(id uint32, size int) *pb.Packet {
	return &pb.Packet{Body: &pb.Packet_Rows{Rows: &pb.Frame{TableId: id, Rows: make([]byte, size)}}}
}

// drain asks, calls each for every packet, and returns how many came and how the pipe ended.
func drain(ctx context.Context, b *Bus, target string, each func(*pb.Packet)) (count int, err error) {
	for packet, err := range b.Ask(ctx, LoadRequests, &pb.LoadRequest{Target: target}) {
		if err != nil {
			return count, err
		}
		if count++; each != nil {
			each(packet)
		}
	}
	return count, nil
}

func TestPipeKeepsOrderAndStaysWithinItsWindow(t *testing.T) {
	ctx, connect := start(t)
	const size, window = 256 << 10, pipeWindow / (256 << 10)
	var sent atomic.Uint32
	serve(ctx, t, connect(), func(ctx context.Context, _ *pb.LoadRequest, sender *Sender) error {
		for ; sent.Load() < 2*window; sent.Add(1) {
			if err := sender.Send(ctx, rows(sent.Load(), size)); err != nil {
				return err
			}
		}
		return nil
	})
	var next uint32
	count, err := drain(ctx, connect(), "", func(packet *pb.Packet) {
		if next == 0 {
			eventually(ctx, t, "the window is full", func() bool { return sent.Load() >= window })
			time.Sleep(100 * time.Millisecond)
		}
		if id, sent := packet.GetRows().GetTableId(), sent.Load(); id != next || sent > next+1+window {
			t.Errorf("got packet %d, want %d, with %d sent", id, next, sent)
		}
		next++
	})
	if count != 2*window || err != nil {
		t.Errorf("got %d packets and %v", count, err)
	}
}

func TestPipeEndsWithTheSendersError(t *testing.T) {
	ctx, connect := start(t)
	failures := map[string]error{"lasting": errors.New("no \xff"), "transient": fault.Transient(errors.New("not now"))}
	serve(ctx, t, connect(), func(ctx context.Context, request *pb.LoadRequest, sender *Sender) error {
		return errors.Join(sender.Send(ctx, rows(1, 1)), failures[request.Target])
	})
	for name, want := range failures {
		count, err := drain(ctx, connect(), name, nil)
		if count != 1 || err == nil || err.Error() != fault.Text(want) || fault.IsTransient(err) != fault.IsTransient(want) {
			t.Errorf("%s: got %d packets and %v", name, count, err)
		}
	}
}

func TestPipeFailsWhenItsSenderDies(t *testing.T) {
	ctx, connect := start(t)
	capture := connect()
	serve(ctx, t, capture, func(ctx context.Context, _ *pb.LoadRequest, sender *Sender) error {
		err := sender.Send(ctx, rows(1, 1))
		<-ctx.Done()
		return err
	})
	if count, err := drain(ctx, connect(), "", func(*pb.Packet) { capture.Close() }); count != 1 || !fault.IsTransient(err) {
		t.Errorf("got %d packets and %v", count, err)
	}
}

func TestSenderFailsWhenItsReceiverLeaves(t *testing.T) {
	ctx, connect := start(t)
	ended := make(chan error, 1)
	serve(ctx, t, connect(), func(ctx context.Context, _ *pb.LoadRequest, sender *Sender) (err error) {
		for ; err == nil; time.Sleep(time.Millisecond) {
			err = sender.Send(ctx, rows(1, 1))
		}
		ended <- err
		return err
	})
	for _, err := range connect().Ask(ctx, LoadRequests, &pb.LoadRequest{}) {
		if err != nil {
			t.Fatal(err)
		}
		break
	}
	if err := <-ended; !errors.Is(err, ErrNoPeer) {
		t.Errorf("got %v", err)
	}
}

func TestPipeRefusesAnAnswerThatIsNotWholeOrNotOurs(t *testing.T) {
	ctx, connect := start(t)
	headers := map[string]nats.Header{
		"format version": {versionHeader: {"0"}, sentHeader: {"1"}},
		"went missing":   {versionHeader: {formatVersion}, sentHeader: {"2"}},
	}
	b := connect()
	for want, header := range headers {
		peer := must(b.conn.Subscribe(b.subject(LoadRequests), func(msg *nats.Msg) {
			_ = msg.RespondMsg(&nats.Msg{Header: header, Data: must(proto.Marshal(rows(1, 1)))})
		}))
		if count, err := drain(ctx, b, "", nil); count != 0 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %d packets and %v", want, count, err)
		}
		_ = peer.Unsubscribe()
	}
}

func TestListenDropsMessagesOfAnotherFormat(t *testing.T) {
	ctx, connect := start(t)
	b, heard := connect(), make(chan *pb.Plan, 2)
	err := errors.Join(
		Listen(ctx, b, Plans, func(plan *pb.Plan) { heard <- plan }),
		b.conn.PublishMsg(&nats.Msg{Subject: b.subject(Plans), Header: nats.Header{versionHeader: {"0"}}}),
		b.Announce(Plans, &pb.Plan{Greeting: true}),
	)
	if err != nil {
		t.Fatal(err)
	}
	eventually(ctx, t, "a plan is heard", func() bool { return len(heard) > 0 })
	if plan := <-heard; !plan.Greeting {
		t.Errorf("heard %v", plan)
	}
}
