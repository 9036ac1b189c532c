package bus

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// A pipe carries the answer to one request as numbered packets in plain NATS messages. The receiver returns credit
// as it reads, which bounds what is under way, and the sender answers each credit with an empty message. So either
// end notices a lost message or a dead peer, and fails: what a pipe carries can always be asked for again.
const (
	pipeWindow    = 8 << 20
	pipeHeartbeat = time.Second
	pipeSilence   = 15 * time.Second

	// sentHeader counts the packets sent so far.
	sentHeader   = "Tailrace-Sent"
	creditSuffix = ".credit"
	// packetOverhead is charged for each packet, so that tiny ones are bounded too.
	packetOverhead = 512
)

// ErrNoPeer means that nobody listens at the other end of a pipe.
var ErrNoPeer = errors.New("the other service is not running")

// Ask sends a request and yields the packets of the answer, or an error as the last thing.
// While nobody serves the topic, it waits.
func (b *Bus) Ask(ctx context.Context, topic Topic, request proto.Message) iter.Seq2[*pb.Packet, error] {
	return func(yield func(*pb.Packet, error) bool) {
		for pause := time.Millisecond; ; pause = min(pause+pause/2, pipeHeartbeat/2) {
			answered, err := b.ask(ctx, topic, request, yield)
			if !answered && errors.Is(err, ErrNoPeer) {
				if err = retry.Sleep(ctx, pause); err == nil {
					continue
				}
			}
			if err != nil {
				yield(nil, err)
			}
			return
		}
	}
}

func (b *Bus) ask(ctx context.Context, topic Topic, request proto.Message, yield func(*pb.Packet, error) bool) (answered bool, err error) {
	r, err := b.request(topic, request)
	if err != nil {
		return false, err
	}
	defer r.close()
	for ; ; answered = true {
		packet, err := r.next(ctx)
		if err != nil {
			return answered, err
		}
		if packet.GetEnd() || !yield(packet, nil) {
			return true, nil
		}
	}
}

// receiver is the requesting end of a pipe.
type receiver struct {
	bus          *Bus
	subscription *nats.Subscription
	stop         context.CancelFunc
	accepted     bool
	packets      uint64
	consumed     atomic.Uint64
	credited     uint64
}

func (b *Bus) request(topic Topic, request proto.Message) (*receiver, error) {
	msg, err := encode(b.subject(topic), request, nil)
	if err != nil {
		return nil, err
	}
	msg.Reply = b.conn.NewInbox()
	subscription, err := b.conn.SubscribeSync(msg.Reply)
	if err != nil {
		return nil, lost(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	r := &receiver{bus: b, subscription: subscription, stop: stop}
	if err := b.conn.PublishMsg(msg); err != nil {
		r.close()
		return nil, lost(err)
	}
	go func() {
		ticker := time.NewTicker(pipeHeartbeat)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				r.credit()
			case <-ctx.Done():
				return
			}
		}
	}()
	return r, nil
}

func (r *receiver) credit() {
	inbox := r.subscription.Subject
	_ = r.bus.conn.PublishRequest(inbox+creditSuffix, inbox, strconv.AppendUint(nil, r.consumed.Load(), 10))
}

// next returns the next packet, or the error with which the sender gave up.
func (r *receiver) next(ctx context.Context) (*pb.Packet, error) {
	msg, err := r.nextData(ctx)
	if err != nil {
		return nil, err
	}
	if consumed := r.consumed.Add(uint64(len(msg.Data) + packetOverhead)); consumed-r.credited >= pipeWindow/8 {
		r.credited = consumed
		r.credit()
	}
	packet := new(pb.Packet)
	if err := decode(msg.Header, msg.Data, packet); err != nil {
		return nil, err
	}
	switch failure := packet.GetFailure(); {
	case failure.GetTransient():
		return nil, fault.Transient(errors.New(failure.Message))
	case failure != nil:
		return nil, errors.New(failure.Message)
	}
	return packet, nil
}

func (r *receiver) nextData(ctx context.Context) (*nats.Msg, error) {
	for {
		// The server says at once that nobody listens, unless somebody is watching all subjects.
		silence := pipeHeartbeat
		if r.accepted {
			silence = pipeSilence
		}
		patient, cancel := context.WithTimeout(ctx, silence)
		msg, err := r.subscription.NextMsgWithContext(patient)
		cancel()
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(err, nats.ErrNoResponders) || !r.accepted && errors.Is(err, context.DeadlineExceeded):
			return nil, fault.Transient(ErrNoPeer)
		case err != nil:
			return nil, lost(fmt.Errorf("waiting for an answer: %w", err))
		}
		if r.accepted = true; len(msg.Data) > 0 {
			r.packets++
		}
		if msg.Header.Get(sentHeader) != strconv.FormatUint(r.packets, 10) {
			return nil, lost(errors.New("part of an answer went missing"))
		}
		if len(msg.Data) > 0 {
			return msg, nil
		}
	}
}

