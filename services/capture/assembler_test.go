package capture

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// pack lays out a pgoutput message: a rune is one byte, a string ends in NUL, and numbers are big-endian.
func pack(fields ...any) (data []byte) {
	for _, field := range fields {
		switch field := field.(type) {
		case rune:
			data = append(data, byte(field))
		case string:
			data = append(append(data, field...), 0)
		case []byte:
			data = append(data, field...)
		default:
			data, _ = binary.Append(data, binary.BigEndian, field)
		}
	}
	return data
}

func msgBegin(commit uint64) []byte { return pack('B', commit, uint64(1), uint32(0)) }
func msgCommit(end uint64) []byte   { return pack('C', rune(0), uint64(0), end, uint64(1)) }

func msgRelation(id uint32, name string, types ...uint32) []byte {
	data := pack('R', id, "public", name, 'd', uint16(len(types)))
	for i, oid := range types {
		data = pack(data, rune(0), fmt.Sprint("c", i), oid, ^uint32(0))
	}
	return data
}

// tuple takes "-" for NULL and "?" for an unchanged value.
func tuple(values ...string) []byte {
	data := pack(uint16(len(values)))
	for _, value := range values {
		if tag, special := map[string]rune{"-": 'n', "?": 'u'}[value]; special {
			data = pack(data, tag)
		} else {
			data = pack(data, 't', uint32(len(value)), []byte(value))
		}
	}
	return data
}

func msgInsert(id uint32, values ...string) []byte { return pack('I', id, 'N', tuple(values...)) }

const textOID, tableA, tableB = uint32(pgtype.TextOID), uint32(1), uint32(2)

type testPolicy struct{}

func (testPolicy) hash(event.LSN) (uint64, error) { return 1, nil }
func (testPolicy) project(r relation) (projection, error) {
	return projection{ignored: r.name.Table == "ignored"}, nil
}
func (testPolicy) allowsBinary(oid uint32) bool { return oid == textOID }

// assemble feeds messages to an assembler that starts at 10 and knows the tables a (two columns) and b (one).
// A nil message closes the group.
func assemble(encoding event.Encoding, messages ...[]byte) (events []bus.Addressed, err error) {
	a := newAssembler("ours", 10, encoding, testPolicy{}, func(segment []bus.Addressed) error {
		events = append(events, segment...)
		return nil
	})
	for _, message := range append([][]byte{msgRelation(tableA, "a", textOID, textOID), msgRelation(tableB, "b", textOID)}, messages...) {
		if message == nil {
			err = a.closeGroup()
		} else {
			// The assembler must not rely on the message's memory afterwards.
			borrowed := slices.Clone(message)
			err = a.message(borrowed)
			clear(borrowed)
		}
		if err != nil {
			break
		}
	}
	return events, err
}

func showRow(row event.Row) string {
	if row == nil {
		return ""
	}
	var values []string
	for _, value := range row.Values(nil) {
		text := cmp.Or(map[event.Kind]string{event.Null: "-", event.Unchanged: "?"}[value.Kind], string(value.Data))
		if len(text) > 1<<10 {
			text = fmt.Sprintf("%dK", len(text)>>10)
		}
		values = append(values, text)
	}
	return "(" + strings.Join(values, ",") + ")"
}

