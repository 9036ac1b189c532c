package applysnowflake

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

// maxCopyFiles is the most names that COPY takes in FILES.
const maxCopyFiles = 1000

// commit is one Commit that needs a transaction.
type commit struct {
	*writer
	tables    []*pending
	constants []constant
	// folder holds the files that were spooled. It is empty if there are none.
	folder string
	// afterwards holds the statements that tidy up.
	afterwards []string
}

// Commit implements apply.Writer.
func (w *writer) Commit(ctx context.Context, checkpoint apply.Checkpoint) error {
	if len(w.pending) == 0 && len(checkpoint.Tables) == 0 && w.batch != "" {
		return w.commitIdle(ctx, checkpoint)
	}
	c := &commit{writer: w, constants: runConstants(time.Now())}
	for _, name := range slices.SortedFunc(maps.Keys(w.pending), event.Name.Compare) {
		c.tables = append(c.tables, w.pending[name])
	}
	if err := c.prepare(ctx); err != nil {
		return err
	}
	if err := c.transact(ctx, checkpoint); err != nil {
		return err
	}
	clear(w.pending)
	w.remember(checkpoint.Tables)
	return c.tidy(ctx)
}

// prepare does what needs no transaction, and the DDL that would end one.
func (c *commit) prepare(ctx context.Context) (err error) {
	var tables *catalog
	for _, p := range c.tables {
		if p.activation == nil {
			continue
		}
		if tables == nil {
			// A writer that has been replaced must not alter tables.
			if _, err := c.currentNotes(ctx); err != nil {
				return err
			}
			if tables, err = c.session.catalog(ctx, c.database); err != nil {
				return err
			}
		}
		drops, err := c.prepareTable(ctx, tables, p)
		if err != nil {
			return fmt.Errorf("table %s: %w", p, err)
		}
		c.afterwards = append(c.afterwards, drops...)
	}
	for _, p := range c.tables {
		if len(p.changeFiles()) > 0 {
			if err := c.prepareWorkTable(ctx, p.table); err != nil {
				return err
			}
		}
		for _, file := range p.localFiles() {
			if c.folder == "" {
				c.folder = c.newFolder()
			}
			if err := c.session.upload(ctx, file.path, c.folder); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *commit) transact(ctx context.Context, checkpoint apply.Checkpoint) error {
	batch := rand.Text()
	if err := c.begin(ctx); err != nil {
		return err
	}
	// This comes first, to take the lock that orders us against any other writer.
	if err := c.storePosition(ctx, checkpoint, batch); err != nil {
		return err
	}
	for _, p := range c.tables {
		if err := c.applyTable(ctx, p); err != nil {
			return fmt.Errorf("table %s: %w", p, err)
		}
	}
	if err := c.storeTables(ctx, checkpoint.Tables); err != nil {
		return err
	}
	err := c.commitIf(ctx, func(stored position) bool { return stored.batch == batch })
	if err == nil {
		c.batch = batch
	}
	return err
}

func (c *commit) applyTable(ctx context.Context, p *pending) error {
	if p.truncate {
		if err := c.session.exec(ctx, "TRUNCATE TABLE "+p.name.String()); err != nil {
			return err
		}
	}
	if p.shadow != nil {
		if err := c.copyFiles(ctx, p.shadow.copyInto(c.constants), p.shadow.files); err != nil {
			return err
		}
	}
	changes := p.changeFiles()
	if err := c.copyFiles(ctx, copyInto{p.workName(), c.folder, p.workColumns(), nil}, changes); err != nil {
		return err
	}
	for number, s := range p.steps {
		if err := c.applyChanges(ctx, p.table, number, s); err != nil {
			return err
		}
		if err := c.copyFiles(ctx, copyInto{p.name, c.folder, p.insertColumns(), c.constants}, s.inserts); err != nil {
			return err
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return c.session.exec(ctx, "TRUNCATE TABLE "+p.workName().String())
}

func (c *commit) applyChanges(ctx context.Context, t *table, number int, s *step) error {
	if s.changes.rows == 0 {
		return nil
	}
	statement := t.mergeStatement(number, s, c.constants)
	if !t.keyed() {
		statement = t.deleteStatement(number)
	}
	changed, err := c.session.change(ctx, statement)
	if err != nil || changed == s.changes.rows {
		return err
	}
	// Rows that this transaction wrote are also missing if a successor has aborted it.
	if _, err := c.currentNotes(ctx); err != nil {
		return err
	}
	return fault.New("the source updated or deleted %d rows, but %d rows of %s match them, so something else has changed that table",
		s.changes.rows, changed, t.name).WithFix("rename or drop it in Snowflake, which has it loaded again")
}

func (c *commit) copyFiles(ctx context.Context, into copyInto, files []stagedFile) error {
	for files := range slices.Chunk(files, maxCopyFiles) {
		results, err := c.session.query(ctx, into.statement(files))
		if err != nil {
			return err
		}
		var written, loaded int64
		for _, file := range files {
			written += file.rows
		}
		for _, result := range results {
			loaded += result.number("rows_loaded")
		}
		if loaded != written {
			return fmt.Errorf("COPY loaded %d of %d rows", loaded, written)
		}
	}
	return nil
}

func (c *commit) tidy(ctx context.Context) error {
	spent := append(c.spentLoadFolders(), c.folder)
	if c.idleNote != "" {
		spent, c.idleNote = append(spent, c.books.notes()+c.idleNote), ""
	}
	for _, path := range spent {
		if path != "" {
			c.afterwards = append(c.afterwards, "REMOVE "+path)
		}
	}
	for _, statement := range c.afterwards {
		if err := c.session.exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}
