package applysnowflake

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"
	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestDecodersSurviveAnyBytes(t *testing.T) {
	types := []columnType{textType, numericType(-1), numericType(12<<16 | 2 + 4)}
	for _, native := range nativeTypes {
		types = append(types, native)
	}
	rapid.Check(t, func(t *rapid.T) {
		data := rapid.OneOf(rapid.SliceOf(rapid.Byte()), rapid.SliceOfBytesMatching(`\d{4}-\d\d-\d\d[ :.\d]*`)).Draw(t, "data")
		for _, typ := range types {
			for _, decode := range []decoder{typ.text, typ.binary} {
				scratch := []byte("kept")
				if value, err := decode(&scratch, data); err == nil && value.Kind() != typ.parquet.Type().Kind() {
					t.Fatalf("%s gave a %s", typ.sql, value.Kind())
				}
				if !strings.HasPrefix(string(scratch), "kept") {
					t.Fatalf("%s overwrote earlier values", typ.sql)
				}
			}
		}
	})
}

func TestSizeLimits(t *testing.T) {
	data := make([]byte, 2*maxBinary+4)
	copy(data, `\x`)
	for name, decode := range map[string]decoder{"text": decodeText, "bytea": decodeBytea, "binary bytea": decodeBinaryBytea, "jsonb": decodeJSONB} {
		if _, err := decode(new([]byte), data); !errors.Is(err, errTooLarge) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestNames(t *testing.T) {
	for source, want := range map[string]string{
		"orders": `"ORDERS"`, "_a$1": `"_A$1"`, "select": `"SELECT"`, "Orders": `"Orders"`, "1st": `"1st"`, "é": `"é"`, `a"b`: `"a""b"`, "a\n": "\"a\n\"",
	} {
		if got := quoteName(snowflakeName(source)); got != want {
			t.Errorf("%q became %s", source, got)
		}
	}
}

func TestPlainHTTPStaysOnThisMachine(t *testing.T) {
	if _, err := driverSettings(config.Snowflake{DSN: "u:p@db.invalid:80/d?account=a&protocol=http"}); err == nil {
		t.Error("accepted")
	}
}

func TestMessagesHoldNoPresignedURL(t *testing.T) {
	message, _ := describe(errors.New(`Put "https://storage.invalid/f?signature=secret": EOF`))
	if message != `Put "https://storage.invalid/f": EOF` {
		t.Error(message)
	}
}

// sampleFile returns a file for a row like those of the shop's orders, and a function that adds that row.
func sampleFile(t testing.TB, encoding event.Encoding) (*fileWriter, func()) {
	t.Helper()
	var amount pgtype.Numeric
	if err := amount.Scan("123.45"); err != nil {
		t.Fatal(err)
	}
	at := time.Date(2026, 1, 2, 3, 4, 5, 678900000, time.UTC)
	source, row := &event.Table{}, []event.Value(nil)
	for _, c := range []struct {
		oid   uint32
		text  string
		value any
	}{
		{pgtype.Int8OID, "1234567", 1234567},
		{pgtype.Int8OID, "34567", 34567},
		{pgtype.Int4OID, "4567", 4567},
		{pgtype.Float8OID, "7.5", 7.5},
		{pgtype.NumericOID, "123.45", amount},
		{pgtype.TextOID, "placed", "placed"},
		{pgtype.TimestamptzOID, "2026-01-02 03:04:05.6789+00", at},
		{pgtype.TimestamptzOID, "2026-01-02 03:04:05.6789+00", at},
	} {
		data := []byte(c.text)
		if encoding == event.Binary {
			var err error
			if data, err = pgtype.NewMap().Encode(c.oid, pgtype.BinaryFormatCode, c.value, nil); err != nil {
				t.Fatal(err)
			}
		}
		source.Columns = append(source.Columns, &pb.Column{ValueTypeOid: c.oid, ValueTypeModifier: 12<<16 | 2 + 4})
		row = append(row, event.Value{Data: data})
	}
	table := newTable(source)
	w, err := newFileWriter(t.TempDir(), table, encoding, table.insertColumns())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(w.abandon)
	return w, func() {
		err := w.addValues(row)
		w.addStamp(opInsert, event.Stamp{Ordinal: uint64(w.rows)})
		if err := errors.Join(err, w.endRow()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestFilesArePlainV1AndCostNoAllocationPerRow(t *testing.T) {
	for _, encoding := range []event.Encoding{event.Text, event.Binary} {
		w, addRow := sampleFile(t, encoding)
		if allocations := testing.AllocsPerRun(5000, addRow); allocations > 0 {
			t.Errorf("%s: %v allocations for each row", encoding, allocations)
		}
		finished, err := w.finish()
		if err != nil {
			t.Fatal(err)
		}
		data, err := os.ReadFile(finished.path)
		if err != nil {
			t.Fatal(err)
		}
		file, err := parquet.OpenFile(strings.NewReader(string(data)), int64(len(data)))
		if err != nil {
			t.Fatal(err)
		}
		for _, column := range file.Metadata().RowGroups[0].Columns {
			if pages := column.MetaData.EncodingStats; len(pages) != 1 || pages[0].PageType != format.DataPage || pages[0].Encoding != format.Plain {
				t.Errorf("%s has pages %v", column.MetaData.PathInSchema, pages)
			}
		}
	}
}

func BenchmarkWriteRow(b *testing.B) {
	for _, encoding := range []event.Encoding{event.Text, event.Binary} {
		b.Run(encoding.String(), func(b *testing.B) {
			_, addRow := sampleFile(b, encoding)
			for b.Loop() {
				addRow()
			}
		})
	}
}
