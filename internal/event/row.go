// Package event is the vocabulary that capture and the appliers share: rows, changes, frames and table descriptions.
//
// Values stay in PostgreSQL's own encoding. A Row and its Values alias the frame that they came from and must not
// be modified.
package event

import (
	"encoding/binary"
	"errors"
)

// Kind tells the three states of a value apart.
type Kind uint8

// The states of a value.
const (
	Present Kind = iota
	Null
	// Unchanged stands for a TOASTed value that an update left alone and the source did not send.
	Unchanged
)

const (
	nullLength      = -1
	unchangedLength = -2
	countSize       = 2
	lengthSize      = 4
)

// Value is one column of a row. Data is set only when Kind is Present.
type Value struct {
	Data []byte
	Kind Kind
}

// Row is a tuple laid out as in COPY BINARY, with one more length that stands for Unchanged.
// Its methods trust it, so a Row must come from a decoded Frame or from the Append functions.
type Row []byte

// AppendCount starts a row of n values.
func AppendCount(dst []byte, n int) []byte {
	return binary.BigEndian.AppendUint16(dst, uint16(n))
}

// AppendValue adds one value to a row that AppendCount started.
func AppendValue(dst []byte, v Value) []byte {
	length := int32(len(v.Data))
	switch v.Kind {
	case Null:
		length = nullLength
	case Unchanged:
		length = unchangedLength
	case Present:
	}
	return append(binary.BigEndian.AppendUint32(dst, uint32(length)), v.Data...)
}

// AppendRow adds a whole row.
func AppendRow(dst []byte, values ...Value) []byte {
	dst = AppendCount(dst, len(values))
	for _, v := range values {
		dst = AppendValue(dst, v)
	}
	return dst
}

// Len returns the number of values.
func (r Row) Len() int { return int(binary.BigEndian.Uint16(r)) }

// Values returns the row's values, reusing the storage of buf.
func (r Row) Values(buf []Value) []Value { return r.FirstValues(buf, r.Len()) }

// FirstValues returns the row's first n values, reusing the storage of buf.
func (r Row) FirstValues(buf []Value, n int) []Value {
	buf = buf[:0]
	at := countSize
	for range n {
		length := int(int32(binary.BigEndian.Uint32(r[at:])))
		at += lengthSize
		switch length {
		case nullLength:
			buf = append(buf, Value{Kind: Null})
		case unchangedLength:
			buf = append(buf, Value{Kind: Unchanged})
		default:
			buf = append(buf, Value{Data: r[at : at+length : at+length]})
			at += length
		}
	}
	return buf
}

// ErrMalformedRow reports bytes that are not a whole row.
var ErrMalformedRow = errors.New("a row is cut short or has an impossible length")

// CutRow splits untrusted bytes after their first row. Partial reports whether the row has an Unchanged value.
func CutRow(data []byte) (row Row, rest []byte, partial bool, err error) {
	if len(data) < countSize {
		return nil, nil, false, ErrMalformedRow
	}
	at := countSize
	for range binary.BigEndian.Uint16(data) {
		if len(data)-at < lengthSize {
			return nil, nil, false, ErrMalformedRow
		}
		length := int(int32(binary.BigEndian.Uint32(data[at:])))
		at += lengthSize
		switch {
		case length >= 0 && length <= len(data)-at:
			at += length
		case length == unchangedLength:
			partial = true
		case length != nullLength:
			return nil, nil, false, ErrMalformedRow
		}
	}
	return data[:at:at], data[at:], partial, nil
}
