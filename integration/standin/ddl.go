package standin

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

const kindTemporary = "TEMPORARY"

// change is what a DDL statement does to the catalog and to DuckDB.
type change struct {
	remove []*entry
	add    []*entry
	sql    []string
}

func (c *change) drop(e *entry) {
	c.remove = append(c.remove, e)
	if e.Name.Table != "" {
		c.sql = append(c.sql, "DROP TABLE "+e.ID)
	}
}

// ddl makes a statement that commits the open transaction, even if it then fails, and
// applies the change that plan returns. The statement waits for the locks on p.tables.
func (p *parser) ddl(plan func() (change, error)) statement {
	s := p.session
	return statement{writes: true, run: func(ctx context.Context) (*result, error) {
		if err := s.commit(ctx); err != nil {
			return nil, err
		}
		s.begin("")
		defer s.rollback()
		for _, t := range p.tables {
			if err := s.lock(ctx, t); err != nil {
				return nil, err
			}
		}
		s.account.ddl.Lock()
		defer s.account.ddl.Unlock()
		c, err := plan()
		if err != nil {
			return nil, err
		}
		return succeeded(), s.applyChange(ctx, c)
	}}
}

func (s *session) applyChange(ctx context.Context, c change) error {
	for _, e := range c.remove {
		if e.Kind != kindTemporary {
			c.sql = append(c.sql, "DELETE FROM entries WHERE id = "+quoteText(e.ID))
		}
	}
	for _, e := range c.add {
		s.txn.written = append(s.txn.written, e.ID)
		if e.Kind != kindTemporary {
			text, _ := json.Marshal(e) // plain data always encodes
			c.sql = append(c.sql, fmt.Sprintf("INSERT INTO entries VALUES (%s, %s)", quoteText(e.ID), quoteText(string(text))))
		}
	}
	if err := s.resume(ctx, nil); err != nil {
		return err
	}
	for _, sql := range c.sql {
		if _, err := s.write(ctx, sql); err != nil {
			return err
		}
	}
	if err := s.commit(ctx); err != nil {
		return err
	}
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	for _, e := range c.remove {
		delete(s.catalogOf(e), e.Name)
		if e.Name.Stage != "" {
			_ = os.RemoveAll(s.account.stageDir(e.ID)) // nothing can name these files any more
		}
	}
	for _, e := range c.add {
		s.catalogOf(e)[e.Name] = e
	}
	return nil
}

func (s *session) catalogOf(e *entry) map[objectName]*entry {
	if e.Kind == kindTemporary {
		return s.temporary
	}
	return s.account.catalog
}

// entries lists what the session can see, by name.
func (s *session) entries(match func(*entry) bool) []*entry {
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	all := slices.AppendSeq(slices.Collect(maps.Values(s.account.catalog)), maps.Values(s.temporary))
	all = slices.DeleteFunc(all, func(e *entry) bool { return !match(e) })
	slices.SortFunc(all, func(a, b *entry) int { return strings.Compare(a.Name.String(), b.Name.String()) })
	return all
}

func exists(name objectName) *sqlError {
	return errorf(codeExists, "SQL compilation error: Object '%s' already exists.", name)
}

func (p *parser) createStatement() statement {
	replace := p.accept("OR", "REPLACE")
	e := &entry{ID: newID(), Kind: p.acceptAny(kindTemporary, "TEMP", "TRANSIENT")}
	if e.Kind == "TEMP" {
		e.Kind = kindTemporary
	}
	class := "TABLE"
	if e.Kind == "" && !replace {
		class = p.choice("TABLE", "STAGE", "SCHEMA", "DATABASE")
	} else {
		p.expect("TABLE")
	}
	optional := !replace && p.accept("IF", "NOT", "EXISTS")
	c := change{add: []*entry{e}}
	switch class {
	case "DATABASE":
		e.Name = objectName{Database: p.identifier()}
		c.add = append(c.add, &entry{ID: newID(), Name: objectName{Database: e.Name.Database, Schema: "PUBLIC"}})
	case "SCHEMA":
		e.Name = p.schemaName()
		p.existing(objectName{Database: e.Name.Database})
	case "STAGE":
		e.Name = p.stageName()
		p.existing(e.Name.schema())
	default:
		e.Name = p.tableName()
		p.existing(e.Name.schema())
		c.sql = []string{p.tableDefinition(e)}
	}
	p.options(map[string]func(){"COMMENT": func() { e.Comment = p.take(tokenString).text }})
	return p.ddl(func() (change, error) {
		old := p.session.account.lookup(e.Name)
		if e.Kind == kindTemporary {
			old = p.session.temporary[e.Name]
		}
		switch {
		case old == nil:
		case optional:
			return change{}, nil
		case replace:
			c.drop(old)
		default:
			return change{}, exists(e.Name)
		}
		return c, nil
	})
}

