package applysnowflake

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
)

// pending is what the next commit does to one table under one description: empty it, then take the steps.
type pending struct {
	*table
	truncate bool
	steps    []*step
}

// step changes rows that the table has, then adds new ones.
type step struct {
	// truncation is set if the step begins with a truncate that the table keeps a record of.
	truncation *truncation
	// changes goes to the work table. It has no rows if the step only inserts.
	changes stagedFile
	// unchanged marks the columns that some change leaves as they are.
	unchanged []bool
	inserts   []stagedFile
}

type truncation struct {
	event.Stamp
	sequence uint64
}

// The columns of a work table that follow the new values, the old ones and the stamp.
var (
	stepColumn = column{"STEP", bigintType}
	// maskColumn has a character for each column, 1 where the value stays as it is. It is NULL if none does.
	maskColumn = column{"UNCHANGED", textType}
)

func valueName(index int) string { return "C" + strconv.Itoa(index) }
func oldName(index int) string   { return "K" + strconv.Itoa(index) }

// workName names the temporary table through which rows go that cannot be copied straight in.
// Tables of one shape share it, and each use leaves it empty.
func (t *table) workName() tableName {
	return tableName{bookkeepingSchema, fmt.Sprintf("WORK_%016X", event.Hash([]byte(definitions(t.workColumns()))))}
}

func (t *table) valueColumns() []column {
	var columns []column
	for i, c := range t.columns {
		columns = append(columns, column{valueName(i), c.columnType})
	}
	return columns
}

// oldColumns lists the columns whose old values a work table has.
func (t *table) oldColumns() []uint32 {
	if t.keyed() && t.source.KeyUnenforced {
		return t.everyColumn()
	}
	return t.key
}

func (t *table) workColumns() []column {
	columns := t.valueColumns()
	for _, i := range t.oldColumns() {
		columns = append(columns, column{oldName(int(i)), t.columns[i].columnType})
	}
	return slices.Concat(columns, stampColumns, []column{stepColumn, maskColumn})
}

func (t *table) insertColumns() []column {
	if event.MarksDeletes(t.source) {
		return slices.Concat(t.columns, stampColumns, []column{deletedColumn})
	}
	return slices.Concat(t.columns, stampColumns)
}

// discard drops all that was to be written.
func (p *pending) discard() {
	removeLocal(p.localFiles())
	p.truncate, p.steps = false, nil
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

// spool writes what one batch does to the table to files in dir.
func (p *pending) spool(dir string, encoding event.Encoding, changes *apply.TableChanges) error {
	w := &stepWriter{pending: p, dir: dir, encoding: encoding}
	defer w.abandon()
	var err error
	switch {
	case changes.Log != nil:
		err = w.addLog(changes.Log)
	case changes.Folded != nil:
		err = w.addSet(changes.Folded, firstTruncate(changes))
	default:
		err = errors.New("a Snowflake target cannot apply changes one by one")
	}
	if err != nil {
		return err
	}
	return w.endStep()
}

// firstTruncate returns the truncate, if any, that deletes the rows which the target had before a batch.
func firstTruncate(changes *apply.TableChanges) *truncation {
	if changes.Folded.Truncated {
		for _, change := range apply.InOrder([]*apply.TableChanges{changes}) {
			if change.Operation == event.Truncate {
				return &truncation{change.Stamp, change.Ordinal}
			}
		}
	}
	return nil
}

func (w *stepWriter) addSet(set *fold.Set, truncated *truncation) error {
	switch {
	case truncated == nil:
	case event.MarksDeletes(w.source):
		w.step.truncation = truncated
	case !event.SkipsDeletes(w.source):
		w.discard()
		w.truncate = true
	}
	add := w.addExact
	if !w.keyed() {
		add = w.addKeyless
	} else if event.Lenient(w.source) {
		add = w.addUpsert
	}
	for row := range set.Rows() {
		if err := add(row); err != nil {
			return err
		}
	}
	return nil
}

func operationOf(row *fold.Row) []byte {
	switch {
	case row.Deleted || row.After == nil:
		return opDelete
	case row.Before == nil:
		return opInsert
	}
	return opUpdate
}

func (w *stepWriter) addExact(row *fold.Row) error {
	if row.Before == nil {
		return w.insert(row.After, opInsert, row.Stamp)
	}
	return w.change(row.After, row.Before, row.Partial, operationOf(row), row.Stamp)
}

func (w *stepWriter) addUpsert(row *fold.Row) error {
	partial := row.Partial && (!row.Deleted || event.Retains(w.source))
	var old event.Row
	if partial || row.Deleted && w.source.KeyUnenforced && !row.Moved {
		old = row.Before
	}
	return w.change(row.After, old, partial, operationOf(row), row.Stamp)
}

// addKeyless treats an update as the removal of one row and the addition of another.
func (w *stepWriter) addKeyless(row *fold.Row) error {
	operation, stamp := operationOf(row), row.Stamp
	if row.Deleted && event.SkipsDeletes(w.source) {
		if slices.Equal(row.Before, row.After) && !w.source.GetPolicy().GetSparse() {
			return nil
		}
		// The rows that one truncate has deleted share its stamp, but they stay live and must be told apart.
		if w.kept == nil {
			w.kept = make(map[event.Stamp]uint64)
		}
		operation, stamp.Ordinal = opUpdate, stamp.Ordinal+w.kept[row.Stamp]<<runBits
		w.kept[row.Stamp]++
	}
	if row.Before != nil {
		if err := w.change(row.Before, nil, false, opDelete, stamp); err != nil {
			return err
		}
	}
	if row.After == nil || row.Deleted && !event.Retains(w.source) {
		return nil
	}
	return w.insert(row.After, operation, stamp)
}

var operations = map[event.Operation][]byte{event.Insert: opInsert, event.Update: opUpdate, event.Delete: opDelete}

func (w *stepWriter) addLog(log *fold.Log) (err error) {
	for i := 0; i < len(log.Entries) && err == nil; i++ {
		entry := &log.Entries[i]
		stamp := entry.Stamp
		stamp.Ordinal = entry.Sequence
		switch {
		case entry.Operation == event.Truncate:
			err = w.endStep()
			w.step.truncation = &truncation{entry.Stamp, entry.Sequence}
		case entry.Base != nil:
			err = w.change(entry.Row, entry.Base, true, operations[entry.Operation], stamp)
		default:
			err = w.insert(entry.Row, operations[entry.Operation], stamp)
		}
	}
	return err
}
