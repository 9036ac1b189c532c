package capture

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// publishQueue is how many segments may wait while decoding goes on.
const publishQueue = 4

// errRewound ends an epoch because a target needs the stream to start again from an earlier position.
var errRewound = errors.New("the stream is being rewound")

// publish feeds the shared stream, one epoch after another, until something fails.
func (s *session) publish(ctx context.Context) error {
	for {
		// Switching to text needs a new epoch as well.
		if err := s.publishEpoch(ctx); !errors.Is(err, errRewound) && !errors.Is(err, errNeedsText) {
			return err
		}
	}
}

func (s *session) publishEpoch(ctx context.Context) error {
	stream, err := s.bus.Stream(ctx)
	if err != nil {
		return err
	}
	from, err := s.startPosition(ctx, stream)
	if err != nil {
		return err
	}
	publisher, err := stream.Publisher(ctx)
	if err != nil {
		return err
	}
	s.report.Update(func(report *pb.SourceReport) { report.LastChangeLsn = max(report.LastChangeLsn, uint64(from)) })

	group, ctx := errgroup.WithContext(ctx)
	segments := make(chan []bus.Addressed, publishQueue)
	stop := func() event.LSN {
		if position := s.plan.Load().GetStopLsn(); position != 0 {
			return event.LSN(position)
		}
		return never
	}
	f := s.newFeed(from, stop, func(events []bus.Addressed) error {
		select {
		case segments <- events:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
	group.Go(func() error {
		for {
			if err := f.run(ctx); err != nil {
				return err
			}
			if err := f.rest(ctx); err != nil {
				return err
			}
		}
	})
	group.Go(func() error {
		for {
			select {
			case events := <-segments:
				if err := publisher.Publish(ctx, events); err != nil {
					return err
				}
				for _, e := range events {
					event.Recycle(e.Event.GetFrame())
				}
				s.published(events[len(events)-1].Event.GetMarker())
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
	group.Go(func() error {
		_, err := s.rewind.Await(ctx, func(to event.LSN) bool { return to != 0 })
		if err != nil {
			return err
		}
		return errRewound
	})
	defer s.report.Update(func(report *pb.SourceReport) { report.Current = false })
	return group.Wait()
}

// startPosition waits until some target has a position, and returns where the next epoch begins.
func (s *session) startPosition(ctx context.Context, stream *bus.Stream) (event.LSN, error) {
	plan, err := s.plan.Await(ctx, func(plan *pb.Plan) bool { return plan.GetStartLsn() != 0 })
	if err != nil {
		return 0, err
	}
	marker, err := stream.LastMarker(ctx)
	if err == nil {
		err = s.refreshWAL()
	}
	if err != nil {
		return 0, err
	}
	wal, from := s.wal.Load(), event.LSN(plan.StartLsn)
	if from > wal.head {
		s.restored.Store(&restoration{s.deployment.Load(), from, wal.head})
	}
	if err := s.checkNotRestored(); err != nil {
		return 0, err
	}
	if to := s.rewind.Load(); to != 0 {
		// A request that slips in between is lost, and made again when its target still finds the gap.
		s.rewind.Set(0)
		from = to
	} else if end := event.LSN(max(marker.GetFromLsn(), marker.GetToLsn())); marker.GetDeployment() == s.deployment.Load() && end <= wal.head {
		from = max(from, end)
	}
	return max(from, event.LSN(wal.slot.GetConfirmedLsn())), nil
}

func (s *session) published(marker *pb.Marker) {
	s.working.Store(true)
	head := s.wal.Load().head
	s.report.Update(func(report *pb.SourceReport) {
		report.Failure = nil
		report.Current = !marker.Open && event.LSN(marker.ToLsn)+backlogThreshold > head
		if marker.CommitTime != 0 {
			report.LastChangeLsn = max(report.LastChangeLsn, marker.ToLsn)
		}
	})
}

// rest waits at the stop position until it moves, keeping markers flowing. It releases WAL when the run is finishing.
func (f *feed) rest(ctx context.Context) error {
	stopReleasing := f.releaseMeanwhile(ctx)
	defer stopReleasing()
	for f.assembler.closed >= f.stop() {
		if err := f.assembler.closeGroup(); err != nil {
			return err
		}
		beat, cancel := context.WithTimeout(ctx, heartbeatInterval)
		plan, _ := f.plan.Await(beat, func(plan *pb.Plan) bool { return plan.GetFinishing() || f.assembler.closed < f.stop() })
		if cancel(); plan.GetFinishing() {
			stopReleasing()
			if err := f.release(ctx); err != nil {
				return err
			}
			f.report.Tell(func(report *pb.SourceReport) { report.Finished = true })
			<-ctx.Done()
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// replay serves one target the changes that the stream no longer has.
func (s *session) replay(ctx context.Context, request *pb.ReplayRequest, sender *bus.Sender) error {
	if err := s.awaitDeployment(ctx); err != nil {
		return err
	}
	from := event.LSN(request.FromLsn)
	s.log.Info("replaying", "target", request.Target, "from", from)
	f := s.newFeed(from, func() event.LSN { return event.LSN(request.UntilLsn) }, func(events []bus.Addressed) error {
		for _, e := range events {
			if err := sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Event{Event: e.Event}}); err != nil {
				return err
			}
		}
		return nil
	})
	f.replay = true
	err := f.run(ctx)
	if !errors.Is(err, errNoCopy) || f.assembler.closed != from {
		return err
	}
	if err := f.checkSlotBehind(event.LSN(s.wal.Load().slot.GetConfirmedLsn())); err != nil {
		return err
	}
	s.log.Warn("rewinding the stream for all targets", "target", request.Target, "reason", err)
	s.rewind.Set(from)
	return sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Rewound{Rewound: true}})
}
