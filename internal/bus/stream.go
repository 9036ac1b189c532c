package bus

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Stream is the pipeline's JetStream stream. It is not safe for concurrent use.
type Stream struct {
	bus    *Bus
	stream jetstream.Stream
}

// Usage is how full the stream is.
type Usage struct {
	// First and Last are the sequences of the oldest and newest message.
	First, Last     uint64
	Messages, Bytes uint64
}

// Stream opens the stream, creating it or bringing its settings up to date.
func (b *Bus) Stream(ctx context.Context) (*Stream, error) {
	wanted := jetstream.StreamConfig{
		Name:     b.stream,
		Subjects: []string{b.prefix + "table.>", b.commitSubject()},
		Storage:  jetstream.FileStorage,
		Replicas: max(b.settings.Replicas, 1),
		MaxBytes: b.settings.MaxBytes,
		// A full stream holds capture back. Only control removes messages.
		Retention: jetstream.LimitsPolicy,
		Discard:   jetstream.DiscardNew,
	}
	stream, err := b.js.Stream(ctx, b.stream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		stream, err = b.js.CreateStream(ctx, wanted)
	} else if err == nil {
		if have := stream.CachedInfo().Config; have.MaxBytes != wanted.MaxBytes || have.Replicas != wanted.Replicas {
			stream, err = b.js.UpdateStream(ctx, wanted)
		}
	}
	const unavailable = 503
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, jetstream.ErrJetStreamNotEnabled):
		return nil, fault.Transient(fault.New("JetStream does not answer on the NATS server").WithFix("start nats-server with -js"))
	case refused && refusal.Code != unavailable:
		return nil, fault.New("NATS refused the stream %s: %s", b.stream, refusal.Description).
			WithFix("lower bus.max_bytes or bus.replicas, or give the NATS account more storage")
	case err != nil:
		return nil, lost(err)
	}
	return &Stream{bus: b, stream: stream}, nil
}

// Usage asks the server how full the stream is.
func (s *Stream) Usage(ctx context.Context) (Usage, error) {
	info, err := s.stream.Info(ctx)
	if err != nil {
		return Usage{}, lost(err)
	}
	return Usage{First: info.State.FirstSeq, Last: info.State.LastSeq, Messages: info.State.Msgs, Bytes: info.State.Bytes}, nil
}

// Trim removes the messages up to and including a sequence.
func (s *Stream) Trim(ctx context.Context, through uint64) error {
	return lost(s.stream.Purge(ctx, jetstream.WithPurgeSequence(through+1)))
}

// LastMarker returns the newest marker in the stream, or nil if there is no readable one.
func (s *Stream) LastMarker(ctx context.Context) (*pb.Marker, error) {
	var last pb.Event
	msg, err := s.stream.GetLastMsgForSubject(ctx, s.bus.commitSubject())
	if err == nil {
		err = decode(msg.Header, msg.Data, &last)
	}
	if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) && !errors.Is(err, ErrUnreadable) {
		return nil, lost(err)
	}
	return last.GetMarker(), nil
}
