package control

import (
	"context"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// stallPatience is how long a target that takes nothing in may hold a full stream against the others.
	stallPatience = 10 * time.Second
	// largestMessage must always find room.
	largestMessage = 1 << 20
	crowdedPause   = 5 * time.Millisecond
)

// crowded reports whether the stream is close to holding capture back.
func crowded(usage bus.Usage, maxBytes uint64) bool { return usage.Bytes+largestMessage > maxBytes/4*3 }

// trimPoint returns the sequence up to which the stream may go. Trimming too much costs a replay, never data.
//
// While there is room, every target keeps what it has not committed. When there is none, targets that are reading
// keep only what they have not yet taken in, and the others keep nothing.
func (b *board) trimPoint(usage bus.Usage, maxBytes uint64, now time.Time) uint64 {
	// A sequence past the end is from a stream that has since been lost.
	valid := func(sequence uint64) uint64 {
		if sequence > usage.Last {
			return 0
		}
		return sequence
	}
	committed, moving, reading := usage.Last, noReader, noReader
	for _, name := range b.names {
		r := b.targetReport(name)
		committed = min(committed, valid(r.GetAckedSequence()))
		if r.GetPhase() != pb.TargetPhase_TARGET_PHASE_STREAMING || !b.targets[name].alive(now) {
			continue
		}
		received := valid(r.ReceivedSequence)
		reading = min(reading, received)
		if received == usage.Last || now.Sub(b.targets[name].receivedAt) < stallPatience {
			moving = min(moving, received)
		}
	}
	switch {
	case !crowded(usage, maxBytes) || reading == noReader:
		return committed
	case moving == noReader:
		return max(committed, reading)
	default:
		return max(committed, moving)
	}
}

const noReader = ^uint64(0)

// trim keeps the stream short: once a second, and upon every report while it is crowded.
func (s *Service) trim(ctx context.Context) error {
	stream, err := s.bus.Stream(ctx)
	if err != nil {
		return err
	}
	var trimmedAt time.Time
	for {
		_, changed := s.verdict.Get()
		usage, err := stream.Usage(ctx)
		if err != nil {
			return err
		}
		s.mu.Lock()
		through := s.board.trimPoint(usage, s.bus.MaxBytes(), time.Now())
		s.mu.Unlock()
		due := crowded(usage, s.bus.MaxBytes()) || time.Since(trimmedAt) > bus.ReportInterval
		if due && usage.Messages > 0 && through >= usage.First {
			if err := stream.Trim(ctx, through); err != nil {
				return err
			}
			trimmedAt = time.Now()
		}
		if err := retry.Sleep(ctx, crowdedPause); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
