package apply

import (
	"context"
	"errors"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// maxUnacked bounds the server's bookkeeping for a target that gathers changes for long. Beyond it, messages are
// acked before they are committed, which after a crash costs a replay and loses nothing.
const maxUnacked = 20_000

// reader turns the stream into an unbroken series of segments, filling gaps by replay.
type reader struct {
	*session
	consumer *bus.Consumer
	out      chan<- *segment
}

func (r *reader) run(ctx context.Context, from event.LSN) error {
	stream := sequencer{deployment: r.deployment, position: from}
	acked := r.consumer.Start.Sequence
	var previous bus.Receipt
	var unreported, abandonedEpoch uint64
	for {
		e, receipt, err := r.consumer.Next()
		var next *segment
		var missingUntil event.LSN
		if err == nil {
			next, missingUntil, err = stream.add(e)
		}
		// Reading these again would end the same way. The next session starts after them, with a replay if need be.
		if errors.Is(err, errVoided) {
			r.consumer.Ack(previous)
		} else if errors.Is(err, bus.ErrUnreadable) {
			r.consumer.Ack(receipt)
		}
		if previous = receipt; err != nil {
			return err
		}
		if receipt.Sequence >= acked+maxUnacked {
			r.consumer.Ack(receipt)
			acked = receipt.Sequence
		}
		// Control must hear often enough to make room before the stream is full.
		r.report.Update(func(report *pb.TargetReport) { report.ReceivedSequence = receipt.Sequence })
		if unreported += uint64(len(e.GetFrame().GetRows()) + changeOverhead); unreported >= r.Bus.MaxBytes()/16 {
			r.report.Repeat()
			unreported = 0
		}

		switch {
		case next != nil:
			next.receipt = receipt
			err = send(ctx, r.out, next)
		case missingUntil != 0 && e.Epoch != abandonedEpoch:
			var rewound bool
			if stream.position, rewound, err = r.replay(ctx, stream.position, missingUntil); rewound {
				abandonedEpoch = e.Epoch
			}
		}
		if err != nil {
			return err
		}
	}
}

// replay passes on the changes after from, up to until or beyond, and returns the position reached.
// If capture has rewound the shared stream instead, they will come in a later epoch.
func (r *reader) replay(ctx context.Context, from, until event.LSN) (reached event.LSN, rewound bool, err error) {
	r.log.Info("the bus lacks changes that this target needs; replaying them from the slot", "from", from, "until", until)
	r.setPhase(pb.TargetPhase_TARGET_PHASE_REPLAYING)
	defer r.setPhase(pb.TargetPhase_TARGET_PHASE_STREAMING)
	request := &pb.ReplayRequest{Target: r.Name, FromLsn: uint64(from), UntilLsn: uint64(until)}
	replayed := sequencer{deployment: r.deployment, position: from}
	for packet, err := range r.Bus.Ask(ctx, bus.ReplayRequests, request) {
		if err != nil {
			return 0, false, err
		}
		if packet.GetRewound() {
			return from, true, nil
		}
		if packet.GetEvent() == nil {
			continue
		}
		next, _, err := replayed.add(packet.GetEvent())
		if err == nil && next != nil {
			err = send(ctx, r.out, next)
		}
		if err != nil {
			return 0, false, err
		}
	}
	if replayed.open || replayed.position < until {
		return 0, false, errors.New("the replay ended early")
	}
	return replayed.position, false, nil
}

func send[T any](ctx context.Context, to chan<- T, value T) error {
	select {
	case to <- value:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