// transcript checks how events are numbered, and gives a line for each frame and marker.
func transcript(t *testing.T, events []bus.Addressed) (lines []string) {
	t.Helper()
	var joiner event.Joiner
	first := uint64(1)
	for i, e := range events {
		if e.Event.Index != uint64(i+1) || e.Event.Epoch != events[0].Event.Epoch || len(e.Event.GetFrame().GetRows()) > event.FrameSize {
			t.Fatalf("event %d has index %d, another epoch or too many bytes", i+1, e.Event.Index)
		}
		if marker := e.Event.GetMarker(); marker != nil {
			if marker.FirstIndex != first || marker.Deployment != "ours" {
				t.Fatalf("the marker %v closes a group that starts at %d", marker, first)
			}
			line := "open"
			if !marker.Open {
				line, first = fmt.Sprintf("%d to %d", marker.FromLsn, marker.ToLsn), e.Event.Index+1
			}
			lines = append(lines, line)
			continue
		}
		frame, err := joiner.Add(e.Event.GetFrame())
		if err != nil {
			t.Fatal(err)
		}
		if frame != nil {
			line := e.Table.Table + ":"
			for c := frame.Changes(0); c.Next(); {
				line += fmt.Sprintf(" %d.%d%c%s%s", uint64(c.Commit), c.Ordinal, c.Operation, showRow(c.Old), showRow(c.New))
			}
			lines = append(lines, line)
		}
	}
	return lines
}

func TestAssembler(t *testing.T) {
	for name, c := range map[string]struct {
		messages [][]byte
		want     []string
	}{
		"a group has a frame for each table, and a heartbeat follows": {
			[][]byte{
				msgBegin(10), msgInsert(tableA, "1", "-"), msgInsert(tableB, ""), pack('D', tableA, 'K', tuple("1", "-")), msgCommit(11),
				msgBegin(20), pack('T', uint32(2), rune(0), tableB, tableA), msgCommit(21), nil, nil,
			},
			[]string{"a: 10.0I(1,-) 10.2D(1,-) 20.1T", "b: 10.1I() 20.0T", "10 to 21", "21 to 21"},
		},
		"a group does not close inside a transaction": {
			[][]byte{msgBegin(10), msgInsert(tableB, "1"), msgCommit(11), msgBegin(20), msgInsert(tableB, "2"), nil}, nil,
		},
		"a large group closes by itself": {
			[][]byte{msgBegin(10), msgInsert(tableB, strings.Repeat("x", groupSize)), msgCommit(11)},
			[]string{fmt.Sprintf("b: 10.0I(%dK)", groupSize>>10), "10 to 11"},
		},
		"a huge row opens a segment, whose group closes with the transaction": {
			[][]byte{
				msgBegin(10), msgInsert(tableA, "1", "2"), msgInsert(tableB, strings.Repeat("x", segmentSize)), msgInsert(tableB, "3"), msgCommit(11),
				msgBegin(20), msgInsert(tableB, "4"), msgCommit(21),
			},
			[]string{fmt.Sprintf("b: 10.1I(%dK)", segmentSize>>10), "a: 10.0I(1,2)", "open", "b: 10.2I(3)", "10 to 11"},
		},
		"repeated transactions are dropped, but their descriptions count": {
			[][]byte{
				msgBegin(9), msgRelation(3, "c", textOID), msgInsert(3, "old"), msgCommit(10),
				msgBegin(10), msgInsert(3, "new"), msgCommit(11), msgBegin(10), msgInsert(3, "new"), msgCommit(11),
				msgBegin(8), msgCommit(9), nil,
			},
			[]string{"c: 10.0I(new)", "10 to 11"},
		},
		"a new layout or name starts a frame, and the same description does not": {
			[][]byte{
				msgBegin(10), msgInsert(tableB, "1"), msgRelation(tableB, "b", textOID), msgInsert(tableB, "2"),
				msgRelation(tableB, "b", pgtype.Int4OID), msgInsert(tableB, "3"),
				msgRelation(tableB, "c", pgtype.Int4OID), msgInsert(tableB, "4"), msgCommit(11), nil,
			},
			[]string{"b: 10.0I(1) 10.1I(2)", "b: 10.2I(3)", "c: 10.3I(4)", "10 to 11"},
		},
		"unchanged values come from the old row where it has them": {
			[][]byte{
				msgBegin(10), pack('U', tableA, 'N', tuple("1", "?")),
				pack('U', tableA, 'K', tuple("key", "-"), 'N', tuple("?", "?")),
				pack('U', tableA, 'O', tuple("1", "long"), 'N', tuple("-", "?")), msgCommit(11), nil,
			},
			[]string{"a: 10.0U(1,?) 10.1U(key,-)(key,?) 10.2U(1,long)(-,long)", "10 to 11"},
		},
		"other tables, types and origins leave no trace": {
			[][]byte{msgBegin(10), pack('O'), pack('Y'), msgRelation(3, "ignored", textOID), msgInsert(3, "1"), msgCommit(11), nil},
			[]string{"10 to 11"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			events, err := assemble(event.Text, c.messages...)
			if got := transcript(t, events); err != nil || !slices.Equal(got, c.want) {
				t.Errorf("got %q, want %q: %v", got, c.want, err)
			}
		})
	}
}

