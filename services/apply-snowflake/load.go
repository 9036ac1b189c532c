package applysnowflake

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/parquet-go/parquet-go"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
)

// maxOpenFiles bounds the memory of a load of many tables, whose frames do not say when a table is complete.
const maxOpenFiles = 8

// shadow is a loaded table. It is kept as files in the stage, so its rows are written to a table only once.
type shadow struct {
	*table
	folder string
	stamp  event.Stamp
	files  []stagedFile

	rows int64
	open *fileWriter
}

func (s *shadow) fileColumns() []column { return slices.Concat(s.columns, []column{sequenceColumn}) }

func (s *shadow) copyInto(constants []constant) copyInto {
	return copyInto{s.name, s.folder, s.fileColumns(), slices.Concat(constants, []constant{
		{operationColumn, quoteText(string(opLoad))},
		{positionColumn, strconv.FormatUint(uint64(s.stamp.Commit), 10)},
		{committedAtColumn, timeLiteral(time.UnixMicro(s.stamp.Time))},
	})}
}

// Load implements apply.Writer. Each file is uploaded while the next is written.
func (w *writer) Load(ctx context.Context, load *apply.Load) error {
	s, err := w.account.login(ctx)
	if err != nil {
		return err
	}
	defer s.close()

	folder, finished := w.newFolder(), make(chan stagedFile, 1)
	l := &loader{dir: w.dir, shadows: make(map[uint32]*shadow), finished: finished}
	for _, t := range load.Tables {
		l.shadows[t.Table.Id] = &shadow{table: newTable(t.Table), folder: folder, stamp: load.Stamp}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(finished)
		frames := make(chan *event.Frame)
		var lanes errgroup.Group
		for _, lane := range load.Lanes {
			lanes.Go(func() error {
				for step := range lane {
					if step.Rows != nil {
						select {
						case frames <- step.Rows:
						case <-ctx.Done():
							return nil
						}
					}
				}
				return nil
			})
		}
		go func() { _ = lanes.Wait(); close(frames) }()
		return l.run(ctx, frames)
	})
	group.Go(func() error {
		for file := range finished {
			if err := s.upload(ctx, file.path, folder); err != nil {
				return err
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return err
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	w.loadFolders = append(w.loadFolders, folder)
	for _, loaded := range l.shadows {
		w.shadows[event.NameOf(loaded.source)] = loaded
	}
	return nil
}

// loader turns the frames of a load into files.
type loader struct {
	dir      string
	shadows  map[uint32]*shadow
	finished chan<- stagedFile
	// active holds the shadows that have an open file, the longest unused first.
	active []*shadow
	values []event.Value
}

func (l *loader) run(ctx context.Context, frames <-chan *event.Frame) (err error) {
	defer func() {
		for _, s := range l.active {
			s.open.abandon()
		}
	}()
	for err == nil {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case frame, more := <-frames:
			switch {
			case more:
				err = l.add(ctx, frame)
			case len(l.active) > 0:
				err = l.finishFile(ctx, l.active[0])
			default:
				return nil
			}
		}
	}
	return err
}

func (l *loader) add(ctx context.Context, frame *event.Frame) (err error) {
	s := l.shadows[frame.TableId]
	if s.open == nil {
		if s.open, err = newFileWriter(l.dir, s.table, frame.Encoding, s.fileColumns()); err != nil {
			return err
		}
	}
	l.deactivate(s)
	l.active = append(l.active, s)
	for row := range frame.LoadRows() {
		l.values = row.Values(l.values)
		if err := s.open.addValues(l.values); err != nil {
			return err
		}
		s.open.add(parquet.Int64Value(s.rows))
		s.rows++
		if err := s.open.endRow(); err != nil {
			return err
		}
	}
	switch {
	case s.open.full():
		return l.finishFile(ctx, s)
	case len(l.active) > maxOpenFiles:
		return l.finishFile(ctx, l.active[0])
	}
	return nil
}

func (l *loader) deactivate(s *shadow) {
	l.active = slices.DeleteFunc(l.active, func(other *shadow) bool { return other == s })
}

func (l *loader) finishFile(ctx context.Context, s *shadow) error {
	file, err := s.open.finish()
	if err != nil {
		return err
	}
	l.deactivate(s)
	s.files, s.open = append(s.files, file), nil
	select {
	case l.finished <- file:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// spentLoadFolders takes the folders that hold no shadow any more. No activation may be pending.
func (w *writer) spentLoadFolders() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	needed := make(map[string]bool)
	for _, s := range w.shadows {
		needed[s.folder] = true
	}
	spent := slices.DeleteFunc(slices.Clone(w.loadFolders), func(folder string) bool { return needed[folder] })
	w.loadFolders = slices.DeleteFunc(w.loadFolders, func(folder string) bool { return !needed[folder] })
	return spent
}
