package applysnowflake

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

const (
	// Values gather by column until there are chunkRows of each, or they stand for chunkSize bytes.
	chunkRows = 512
	chunkSize = 1 << 20
	// rowGroupSize bounds the memory of an open file, in bytes before compression.
	rowGroupSize = 16 << 20
	// fileSize is where a load starts another file, so that Snowflake can read several at once.
	fileSize = 100 << 20
)

// fieldName names the field for a file's nth column, in such a way that parquet-go's order by name is ours.
func fieldName(n int) string { return fmt.Sprintf("f%04d", n) }

// stagedFile is a finished Parquet file.
type stagedFile struct {
	path string // local, until it is uploaded
	rows int64
}

func (f stagedFile) name() string { return filepath.Base(f.path) }

func removeLocal(files []stagedFile) {
	for _, f := range files {
		_ = os.Remove(f.path) // At worst it stays until the session ends.
	}
}

// fileWriter writes rows of one table to a Parquet file. A row is added column by column, then ended.
type fileWriter struct {
	table    *table
	encoding event.Encoding
	decoders []decoder
	file     *os.File
	writer   *parquet.GenericWriter[any] // used only through its columns

	// chunk aliases the rows that were added, and scratch.
	chunk   [][]parquet.Value
	scratch []byte
	next    int

	rows                   int64
	chunkBytes, groupBytes int
}

func spoolError(err error) error {
	if err == nil {
		return nil
	}
	return fault.New("cannot keep rows on disk for Snowflake: %w", err).WithFix("make room in the data folder, or name another with --data-dir")
}

func newFileWriter(dir string, t *table, encoding event.Encoding, columns []column) (*fileWriter, error) {
	file, err := os.CreateTemp(dir, "*.parquet")
	if err != nil {
		return nil, spoolError(err)
	}
	w := &fileWriter{table: t, encoding: encoding, file: file, chunk: make([][]parquet.Value, len(columns))}
	for _, c := range t.columns {
		w.decoders = append(w.decoders, c.decoder(encoding))
	}
	// Only V1 pages with plain encoding suit both of Snowflake's scanners. Neither needs statistics.
	options := []parquet.WriterOption{
		parquet.DataPageVersion(1), parquet.DefaultEncoding(&parquet.Plain),
		parquet.Compression(&parquet.Snappy), parquet.DataPageStatistics(false),
	}
	fields := make(parquet.Group, len(columns))
	for i, c := range columns {
		fields[fieldName(i)] = parquet.Optional(c.parquet)
		options = append(options, parquet.SkipPageBounds(fieldName(i)))
	}
	w.writer = parquet.NewGenericWriter[any](file, append(options, parquet.NewSchema("row", fields))...)
	return w, nil
}

func (w *fileWriter) add(value parquet.Value) {
	w.chunk[w.next] = append(w.chunk[w.next], value.Level(0, 1, w.next))
	w.next++
}

func (w *fileWriter) addNull() {
	w.chunk[w.next] = append(w.chunk[w.next], parquet.NullValue().Level(0, 0, w.next))
	w.next++
}

// addValue adds one value of a source row. One that is Unchanged is written as NULL.
func (w *fileWriter) addValue(row []event.Value, index int) error {
	if row[index].Kind != event.Present {
		w.addNull()
		return nil
	}
	value, err := w.decoders[index](&w.scratch, row[index].Data)
	if err != nil {
		return w.table.unfit(row, w.encoding, index, err)
	}
	w.chunkBytes += len(row[index].Data)
	w.add(value)
	return nil
}

func (w *fileWriter) addValues(row []event.Value) error {
	if w.table.source.KeyUnenforced {
		if err := w.table.checkKey(row); err != nil {
			return err
		}
	}
	for i := range row {
		if err := w.addValue(row, i); err != nil {
			return err
		}
	}
	return nil
}

// addStamp adds the values of stampColumns.
func (w *fileWriter) addStamp(operation []byte, stamp event.Stamp) {
	w.add(parquet.ByteArrayValue(operation))
	w.add(parquet.Int64Value(int64(stamp.Commit)))
	w.add(parquet.Int64Value(int64(stamp.Ordinal)))
	w.add(parquet.Int64Value(stamp.Time))
}

func (w *fileWriter) endRow() error {
	w.next = 0
	w.rows++
	if len(w.chunk[0]) < chunkRows && w.chunkBytes+len(w.scratch) < chunkSize {
		return nil
	}
	return spoolError(w.writeChunk())
}

func (w *fileWriter) writeChunk() error {
	const valueOverhead = 4
	w.groupBytes += w.chunkBytes + len(w.scratch) + valueOverhead*len(w.chunk)*len(w.chunk[0])
	for i, column := range w.writer.ColumnWriters() {
		if _, err := column.WriteRowValues(w.chunk[i]); err != nil {
			return err
		}
		clear(w.chunk[i])
		w.chunk[i] = w.chunk[i][:0]
	}
	w.scratch, w.chunkBytes = w.scratch[:0], 0
	if w.groupBytes < rowGroupSize {
		return nil
	}
	w.groupBytes = 0
	return w.writer.Flush()
}

func (w *fileWriter) full() bool { return w.writer.Size() >= fileSize }

func (w *fileWriter) finish() (stagedFile, error) {
	return stagedFile{w.file.Name(), w.rows}, spoolError(errors.Join(w.writeChunk(), w.writer.Close(), w.file.Close()))
}

// abandon closes a file that may not have been finished. It goes away with its folder.
func (w *fileWriter) abandon() { _ = w.file.Close() }
