package bus

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	prefetchBytes = 8 << 20
	// A message is needed until its target commits, however long that takes, and a redelivery would only arrive
	// out of order.
	ackWait = 365 * 24 * time.Hour
)

// Consumer reads the stream through a target's durable consumer.
type Consumer struct {
	bus      *Bus
	messages jetstream.MessagesContext
	stop     func() bool
	// Start is the receipt of the last message that was acked before this consumer was opened.
	Start Receipt
}

// Receipt stands for a message and all before it.
type Receipt struct {
	Sequence uint64
	reply    string
}

// Consumer resumes a durable consumer after its last acked message. It ends when ctx does.
func (s *Stream) Consumer(ctx context.Context, name string) (*Consumer, error) {
	usage, err := s.Usage(ctx)
	if err != nil {
		return nil, err
	}
	// Left as it is, the consumer would deliver newer messages before those that its last reader left unacked.
	// Making it anew also cuts that reader off.
	var floor uint64
	existing, err := s.stream.Consumer(ctx, name)
	if err == nil {
		info := existing.CachedInfo()
		floor = min(max(info.AckFloor.Stream, max(info.Config.OptStartSeq, 1)-1), usage.Last)
		err = s.stream.DeleteConsumer(ctx, name)
	}
	if err != nil && !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return nil, lost(err)
	}
	consumer, err := s.stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
		Durable:       name,
		DeliverPolicy: jetstream.DeliverByStartSequencePolicy,
		OptStartSeq:   floor + 1,
		AckPolicy:     jetstream.AckAllPolicy,
		AckWait:       ackWait,
		MaxAckPending: -1,
	})
	if err != nil {
		return nil, lost(err)
	}
	messages, err := consumer.Messages(jetstream.PullMaxBytes(prefetchBytes), jetstream.PullExpiry(10*time.Second),
		jetstream.PullHeartbeat(2*time.Second), jetstream.WithMessagesErrOnMissingHeartbeat(true))
	if err != nil {
		return nil, lost(err)
	}
	return &Consumer{bus: s.bus, messages: messages, stop: context.AfterFunc(ctx, messages.Stop), Start: Receipt{Sequence: floor}}, nil
}

// Next waits for the next event. Its receipt is valid even if the error is ErrUnreadable.
func (c *Consumer) Next() (*pb.Event, Receipt, error) {
	msg, err := c.messages.Next()
	if err != nil {
		return nil, Receipt{}, lost(err)
	}
	metadata, err := msg.Metadata()
	if err != nil {
		return nil, Receipt{}, lost(err)
	}
	event := new(pb.Event)
	return event, Receipt{Sequence: metadata.Sequence.Stream, reply: msg.Reply()}, decode(msg.Headers(), msg.Data(), event)
}

// Ack says that the messages up to a receipt need not be delivered again. A lost ack costs only a second reading.
// It may be called beside Next.
func (c *Consumer) Ack(receipt Receipt) {
	if receipt.reply != "" {
		_ = c.bus.conn.Publish(receipt.reply, []byte("+ACK"))
	}
}

// Close stops reading. The durable consumer stays.
func (c *Consumer) Close() {
	c.stop()
	c.messages.Stop()
}
