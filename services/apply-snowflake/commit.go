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
	"github.com/tailrace/tailrace/internal/schema"
)

// maxCopyFiles is the most names that COPY takes in FILES.
const maxCopyFiles = 1000

// commit is one Commit that needs a transaction.
type commit struct {
	*writer
	constants []assignment
	// folder holds the files that were spooled. It is empty if there are none.
	folder string
}

// Commit implements apply.Writer.
func (w *writer) Commit(ctx context.Context, checkpoint apply.Checkpoint) error {
	if len(w.queue)+len(checkpoint.Tables)+len(checkpoint.Forgotten)+len(checkpoint.Log) == 0 && w.batch != "" {
		return w.commitIdle(ctx, checkpoint)
	}
	p, err := w.plan(ctx)
	if err != nil {
		return err
	}
	c := &commit{writer: w, constants: runConstants(time.Now())}
	if err := c.prepare(ctx, p); err != nil {
		return err
	}
	if err := c.transact(ctx, p, checkpoint); err != nil {
		return err
	}
	w.queue = nil
	clear(w.pending)
	w.remember(checkpoint)
	return c.tidy(ctx, p)
}

// prepare does what needs no transaction, and the DDL that would end one.
func (c *commit) prepare(ctx context.Context, p *plan) error {
	for _, name := range slices.SortedFunc(maps.Keys(p.workTables), tableName.compare) {
		if !c.workTables[name] {
			if err := c.session.exec(ctx, p.workTables[name]); err != nil {
				return err
			}
			c.workTables[name] = true
		}
	}
	for _, file := range p.uploads {
		if c.folder == "" {
			c.folder, c.dirty = c.books.files()+c.id+"/"+rand.Text()[:12]+"/", true
		}
		if err := c.session.upload(ctx, file.path, c.folder); err != nil {
			return err
		}
	}
	removeLocal(p.unused)
	return c.runDDL(ctx, p.ddl)
}

func (c *commit) transact(ctx context.Context, p *plan, checkpoint apply.Checkpoint) error {
	batch := rand.Text()
	if err := c.beginWithPosition(ctx, checkpoint, batch, p.spentColumns()); err != nil {
		return err
	}
	for _, action := range p.actions {
		if err := action(ctx, c); err != nil {
			return err
		}
	}
	if err := c.storeTables(ctx, checkpoint); err != nil {
		return err
	}
	if err := c.storeLog(ctx, checkpoint.Log); err != nil {
		return err
	}
	if err := c.commitIf(ctx, func(stored position) bool { return stored.batch == batch }); err != nil {
		return err
	}
	if c.idle.notes > 0 {
		p.spentFolders = append(p.spentFolders, c.books.notes()+fmt.Sprintf(idleBatch, c.batch))
	}
	c.batch, c.idle = batch, series{}
	return nil
}

// applyPending applies changes to t, which is their table under its final names.
func (c *commit) applyPending(ctx context.Context, t *table, p *pending) error {
	if p.truncate {
		if err := c.session.exec(ctx, truncateStatement(t.name)); err != nil {
			return err
		}
	}
	changes := p.changeFiles()
	if err := c.copyFiles(ctx, copyInto{t.workName(), c.folder, t.workColumns(), nil}, changes); err != nil {
		return err
	}
	for number, s := range p.steps {
		if err := c.applyStep(ctx, t, number, s); err != nil {
			return err
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return c.session.exec(ctx, truncateStatement(t.workName()))
}

func (c *commit) applyStep(ctx context.Context, t *table, number int, s *step) error {
	// Without a key, the changes only remove rows, which the source did before its truncate.
	if !t.keyed() {
		if err := c.applyChanges(ctx, t, number, s); err != nil {
			return err
		}
	}
	if s.truncation != nil {
		if err := c.session.exec(ctx, t.deleteAllStatement(s.truncation, c.constants)); err != nil {
			return err
		}
	}
	if t.keyed() {
		if err := c.applyChanges(ctx, t, number, s); err != nil {
			return err
		}
	}
	return c.copyFiles(ctx, copyInto{t.name, c.folder, t.insertColumns(), c.constants}, s.inserts)
}

func (c *commit) applyChanges(ctx context.Context, t *table, number int, s *step) error {
	if s.changes.rows == 0 {
		return nil
	}
	changed, err := c.session.change(ctx, t.changeStatement(number, s, c.constants))
	if err != nil || changed == s.changes.rows || event.Lenient(t.source) {
		return err
	}
	// Rows that this transaction wrote are also missing if a successor has aborted it.
	if _, err := c.currentNotes(ctx); err != nil {
		return err
	}
	return fault.New("the source updated or deleted %d rows, but %d rows of %s match them, so something else has changed that table",
		s.changes.rows, changed, t.name).WithFix(fixResync, schema.SourceName(t.source))
}

// withSideFile runs a statement while a file's rows are in their work table.
func (c *commit) withSideFile(ctx context.Context, side *sideFile, folder, statement string) error {
	if err := c.copyFiles(ctx, copyInto{side.workName(), folder, side.valueColumns(), nil}, []stagedFile{side.file}); err != nil {
		return err
	}
	return c.session.execAll(ctx, statement, truncateStatement(side.workName()))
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

func (c *commit) tidy(ctx context.Context, p *plan) error {
	var statements []string
	for _, spent := range p.spentColumns() {
		statements = append(statements, spent.To.dropStatement())
	}
	for _, path := range append(p.spentFolders, c.folder) {
		if path != "" {
			statements = append(statements, "REMOVE "+path)
		}
	}
	return c.session.execAll(ctx, statements...)
}
