package postgres

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
)

// What encloses the rows of COPY BINARY. The rows themselves are laid out as an event.Row is.
const (
	CopyBinaryHeader  = "PGCOPY\n\xff\r\n\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00"
	CopyBinaryTrailer = "\xff\xff"
)

// COPY's text format writes each byte of copyRaw as a backslash and the matching byte of copyEscaped.
const (
	copyRaw     = "\\\n\r\t\b\f\v"
	copyEscaped = `\nrtbfv`
	copyNull    = `\N`
)

var copyEscapes = func() (escapes [256]byte) {
	for i := range len(copyRaw) {
		escapes[copyRaw[i]] = copyEscaped[i]
	}
	return escapes
}()

// CopyFormat returns COPY's name for an encoding.
func CopyFormat(encoding event.Encoding) string {
	if encoding == event.Binary {
		return "binary"
	}
	return "text"
}

// AppendCopyText appends text values, none of them Unchanged, as one line of COPY's text format.
func AppendCopyText(dst []byte, values []event.Value) []byte {
	for i, value := range values {
		if i > 0 {
			dst = append(dst, '\t')
		}
		if value.Kind != event.Present {
			dst = append(dst, copyNull...)
		}
		plain := 0
		for at, c := range value.Data {
			if escape := copyEscapes[c]; escape != 0 {
				dst, plain = append(append(dst, value.Data[plain:at]...), '\\', escape), at+1
			}
		}
		dst = append(dst, value.Data[plain:]...)
	}
	return append(dst, '\n')
}

// AppendRowFromCopyText appends one line of COPY's text format, as the server writes it, as an event.Row.
func AppendRowFromCopyText(dst, line []byte) ([]byte, error) {
	const maxColumns = 1664
	line, whole := bytes.CutSuffix(line, []byte("\n"))
	count := bytes.Count(line, []byte("\t")) + 1
	if !whole || count > maxColumns {
		return nil, errors.New("a line is not one row")
	}
	dst = event.AppendCount(dst, count)
	for field := range bytes.SplitSeq(line, []byte("\t")) {
		if string(field) == copyNull {
			dst = event.AppendValue(dst, event.Value{Kind: event.Null})
			continue
		}
		dst = event.AppendValue(dst, event.Value{})
		start := len(dst)
		for {
			plain, rest, escaped := bytes.Cut(field, []byte(`\`))
			if dst = append(dst, plain...); !escaped {
				break
			}
			if len(rest) == 0 || strings.IndexByte(copyEscaped, rest[0]) < 0 {
				return nil, errors.New("a value has an unknown escape")
			}
			dst, field = append(dst, copyRaw[strings.IndexByte(copyEscaped, rest[0])]), rest[1:]
		}
		binary.BigEndian.PutUint32(dst[start-4:], uint32(len(dst)-start))
	}
	return dst, nil
}
