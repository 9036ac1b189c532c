package standin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// relation is a table or subquery in a FROM clause.
type relation struct {
	name    string // as the statement calls it
	alias   string // as DuckDB calls it
	sql     string
	columns []column
}

func (r relation) column(c column) expr {
	e := expr{sql: r.alias + "." + c.ID, typ: c.Type, name: c.Name}
	if c.Type.stored() != c.Type.duck() {
		e.sql += "::" + c.Type.duck()
	}
	return e
}

// scope holds the names that an expression may use.
type scope struct {
	outer     *scope
	relations []relation
	selected  []expr // by alias, where no column has the name
}

func (s *scope) resolve(table, name string) expr {
	for ; s != nil; s = s.outer {
		var found []expr
		for _, r := range s.relations {
			for _, c := range r.columns {
				if c.Name == name && (table == "" || table == r.name) {
					found = append(found, r.column(c))
				}
			}
		}
		if len(found) > 1 {
			refuse(codeAmbiguous, "ambiguous column name '%s'", name)
		}
		if len(found) == 1 {
			return found[0]
		}
		if i := slices.IndexFunc(s.selected, func(e expr) bool { return e.name == name }); i >= 0 && table == "" {
			return s.selected[i]
		}
	}
	panic(errorf(codeInvalidIdentifier, "SQL compilation error: invalid identifier '%s'", strings.TrimPrefix(table+"."+name, ".")))
}

// query is a translated SELECT. DuckDB knows its columns by their IDs.
type query struct {
	sql     string
	columns []column
}

func (q query) expressions() []expr {
	expressions := make([]expr, len(q.columns))
	for i, c := range q.columns {
		expressions[i] = expr{sql: c.ID, typ: c.Type, name: c.Name}
	}
	return expressions
}

func project(expressions []expr) query {
	var q query
	items := make([]string, len(expressions))
	for i, e := range expressions {
		id := "c" + strconv.Itoa(i+1)
		items[i] = e.sql + " AS " + id
		q.columns = append(q.columns, column{ID: id, Name: e.name, Type: e.typ})
	}
	q.sql = strings.Join(items, ", ")
	return q
}

func (p *parser) selectStatement() statement {
	q := p.query()
	cells := make([]string, len(q.columns))
	for i, c := range q.columns {
		cells[i] = wireText(c.ID, c.Type)
		q.columns[i].Type.Kind = cmp.Or(c.Type.Kind, kindText)
	}
	s := p.session
	return statement{warehouse: len(p.tables) > 0, run: func(ctx context.Context) (*result, error) {
		if s.txn != nil {
			if err := s.resume(ctx, p.tables); err != nil {
				return nil, err
			}
		}
		rows, err := queryColumn(ctx, s.conn, fmt.Sprintf("SELECT json_array(%s)::VARCHAR FROM (%s)", strings.Join(cells, ", "), q.sql))
		r := &result{statementType: typeSelect, columns: q.columns, rows: make([]json.RawMessage, len(rows))}
		for i, row := range rows {
			r.rows[i] = json.RawMessage(row)
		}
		return r, err
	}}
}

func (p *parser) subquery() query {
	if p.staged != nil {
		refuse(codeUnsupported, "COPY supports only a simple SELECT from a stage")
	}
	p.expect("(")
	q := p.query()
	p.expect(")")
	return q
}

func (p *parser) scalarSubquery() expr {
	q := p.subquery()
	if len(q.columns) != 1 {
		refuse(codeSyntax, "the subquery must have one column")
	}
	return typed(q.columns[0].Type, "%s", q.sql)
}

func (p *parser) query() query {
	outer := p.scope
	defer func() { p.scope = outer }()
	p.scope = &scope{outer: outer}
	q := p.selectClauses()
	for p.accept("UNION", "ALL") {
		p.scope = &scope{outer: outer}
		other := p.selectClauses()
		if len(other.columns) != len(q.columns) {
			refuse(codeSyntax, "invalid number of result columns for set operator input branches")
		}
		for i, c := range other.columns {
			q.columns[i].Type = wider(q.columns[i].Type, c.Type)
		}
		q.sql += " UNION ALL " + other.sql
		p.scope = &scope{selected: q.expressions()}
	}
	q.sql += p.orderBy(func() expr { return p.selectedOrExpression(true) })
	if p.accept("LIMIT") {
		q.sql += " LIMIT " + strconv.Itoa(p.integer())
		if p.accept("OFFSET") {
			q.sql += " OFFSET " + strconv.Itoa(p.integer())
		}
	}
	return q
}

