package event

import (
	"errors"
	"fmt"
	"iter"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Encoding says whether values are in PostgreSQL's text or binary form.
type Encoding = pb.Encoding

// The encodings. Text is what PostgreSQL prints under the settings that package postgres pins.
// Binary is used only for tables where Table.SupportsBinary holds.
const (
	Text   = pb.Encoding_ENCODING_TEXT
	Binary = pb.Encoding_ENCODING_BINARY
)

// Frame is a frame whose contents have been checked.
type Frame struct {
	*pb.Frame
	// Count is the number of changes, or of rows in a frame of a load.
	Count int
	// Width is the number of values in every row, or -1 if there is no row.
	Width int
	// Partial says that some row has an Unchanged value.
	Partial bool
}

// DecodeFrame checks a whole frame, so that reading it cannot fail.
func DecodeFrame(wire *pb.Frame) (*Frame, error) {
	if wire.Encoding != Text && wire.Encoding != Binary {
		return nil, fmt.Errorf("a frame has the unknown encoding %d", wire.Encoding)
	}
	changes := len(wire.Operations)
	if len(wire.CommitLsnDeltas) != changes || len(wire.CommitTimeDeltas) != changes || len(wire.Ordinals) != changes {
		return nil, errors.New("a frame does not have one stamp for each change")
	}
	frame := &Frame{Frame: wire, Count: changes, Width: -1}
	rest := wire.Rows
	var err error
	if changes == 0 {
		for ; len(rest) > 0 && err == nil; frame.Count++ {
			rest, err = frame.checkRow(rest, false)
		}
	}
	for i := 0; i < changes && err == nil; i++ {
		switch op := Operation(wire.Operations[i]); op {
		case Insert, Delete, Update:
			rest, err = frame.checkRow(rest, op != Delete)
		case updateWithOld:
			if rest, err = frame.checkRow(rest, false); err == nil {
				rest, err = frame.checkRow(rest, true)
			}
		case Truncate:
		default:
			err = fmt.Errorf("a frame has the unknown operation %q", byte(op))
		}
	}
	if err != nil {
		return nil, err
	}
	if len(rest) > 0 {
		return nil, errors.New("a frame has more rows than changes")
	}
	return frame, nil
}

func (f *Frame) checkRow(data []byte, mayBePartial bool) (rest []byte, err error) {
	row, rest, partial, err := CutRow(data)
	switch {
	case err != nil:
		return nil, err
	case partial && !mayBePartial:
		return nil, errors.New("a row that must be whole lacks a TOASTed value")
	case f.Width >= 0 && row.Len() != f.Width:
		return nil, errors.New("the rows of a frame differ in width")
	}
	f.Width, f.Partial = row.Len(), f.Partial || partial
	return rest, nil
}

// LoadRows yields the rows of a frame of a load.
func (f *Frame) LoadRows() iter.Seq[Row] {
	return func(yield func(Row) bool) {
		for rest := f.Rows; len(rest) > 0; {
			var row Row
			row, rest, _, _ = CutRow(rest)
			if !yield(row) {
				return
			}
		}
	}
}

// Cursor reads the changes of a frame in order. Its Change is valid after Next has returned true.
type Cursor struct {
	Change
	frame *pb.Frame
	rest  []byte
	next  int
	span  Span
}

// Changes returns a cursor over the changes that the position from does not yet include.
func (f *Frame) Changes(from LSN) Cursor { return f.ChangesIn(After(from)) }

// ChangesIn returns a cursor over the changes within a span.
func (f *Frame) ChangesIn(span Span) Cursor { return Cursor{frame: f.Frame, rest: f.Rows, span: span} }

// Next moves to the next change and reports whether there is one.
func (c *Cursor) Next() bool {
	for c.next < len(c.frame.Operations) {
		i := c.next
		c.next++
		c.Commit += LSN(c.frame.CommitLsnDeltas[i])
		c.Time += c.frame.CommitTimeDeltas[i]
		c.Ordinal = c.frame.Ordinals[i]
		c.Operation, c.Old, c.New, c.Partial = Operation(c.frame.Operations[i]), nil, nil, false
		if c.Operation == Delete || c.Operation == updateWithOld {
			c.Old, c.rest, _, _ = CutRow(c.rest)
		}
		if c.Operation == updateWithOld {
			c.Operation = Update
		}
		if c.Operation == Insert || c.Operation == Update {
			c.New, c.rest, c.Partial, _ = CutRow(c.rest)
		}
		if !c.Before(c.span.From) {
			return c.Before(c.span.Until)
		}
	}
	return false
}
