// Package applysnowflake writes to a Snowflake target: Parquet files, PUT, COPY and MERGE.
//
// Rows wait on disk, or in the pipeline's stage, until Commit moves them into all tables in one transaction with
// the position. Loading and writing therefore need no warehouse.
package applysnowflake

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

type writer struct {
	account *account
	session *session
	rights
	database string
	books    bookkeeping
	// id names this writer's folders, on disk and in the stage.
	id  string
	dir string

	// epoch is what Claim raised the stored epoch to, and batch names the last commit.
	epoch int64
	batch string
	// idle holds the notes that extend that commit.
	idle series

	// queue holds what has been written, in order, and pending the entry that takes each table's next changes.
	queue   []queued
	pending map[uint32]*pending
	// workTables holds the session's temporary tables.
	workTables map[tableName]bool
	// dirty says that the stage may hold files of this writer's commits.
	dirty bool

	// mu guards what Check and Load share with the rest.
	mu      sync.Mutex
	sources sources
	// shadows are by their table's ID, and loads counts the loads that have begun.
	shadows map[uint32]*shadow
	loads   uint32
}

// queued has either changes to one table, or alterations that are simultaneous.
type queued struct {
	changes     *pending
	alterations []*alteration
}

// Connect logs in to a target. The writer keeps its files in a folder of its own under spoolDir.
// It takes only batches that are folded.
func Connect(ctx context.Context, pipeline string, target config.Target, spoolDir string) (apply.Writer, error) {
	if err := quietDriver(); err != nil {
		return nil, err
	}
	settings, err := driverSettings(*target.Snowflake)
	if err != nil {
		return nil, err
	}
	w := &writer{
		rights: rights{pipeline, target.CreateTables}, books: bookkeepingOf(pipeline), id: rand.Text(),
		pending: make(map[uint32]*pending), workTables: make(map[tableName]bool),
		sources: make(sources), shadows: make(map[uint32]*shadow),
	}
	// Writers of one target share a parent folder, so that each can clear away what those before it left.
	parent := event.Hash(fmt.Appendln(nil, hostOf(settings), settings.Port, settings.Database, pipeline))
	if w.dir, err = filepath.Abs(filepath.Join(cmp.Or(spoolDir, os.TempDir()), fmt.Sprintf("snowflake-%016x", parent), w.id)); err == nil {
		err = os.MkdirAll(w.dir, 0o700)
	}
	if err != nil {
		return nil, spoolError(err)
	}
	settings.TmpDirPath = w.dir
	w.account = openAccount(settings)
	if err := w.login(ctx); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *writer) login(ctx context.Context) (err error) {
	if w.session, err = w.account.login(ctx); err != nil {
		return err
	}
	current, err := w.session.first(ctx, "SELECT CURRENT_DATABASE() AS db, CURRENT_WAREHOUSE() AS wh")
	switch w.database = current["db"]; {
	case err != nil:
		return err
	case w.database == "":
		return fault.New("the Snowflake session has no database").WithFix("set database, and %s", fixGrants)
	case current["wh"] == "":
		return fault.New("the Snowflake session has no warehouse").WithFix(fixWarehouse)
	}
	return nil
}

// Write implements apply.Writer. It only writes files.
func (w *writer) Write(_ context.Context, batch *apply.Batch) error {
	var alterations []*alteration
	for _, given := range batch.Alterations {
		a := newAlteration(given)
		if a.changesNothing() {
			// Changes that are written differently cannot join those before them.
			if !proto.Equal(a.From.Policy, a.To.Policy) || a.From.Filter != a.To.Filter {
				delete(w.pending, a.From.Id)
			}
			continue
		}
		if err := w.take(a); err != nil {
			return err
		}
		alterations = append(alterations, a)
	}
	if len(alterations) > 0 {
		w.queue = append(w.queue, queued{alterations: alterations})
	}
	for _, changes := range batch.Tables {
		p, known := w.pending[changes.Table.Id]
		if !known {
			p = &pending{table: newTable(changes.Table)}
		}
		if err := p.spool(w.dir, batch.Encoding, changes); err != nil {
			return err
		}
		if !known && (p.truncate || len(p.steps) > 0) {
			w.pending[changes.Table.Id], w.queue = p, append(w.queue, queued{changes: p})
		}
	}
	return nil
}

// take ends the changes under an alteration's old description, and gives it the files that it needs.
func (w *writer) take(a *alteration) error {
	earlier := w.pending[a.From.GetId()]
	delete(w.pending, a.From.GetId())
	delete(w.pending, a.To.GetId())
	if a.Activate != nil {
		w.mu.Lock()
		a.shadow = w.shadows[a.To.Id]
		delete(w.shadows, a.To.Id)
		w.mu.Unlock()
		if a.shadow == nil {
			return fmt.Errorf("table %s is to be activated, but has not been loaded", a.to)
		}
		// The load may be the remedy for a table that these changes do not fit.
		if earlier != nil && !a.startsOver() && !event.Irreplaceable(a.From) && !event.Irreplaceable(a.To) {
			earlier.discard()
		}
	}
	return a.spoolInitialValues(w.dir)
}

// Methods implements apply.Writer. All tables are written in one way.
func (w *writer) Methods(_ context.Context, tables []*event.Table) ([]apply.Method, error) {
	return make([]apply.Method, len(tables)), nil
}

// Holds implements apply.Writer. Asking the source is cheaper than waking a warehouse.
func (w *writer) Holds(_ context.Context, _ *event.Table, keys *event.Frame) ([]bool, error) {
	return make([]bool, keys.Count), nil
}

// Close implements apply.Writer. What it fails to remove, the next Claim does.
func (w *writer) Close() {
	if w.session != nil {
		ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
		defer cancel()
		// A failed transaction would refuse the REMOVE.
		if w.dirty && w.session.exec(ctx, "ROLLBACK") == nil {
			_ = w.session.exec(ctx, "REMOVE "+w.books.files()+w.id+"/")
		}
		w.session.close()
	}
	_ = w.account.db.Close()
	_ = os.RemoveAll(w.dir)
}

// removeOldSpools removes the folders of earlier writers.
func (w *writer) removeOldSpools() error {
	parent := filepath.Dir(w.dir)
	entries, err := os.ReadDir(parent)
	for _, entry := range entries {
		if entry.Name() != w.id {
			err = errors.Join(err, os.RemoveAll(filepath.Join(parent, entry.Name())))
		}
	}
	return spoolError(err)
}