func (p *parser) selectClauses() query {
	p.expect("SELECT")
	distinct := p.acceptAny("DISTINCT")
	var from string
	p.outOfOrder(func() {
		p.scope.selected = slices.Concat(list(p, p.selectItem)...)
	}, func() { from = " FROM " + p.from() })
	q := project(p.scope.selected)
	q.sql = "SELECT " + distinct + " " + q.sql + from + p.clause("WHERE")
	if p.accept("GROUP", "BY") {
		q.sql += " GROUP BY " + joinSQL(list(p, func() expr { return p.selectedOrExpression(false) }), ", ")
	}
	q.sql += p.clause("HAVING")
	q.sql += p.clause("QUALIFY")
	return q
}

// clause parses an optional keyword with its condition.
func (p *parser) clause(keyword string) string {
	if !p.accept(keyword) {
		return ""
	}
	return " " + keyword + " " + p.condition().sql
}

func (p *parser) selectItem() []expr {
	start := p.pos
	var table string
	if p.atIdentifier() {
		if table = p.identifier(); !p.at(".", "*") {
			table, p.pos = "", start
		}
	}
	if p.accept(".", "*") || p.accept("*") {
		var all []expr
		for _, r := range p.scope.relations {
			for _, c := range r.columns {
				if table == "" || table == r.name {
					all = append(all, r.column(c))
				}
			}
		}
		if len(all) == 0 {
			refuse(codeInvalidIdentifier, "* matches no column")
		}
		return all
	}
	e := p.expression()
	if e.name == "" {
		for _, t := range p.tokens[start:p.pos] {
			e.name += strings.ToUpper(t.raw)
		}
	}
	e.name = cmp.Or(p.alias(), e.name)
	return []expr{e}
}

func (p *parser) alias() string {
	if p.accept("AS") || (p.atIdentifier() && !p.at("LIMIT")) {
		return p.identifier()
	}
	return ""
}

// selectedOrExpression parses an item of ORDER BY or GROUP BY, which may give a selected
// column by position. In ORDER BY, a bare name is first sought among those columns.
func (p *parser) selectedOrExpression(byName bool) expr {
	if p.peek().kind == tokenNumber {
		return expr{sql: strconv.Itoa(p.integer())}
	}
	start := p.pos
	if byName && p.atIdentifier() {
		name := p.identifier()
		i := slices.IndexFunc(p.scope.selected, func(e expr) bool { return e.name == name })
		if i >= 0 && (p.peek().kind != tokenSymbol || p.at(",") || p.at(")")) {
			return expr{sql: strconv.Itoa(i + 1)}
		}
	}
	p.pos = start
	return p.expression()
}

func (p *parser) orderBy(item func() expr) string {
	if !p.accept("ORDER", "BY") {
		return ""
	}
	return " ORDER BY " + strings.Join(list(p, func() string {
		sql := item().sql + " " + p.acceptAny("ASC", "DESC")
		if p.accept("NULLS") {
			sql += " NULLS " + p.choice("FIRST", "LAST")
		}
		return sql
	}), ", ")
}

// from parses tables and joins, and brings their names into scope.
func (p *parser) from() string {
	sql := p.source().sql
	for {
		switch {
		case p.accept(","), p.accept("CROSS", "JOIN"):
			sql += " CROSS JOIN " + p.source().sql
			continue
		case p.accept("JOIN"), p.accept("INNER", "JOIN"):
			sql += " JOIN "
		case p.accept("LEFT", "JOIN"), p.accept("LEFT", "OUTER", "JOIN"):
			sql += " LEFT JOIN "
		default:
			return sql
		}
		sql += p.source().sql
		p.expect("ON")
		sql += " ON " + p.condition().sql
	}
}

func (p *parser) source() relation {
	if !p.at("(") {
		return p.tableRelation(p.table())
	}
	current := p.scope
	p.scope = current.outer // a subquery does not see its neighbours
	q := p.subquery()
	p.scope = current
	return p.addRelation("", "("+q.sql+")", q.columns)
}

func (p *parser) tableRelation(t *entry) relation {
	return p.addRelation(t.Name.Table, t.ID, t.Columns)
}

func (p *parser) addRelation(name, sql string, columns []column) relation {
	p.aliases++
	r := relation{name: cmp.Or(p.alias(), name), alias: "r" + strconv.Itoa(p.aliases), columns: columns}
	r.sql = sql + " AS " + r.alias
	p.scope.relations = append(p.scope.relations, r)
	return r
}
