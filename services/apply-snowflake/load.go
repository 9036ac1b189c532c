package applysnowflake

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/parquet-go/parquet-go"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// groupGrowth makes a lane's groups this many times smaller than what it has read of the table. So an interruption
// wastes little, and yet a large table has large files.
const groupGrowth = 4

func (t *table) loadColumns() []column { return slices.Concat(t.columns, []column{sequenceColumn}) }

// loading is a table that is being loaded.
type loading struct {
	*table
	shadow *shadow
}

type upload struct {
	file stagedFile
	to   *shadow
}

// Load implements apply.Writer. Each file is uploaded while the next are written.
func (w *writer) Load(ctx context.Context, load *apply.Load) error {
	s, err := w.account.login(ctx)
	if err != nil {
		return err
	}
	defer s.close()
	tables, err := w.beginLoad(ctx, s, load)
	if err != nil {
		return err
	}
	for _, frame := range load.Forget {
		if err := w.forget(ctx, s, tables[frame.TableId], frame); err != nil {
			return err
		}
	}

	uploads := make(chan upload, 1)
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(uploads)
		lanes, ctx := errgroup.WithContext(groupCtx)
		for _, steps := range load.Lanes {
			lanes.Go(func() error { return (&lane{dir: w.dir, tables: tables, uploads: uploads}).run(ctx, steps) })
		}
		return lanes.Wait()
	})
	group.Go(func() error {
		for next := range uploads {
			if err := s.upload(groupCtx, next.file.path, next.to.folder()); err != nil {
				return err
			}
			next.to.files = append(next.to.files, next.file)
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	for id, t := range tables {
		w.shadows[id] = t.shadow
	}
	return nil
}

// beginLoad gives each table its shadow, and drops all others.
func (w *writer) beginLoad(ctx context.Context, s *session, load *apply.Load) (map[uint32]loading, error) {
	w.mu.Lock()
	others := w.shadows
	w.shadows = make(map[uint32]*shadow)
	w.loads++
	number := w.loads
	w.mu.Unlock()

	tables := make(map[uint32]loading, len(load.Tables))
	for _, t := range load.Tables {
		id := t.Table.Id
		kept := others[id]
		switch {
		case !t.Resume:
			kept = &shadow{root: w.books.shadows(), tableID: id, version: t.Table.Version, since: load.Stamp.Commit, epoch: w.epoch, number: number}
		case kept == nil || kept.epoch == w.epoch || len(kept.files)+len(kept.forgotten) > 0:
			return nil, fmt.Errorf("the load of table %s is to be resumed, but no earlier session has left one", event.NameOf(t.Table))
		default:
			delete(others, id)
			kept.sequence.Store((w.epoch - kept.epoch) << runBits)
		}
		tables[id] = loading{newTable(t.Table), kept}
	}
	for _, other := range others {
		if err := s.exec(ctx, "REMOVE "+other.folder()); err != nil {
			return nil, err
		}
	}
	return tables, nil
}

// forget stages keys that are to be left out of a shadow's earlier files. Only this session needs them: whoever
// resumes the load again is given them again.
func (w *writer) forget(ctx context.Context, s *session, t loading, frame *event.Frame) error {
	var key []*pb.Column
	for _, k := range t.source.Key {
		key = append(key, t.source.Columns[k])
	}
	// A key that does not fit is in no file, and need not be in the source any more.
	fitting := func(yield func(event.Row) bool) {
		var values []event.Value
		var scratch []byte
		for row := range frame.LoadRows() {
			values, scratch = row.Values(values), scratch[:0]
			fits := true
			for i, k := range t.source.Key {
				_, err := t.columns[k].decoder(frame.Encoding)(&scratch, values[i].Data)
				fits = fits && err == nil
			}
			if fits && !yield(row) {
				return
			}
		}
	}
	keys, err := newSideFile(w.dir, t.source, key, frame.Encoding, fitting)
	if err != nil {
		return err
	}
	if keys.file.rows == 0 {
		return spoolError(os.Remove(keys.file.path))
	}
	t.shadow.forgotten = append(t.shadow.forgotten, keys)
	return s.upload(ctx, keys.file.path, t.shadow.folder())
}

// lane turns the steps of one lane into groups of files. It has one file open at a time.
type lane struct {
	dir     string
	tables  map[uint32]loading
	uploads chan<- upload

	current loading
	// wholes counts those that the lane has had of the current table.
	wholes int
	// The group has had files before the open one, and holds the rows of ranges, and more if midway is set.
	group  string
	files  int
	open   *fileWriter
	ranges []*pb.PageRange
	midway bool

	values []event.Value
}

func (l *lane) run(ctx context.Context, steps <-chan apply.LoadStep) error {
	defer func() {
		if l.open != nil {
			l.open.abandon()
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case step, more := <-steps:
			if !more {
				return l.endGroup(ctx)
			}
			if err := l.take(ctx, step); err != nil {
				return err
			}
		}
	}
}

func (l *lane) take(ctx context.Context, step apply.LoadStep) error {
	if t := l.tables[step.TableID]; t != l.current {
		if err := l.endGroup(ctx); err != nil {
			return err
		}
		l.current, l.wholes = t, 0
	}
	if l.midway = step.Rows != nil; l.midway {
		return l.add(ctx, step.Rows)
	}
	if l.wholes++; step.Range == nil {
		return nil
	}
	l.ranges = append(l.ranges, step.Range)
	if step.Range.End == 0 || len(l.ranges) >= min(l.wholes/groupGrowth, maxGroupRanges) || l.files > 0 || l.open != nil && l.open.full() {
		return l.endGroup(ctx)
	}
	return nil
}

func (l *lane) add(ctx context.Context, frame *event.Frame) (err error) {
	if l.open != nil && l.open.full() {
		if err := l.endFile(ctx, nil); err != nil {
			return err
		}
	}
	if l.open == nil {
		if l.open, err = newFileWriter(l.dir, l.current.table, frame.Encoding, l.current.loadColumns()); err != nil {
			return err
		}
	}
	sequence := l.current.shadow.sequence.Add(int64(frame.Count)) - int64(frame.Count)
	for row := range frame.LoadRows() {
		l.values = row.Values(l.values)
		if err := l.open.addValues(l.values); err != nil {
			return err
		}
		l.open.add(parquet.Int64Value(sequence))
		sequence++
		if err := l.open.endRow(); err != nil {
			return err
		}
	}
	return nil
}

// endGroup stores nothing of ranges that have no rows, since reading them again costs less.
func (l *lane) endGroup(ctx context.Context) (err error) {
	if l.midway {
		l.ranges = nil
	}
	if l.open != nil {
		err = l.endFile(ctx, l.ranges)
	}
	l.files, l.ranges, l.midway = 0, nil, false
	return err
}

func (l *lane) endFile(ctx context.Context, ranges []*pb.PageRange) error {
	file, err := l.open.finish()
	if err != nil {
		return err
	}
	if l.files == 0 {
		l.group = rand.Text()[:12]
	}
	named := stagedFile{filepath.Join(l.dir, groupFileName(l.group, l.files, file.rows, ranges)), file.rows}
	l.open, l.files = nil, l.files+1
	if err := os.Rename(file.path, named.path); err != nil {
		return spoolError(err)
	}
	select {
	case l.uploads <- upload{named, l.current.shadow}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
