package applysnowflake

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
)

// maxAsideName leaves room for a suffix within Snowflake's 255 characters.
const maxAsideName = 240

// heldTable is a table as Snowflake has it, or will have once the DDL that has been planned has run.
type heldTable struct {
	name tableName
	// owner is the pipeline that created it, if any.
	owner   string
	columns []*heldColumn
}

type heldColumn struct {
	// sql is spelt as in columnType.
	name, sql string
	// spent says that the column is to be dropped after the commit.
	spent bool
}

func (h *heldTable) column(name string) *heldColumn {
	if i := slices.IndexFunc(h.columns, func(c *heldColumn) bool { return c.name == name }); i >= 0 {
		return h.columns[i]
	}
	return nil
}

func (h *heldTable) place(column string) place { return place{h.name.schema, h.name.table, column} }

// readColumns returns the stored columns of a table.
func (s *session) readColumns(ctx context.Context, name tableName) (columns []*heldColumn, err error) {
	listed, err := s.query(ctx, "SHOW COLUMNS IN TABLE "+name.String())
	for _, c := range listed {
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
		case c["kind"] == "VIRTUAL_COLUMN":
			continue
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
		columns = append(columns, &heldColumn{name: c["column_name"], sql: t.Type})
	}
	return columns, err
}

// layout is a model of some schemas. Changing it does no I/O, but lists the DDL that would do the same.
type layout struct {
	schemas map[string]bool
	// tables has all tables of the schemas that were read, but the columns only of those that were asked for.
	tables map[tableName]*heldTable
	// vacated holds the names that tables have given up.
	vacated map[tableName]bool
	ddl     []ddl
}

// ddl is a statement. Its move is nil if it does no harm when the commit fails.
type ddl struct {
	sql  string
	move *move
}

func (s *session) readLayout(ctx context.Context, database string, names []tableName) (*layout, error) {
	l := &layout{schemas: make(map[string]bool), tables: make(map[tableName]*heldTable), vacated: make(map[tableName]bool)}
	if len(names) == 0 {
		return l, nil
	}
	c, err := s.catalog(ctx, database)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if _, err := c.find(ctx, name); err != nil {
			return nil, err
		}
	}
	for schema, tables := range c.schemas {
		l.schemas[schema] = true
		for table, comment := range tables {
			held := &heldTable{name: tableName{schema, table}}
			if owner, owned := strings.CutPrefix(comment, ownerPrefix); owned {
				held.owner = owner
			}
			l.tables[held.name] = held
		}
	}
	for _, name := range names {
		if held := l.tables[name]; held != nil && held.columns == nil {
			if held.columns, err = s.readColumns(ctx, name); err != nil {
				return nil, err
			}
		}
	}
	return l, nil
}

// bind returns a function that gives t under the names that its table and columns have by then.
func (l *layout) bind(t *table) func() *table {
	held := l.tables[t.name]
	if held == nil {
		return func() *table { return t }
	}
	columns := make([]*heldColumn, len(t.columns))
	for i, c := range t.columns {
		columns[i] = held.column(c.name)
	}
	return func() *table {
		bound := *t
		bound.name, bound.columns = held.name, slices.Clone(t.columns)
		for i, c := range columns {
			if c != nil {
				bound.columns[i].name = c.name
			}
		}
		return &bound
	}
}

func (l *layout) ensureSchema(name string) {
	if !l.schemas[name] {
		l.schemas[name] = true
		l.ddl = append(l.ddl, ddl{sql: "CREATE SCHEMA IF NOT EXISTS " + quoteName(name)})
	}
}

func (l *layout) createTable(t *table, owner string) *heldTable {
	l.ensureSchema(t.name.schema)
	held := &heldTable{name: t.name, owner: owner}
	for _, c := range t.allColumns() {
		held.columns = append(held.columns, &heldColumn{name: c.name, sql: c.sql})
	}
	create := ddl{sql: fmt.Sprintf("CREATE TABLE %s (%s) COMMENT = %s", t.name, definitions(t.allColumns()), quoteText(ownerPrefix+owner))}
	if l.vacated[t.name] {
		create.move = &move{To: held.place("")}
	}
	l.tables[t.name], l.ddl = held, append(l.ddl, create)
	return held
}

// createAside makes an empty table with the columns of another.
func (l *layout) createAside(like *heldTable, at event.LSN) tableName {
	held := &heldTable{name: l.asideTable(like.name, at)}
	l.tables[held.name] = held
	l.ddl = append(l.ddl, ddl{fmt.Sprintf("CREATE TABLE %s LIKE %s", held.name, like.name), &move{To: held.place("")}})
	return held.name
}

func (l *layout) rename(from, to place) {
	l.ddl = append(l.ddl, ddl{from.renameStatement(to), &move{from, to}})
}

func (l *layout) renameTable(held *heldTable, to tableName) {
	l.ensureSchema(to.schema)
	from := held.place("")
	delete(l.tables, held.name)
	l.vacated[held.name] = true
	held.name, l.tables[to] = to, held
	l.rename(from, held.place(""))
}

func (l *layout) renameColumn(held *heldTable, c *heldColumn, to string) {
	l.rename(held.place(c.name), held.place(to))
	c.name = to
}

func (l *layout) addColumn(held *heldTable, c column) *heldColumn {
	added := &heldColumn{name: c.name, sql: c.sql}
	held.columns = append(held.columns, added)
	l.ddl = append(l.ddl, ddl{"ALTER TABLE " + held.name.String() + " ADD COLUMN " + c.definition(), &move{To: held.place(c.name)}})
	return added
}

func (l *layout) widenColumn(held *heldTable, c *heldColumn, sql string) {
	c.sql = sql
	l.ddl = append(l.ddl, ddl{sql: fmt.Sprintf("ALTER TABLE %s ALTER COLUMN %s SET DATA TYPE %s", held.name, quoteName(c.name), sql)})
}

// spendColumn frees a column's name now, and has it dropped after the commit.
func (l *layout) spendColumn(held *heldTable, c *heldColumn) {
	l.renameColumn(held, c, temporaryName())
	c.spent = true
}

func (l *layout) setColumnAside(held *heldTable, c *heldColumn, at event.LSN) {
	l.renameColumn(held, c, asideName(c.name, at, func(name string) bool { return held.column(name) != nil }))
}

func (l *layout) asideTable(name tableName, at event.LSN) tableName {
	return tableName{name.schema, asideName(name.table, at, func(table string) bool { return l.tables[tableName{name.schema, table}] != nil })}
}

// spentColumns returns the moves whose undoing drops the spent columns.
func (l *layout) spentColumns() (moves []move) {
	for _, held := range l.tables {
		for _, c := range held.columns {
			if c.spent {
				moves = append(moves, move{To: held.place(c.name)})
			}
		}
	}
	return moves
}

func asideName(name string, at event.LSN, taken func(string) bool) string {
	first := strings.ToUpper(schema.AsideName(name, at, maxAsideName))
	name = first
	for n := 2; taken(name); n++ {
		name = fmt.Sprintf("%s_%d", first, n)
	}
	return name
}

func temporaryName() string { return "_TAILRACE_MOVING_" + rand.Text() }
