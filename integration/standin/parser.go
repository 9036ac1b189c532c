package standin

import (
	"context"
	"slices"
	"strconv"
	"strings"
)

type runFunc func(context.Context) (*result, error)

// statement is compiled and ready to run.
type statement struct {
	run             runFunc
	warehouse       bool
	writes          bool
	endsTransaction bool
}

// parser checks a statement against Snowflake's grammar and the catalog, and translates
// it for DuckDB in the same pass. It changes nothing, and gives up by calling refuse.
type parser struct {
	session  *session
	tokens   []token
	pos      int
	bindings map[string]binding

	tables  []*entry // all that the statement names
	scope   *scope
	aliases int
	staged  *stagedFiles // set within the SELECT of a COPY
}

// reservedWords cannot be unquoted names. They are Snowflake's reserved words, with those
// that cannot be table aliases.
var reservedWords = strings.Fields(`ALL ALTER AND ANY AS BETWEEN BY CASE CAST CHECK COLUMN CONNECT
	CONSTRAINT CREATE CROSS CURRENT CURRENT_DATE CURRENT_TIME CURRENT_TIMESTAMP CURRENT_USER DELETE DISTINCT DROP
	ELSE EXISTS FALSE FOLLOWING FOR FROM FULL GRANT GROUP HAVING ILIKE IN INCREMENT INNER INSERT INTERSECT INTO IS
	JOIN LATERAL LEFT LIKE LOCALTIME LOCALTIMESTAMP MINUS NATURAL NOT NULL OF ON OR ORDER QUALIFY REGEXP REVOKE
	RIGHT RLIKE ROW ROWS SAMPLE SELECT SET SOME START TABLE TABLESAMPLE THEN TO TRIGGER TRUE TRY_CAST UNION UNIQUE
	UPDATE USING VALUES WHEN WHENEVER WHERE WITH`)

func (s *session) compile(ctx context.Context, sql string, bindings map[string]binding) (st statement, err error) {
	defer func() {
		switch refusal := recover().(type) {
		case nil:
		case *sqlError:
			err = refusal
		default:
			panic(refusal)
		}
	}()
	tokens, markers := tokenize(sql)
	if markers != len(bindings) {
		refuse(codeSyntax, "the statement has %d bind variables and %d values", markers, len(bindings))
	}
	p := &parser{session: s, tokens: tokens, bindings: bindings}
	st = p.statement(ctx)
	p.accept(";")
	if p.peek().kind != tokenEnd {
		p.unexpected()
	}
	return st, nil
}

func (p *parser) statement(ctx context.Context) statement {
	switch {
	case p.accept("SELECT", "SYSTEM$ABORT_TRANSACTION"):
		return p.abortStatement()
	case p.at("SELECT"):
		return p.selectStatement()
	case p.accept("INSERT", "INTO"):
		return p.insertStatement()
	case p.accept("UPDATE"):
		return p.updateStatement()
	case p.accept("DELETE", "FROM"):
		return p.deleteStatement()
	case p.accept("MERGE", "INTO"):
		return p.mergeStatement()
	case p.accept("TRUNCATE"):
		return p.truncateStatement()
	case p.accept("COPY", "INTO"):
		return p.copyStatement(ctx)
	case p.accept("PUT"):
		return p.putStatement()
	case p.accept("LIST"), p.accept("LS"):
		return p.listStatement()
	case p.accept("REMOVE"), p.accept("RM"):
		return p.removeStatement()
	case p.accept("BEGIN", "TRANSACTION"), p.accept("BEGIN", "WORK"), p.accept("BEGIN"), p.accept("START", "TRANSACTION"):
		return p.beginStatement()
	case p.accept("COMMIT"):
		return p.endStatement(true)
	case p.accept("ROLLBACK"):
		return p.endStatement(false)
	case p.accept("CREATE"):
		return p.createStatement()
	case p.accept("DROP"):
		return p.dropStatement()
	case p.accept("ALTER", "TABLE"):
		return p.alterStatement()
	case p.accept("SHOW"):
		return p.showStatement()
	}
	p.unexpected()
	return statement{}
}

func (p *parser) peek() token { return p.tokens[p.pos] }

func (p *parser) unexpected() {
	refuse(codeSyntax, "syntax error: unexpected '%s' (or a form that the stand-in does not know)", p.peek().raw)
}

// at reports whether the next tokens are the given keywords and symbols.
func (p *parser) at(words ...string) bool {
	for i, word := range words {
		if t := p.tokens[p.pos+i]; t.text != word || (t.kind != tokenWord && t.kind != tokenSymbol) {
			return false
		}
	}
	return true
}

func (p *parser) accept(words ...string) bool {
	found := p.at(words...)
	if found {
		p.pos += len(words)
	}
	return found
}