// tableDefinition parses t's columns and returns DuckDB's CREATE TABLE. A primary key makes
// its columns NOT NULL and is otherwise not enforced.
func (p *parser) tableDefinition(t *entry) string {
	if p.accept("LIKE") {
		t.Columns = p.existing(p.tableName()).Columns
	} else {
		parenthesized(p, func() bool {
			if p.accept("PRIMARY", "KEY") {
				for _, c := range parenthesized(p, func() column { return p.columnOf(t) }) {
					t.Columns[columnIndex(t.Columns, c.Name)].NotNull = true
				}
			} else {
				t.Columns = append(t.Columns, p.columnDefinition())
			}
			return true
		})
		refuseDuplicates(t.Columns)
	}
	definitions := make([]string, len(t.Columns))
	for i, c := range t.Columns {
		definitions[i] = c.ID + " " + c.Type.stored()
	}
	create := "CREATE TABLE "
	switch t.Kind {
	case "":
		t.Kind = "TABLE"
	case kindTemporary:
		create = "CREATE TEMPORARY TABLE "
	}
	return create + t.ID + " (" + strings.Join(definitions, ", ") + ")"
}

func (p *parser) columnDefinition() column {
	c := column{ID: newID(), Name: p.identifier(), Type: p.dataType()}
	if c.Type.Kind == kindText && p.accept("COLLATE") && p.take(tokenString).text != "" {
		refuse(codeUnsupported, "the stand-in has no collations")
	}
	for p.accept("NOT", "NULL") || p.accept("PRIMARY", "KEY") {
		c.NotNull = true
	}
	return c
}

func (p *parser) dropStatement() statement {
	class := p.choice("TABLE", "STAGE", "SCHEMA")
	optional := p.accept("IF", "EXISTS")
	name := map[string]func() objectName{"TABLE": p.tableName, "STAGE": p.stageName, "SCHEMA": p.schemaName}[class]()
	if e := p.session.lookup(name); e != nil {
		p.tables = append(p.tables, e)
	}
	return p.ddl(func() (c change, err error) {
		switch e := p.session.lookup(name); {
		case e == nil && !optional:
			err = missing(name)
		case class == "SCHEMA":
			for _, member := range p.session.entries(func(e *entry) bool { return e.Name.schema() == name }) {
				c.drop(member)
			}
		case e != nil:
			c.drop(e)
		}
		return c, err
	})
}

func (p *parser) alterStatement() statement {
	old := p.table()
	t := new(*old)
	t.Columns = slices.Clone(old.Columns)
	c := change{remove: []*entry{old}, add: []*entry{t}}
	altered := func() *column { return &t.Columns[columnIndex(t.Columns, p.columnOf(t).Name)] }
	switch {
	case p.accept("RENAME", "TO"):
		t.Name = p.tableName()
		if p.existing(t.Name.schema()); p.session.lookup(t.Name) != nil {
			panic(exists(t.Name))
		}
	case p.accept("SWAP", "WITH"):
		other := p.table()
		if (other.Kind == kindTemporary) != (t.Kind == kindTemporary) {
			refuse(codeUnsupported, "a temporary table cannot be swapped with a permanent or transient one")
		}
		swapped := new(*other)
		t.Name, swapped.Name = other.Name, old.Name
		c.remove, c.add = append(c.remove, other), append(c.add, swapped)
	case p.accept("SET", "COMMENT", "="):
		t.Comment = p.take(tokenString).text
	case p.accept("ADD", "COLUMN"):
		added := p.columnDefinition()
		if added.NotNull {
			refuse(codeUnsupported, "the stand-in adds only nullable columns")
		}
		t.Columns = append(t.Columns, added)
		c.sql = []string{fmt.Sprintf("ALTER TABLE %s ADD COLUMN %s %s", t.ID, added.ID, added.Type.stored())}
	case p.accept("DROP", "COLUMN"):
		dropped := p.columnOf(t)
		t.Columns = slices.DeleteFunc(t.Columns, func(c column) bool { return c == dropped })
		c.sql = []string{fmt.Sprintf("ALTER TABLE %s DROP COLUMN %s", t.ID, dropped.ID)}
	case p.accept("RENAME", "COLUMN"):
		renamed := altered()
		p.expect("TO")
		renamed.Name = p.identifier()
	case p.accept("ALTER", "COLUMN"):
		c.sql = p.alterColumn(t, altered())
	default:
		p.unexpected()
	}
	refuseDuplicates(t.Columns)
	return p.ddl(func() (change, error) {
		if slices.ContainsFunc(c.remove, func(e *entry) bool { return p.session.lookup(e.Name) != e }) {
			return change{}, errorf(codeInternal, "Table '%s' was changed by a concurrent statement.", old.Name)
		}
		return c, nil
	})
}

// alterColumn allows what Snowflake does: longer text, another precision, and dropping NOT NULL.
func (p *parser) alterColumn(t *entry, c *column) []string {
	if p.accept("DROP", "NOT", "NULL") {
		c.NotNull = false
		return nil
	}
	p.expect("SET", "DATA", "TYPE")
	from, to := c.Type, p.dataType()
	longerText := to.Kind == kindText && to.Length >= from.Length
	sameScale := to.Kind == kindFixed && to.Scale == from.Scale
	if from.Kind != to.Kind || (from != to && !longerText && !sameScale) {
		refuse(codeCannotAlter, "cannot change the type of column %s in this way", c.Name)
	}
	c.Type = to
	return []string{fmt.Sprintf("ALTER TABLE %s ALTER %s TYPE %s", t.ID, c.ID, to.stored())}
}
