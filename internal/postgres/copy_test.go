package postgres

import (
	"bytes"
	"testing"

	"github.com/tailrace/tailrace/internal/event"
)

func TestCopyTextIsWhatTheServerWrites(t *testing.T) {
	values := []event.Value{{Kind: event.Null}, {}, {Data: []byte(`\N`)}, {Data: []byte(`\.`)}, {Data: []byte("é\b\f\n\r\t\v\x01")}}
	if got, want := string(AppendCopyText(nil, values)), "\\N\t\t\\\\N\t\\\\.\té\\b\\f\\n\\r\\t\\v\x01\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	for _, line := range []string{"", "no end", "a\\\n", "\\x41\n", "a\\N\n", string(bytes.Repeat([]byte("\t"), 1<<16)) + "\n"} {
		if _, err := AppendRowFromCopyText(nil, []byte(line)); err == nil {
			t.Errorf("%.20q was accepted", line)
		}
	}
}

func FuzzCopyText(f *testing.F) {
	for _, seed := range []string{"", "\n", `\N`, "\\N\t\ta\\tb\\\\\n", "\\\n", "\\.\n", "\r\n\b\f\v\x00\xff"} {
		f.Add([]byte(seed), []byte(seed))
	}
	f.Fuzz(func(t *testing.T, a, b []byte) {
		roundTrip := func(values []event.Value) {
			line := AppendCopyText(nil, values)
			row, err := AppendRowFromCopyText([]byte("kept"), line)
			if err != nil || !bytes.Equal(row, event.AppendRow([]byte("kept"), values...)) || bytes.ContainsAny(line[:len(line)-1], "\r\n") {
				t.Errorf("%v became the line %q, then %q: %v", values, line, row, err)
			}
		}
		roundTrip([]event.Value{{Data: a}, {Kind: event.Null}, {Data: b}})

		// Any bytes, taken as a line, are refused or give one whole row.
		if data, err := AppendRowFromCopyText(nil, a); err == nil {
			row, rest, partial, err := event.CutRow(data)
			if err != nil || partial || len(rest) > 0 {
				t.Fatalf("%q became %q: %v", a, data, err)
			}
			roundTrip(row.Values(nil))
		}
	})
}
