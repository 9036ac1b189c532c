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

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

type writer struct {
	account  *account
	session  *session
	pipeline string
	database string
	books    bookkeeping
	// id names this writer's folders, on disk and in the stage.
	id  string
	dir string

	// epoch is what Claim raised the stored epoch to, and batch names the last commit.
	epoch int64
	batch string
	// idleNote is the note that extends that commit, if any.
	idleNote string

	pending map[event.Name]*pending
	// workTables holds the statement that made each of the session's work tables.
	workTables map[tableName]string

	// mu guards what Check and Load share with the rest.
	mu sync.Mutex
	// sources maps each table that the pipeline has filled to its name in the source.
	sources map[tableName]event.Name
	shadows map[event.Name]*shadow
	// loadFolders are those of finished loads, until no shadow needs them.
	loadFolders []string
	// dirty says that the stage may hold files of this writer.
	dirty bool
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
		pipeline: pipeline, books: bookkeepingOf(pipeline), id: rand.Text(),
		pending: make(map[event.Name]*pending), workTables: make(map[tableName]string),
		sources: make(map[tableName]event.Name), shadows: make(map[event.Name]*shadow),
	}
	// Writers of one target share a parent folder, so that each can clear away what those before it left.
	place := event.Hash(fmt.Appendln(nil, hostOf(settings), settings.Port, settings.Database, pipeline))
	if w.dir, err = filepath.Abs(filepath.Join(cmp.Or(spoolDir, os.TempDir()), fmt.Sprintf("snowflake-%016x", place), w.id)); err == nil {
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
	for _, alteration := range batch.Alterations {
		if alteration.Activate == nil {
			continue
		}
		load := apply.TableLoad{Table: alteration.To, Previous: alteration.From}
		name := event.NameOf(load.Table)
		w.mu.Lock()
		loaded := w.shadows[name]
		delete(w.shadows, name)
		w.mu.Unlock()
		if loaded == nil {
			return fmt.Errorf("table %s is to be activated, but has not been loaded", name)
		}
		if earlier := w.pending[name]; earlier != nil {
			earlier.empty()
		}
		w.pending[name] = &pending{table: newTable(load.Table), truncate: true, activation: &load, shadow: loaded}
	}
	for _, changes := range batch.Tables {
		if changes.Folded == nil {
			return errors.New("a Snowflake target cannot apply changes one by one")
		}
		name := event.NameOf(changes.Table)
		p := w.pending[name]
		if p == nil {
			p = &pending{table: newTable(changes.Table)}
		}
		if err := p.spool(w.dir, batch.Encoding, changes.Folded); err != nil {
			return err
		}
		if p.truncate || len(p.steps) > 0 {
			w.pending[name] = p
		}
	}
	return nil
}

// Methods implements apply.Writer. All tables are written in one way.
func (w *writer) Methods(_ context.Context, tables []*event.Table) ([]apply.Method, error) {
	return make([]apply.Method, len(tables)), nil
}

// Holds implements apply.Writer. Asking the source is cheaper than waking a warehouse.
func (w *writer) Holds(_ context.Context, _ *event.Table, keys *event.Frame) ([]bool, error) {
	return make([]bool, keys.Count), nil
}

// Prepare implements apply.Writer.
func (w *writer) Prepare(context.Context, []*event.Table, bool) ([]string, error) {
	return nil, errors.ErrUnsupported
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

// newFolder names a folder of the stage for the files of one load or commit.
func (w *writer) newFolder() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dirty = true
	return w.books.files() + w.id + "/" + rand.Text()[:12] + "/"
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
