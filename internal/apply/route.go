package apply

import (
	"bytes"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// obstacle is a point in a segment that cannot simply be applied.
type obstacle struct {
	at    event.Stamp
	frame *event.Frame
	kind  obstacleKind
}

type obstacleKind int

const (
	// misfit is the first change of a frame that was written under another description of its table.
	misfit obstacleKind = iota
	// undecidedTruncate is the start of a transaction with a truncate that needs a person's leave.
	undecidedTruncate
	unwantedTruncate
)

// route returns the table that takes a frame's changes within a span, and the part of the span that it lacks.
// It returns nil for a table that takes none.
func (s *tableSet) route(frame *event.Frame, span event.Span) (*event.Table, event.Span) {
	e := s.entries[frame.TableId]
	if e == nil || !e.live {
		return nil, span
	}
	return e.state.Table, notBefore(span, event.Stamp{Commit: event.LSN(e.state.LoadedAt)})
}

func notBefore(span event.Span, start event.Stamp) event.Span {
	if span.From.Before(start) {
		span.From = start
	}
	return span
}

func fits(frame *event.Frame, table *event.Table) bool {
	return frame.Layout == table.Layout && (frame.Width < 0 || frame.Width == len(table.Columns)) &&
		(frame.Encoding == event.Text || event.SupportsBinary(table))
}

// strays reports whether a frame came through a partition that has been attached and removed again unseen.
func (e *entry) strays(frame *event.Frame) bool {
	lacks := func(table *event.Table) bool {
		_, has := table.GetStorage().GetPartitions()[frame.PartitionId]
		return !has
	}
	return frame.PartitionId != 0 && e.latest != nil && lacks(e.state.Table) && lacks(e.latest)
}

// firstObstacle returns the earliest obstacle among frames, or nil. spanOf says which of a frame's changes count.
func (s *tableSet) firstObstacle(frames []*event.Frame, spanOf func(*event.Frame) event.Span) (first *obstacle) {
	for _, frame := range frames {
		e := s.entries[frame.TableId]
		if e == nil || e.state == nil || !e.live && !e.wanted {
			continue
		}
		span := notBefore(spanOf(frame), event.Stamp{Commit: event.LSN(e.state.LoadedAt)})
		if found := s.obstacleIn(frame, e, span); found != nil && (first == nil || found.at.Before(first.at)) {
			first = found
		}
	}
	return first
}

// obstacleIn also looks at a table that only waits for its load, which must not carry out a truncate by stealth.
func (s *tableSet) obstacleIn(frame *event.Frame, e *entry, span event.Span) *obstacle {
	table, cursor := e.state.Table, frame.ChangesIn(span)
	if e.live && (!fits(frame, table) || e.strays(frame)) {
		if cursor.Next() {
			return &obstacle{cursor.Stamp, frame, misfit}
		}
		return nil
	}
	if !table.GetPolicy().GetKeepsTruncated() || replaced(table) || bytes.IndexByte(frame.Operations, byte(event.Truncate)) < 0 {
		return nil
	}
	for policy := s.policyOf(table).Truncate; cursor.Next(); {
		switch {
		case cursor.Operation != event.Truncate || cursor.Commit < event.LSN(e.state.GetAccepted().GetSupersededBefore()):
		case policy == config.StopOnTruncate && e.passed != cursor.Commit:
			return &obstacle{event.Stamp{Commit: cursor.Commit}, frame, undecidedTruncate}
		case policy == config.IgnoreTruncate || e.ignored && e.passed == cursor.Commit:
			return &obstacle{cursor.Stamp, frame, unwantedTruncate}
		}
	}
	return nil
}

// pass uses up a person's leave for a truncate, or returns why the target must stop.
func (s *tableSet) pass(o *obstacle) error {
	e := s.entries[o.frame.TableId]
	if o.at.Commit >= event.LSN(e.state.GetAccepted().GetTruncateBefore()) {
		return errTruncated(e.state.Table)
	}
	e.passed, e.ignored = o.at.Commit, e.state.Accepted.IgnoreTruncate
	s.store(e, func(state *pb.TableState) { state.Accepted.TruncateBefore = 0 })
	return nil
}

// follow makes the frame of a misfit fit, or sends its table to be loaded. The last catalog must be newer than it.
func (s *tableSet) follow(o *obstacle) {
	e := s.entries[o.frame.TableId]
	if e == nil || !e.live || fits(o.frame, e.state.Table) && !e.strays(o.frame) {
		return
	}
	if e.strays(o.frame) {
		s.want(e, "the stream has rows of a partition that it no longer has")
	} else if e.latest != nil {
		if diff := schema.Compare(e.state.Table, e.latest); diff.Followable() {
			if step := diff.Step(o.frame); step != nil && fits(o.frame, step) {
				s.alter(e, step)
				s.plan(e)
				return
			}
		}
		s.want(e, "the stream has rows that fit no known definition of it")
	}
	e.live, e.liveUntil = false, o.at
}
