package apply

import (
	"errors"
	"flag"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Pass -rapid.seed to explore other cases.
func init() { _ = flag.Set("rapid.seed", "1") }

// In the model's WAL, transaction n has its commit record from n to n+1, and n%4 changes.
const walStart, walEnd = event.LSN(1), event.LSN(16)

func stampsBetween(from, to event.LSN) (stamps []event.Stamp) {
	for commit := from; commit < to; commit++ {
		for ordinal := range uint64(commit % 4) {
			stamps = append(stamps, event.Stamp{Commit: commit, Ordinal: ordinal})
		}
	}
	return stamps
}

// epochOf returns the events of one run of capture, cut into groups, segments and frames at random.
func epochOf(t *rapid.T, deployment string, epoch uint64, from event.LSN) (events []*pb.Event) {
	emit := func(e *pb.Event) {
		e.Epoch, e.Index = epoch, uint64(len(events)+1)
		events = append(events, e)
	}
	builder := event.Builder{TableID: 1, Encoding: event.Text}
	cut := func() {
		if !builder.Empty() {
			frame := builder.Take()
			if rapid.Bool().Draw(t, "in pieces") {
				emit(&pb.Event{Body: &pb.Event_Frame{Frame: &pb.Frame{TableId: 1, Rows: frame.Rows[:3], Continued: true}}})
				frame.Rows = frame.Rows[3:]
			}
			emit(&pb.Event{Body: &pb.Event_Frame{Frame: frame}})
		}
	}
	for from < walEnd {
		to, first := min(walEnd, from+event.LSN(rapid.SampledFrom([]int{3, 1, 2, 0}).Draw(t, "transactions"))), uint64(len(events)+1)
		mark := func(marker *pb.Marker) {
			cut()
			marker.Deployment, marker.FromLsn, marker.FirstIndex = deployment, uint64(from), first
			emit(&pb.Event{Body: &pb.Event_Marker{Marker: marker}})
		}
		for _, stamp := range stampsBetween(from, to) {
			if deployment != "ours" {
				stamp.Time = -1
			}
			builder.Add(&event.Change{Stamp: stamp, Operation: event.Insert, New: event.AppendRow(nil, event.Value{})})
			switch rapid.IntRange(0, 4).Draw(t, "cut") {
			case 1:
				cut()
			case 2:
				mark(&pb.Marker{Open: true})
			}
		}
		mark(&pb.Marker{ToLsn: uint64(to)})
		from = to
	}
	return events
}

// follower treats a sequencer's results as an applier does, and checks each of them against the model.
type follower struct {
	stream         sequencer
	position       event.LSN
	uncommitted    []event.Stamp
	gaps, restarts int
}

func (f *follower) restart(at event.LSN) {
	f.stream, f.position, f.uncommitted = sequencer{deployment: "ours", position: at}, at, nil
}

func (f *follower) take(t *rapid.T, e *pb.Event) {
	next, missingUntil, err := f.stream.add(proto.CloneOf(e))
	switch {
	case errors.Is(err, errVoided):
		f.restarts++
		f.restart(f.position)
	case err != nil:
		t.Fatal(err)
	case missingUntil != 0:
		if missingUntil <= f.position || len(f.uncommitted) > 0 {
			t.Fatalf("a gap up to %d at %d, with %v uncommitted", missingUntil, f.position, f.uncommitted)
		}
		// A replay may go further than it was asked to.
		f.gaps++
		f.position = min(walEnd, missingUntil+event.LSN(rapid.IntRange(0, 2).Draw(t, "overshoot")))
		f.stream.position = f.position
	case next != nil:
		for _, frame := range next.frames {
			for cursor := frame.Changes(next.from); cursor.Next(); {
				f.uncommitted = append(f.uncommitted, cursor.Stamp)
			}
		}
		want := stampsBetween(f.position, next.to)
		if next.open {
			want = stampsBetween(f.position, walEnd)
			want = want[:min(len(want), len(f.uncommitted))]
		}
		if next.to < f.position || !slices.Equal(f.uncommitted, want) {
			t.Fatalf("from %d to %d came %v, want %v", f.position, next.to, f.uncommitted, want)
		}
		if !next.open {
			f.position, f.uncommitted = next.to, nil
		}
	}
	if marker := e.GetMarker(); err == nil && marker.GetDeployment() == "ours" && f.position < event.LSN(marker.ToLsn) {
		t.Fatalf("at %d, the marker %v brought neither its changes nor a gap", f.position, marker)
	}
}

func drawPosition(t *rapid.T, limit event.LSN) event.LSN {
	return event.LSN(rapid.Uint64Range(uint64(walStart), uint64(limit)).Draw(t, "position"))
}

func TestSequencerNeedsNoReplayForAWholeStream(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var f follower
		f.restart(drawPosition(t, walEnd))
		for epoch := range uint64(2) {
			for _, e := range epochOf(t, "ours", epoch+1, drawPosition(t, f.position)) {
				f.take(t, e)
			}
		}
		if f.position != walEnd || f.gaps+f.restarts > 0 {
			t.Fatalf("at %d after %d gaps and %d restarts", f.position, f.gaps, f.restarts)
		}
	})
}

func TestSequencerPassesEachChangeOnceOrReportsAGap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		epochs := [][]*pb.Event{
			epochOf(t, "ours", 1, walStart), epochOf(t, "ours", 2, drawPosition(t, walEnd)), epochOf(t, "theirs", 3, walStart),
		}
		for range 5 {
			var f follower
			f.restart(drawPosition(t, 4))
			// Runs of events, each of any epoch, that skip ahead, go on or go back.
			next := make([]int, len(epochs))
			for range 20 {
				i := rapid.IntRange(0, len(epochs)-1).Draw(t, "epoch")
				next[i] = max(0, next[i]+rapid.IntRange(-3, 3).Draw(t, "jump"))
				for n := rapid.IntRange(1, 8).Draw(t, "run"); n > 0 && next[i] < len(epochs[i]); n-- {
					f.take(t, epochs[i][next[i]])
					next[i]++
				}
			}
		}
	})
}

func TestSequencerRefusesAGroupThatItCannotRead(t *testing.T) {
	for name, frame := range map[string]*pb.Frame{
		"malformed":     {Encoding: event.Text, Rows: []byte{1}},
		"no last piece": {Continued: true},
	} {
		s := sequencer{position: 1}
		_, _, _ = s.add(&pb.Event{Epoch: 1, Index: 1, Body: &pb.Event_Frame{Frame: frame}})
		next, _, err := s.add(&pb.Event{Epoch: 1, Index: 2, Body: &pb.Event_Marker{Marker: &pb.Marker{FirstIndex: 1, FromLsn: 1, ToLsn: 2}}})
		if next != nil || !errors.Is(err, bus.ErrUnreadable) || s.position != 1 {
			t.Errorf("%s: got %v and %v at %d", name, next, err, s.position)
		}
	}
}

func TestSequencerTakesAnEventWithoutABodyForAGap(t *testing.T) {
	s := sequencer{position: 1}
	_, _, _ = s.add(&pb.Event{Epoch: 1, Index: 1})
	next, missingUntil, err := s.add(&pb.Event{Epoch: 1, Index: 2, Body: &pb.Event_Marker{Marker: &pb.Marker{FirstIndex: 1, FromLsn: 1, ToLsn: 2}}})
	if next != nil || missingUntil != 2 || err != nil {
		t.Errorf("got %v, a gap up to %d and %v", next, missingUntil, err)
	}
}
