package standin

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// dml makes a statement that changes target. An exclusive one locks it until commit.
func (p *parser) dml(target *entry, exclusive bool, run runFunc) statement {
	return statement{warehouse: true, writes: true, run: func(ctx context.Context) (*result, error) {
		return p.session.modify(ctx, target, exclusive, p.tables, run)
	}}
}

// counting runs one DuckDB statement and reports its row count.
func (p *parser) counting(statementType int, verb, sql string) runFunc {
	return func(ctx context.Context) (*result, error) {
		rows, err := p.session.write(ctx, sql)
		return counted(statementType, rowCount{verb, rows}), err
	}
}

func columnIndex(columns []column, name string) int {
	return slices.IndexFunc(columns, func(c column) bool { return c.Name == name })
}

func (p *parser) columnOf(t *entry) column {
	name := p.identifier()
	i := columnIndex(t.Columns, name)
	if i < 0 {
		refuse(codeInvalidIdentifier, "invalid identifier '%s'", name)
	}
	return t.Columns[i]
}

func refuseDuplicates(columns []column) {
	for i, c := range columns {
		if columnIndex(columns, c.Name) != i {
			refuse(codeDuplicateColumn, "duplicate column name '%s'", c.Name)
		}
	}
}

// targetColumns parses an optional list of columns.
func (p *parser) targetColumns(t *entry) []column {
	if !p.at("(") {
		return t.Columns
	}
	columns := parenthesized(p, func() column { return p.columnOf(t) })
	refuseDuplicates(columns)
	return columns
}

// fullRow arranges the values of some columns as a whole row of t.
func fullRow(t *entry, columns []column, values []expr) string {
	if len(values) != len(columns) {
		refuse(codeSyntax, "insert value list does not match column list: expecting %d but got %d", len(columns), len(values))
	}
	row := make([]string, len(t.Columns))
	for i, c := range t.Columns {
		value := expr{sql: "NULL"}
		if given := columnIndex(columns, c.Name); given >= 0 {
			value = values[given]
		}
		row[i] = assign(value, c)
	}
	return strings.Join(row, ", ")
}

func (p *parser) insertStatement() statement {
	t := p.table()
	columns := p.targetColumns(t)
	var source string
	if p.accept("VALUES") {
		source = "VALUES " + strings.Join(list(p, func() string {
			values := parenthesized(p, p.expression)
			if slices.ContainsFunc(values, func(e expr) bool { return e.typ.Kind == kindVariant }) {
				refuse(codeSyntax, "invalid expression in VALUES clause: use INSERT ... SELECT for a VARIANT")
			}
			return "(" + fullRow(t, columns, values) + ")"
		}), ", ")
	} else {
		q := p.query()
		source = fmt.Sprintf("SELECT %s FROM (%s)", fullRow(t, columns, q.expressions()), q.sql)
	}
	return p.dml(t, false, p.counting(typeInsert, "inserted", "INSERT INTO "+t.ID+" "+source))
}

// target parses the table that a statement changes, and starts the statement's scope.
func (p *parser) target() (*entry, relation) {
	p.scope = &scope{}
	t := p.table()
	return t, p.tableRelation(t)
}

// unaliasedTarget is target for UPDATE and DELETE, whose documented forms have no alias.
func (p *parser) unaliasedTarget() (*entry, relation) {
	t, r := p.target()
	if r.name != t.Name.Table {
		refuse(codeSyntax, "the stand-in takes no alias for the table of an UPDATE or DELETE")
	}
	return t, r
}

func (p *parser) assignments(t *entry, r relation) string {
	var columns []column
	sql := strings.Join(list(p, func() string {
		if start := p.pos; p.identifier() != r.name || !p.accept(".") {
			p.pos = start
		}
		c := p.columnOf(t)
		columns = append(columns, c)
		p.expect("=")
		return c.ID + " = " + assign(p.expression(), c)
	}), ", ")
	refuseDuplicates(columns)
	return sql
}

func (p *parser) updateStatement() statement {
	t, r := p.unaliasedTarget()
	p.expect("SET")
	var set, from string
	p.outOfOrder(func() { set = p.assignments(t, r) }, func() { from = " FROM " + p.from() })
	return p.dml(t, true, p.counting(typeUpdate, "updated", "UPDATE "+r.sql+" SET "+set+from+p.clause("WHERE")))
}

