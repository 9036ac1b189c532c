package standin

import (
	"context"
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
)

// showStatement needs no warehouse. Its results hold a subset of Snowflake's columns, so
// clients must read them by name.
func (p *parser) showStatement() statement {
	var r *result
	switch p.choice("TRANSACTIONS", "SCHEMAS", "TABLES", "COLUMNS") {
	case "TRANSACTIONS":
		r = listing("id", "user", "session", "name", "started_on", "state", "scope")
		for _, t := range p.session.account.transactions() {
			r.add(strconv.FormatInt(t.id, 10), User, strconv.FormatInt(t.session.id, 10), t.name,
				t.started.Format("2006-01-02 15:04:05.000 -0700"), "running", "0")
		}
	case "SCHEMAS":
		r = listing("database_name", "name", "comment")
		like, database := p.like(), p.session.current.Database
		if p.accept("IN", "DATABASE") {
			database = p.existing(objectName{Database: p.identifier()}).Name.Database
		}
		for _, e := range p.session.entries(func(e *entry) bool {
			return e.Name.Database == database && e.Name.Schema != "" && e.Name == e.Name.schema() && like(e.Name.Schema)
		}) {
			r.add(database, e.Name.Schema, e.Comment)
		}
	case "TABLES":
		r = listing("database_name", "schema_name", "name", "kind", "comment")
		like := p.like()
		p.expect("IN", "SCHEMA")
		schema := p.existing(p.schemaName()).Name
		for _, e := range p.session.entries(func(e *entry) bool {
			return e.Name.schema() == schema && e.Name.Table != "" && like(e.Name.Table)
		}) {
			r.add(schema.Database, schema.Schema, e.Name.Table, e.Kind, e.Comment)
		}
	default:
		r = listing("table_name", "schema_name", "column_name", "data_type", "null?", "kind", "database_name")
		p.expect("IN", "TABLE")
		t := p.table()
		for _, c := range t.Columns {
			r.add(t.Name.Table, t.Name.Schema, c.Name, describeType(c), strconv.FormatBool(!c.NotNull), "COLUMN", t.Name.Database)
		}
	}
	return statement{run: func(context.Context) (*result, error) { return r, nil }}
}

// like parses an optional LIKE filter, which ignores case.
func (p *parser) like() func(name string) bool {
	pattern := "%"
	if p.accept("LIKE") {
		pattern = p.take(tokenString).text
	}
	wildcards := strings.NewReplacer("%", ".*", "_", ".")
	return regexp.MustCompile("(?is)^" + wildcards.Replace(regexp.QuoteMeta(pattern)) + "$").MatchString
}

func describeType(c column) string {
	description := object{"type": strings.ToUpper(string(c.Type.Kind)), "nullable": !c.NotNull}
	switch c.Type.Kind {
	case kindText, kindBinary:
		description["length"] = c.Type.Length
	case kindFixed, kindTime, kindNTZ, kindLTZ, kindTZ:
		description["precision"], description["scale"] = c.Type.Precision, c.Type.Scale
	default:
	}
	text, _ := json.Marshal(description) // plain data always encodes
	return string(text)
}
