package apply

import (
	"errors"
	"fmt"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// errVoided means that part of a transaction was passed on and the rest will never come.
var errVoided = fault.Transient(errors.New("the stream broke off inside a transaction"))

// segment is a run of frames that continues exactly where the previous one ended.
type segment struct {
	frames []*event.Frame
	// Changes that the position from includes were passed on before, and must be skipped.
	from event.LSN
	// to is the position after the segment. It equals from while the segment is open.
	to event.LSN
	// open says that the segment ends inside a transaction.
	open       bool
	commitTime int64
	catalog    uint64
	receipt    bus.Receipt
}

// sequencer checks continuity. It trusts nothing of the bus: events may be missing, repeated, stale or from rival
// publishers, and it passes on only groups that are whole and that connect to its position.
type sequencer struct {
	deployment string
	position   event.LSN

	// The events from first up to next, of epoch, have arrived without a break.
	epoch, first, next uint64
	pieces             []*pb.Frame
	// open says that segments of an unfinished group have been passed on.
	open bool
}

// add takes the next event. It returns a segment when one is complete, or a position up to which changes are missing.
func (s *sequencer) add(e *pb.Event) (complete *segment, missingUntil event.LSN, err error) {
	if e.Epoch != s.epoch || e.Index != s.next {
		if s.open {
			return nil, 0, errVoided
		}
		s.epoch, s.first, s.pieces = e.Epoch, e.Index, nil
	}
	s.next = e.Index + 1
	marker := e.GetMarker()
	if marker == nil {
		if frame := e.GetFrame(); frame != nil {
			s.pieces = append(s.pieces, frame)
		}
		return nil, 0, nil
	}

	pieces, to := s.pieces, event.LSN(marker.ToLsn)
	s.pieces = nil
	startsGroup := marker.FirstIndex >= s.first && marker.FirstIndex+uint64(len(pieces)) == e.Index
	switch {
	case marker.Deployment != s.deployment:
		return nil, 0, nil
	case !marker.Open && to <= s.position:
		pieces = nil // Nothing here is new, however much of it arrived.
	case s.open || startsGroup && event.LSN(marker.FromLsn) <= s.position:
	case marker.Open:
		return nil, 0, nil // Only the group's last marker says how far a replay must go.
	default:
		return nil, to, nil
	}

	complete = &segment{from: s.position, open: marker.Open, catalog: marker.Catalog}
	if complete.frames, err = join(pieces); err != nil {
		return nil, 0, fmt.Errorf("%w: %w", bus.ErrUnreadable, err)
	}
	if !marker.Open && to > s.position {
		s.position, complete.commitTime = to, marker.CommitTime
	}
	s.open, complete.to = marker.Open, s.position
	return complete, 0, nil
}

func join(pieces []*pb.Frame) ([]*event.Frame, error) {
	var joiner event.Joiner
	var frames []*event.Frame
	for i, piece := range pieces {
		frame, err := joiner.Add(piece)
		switch {
		case err != nil:
			return nil, err
		case frame != nil:
			frames = append(frames, frame)
		case i == len(pieces)-1:
			return nil, errors.New("a frame lacks its last piece")
		}
	}
	return frames, nil
}