// acceptAny consumes and returns the first of words that comes next, or returns "".
func (p *parser) acceptAny(words ...string) string {
	for _, word := range words {
		if p.accept(word) {
			return word
		}
	}
	return ""
}

func (p *parser) expect(words ...string) {
	if !p.accept(words...) {
		p.unexpected()
	}
}

func (p *parser) take(kinds ...tokenKind) token {
	t := p.peek()
	if !slices.Contains(kinds, t.kind) {
		p.unexpected()
	}
	p.pos++
	return t
}

func (p *parser) integer() int {
	n, err := strconv.Atoi(p.take(tokenNumber).text)
	if err != nil {
		refuse(codeSyntax, "expected an integer: %v", err)
	}
	return n
}

// list parses one or more items separated by commas.
func list[T any](p *parser, item func() T) []T {
	items := []T{item()}
	for p.accept(",") {
		items = append(items, item())
	}
	return items
}

func parenthesized[T any](p *parser, item func() T) []T {
	p.expect("(")
	items := list(p, item)
	p.expect(")")
	return items
}

// find returns the position of the next keyword at this depth of this query, or -1.
func (p *parser) find(keyword string) int {
	depth := 0
	for i := p.pos; depth >= 0 && i < len(p.tokens); i++ {
		switch t := p.tokens[i]; {
		case t.kind == tokenSymbol && t.text == "(":
			depth++
		case t.kind == tokenSymbol && t.text == ")":
			depth--
		case t.kind != tokenWord || depth > 0:
		case t.text == "UNION":
			return -1
		case t.text == keyword && p.tokens[i-1].text != "DISTINCT":
			return i
		}
	}
	return -1
}

// outOfOrder parses a FROM clause before the clause that precedes it and uses its names.
func (p *parser) outOfOrder(first, from func()) {
	start, at := p.pos, p.find("FROM")
	if at < 0 {
		first()
		return
	}
	p.pos = at + 1
	from()
	end := p.pos
	p.pos = start
	first()
	if p.pos != at {
		p.unexpected()
	}
	p.pos = end
}

func (p *parser) atIdentifier() bool {
	t := p.peek()
	return t.kind == tokenQuoted || (t.kind == tokenWord && !slices.Contains(reservedWords, t.text))
}

func (p *parser) identifier() string {
	if !p.atIdentifier() {
		p.unexpected()
	}
	name := p.take(tokenWord, tokenQuoted).text
	if p.session.enabled("QUOTED_IDENTIFIERS_IGNORE_CASE") {
		return strings.ToUpper(name)
	}
	return name
}

// qualifiedName parses a dotted name and completes it to the given number of parts from
// the current database and schema.
func (p *parser) qualifiedName(want int) []string {
	parts := []string{p.identifier()}
	for len(parts) < want && p.accept(".") {
		parts = append(parts, p.identifier())
	}
	parts = append([]string{p.session.current.Database, p.session.current.Schema}[:want-len(parts)], parts...)
	if slices.Contains(parts, "") {
		refuse(codeNoDatabase, "this session has no current database or schema; use a qualified name")
	}
	return parts
}

func (p *parser) schemaName() objectName {
	parts := p.qualifiedName(2)
	return objectName{Database: parts[0], Schema: parts[1]}
}

func (p *parser) tableName() objectName {
	parts := p.qualifiedName(3)
	return objectName{Database: parts[0], Schema: parts[1], Table: parts[2]}
}

func (p *parser) stageName() objectName {
	parts := p.qualifiedName(3)
	return objectName{Database: parts[0], Schema: parts[1], Stage: parts[2]}
}

func missing(name objectName) *sqlError {
	return errorf(codeMissing, "SQL compilation error: Object '%s' does not exist or not authorized.", name)
}

func (p *parser) existing(name objectName) *entry {
	e := p.session.lookup(name)
	if e == nil {
		panic(missing(name))
	}
	return e
}

func (p *parser) table() *entry {
	t := p.existing(p.tableName())
	p.tables = append(p.tables, t)
	return t
}

// options parses NAME = value pairs. Each name has a function that parses its value.
func (p *parser) options(known map[string]func()) {
	var seen []string
	for p.peek().kind == tokenWord {
		name := p.take(tokenWord).text
		parse := known[name]
		if parse == nil || slices.Contains(seen, name) {
			refuse(codeInvalidOption, "invalid parameter '%s' (or one that the stand-in does not honour)", name)
		}
		seen = append(seen, name)
		p.expect("=")
		parse()
	}
}

func (p *parser) choice(values ...string) string {
	value := strings.ToUpper(p.take(tokenWord, tokenString).text)
	if !slices.Contains(values, value) {
		refuse(codeInvalidOption, "invalid value '%s' (or one that the stand-in does not honour)", value)
	}
	return value
}

func (p *parser) flag(into *bool) func() {
	return func() { *into = p.choice("TRUE", "FALSE") == "TRUE" }
}
