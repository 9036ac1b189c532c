package applysnowflake

import (
	"bytes"
	"iter"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// stepWriter adds steps to what is pending. It writes each of a step's files only if that has a row.
type stepWriter struct {
	*pending
	dir      string
	encoding event.Encoding
	step     step

	changes, inserts *fileWriter
	values           []event.Value
	// kept counts the deleted rows that have been kept under each stamp.
	kept map[event.Stamp]uint64
}

// insert adds a row that goes straight into the table.
func (w *stepWriter) insert(row event.Row, operation []byte, stamp event.Stamp) (err error) {
	if w.inserts == nil {
		if w.inserts, err = newFileWriter(w.dir, w.table, w.encoding, w.insertColumns()); err != nil {
			return err
		}
	}
	w.values = row.Values(w.values)
	if err := w.inserts.addValues(w.values); err != nil {
		return err
	}
	w.inserts.addStamp(operation, stamp)
	if event.MarksDeletes(w.source) {
		w.inserts.add(parquet.BooleanValue(bytes.Equal(operation, opDelete)))
	}
	return w.inserts.endRow()
}

// change adds a row of the work table. Either of its values and its old values may be nil.
func (w *stepWriter) change(row, old event.Row, partial bool, operation []byte, stamp event.Stamp) (err error) {
	if w.changes == nil {
		if w.changes, err = newFileWriter(w.dir, w.table, w.encoding, w.workColumns()); err != nil {
			return err
		}
		w.step.unchanged = make([]bool, len(w.columns))
	}
	file := w.changes
	if row == nil {
		for range w.columns {
			file.addNull()
		}
	} else {
		w.values = row.Values(w.values)
		if err := file.addValues(w.values); err != nil {
			return err
		}
	}
	var mask parquet.Value
	if partial {
		mask = w.mask()
	}
	if old != nil {
		w.values = old.Values(w.values)
	}
	for _, i := range w.oldColumns() {
		if old == nil {
			file.addNull()
		} else if err := file.addValue(w.values, int(i)); err != nil {
			return err
		}
	}
	file.addStamp(operation, stamp)
	file.add(parquet.Int64Value(int64(len(w.steps))))
	if partial {
		file.add(mask)
	} else {
		file.addNull()
	}
	return file.endRow()
}

// mask gives the value of maskColumn for w.values.
func (w *stepWriter) mask() parquet.Value {
	mask := w.changes.scratch
	for i, value := range w.values {
		digit := byte('0')
		if value.Kind == event.Unchanged {
			digit, w.step.unchanged[i] = '1', true
		}
		mask = append(mask, digit)
	}
	return appended(&w.changes.scratch, mask)
}

func (w *stepWriter) endStep() (err error) {
	s := w.step
	if w.changes != nil {
		if s.changes, err = w.changes.finish(); err != nil {
			return err
		}
	}
	if w.inserts != nil {
		s.inserts = make([]stagedFile, 1)
		if s.inserts[0], err = w.inserts.finish(); err != nil {
			return err
		}
	}
	w.step, w.changes, w.inserts = step{}, nil, nil
	switch onlyInserts := s.changes.rows == 0 && s.truncation == nil; {
	case onlyInserts && len(w.steps) > 0:
		last := w.steps[len(w.steps)-1]
		last.inserts = append(last.inserts, s.inserts...)
	case !onlyInserts || len(s.inserts) > 0:
		w.steps = append(w.steps, &s)
	}
	return nil
}

func (w *stepWriter) abandon() {
	for _, file := range []*fileWriter{w.changes, w.inserts} {
		if file != nil {
			file.abandon()
		}
	}
}

// sideFile holds values of some of a table's columns, which are described as a table of the same name.
type sideFile struct {
	*table
	file stagedFile
}

func newSideFile(dir string, of *event.Table, columns []*pb.Column, encoding event.Encoding, rows iter.Seq[event.Row]) (side *sideFile, err error) {
	side = &sideFile{table: newTable(&event.Table{Schema: of.Schema, Name: of.Name, Columns: columns})}
	file, err := newFileWriter(dir, side.table, encoding, side.columns)
	if err != nil {
		return nil, err
	}
	defer file.abandon()
	var values []event.Value
	for row := range rows {
		values = row.Values(values)
		if err := file.addValues(values); err != nil {
			return nil, err
		}
		if err := file.endRow(); err != nil {
			return nil, err
		}
	}
	side.file, err = file.finish()
	return side, err
}
