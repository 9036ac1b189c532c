package capture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/tailrace/tailrace/internal/event"
)

// This file reads version 1 of the pgoutput protocol. The library's parser allocates twice for each value and
// panics on short input.

// postgresEpoch is 2000-01-01 in microseconds since 1970.
const postgresEpoch = 946_684_800_000_000

var (
	errShortMessage = errors.New("a pgoutput message is cut short")
	// errNeedsText means that the stream met a type that must not travel in binary.
	errNeedsText = errors.New("a column's type needs the text encoding")
)

// scanner reads the fields of a message. After an error it reads zeros.
type scanner struct {
	data []byte
	err  error
}

var zeros [8]byte

func (s *scanner) fixed(n int) []byte {
	if len(s.data) < n {
		s.fail(errShortMessage)
		return zeros[:n]
	}
	field := s.data[:n]
	s.data = s.data[n:]
	return field
}

func (s *scanner) fail(err error) {
	if s.err == nil {
		s.err = err
	}
	s.data = nil
}

func (s *scanner) byte() byte     { return s.fixed(1)[0] }
func (s *scanner) uint16() uint16 { return binary.BigEndian.Uint16(s.fixed(2)) }
func (s *scanner) uint32() uint32 { return binary.BigEndian.Uint32(s.fixed(4)) }
func (s *scanner) uint64() uint64 { return binary.BigEndian.Uint64(s.fixed(8)) }
func (s *scanner) lsn() event.LSN { return event.LSN(s.uint64()) }
func (s *scanner) time() int64    { return int64(s.uint64()) + postgresEpoch }

func (s *scanner) string() string {
	text, rest, found := bytes.Cut(s.data, []byte{0})
	if s.data = rest; !found {
		s.fail(errShortMessage)
	}
	return string(text)
}

// relation is what a Relation message says.
type relation struct {
	id           uint32
	name         event.Name
	fullIdentity bool
	columns      []event.LayoutColumn
}

func (s *scanner) relation() relation {
	r := relation{id: s.uint32(), name: event.Name{Schema: s.string(), Table: s.string()}, fullIdentity: s.byte() == 'f'}
	for n := s.uint16(); n > 0 && s.err == nil; n-- {
		r.columns = append(r.columns, event.LayoutColumn{
			Identity: s.byte()&1 != 0, Name: s.string(), Type: s.uint32(), Modifier: int32(s.uint32()),
		})
	}
	return r
}

// tuple appends a tuple to dst as a row, and reports whether it has Unchanged values.
// Its values must be tagged as valueTag: 't' for text, 'b' for binary.
func (s *scanner) tuple(dst []byte, valueTag byte) (row event.Row, partial bool) {
	n := int(s.uint16())
	dst = event.AppendCount(dst, n)
	for ; n > 0 && s.err == nil; n-- {
		switch tag := s.byte(); tag {
		case valueTag:
			// A length and its bytes are laid out alike in both.
			if len(s.data) < 4 || uint64(len(s.data)-4) < uint64(binary.BigEndian.Uint32(s.data)) {
				s.fail(errShortMessage)
				break
			}
			size := 4 + int(binary.BigEndian.Uint32(s.data))
			dst, s.data = append(dst, s.data[:size]...), s.data[size:]
		case 'n':
			dst = event.AppendValue(dst, event.Value{Kind: event.Null})
		case 'u':
			dst, partial = event.AppendValue(dst, event.Value{Kind: event.Unchanged}), true
		case 't':
			s.fail(errNeedsText)
		default:
			s.fail(fmt.Errorf("a pgoutput tuple has the unknown tag %q", tag))
		}
	}
	return dst, partial
}

// rowReader reads the rows of Insert, Update and Delete messages into buffers that it reuses.
type rowReader struct {
	valueTag         byte
	old, new, filled []byte
	oldValues        []event.Value
	newValues        []event.Value
}

// read sets the rows of change, which stay valid until the next call.
func (r *rowReader) read(s *scanner, change *event.Change) {
	// One huge row must not pin its memory for good.
	if cap(r.old)+cap(r.new)+cap(r.filled) > 16*event.FrameSize {
		*r = rowReader{valueTag: r.valueTag}
	}
	change.Old, change.New, change.Partial = nil, nil, false
	tag := s.byte()
	if change.Operation != event.Insert && (tag == 'K' || tag == 'O') {
		r.old, _ = s.tuple(r.old[:0], r.valueTag)
		if change.Old = r.old; change.Operation == event.Delete {
			return
		}
		tag = s.byte()
	}
	if tag != 'N' || change.Operation == event.Delete {
		s.fail(fmt.Errorf("a pgoutput change has the unexpected tuple %q", tag))
		return
	}
	r.new, change.Partial = s.tuple(r.new[:0], r.valueTag)
	change.New = r.new
	if s.err == nil && change.Partial && change.Old != nil && change.Old.Len() == change.New.Len() {
		r.fill(change)
	}
}

// fill takes unchanged values from the old row where it has them, as it does for all of the replica identity.
func (r *rowReader) fill(change *event.Change) {
	r.oldValues, r.newValues = change.Old.Values(r.oldValues), change.New.Values(r.newValues)
	change.Partial = false
	for i, value := range r.newValues {
		if value.Kind == event.Unchanged && r.oldValues[i].Kind == event.Present {
			r.newValues[i] = r.oldValues[i]
		} else if value.Kind == event.Unchanged {
			change.Partial = true
		}
	}
	r.filled = event.AppendRow(r.filled[:0], r.newValues...)
	change.New = r.filled
}
