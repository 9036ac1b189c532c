package applysnowflake

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
)

const (
	// ownerPrefix and the pipeline's name are the comment of a table that we have created.
	ownerPrefix = "Replicated by the Tailrace pipeline "
	// asidePrefix starts the name of a column that has been replaced by one of another type.
	asidePrefix = "_TAILRACE_REPLACED_"
)

// Check implements apply.Writer.
func (w *writer) Check(ctx context.Context, loads []apply.TableLoad) error {
	w.mu.Lock()
	sources := maps.Clone(w.sources)
	w.mu.Unlock()
	var unfilled []*table
	for _, load := range loads {
		t, name := newTable(load.Table), event.NameOf(load.Table)
		if err := t.checkNames(); err != nil {
			return err
		}
		if other, taken := sources[t.name]; taken && other != name {
			return fault.New("tables %s and %s would both be named %s in Snowflake", other, name, t.name).
				WithFix("rename one of them, or list it under exclude; if it is already in Snowflake, rename or drop it there too")
		}
		sources[t.name] = name
		if load.Previous == nil {
			unfilled = append(unfilled, t)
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
	c, err := s.catalog(ctx, w.database)
	for _, t := range unfilled {
		if err == nil {
			err = w.checkVacant(ctx, c, t)
		}
	}
	return err
}

// checkVacant refuses a table that we have not filled, if Snowflake has one of its name that we may not take over.
func (w *writer) checkVacant(ctx context.Context, c *catalog, t *table) error {
	const fix = "rename or drop it in Snowflake, use another database, or list the table under exclude"
	comment, exists, err := c.find(ctx, t.name)
	if err != nil || !exists {
		return err
	}
	owner, owned := strings.CutPrefix(comment, ownerPrefix)
	if owned && owner != w.pipeline {
		return fault.New("table %s in Snowflake belongs to pipeline %q", t.name, owner).WithFix(fix)
	}
	rows, err := c.query(ctx, fmt.Sprintf("SELECT 1 FROM %s LIMIT 1", t.name))
	if len(rows) > 0 {
		return fault.New("table %s in Snowflake has rows that this pipeline did not write, and a load would replace them", t.name).WithFix(fix)
	}
	if err != nil || owned {
		return err
	}
	types, err := c.columnTypes(ctx, t.name)
	for _, column := range t.allColumns() {
		if have, present := types[column.name]; present && have != column.sql {
			return fault.New("column %s of table %s in Snowflake is %s, but must be %s", column.name, t.name, have, column.sql).WithFix(fix)
		}
	}
	return err
}

// columnTypes returns the type of each column of a table, spelt as in columnType.
func (s *session) columnTypes(ctx context.Context, name tableName) (map[string]string, error) {
	columns, err := s.query(ctx, "SHOW COLUMNS IN TABLE "+name.String())
	types := make(map[string]string, len(columns))
	for _, c := range columns {
		var t struct {
			Type      string `json:"type"`
			Precision int    `json:"precision"`
			Scale     int    `json:"scale"`
			Length    int    `json:"length"`
		}
		if err := json.Unmarshal([]byte(c["data_type"]), &t); err != nil {
			return nil, fmt.Errorf("reading the columns of %s: %w", name, err)
		}
		const microsecondScale = 6
		switch {
		case t.Type == "FIXED":
			t.Type = fmt.Sprintf("NUMBER(%d,%d)", t.Precision, t.Scale)
		case t.Type == "REAL":
			t.Type = "FLOAT"
		case t.Type == "TEXT":
			t.Type = fmt.Sprintf("VARCHAR(%d)", t.Length)
		case t.Type == "BINARY":
			t.Type = fmt.Sprintf("BINARY(%d)", t.Length)
		case strings.HasPrefix(t.Type, "TIME") && t.Scale < microsecondScale:
			t.Type = fmt.Sprintf("%s(%d)", t.Type, t.Scale)
		}
		types[c["column_name"]] = t.Type
	}
	return types, err
}

// prepareTable gives a table that is about to be activated its columns. It destroys nothing and is safe to repeat.
// It returns the statements that drop the columns which the activation will leave empty.
func (w *writer) prepareTable(ctx context.Context, c *catalog, p *pending) (afterwards []string, err error) {
	_, exists, err := c.find(ctx, p.name)
	if err != nil {
		return nil, err
	}
	if !exists {
		if err := c.ensureSchema(ctx, p.name.schema); err != nil {
			return nil, err
		}
		return nil, c.exec(ctx, fmt.Sprintf("CREATE TABLE %s (%s) COMMENT = %s", p.name, definitions(p.allColumns()), quoteText(ownerPrefix+w.pipeline)))
	}
	types, err := c.columnTypes(ctx, p.name)
	if err != nil {
		return nil, err
	}
	before, afterwards := p.alterations(types)
	for _, statement := range before {
		if err := c.exec(ctx, statement); err != nil {
			return nil, err
		}
	}
	return afterwards, nil
}

// alterations lists what turns a table with the given columns into p's. Columns that others have added stay.
func (p *pending) alterations(types map[string]string) (before, afterwards []string) {
	alter := "ALTER TABLE " + p.name.String()
	left := maps.Clone(types)
	for _, c := range p.allColumns() {
		have, present := types[c.name]
		delete(left, c.name)
		if present && have != c.sql {
			aside := asidePrefix + rand.Text()
			before, left[aside] = append(before, alter+" RENAME COLUMN "+quoteName(c.name)+" TO "+aside), have
		}
		if have != c.sql {
			before = append(before, alter+" ADD COLUMN "+c.definition())
		}
	}
	ours := make(map[string]bool)
	for _, c := range p.activation.Previous.GetColumns() {
		ours[snowflakeName(c.Name)] = true
	}
	for _, name := range slices.Sorted(maps.Keys(left)) {
		if ours[name] || strings.HasPrefix(name, asidePrefix) {
			afterwards = append(afterwards, alter+" DROP COLUMN "+quoteName(name))
		}
	}
	return before, afterwards
}

// prepareWorkTable makes sure that the session has a work table for t. It is empty between commits.
func (w *writer) prepareWorkTable(ctx context.Context, t *table) error {
	create := fmt.Sprintf("CREATE OR REPLACE TEMPORARY TABLE %s (%s)", t.workName(), definitions(t.workColumns()))
	if w.workTables[t.workName()] == create {
		return nil
	}
	w.workTables[t.workName()] = create
	return w.session.exec(ctx, create)
}