func (p *parser) deleteStatement() statement {
	t, r := p.unaliasedTarget()
	sql := "DELETE FROM " + r.sql
	if p.accept("USING") {
		sql += " USING " + strings.Join(list(p, func() string { return p.source().sql }), ", ")
	}
	return p.dml(t, true, p.counting(typeDelete, "deleted", sql+p.clause("WHERE")))
}

// truncateStatement is DML, so it rolls back. It also forgets which files were loaded.
func (p *parser) truncateStatement() statement {
	p.accept("TABLE")
	t := p.table()
	return p.dml(t, true, func(ctx context.Context) (*result, error) {
		if _, err := p.session.write(ctx, "DELETE FROM "+t.ID); err != nil {
			return nil, err
		}
		_, err := p.session.write(ctx, "DELETE FROM load_history WHERE id = "+quoteText(t.ID))
		return succeeded(), err
	})
}

// merge gathers the WHEN clauses of a MERGE.
type merge struct {
	clauses string
	// verbs is the body of a CASE that names what happens to a joined row.
	verbs string
	used  []string
}

func (p *parser) mergeStatement() statement {
	t, target := p.target()
	p.expect("USING")
	source := p.source()
	p.expect("ON")
	on := p.condition()
	m := p.mergeClauses(t, target, source)
	census := fmt.Sprintf(`SELECT coalesce(sum(i), 0)::BIGINT, count(*) FILTER (u > 0), count(*) FILTER (d > 0), count(*) FILTER (u > 1 OR u > 0 AND d > 0)
		FROM (SELECT count(*) FILTER (verb = 'inserted') i, count(*) FILTER (verb = 'updated') u, count(*) FILTER (verb = 'deleted') d
			FROM (SELECT %s.rowid AS id, CASE %s END AS verb FROM %s LEFT JOIN %s ON %s) GROUP BY id)`,
		target.alias, m.verbs, source.sql, target.sql, on)
	s := p.session
	return p.dml(t, true, func(ctx context.Context) (*result, error) {
		counts := []rowCount{{verb: "inserted"}, {verb: "updated"}, {verb: "deleted"}}
		var contested int64
		if err := s.conn.QueryRowContext(ctx, census).Scan(&counts[0].rows, &counts[1].rows, &counts[2].rows, &contested); err != nil {
			return nil, err
		}
		if contested > 0 && s.enabled("ERROR_ON_NONDETERMINISTIC_MERGE") {
			return nil, errorf(codeDuplicateRow, "Duplicate row detected during DML action")
		}
		_, err := s.write(ctx, fmt.Sprintf("MERGE INTO %s USING %s ON %s%s", target.sql, source.sql, on, m.clauses))
		return counted(typeMerge, slices.DeleteFunc(counts, func(c rowCount) bool { return !slices.Contains(m.used, c.verb) })...), err
	})
}

func (p *parser) mergeClauses(t *entry, target, source relation) merge {
	var m merge
	unconditional := map[string]bool{}
	for m.clauses == "" || p.at("WHEN") {
		p.expect("WHEN")
		not := p.acceptAny("NOT")
		p.expect("MATCHED")
		if unconditional[not] {
			refuse(codeSyntax, "unreachable merge case")
		}
		p.scope = &scope{relations: []relation{target, source}}
		joined := "IS NOT NULL"
		if not != "" {
			p.scope, joined = &scope{relations: []relation{source}}, "IS NULL"
		}
		condition := p.clause("AND")
		unconditional[not] = condition == ""
		p.expect("THEN")
		var verb, action string
		switch {
		case not != "":
			p.expect("INSERT")
			columns := p.targetColumns(t)
			p.expect("VALUES")
			verb, action = "inserted", "INSERT VALUES ("+fullRow(t, columns, parenthesized(p, p.expression))+")"
		case p.accept("DELETE"):
			verb, action = "deleted", "DELETE"
		default:
			p.expect("UPDATE", "SET")
			verb, action = "updated", "UPDATE SET "+p.assignments(t, target)
		}
		m.clauses += fmt.Sprintf(" WHEN %s MATCHED%s THEN %s", not, condition, action)
		m.verbs += fmt.Sprintf(" WHEN %s.rowid %s%s THEN '%s'", target.alias, joined, condition, verb)
		m.used = append(m.used, verb)
	}
	return m
}
