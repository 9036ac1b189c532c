package applysnowflake

import (
	"context"
	"fmt"
	"maps"
)

// plan is what a commit will do. DDL would end the transaction, so all of it comes first, and each action then
// writes to the tables and columns that it was planned for, under the names that they have in the end.
type plan struct {
	*layout
	rights
	sources sources
	// workTables holds the statement that makes each temporary table that the actions need.
	workTables map[tableName]string
	// uploads are the spooled files that the actions need, and unused the others.
	uploads, unused []stagedFile
	actions         []func(context.Context, *commit) error
	// spentFolders are those of the shadows that are activated.
	spentFolders []string
}

// plan turns what has been written into a plan.
func (w *writer) plan(ctx context.Context) (*plan, error) {
	var altered []tableName
	for _, item := range w.queue {
		for _, a := range item.alterations {
			for _, t := range []*table{a.from, a.to} {
				if t != nil {
					altered = append(altered, t.name)
				}
			}
		}
	}
	l, err := w.session.readLayout(ctx, w.database, altered)
	if err != nil {
		return nil, err
	}
	p := &plan{layout: l, rights: w.rights, workTables: make(map[tableName]string)}
	if len(altered) > 0 {
		p.sources = w.copySources()
	}
	for _, item := range w.queue {
		if item.changes != nil {
			p.change(item.changes)
		} else if err := p.alter(item.alterations); err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (w *writer) copySources() sources {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.sources)
}

// do adds an action on the table that has t's name at this point of the plan.
func (p *plan) do(t *table, action func(context.Context, *commit, *table) error) {
	final := p.bind(t)
	p.actions = append(p.actions, func(ctx context.Context, c *commit) error {
		if err := action(ctx, c, final()); err != nil {
			return fmt.Errorf("table %s: %w", t, err)
		}
		return nil
	})
}

func (p *plan) execute(t *table, statement func(*table) string) {
	p.do(t, func(ctx context.Context, c *commit, t *table) error { return c.session.exec(ctx, statement(t)) })
}

func (p *plan) needWorkTable(t *table) {
	p.workTables[t.workName()] = fmt.Sprintf("CREATE OR REPLACE TEMPORARY TABLE %s (%s)", t.workName(), definitions(t.workColumns()))
}

func (p *plan) change(changes *pending) {
	if len(changes.changeFiles()) > 0 {
		p.needWorkTable(changes.table)
	}
	p.uploads = append(p.uploads, changes.localFiles()...)
	p.do(changes.table, func(ctx context.Context, c *commit, t *table) error { return c.applyPending(ctx, t, changes) })
}
