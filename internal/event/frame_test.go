package event_test

import (
	"bytes"
	"flag"
	"reflect"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Pass -rapid.seed to explore other cases.
func init() { _ = flag.Set("rapid.seed", "1") }

func row(values ...event.Value) event.Row { return event.AppendRow(nil, values...) }

func text(s string) event.Value { return event.Value{Data: []byte(s)} }

var (
	null      = event.Value{Kind: event.Null}
	unchanged = event.Value{Kind: event.Unchanged}
)

// transport builds frames of changes, sends their pieces through protobuf, and reads back what follows a position.
func transport(t rapid.TB, changes []event.Change, from event.LSN) (read []event.Change) {
	builder := event.Builder{TableID: 7, Layout: 8, Encoding: event.Text}
	var pieces []*pb.Frame
	for i := range changes {
		if builder.Add(&changes[i]); builder.Full() || i == len(changes)-1 {
			pieces = append(pieces, event.Split(builder.Take())...)
		}
	}
	var joiner event.Joiner
	for _, piece := range pieces {
		data, err := proto.Marshal(piece)
		if err != nil || len(data) > 3*event.FrameSize {
			t.Fatalf("a piece takes %d bytes: %v", len(data), err)
		}
		received := new(pb.Frame)
		if err := proto.Unmarshal(data, received); err != nil {
			t.Fatal(err)
		}
		frame, err := joiner.Add(received)
		if err != nil {
			t.Fatal(err)
		}
		if frame == nil {
			continue
		}
		if frame.TableId != 7 || frame.Layout != 8 {
			t.Fatalf("a frame has table %d and layout %d", frame.TableId, frame.Layout)
		}
		for cursor := frame.Changes(from); cursor.Next(); {
			read = append(read, cursor.Change)
		}
	}
	return read
}

func TestChangesSurviveFrames(t *testing.T) {
	values := rapid.SampledFrom([]event.Value{null, text(""), text("a"), text("\xff\xff\xff\xfe")})
	rapid.Check(t, func(t *rapid.T) {
		var changes, want []event.Change
		var stamp event.Stamp
		from := event.LSN(rapid.IntRange(0, 10).Draw(t, "from"))
		for range rapid.IntRange(1, 20).Draw(t, "changes") {
			stamp.Commit += event.LSN(rapid.IntRange(0, 2).Draw(t, "step"))
			stamp.Time, stamp.Ordinal = rapid.Int64().Draw(t, "time"), rapid.Uint64().Draw(t, "ordinal")
			a, b := values.Draw(t, "a"), values.Draw(t, "b")
			change := rapid.SampledFrom([]event.Change{
				{Operation: event.Insert, New: row(a, b)},
				{Operation: event.Update, New: row(a, b)},
				{Operation: event.Update, New: row(a, unchanged), Partial: true},
				{Operation: event.Update, Old: row(b, null), New: row(a, unchanged), Partial: true},
				{Operation: event.Delete, Old: row(a, b)},
				{Operation: event.Truncate},
			}).Draw(t, "change")
			change.Stamp = stamp
			if changes = append(changes, change); stamp.Commit >= from {
				want = append(want, change)
			}
		}
		if got := transport(t, changes, from); !reflect.DeepEqual(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestLargeRowsAndLongRunsFitMessages(t *testing.T) {
	var changes []event.Change
	for i := range uint64(30_000) {
		stamp := event.Stamp{Commit: event.LSN(i << 48), Ordinal: ^i, Time: int64(i % 2 << 62)}
		changes = append(changes, event.Change{Stamp: stamp, Operation: event.Truncate})
	}
	for _, size := range []int{event.FrameSize - 7, event.FrameSize - 6, event.FrameSize - 5, 2*event.FrameSize - 6, 2 << 20} {
		changes = append(changes, event.Change{Operation: event.Insert, New: row(event.Value{Data: bytes.Repeat([]byte("abc"), size)[:size]})})
	}
	same := func(a, b event.Change) bool { return a.Stamp == b.Stamp && bytes.Equal(a.New, b.New) }
	if got := transport(t, changes, 0); !slices.EqualFunc(got, changes, same) {
		t.Errorf("%d changes came back as %d, or differ", len(changes), len(got))
	}
}

func wire(operations string, rows ...event.Row) *pb.Frame {
	n := len(operations)
	return &pb.Frame{
		Encoding: event.Text, Operations: []byte(operations), Rows: slices.Concat(rows...),
		CommitLsnDeltas: make([]uint64, n), CommitTimeDeltas: make([]int64, n), Ordinals: make([]uint64, n),
	}
}

var malformed = map[string]*pb.Frame{
	"no encoding":        {},
	"no stamps":          {Encoding: event.Text, Operations: []byte("T")},
	"unknown operation":  wire("X"),
	"too few rows":       wire("M", row(null)),
	"too many rows":      wire("I", row(null), row(null)),
	"uneven rows":        wire("II", row(null), row(null, null)),
	"row cut short":      wire("I", row(text("ab"))[:7]),
	"impossible length":  wire("I", event.Row("\x00\x01\xff\xff\xff\xfd")),
	"unchanged, old row": wire("M", row(unchanged), row(null)),
	"unchanged, load":    wire("", row(unchanged)),
}

func TestMalformedFramesAreRefused(t *testing.T) {
	for name, frame := range malformed {
		if _, err := event.DecodeFrame(frame); err == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

// Whatever DecodeFrame accepts can be read, and reading accounts for every byte.
func FuzzDecodeFrame(f *testing.F) {
	add := func(frame *pb.Frame) {
		data, _ := proto.Marshal(frame)
		f.Add(data)
	}
	add(wire("IUMDT", row(text("a")), row(unchanged), row(text("")), row(null), row(text("b"))))
	add(wire("", row(text("a"), null), row(null, text(""))))
	for _, frame := range malformed {
		add(frame)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		received := new(pb.Frame)
		if proto.Unmarshal(data, received) != nil {
			return
		}
		frame, err := event.DecodeFrame(received)
		if err != nil {
			return
		}
		var rows []event.Row
		if len(frame.Operations) == 0 {
			rows = slices.Collect(frame.LoadRows())
		}
		count := len(rows)
		for cursor := frame.Changes(0); cursor.Next(); count++ {
			rows = append(rows, cursor.Old, cursor.New)
		}
		var rebuilt []byte
		for _, r := range rows {
			if r != nil {
				rebuilt = event.AppendRow(rebuilt, r.FirstValues(nil, frame.Width)...)
			}
		}
		if count != frame.Count || !bytes.Equal(rebuilt, frame.Rows) {
			t.Errorf("read %d of %d, and %q for %q", count, frame.Count, rebuilt, frame.Rows)
		}
	})
}
