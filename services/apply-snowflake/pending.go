package applysnowflake

import (
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// pending is what the next commit does to one table, in this order: empty it, fill it from a load, take the steps.
type pending struct {
	*table
	truncate bool
	// activation is set when a load replaces the table, which may then have to be created or altered.
	activation *apply.TableLoad
	shadow     *shadow
	steps      []*step
}

// step changes rows that the table has, then adds new ones.
type step struct {
	// changes goes to the work table. It has no rows if the step only inserts.
	changes stagedFile
	// unchanged marks the columns that some change leaves as they are.
	unchanged []bool
	inserts   []stagedFile
}

// The columns of a work table that follow those of the source and its old key.
var (
	stepColumn = column{"STEP", bigintType}
	// maskColumn has a character for each column, 1 where the value stays as it is. It is NULL if none does.
	maskColumn = column{"UNCHANGED", textType}
)

func valueName(index int) string { return "C" + strconv.Itoa(index) }
func keyName(index int) string   { return "K" + strconv.Itoa(index) }

// workName names the temporary table that holds a commit's updates and deletes.
func (t *table) workName() tableName {
	return tableName{bookkeepingSchema, fmt.Sprintf("WORK_%016X", event.Hash([]byte(t.name.String())))}
}

func (t *table) workColumns() []column {
	var columns []column
	for i, c := range t.columns {
		columns = append(columns, column{valueName(i), c.columnType})
	}
	for i, k := range t.source.Key {
		columns = append(columns, column{keyName(i), t.columns[k].columnType})
	}
	return slices.Concat(columns, stampColumns, []column{stepColumn, maskColumn})
}

func (t *table) insertColumns() []column { return slices.Concat(t.columns, stampColumns) }

// empty drops all that was to be written, since the table is going to be emptied after it.
func (p *pending) empty() {
	for _, f := range p.localFiles() {
		_ = os.Remove(f.path) // At worst it stays until the session ends.
	}
	p.truncate, p.shadow, p.steps = true, nil, nil
}

func (p *pending) changeFiles() []stagedFile {
	var files []stagedFile
	for _, s := range p.steps {
		if s.changes.rows > 0 {
			files = append(files, s.changes)
		}
	}
	return files
}

func (p *pending) localFiles() []stagedFile {
	files := p.changeFiles()
	for _, s := range p.steps {
		files = append(files, s.inserts...)
	}
	return files
}

// spool writes the net effect of one batch to files in dir.
func (p *pending) spool(dir string, encoding event.Encoding, set *fold.Set) (err error) {
	if set.Truncated {
		p.empty()
	}
	w := &stepWriter{table: p.table, dir: dir, encoding: encoding, number: len(p.steps), step: step{unchanged: make([]bool, len(p.columns))}}
	defer w.abandon()
	for row := range set.Rows() {
		if row.Before != nil {
			err = w.change(row)
		}
		// Without a key, an update is the removal of one row and the addition of another.
		if err == nil && row.After != nil && (row.Before == nil || !p.keyed()) {
			err = w.insert(row)
		}
		if err != nil {
			return err
		}
	}
	if err := w.finish(); err != nil {
		return err
	}
	if s := w.step; s.changes.rows == 0 && len(p.steps) > 0 {
		last := p.steps[len(p.steps)-1]
		last.inserts = append(last.inserts, s.inserts...)
	} else if s.changes.rows > 0 || len(s.inserts) > 0 {
		p.steps = append(p.steps, &s)
	}
	return nil
}

// stepWriter writes the files of one step, each only if it has a row.
type stepWriter struct {
	*table
	dir      string
	encoding event.Encoding
	number   int
	step     step

	changes, inserts *fileWriter
	values           []event.Value
}

func (w *stepWriter) insert(row *fold.Row) (err error) {
	if w.inserts == nil {
		if w.inserts, err = newFileWriter(w.dir, w.table, w.encoding, w.insertColumns()); err != nil {
			return err
		}
	}
	w.values = row.After.Values(w.values)
	if err := w.inserts.addValues(w.values); err != nil {
		return err
	}
	operation := opInsert
	if row.Before != nil {
		operation = opUpdate
	}
	w.inserts.addStamp(operation, row.Stamp)
	return w.inserts.endRow()
}

func (w *stepWriter) change(row *fold.Row) (err error) {
	if w.changes == nil {
		if w.changes, err = newFileWriter(w.dir, w.table, w.encoding, w.workColumns()); err != nil {
			return err
		}
	}
	file, operation := w.changes, opDelete
	switch {
	case !w.keyed():
		w.values = row.Before.Values(w.values)
		err = file.addValues(w.values)
	case row.After != nil:
		w.values, operation = row.After.Values(w.values), opUpdate
		err = file.addValues(w.values)
	default:
		for range w.columns {
			file.addNull()
		}
	}
	if err != nil {
		return err
	}
	var mask parquet.Value
	if row.Partial {
		mask = w.mask()
	}
	w.values = row.Before.Values(w.values)
	for _, k := range w.source.Key {
		if err := file.addValue(w.values, int(k)); err != nil {
			return err
		}
	}
	file.addStamp(operation, row.Stamp)
	file.add(parquet.Int64Value(int64(w.number)))
	if row.Partial {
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

func (w *stepWriter) finish() (err error) {
	if w.changes != nil {
		if w.step.changes, err = w.changes.finish(); err != nil {
			return err
		}
	}
	if w.inserts != nil {
		w.step.inserts = make([]stagedFile, 1)
		w.step.inserts[0], err = w.inserts.finish()
	}
	return err
}

func (w *stepWriter) abandon() {
	for _, file := range []*fileWriter{w.changes, w.inserts} {
		if file != nil {
			file.abandon()
		}
	}
}
