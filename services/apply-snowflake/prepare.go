package applysnowflake

import (
	"context"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/schema"
)

const (
	// ownerPrefix and the pipeline's name are the comment of a table that we have created.
	ownerPrefix = "Replicated by the Tailrace pipeline "

	fixOccupied = "rename or drop it in Snowflake, use another database, or list the table under exclude"
	fixResync   = "run tailrace resync %s"
)

// sources maps each table that the pipeline has filled to its name before it was spelt for Snowflake.
type sources map[tableName]event.Name

// admit adds a table, unless it or one of its columns cannot have its name.
func (s sources) admit(t *table) error {
	name := event.NameOf(t.source)
	if other, taken := s[t.name]; taken && other != name {
		return fault.New("tables %s and %s would both be named %s in Snowflake", other, name, t.name).
			WithFix("rename one of them, or list it under exclude; if it is already in Snowflake, rename or drop it there too")
	}
	s[t.name] = name
	return t.checkNames()
}

// rights says which tables a writer may take.
type rights struct {
	pipeline     string
	createTables bool
}

// checkTakeover refuses a table that we have not filled, given the one of its name in Snowflake, if there is one.
func (r rights) checkTakeover(t *table, held *heldTable) error {
	switch {
	case held == nil && !r.createTables:
		return fault.New("table %s is not in Snowflake, and create_tables is false", t.name).WithFix("run tailrace prepare")
	case held == nil || held.owner == r.pipeline:
		return nil
	case held.owner != "":
		return fault.New("table %s in Snowflake belongs to pipeline %q", t.name, held.owner).WithFix(fixOccupied)
	}
	for _, c := range t.allColumns() {
		if have := held.column(c.name); have != nil && !contains(have.sql, c.sql) {
			return fault.New("column %s of table %s in Snowflake is %s, but must be %s", c.name, t.name, have.sql, c.sql).WithFix(fixOccupied)
		}
	}
	return nil
}

func (s *session) hasRows(ctx context.Context, name tableName) (bool, error) {
	rows, err := s.query(ctx, "SELECT 1 FROM "+name.String()+" LIMIT 1")
	return len(rows) > 0, err
}

func (s *session) checkEmpty(ctx context.Context, t *table) error {
	filled, err := s.hasRows(ctx, t.name)
	if filled {
		return fault.New("table %s in Snowflake %w, and a load would replace them", t.name, apply.ErrForeignRows).
			WithFix(fixOccupied+"; to have its rows replaced, "+fixResync+" --yes", schema.SourceName(t.source))
	}
	return err
}

// Check implements apply.Writer.
func (w *writer) Check(ctx context.Context, loads []apply.TableLoad) error {
	known := w.copySources()
	var unfilled []apply.TableLoad
	var names []tableName
	for _, load := range loads {
		t := newTable(load.Table)
		// A name that the pipeline has filled is one that an alteration is about to free.
		if _, filled := known[t.name]; !filled && load.Previous == nil {
			unfilled, names = append(unfilled, load), append(names, t.name)
		}
		if err := known.admit(t); err != nil {
			return err
		}
	}
	if len(unfilled) == 0 {
		return nil
	}
	s, err := w.account.login(ctx)
	if err != nil {
		return err
	}
	defer s.close()
	l, err := s.readLayout(ctx, w.database, names)
	if err != nil {
		return err
	}
	for _, load := range unfilled {
		t := newTable(load.Table)
		err := w.checkTakeover(t, l.tables[t.name])
		if err == nil && l.tables[t.name] != nil && !load.Overwrite && !load.Table.GetPolicy().GetSparse() {
			err = s.checkEmpty(ctx, t)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Prepare implements apply.Writer. Snowflake enforces no keys, so tables get none.
func (w *writer) Prepare(ctx context.Context, described []*event.Table, dryRun bool) (statements []string, err error) {
	tables, names, known := make([]*table, len(described)), make([]tableName, len(described)), make(sources)
	for i, source := range described {
		tables[i] = newTable(source)
		names[i] = tables[i].name
		if err := known.admit(tables[i]); err != nil {
			return nil, err
		}
	}
	l, err := w.session.readLayout(ctx, w.database, names)
	if err != nil {
		return nil, err
	}
	for _, t := range tables {
		if held := l.tables[t.name]; held == nil {
			l.createTable(t, w.pipeline)
		} else if err := w.checkTakeover(t, held); err != nil {
			return nil, err
		}
	}
	for _, statement := range l.ddl {
		if !dryRun {
			if err := w.session.exec(ctx, statement.sql); err != nil {
				return statements, err
			}
		}
		statements = append(statements, statement.sql)
	}
	return statements, nil
}