func TestAssemblerRefusesWhatPgoutputCannotMean(t *testing.T) {
	update := pack('U', tableA, 'K', tuple("1", "-"), 'N', tuple("2", "?"))
	cases := [][]byte{
		msgBegin(20), pack('Z'), msgInsert(9, "1"), msgInsert(tableA, "1"), msgInsert(tableB, "1", "2"),
		pack('D', tableB, 'N', tuple("1")), pack('I', tableB, 'K', tuple("1")), pack('I', tableB, 'N', uint16(1), 'x'),
		pack('I', tableB, 'N', uint16(1), 't', ^uint32(0)), pack('T', ^uint32(0), rune(0), tableA),
	}
	for _, whole := range [][]byte{update, msgRelation(3, "c", textOID)} {
		for n := range whole {
			cases = append(cases, whole[:n])
		}
	}
	for _, message := range cases {
		if _, err := assemble(event.Text, msgBegin(10), message); err == nil {
			t.Errorf("%q was accepted", message)
		}
	}
	if _, err := assemble(event.Text, update); err == nil {
		t.Error("a change outside a transaction was accepted")
	}
}

func TestBinaryStreamAsksForTextWhenItMust(t *testing.T) {
	for _, c := range []struct {
		message []byte
		want    error
	}{
		{pack('I', tableB, 'N', uint16(1), 'b', uint32(1), 'x'), nil},
		{msgRelation(3, "ignored", pgtype.PointOID), nil},
		{msgRelation(3, "c", pgtype.PointOID), errNeedsText},
		{msgInsert(tableB, "sent as text"), errNeedsText},
	} {
		if _, err := assemble(event.Binary, msgBegin(10), c.message); !errors.Is(err, c.want) {
			t.Errorf("%q: got %v, want %v", c.message, err, c.want)
		}
	}
}

// No messages make the assembler panic, misnumber its events or move its position back.
func FuzzAssembler(f *testing.F) {
	f.Add(false, msgInsert(tableA, "1", "-"), pack('U', tableA, 'O', tuple("1", "x"), 'N', tuple("2", "?")), pack('D', tableB, 'K', tuple("1")))
	f.Add(false, msgRelation(tableB, "c", textOID, textOID), msgInsert(tableB, "1", "2"), pack('T', uint32(2), rune(0), tableA, tableB))
	f.Add(true, pack('I', tableB, 'N', uint16(1), 'b', uint32(1), 'x'), msgCommit(15), msgBegin(15))
	f.Fuzz(func(t *testing.T, isBinary bool, a, b, c []byte) {
		encoding := map[bool]event.Encoding{false: event.Text, true: event.Binary}[isBinary]
		events, _ := assemble(encoding, msgBegin(10), a, b, nil, c, msgCommit(20), nil)
		last := &pb.Marker{ToLsn: 10}
		for i, e := range events {
			if e.Event.Index != uint64(i+1) {
				t.Fatalf("event %d has index %d", i+1, e.Event.Index)
			}
			if marker := e.Event.GetMarker(); marker != nil && !marker.Open {
				if marker.FromLsn != last.ToLsn || marker.ToLsn < marker.FromLsn {
					t.Fatalf("%v follows %v", marker, last)
				}
				last = marker
			}
		}
	})
}
