package applysnowflake

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Notes are files in the stage that say everything in their names, so that they are written and read without a
// warehouse. The names have fixed widths, because REMOVE goes by prefix.
const (
	// epochNote repeats the stored epoch.
	epochNote = "epoch-%016x"
	// idleNote holds a batch, a series, a position and a commit time. It says that no change for this target lies
	// between that batch and the position, and counts only while that batch is the last one committed.
	idleNote   = idleSeries + "%016x-%016x"
	idleSeries = idleBatch + "%8s-"
	idleBatch  = "idle-%26s-"
	// seriesLength is how many idle notes go with one REMOVE.
	seriesLength = 24
)

// series is the run of idle notes that is being written.
type series struct {
	name  string
	notes int
}

// notes holds the names of notes.
type notes []string

// extend returns the state that a stored position amounts to, and the series of the idle note that it rests on, if any.
func (n notes) extend(stored position, tables []*pb.TableState) (state apply.State, used string) {
	state = apply.State{
		Membership: stored.membership,
		Checkpoint: apply.Checkpoint{Position: stored.lsn, CommitTime: stored.commitTime, Tables: tables},
	}
	for _, name := range n {
		var batch, series string
		var lsn uint64
		var commitTime int64
		_, err := fmt.Sscanf(name, idleNote, &batch, &series, &lsn, &commitTime)
		if err == nil && batch == stored.batch && event.LSN(lsn) >= state.Position {
			state.Position, state.CommitTime, used = event.LSN(lsn), commitTime, series
		}
	}
	return state, used
}

func (w *writer) listNotes(ctx context.Context) (notes, error) {
	files, err := w.session.query(ctx, "LIST "+w.books.notes())
	names := make(notes, len(files))
	for i, file := range files {
		names[i] = path.Base(file["name"])
	}
	return names, err
}

func (w *writer) writeNote(ctx context.Context, name string) error {
	local := filepath.Join(w.dir, name)
	if err := os.WriteFile(local, []byte("Tailrace needs this file.\n"), 0o600); err != nil {
		return spoolError(err)
	}
	return w.session.upload(ctx, local, w.books.notes())
}

// currentNotes lists the notes, and fails if a later writer has removed ours.
func (w *writer) currentNotes(ctx context.Context) (notes, error) {
	all, err := w.listNotes(ctx)
	if err == nil && !slices.Contains(all, fmt.Sprintf(epochNote, w.epoch)) {
		return nil, errFenced
	}
	return all, err
}

// takeOverNotes replaces the previous writer's epoch note, and removes the idle notes that no longer count.
func (w *writer) takeOverNotes(ctx context.Context, stored position, tables []*pb.TableState) (state apply.State, err error) {
	ours := fmt.Sprintf(epochNote, w.epoch)
	if err := w.writeNote(ctx, ours); err != nil {
		return state, err
	}
	all, err := w.currentNotes(ctx)
	if err != nil {
		return state, err
	}
	// If we are still the writer after the listing, it holds no note of a successor.
	if now, err := w.readPosition(ctx); err != nil {
		return state, err
	} else if now.writer != w.id {
		return state, errFenced
	}
	state, used := all.extend(stored, tables)
	if used != "" {
		w.idle = series{used, seriesLength}
	}
	for _, name := range all {
		if name != ours && !strings.HasPrefix(name, fmt.Sprintf(idleSeries, w.batch, used)) && err == nil {
			err = w.session.exec(ctx, "REMOVE "+w.books.notes()+name)
		}
	}
	return state, err
}

// commitIdle moves the position without a warehouse. Should a successor claim the target just after the check,
// the note does no harm: it is true whoever wrote it.
func (w *writer) commitIdle(ctx context.Context, checkpoint apply.Checkpoint) error {
	if _, err := w.currentNotes(ctx); err != nil {
		return err
	}
	previous := w.idle
	if previous.notes%seriesLength == 0 {
		w.idle = series{name: rand.Text()[:8]}
	}
	w.idle.notes++
	err := w.writeNote(ctx, fmt.Sprintf(idleNote, w.batch, w.idle.name, uint64(checkpoint.Position), checkpoint.CommitTime))
	if err != nil || previous.notes < seriesLength {
		return err
	}
	return w.session.exec(ctx, "REMOVE "+w.books.notes()+fmt.Sprintf(idleSeries, w.batch, previous.name))
}