// close ends the pipe. The sender fails if it had more to send.
func (r *receiver) close() {
	r.stop()
	_ = r.subscription.Unsubscribe()
}

// Sender is the answering end of a pipe.
type Sender struct {
	bus          *Bus
	inbox        string
	subscription *nats.Subscription
	// gone ends when the receiver does.
	gone     context.Context //nolint:containedctx // It is the pipe's lifetime, not a call's.
	hangUp   context.CancelCauseFunc
	silence  *time.Timer
	consumed watch.Value[uint64]
	sent     uint64
	buffer   []byte

	mu      sync.Mutex // keeps packets and heartbeats in the order of their numbers
	packets uint64
}

// Serve answers each request on the topic in a goroutine of its own, and blocks until ctx ends and all are done.
// The pipe ends with what answer returns, and answer's context ends if the requester goes away.
func Serve[M any, P Message[M]](ctx context.Context, b *Bus, topic Topic, answer func(context.Context, P, *Sender) error) error {
	subscription, err := b.conn.SubscribeSync(b.subject(topic))
	if err != nil {
		return lost(err)
	}
	var answers sync.WaitGroup
	defer answers.Wait()
	defer func() { _ = subscription.Unsubscribe() }()
	for {
		msg, err := subscription.NextMsgWithContext(ctx)
		if err != nil {
			return lost(err)
		}
		sender, err := b.accept(ctx, msg.Reply)
		if err != nil {
			continue // Without a reply subject there is nobody to tell.
		}
		answers.Go(func() {
			request := P(new(M))
			err := decode(msg.Header, msg.Data, request)
			if err == nil {
				err = answer(sender.gone, request, sender)
			}
			if err != nil && ctx.Err() != nil {
				err = fault.Transient(errors.New("the other service is stopping"))
			}
			sender.finish(err)
		})
	}
}

func (b *Bus) accept(ctx context.Context, inbox string) (*Sender, error) {
	s := &Sender{bus: b, inbox: inbox}
	s.gone, s.hangUp = context.WithCancelCause(ctx)
	s.silence = time.AfterFunc(pipeSilence, func() { s.hangUp(fault.Transient(ErrNoPeer)) })
	var err error
	s.subscription, err = b.conn.Subscribe(inbox+creditSuffix, func(msg *nats.Msg) {
		consumed, err := strconv.ParseUint(string(msg.Data), 10, 64)
		if err != nil {
			// The server's notice that nobody listens has no body.
			s.hangUp(fault.Transient(ErrNoPeer))
			return
		}
		s.silence.Reset(pipeSilence)
		s.consumed.Set(max(consumed, s.consumed.Load()))
		_ = s.publish(nil)
	})
	if err == nil {
		err = s.publish(nil)
	}
	if err != nil {
		s.hangUp(err)
	}
	return s, err
}

// Send sends a packet, waiting while the receiver is too far behind. It must not be called concurrently.
func (s *Sender) Send(ctx context.Context, packet *pb.Packet) error {
	data, err := proto.MarshalOptions{}.MarshalAppend(s.buffer[:0], packet)
	if s.buffer = data; err != nil {
		return fmt.Errorf("encoding a packet: %w", err)
	}
	for {
		consumed, changed := s.consumed.Get()
		if s.gone.Err() != nil {
			return context.Cause(s.gone)
		}
		if s.sent-consumed < pipeWindow {
			s.sent += uint64(len(data) + packetOverhead)
			return s.publish(data)
		}
		select {
		case <-changed:
		case <-s.gone.Done():
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (s *Sender) publish(data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(data) > 0 {
		s.packets++
	}
	return lost(s.bus.conn.PublishMsg(&nats.Msg{
		Subject: s.inbox,
		Reply:   s.inbox + creditSuffix,
		Data:    data,
		Header:  nats.Header{versionHeader: {formatVersion}, sentHeader: {strconv.FormatUint(s.packets, 10)}},
	}))
}

func (s *Sender) finish(cause error) {
	last := &pb.Packet{Body: &pb.Packet_End{End: true}}
	if cause != nil {
		last.Body = &pb.Packet_Failure{Failure: &pb.Failure{Message: fault.Text(cause), Transient: fault.IsTransient(cause)}}
	}
	if data, err := proto.Marshal(last); err == nil {
		_ = s.publish(data)
	}
	s.silence.Stop()
	s.hangUp(nil)
	_ = s.subscription.Unsubscribe()
}
