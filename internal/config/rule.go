package config

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// Rule says which of a table's columns and rows leave the source, and what identifies a row.
// Column names are as written, less their double quotes.
type Rule struct {
	// Entry is the name, as written, of the entry of tables: that gave the column list, or else of
	// the most specific one that gave an option. It is empty when none did.
	Entry string
	// At most one of Columns and ExcludeColumns is set.
	Columns, ExcludeColumns []string
	Where                   string
	Key                     []string
}

// Rule merges the pipeline's entries for a table, option by option: the named entry first, then
// the patterns in order. A named entry's column list stands alone. Without one, the exclusions of
// all matching patterns add up, so that their order cannot let a column through.
func (c *Config) Rule(schema, table string) Rule {
	return merge(c.entries.matching(schema, table)).rule()
}

// OwnsColumnList reports whether a table's column list comes from an entry without a wildcard.
func (c *Config) OwnsColumnList(schema, table string) bool {
	return slices.ContainsFunc(c.entries.matching(schema, table), func(e *tableEntry) bool { return e.pattern.named() && e.options.listsColumns() })
}

// HasColumnLists reports whether any entry has a column list.
func (c *Config) HasColumnLists() bool {
	for _, e := range c.entries.byText {
		if e.options.listsColumns() {
			return true
		}
	}
	return false
}

// RuleByEntry returns the options of just the entry that Rule.Entry names, if it has any.
func (c *Config) RuleByEntry(entry string) (Rule, bool) {
	e, ok := c.entries.byText[entry]
	if !ok || e.options.entry == "" {
		return Rule{}, false
	}
	return e.options.rule(), true
}

// options is a Rule that remembers where and how its columns were written.
type options struct {
	entry                  string
	columns, excluded, key columnList
	where                  string
}

func (o options) rule() Rule {
	return Rule{o.entry, o.columns.names(), o.excluded.names(), o.where, o.key.names()}
}

func (o options) listsColumns() bool { return len(o.columns)+len(o.excluded) > 0 }

// merge takes entries with the most specific first.
func merge(entries []*tableEntry) options {
	var merged options
	final := false // whether the column list is a named entry's
	for _, e := range entries {
		o := e.options
		switch {
		case !o.listsColumns() || final:
		case !merged.listsColumns():
			merged.entry, merged.columns, merged.excluded = o.entry, o.columns, slices.Clone(o.excluded)
			final = e.pattern.named()
		default:
			for _, c := range o.excluded {
				if !slices.ContainsFunc(merged.excluded, func(other column) bool { return other.name == c.name }) {
					merged.excluded = append(merged.excluded, c)
				}
			}
		}
		merged.entry, merged.where = cmp.Or(merged.entry, o.entry), cmp.Or(merged.where, o.where)
		if merged.key == nil {
			merged.key = o.key
		}
	}
	return merged
}

// checkKey refuses a key that the column list keeps from the targets.
func (o options) checkKey() error {
	for _, c := range o.key {
		if o.excluded.has(c) || len(o.columns) > 0 && !o.columns.has(c) {
			return c.from.errorf("%s has a column that the table's columns or exclude_columns leaves out", c.from.name()).
				WithFix("replicate every column of the key, or choose another key")
		}
	}
	return nil
}

// keys returns the readers that fill o.
func (o *options) keys() keys {
	return keys{
		"columns":         o.columns.read,
		"exclude_columns": o.excluded.read,
		"key":             o.key.read,
		"where": parsed(&o.where, "an SQL condition, such as region = 'eu'",
			func(s string) (string, bool) { return s, !strings.Contains(s, "\x00") }),
	}
}

type column struct {
	// folded is the name as SQL would read it.
	name, folded string
	from         value
}

type columnList []column

func (l columnList) has(c column) bool {
	return slices.ContainsFunc(l, func(other column) bool { return other.name == c.name || other.folded == c.folded })
}

func (l columnList) names() []string {
	var names []string
	for _, c := range l {
		names = append(names, c.name)
	}
	return names
}

const maxColumns = 1600 // PostgreSQL's limit for a table

func (l *columnList) read(v value) error {
	switch {
	case v.empty():
		return v.errorf("%s is empty", v.name()).WithFix("list at least one column, or remove the key")
	case len(v.entries) > maxColumns:
		return v.errorf("%s has more columns than a table can", v.name()).WithFix("list at most %d", maxColumns)
	}
	return each(func(v value) error {
		c := column{from: v}
		want := `one column name per entry, without *, and in double quotes if it has spaces, commas or dots: '"Card Number"'`
		err := parsed(&c.name, want, func(s string) (string, bool) {
			if !columnName.MatchString(s) {
				return "", false
			}
			c.folded = parseGlob(s, foldASCII)[0]
			return unquote(s), true
		})(v)
		if err == nil && l.has(c) {
			return v.errorf("%s names a column twice", v.name()).WithFix("keep one of the two, or put names that differ only in case in double quotes")
		}
		*l = append(*l, c)
		return err
	})(v)
}

const quotedName = `"(?:[^"\x00]|"")+"`

var (
	columnName = regexp.MustCompile(`^(?:` + quotedName + `|[^".,*\s\x00]+)$`)
	schemaName = regexp.MustCompile(`^(?:` + quotedName + `|[^"\n\x00]+)$`)
)

// unquote takes a name out of its double quotes, if it has them.
func unquote(name string) string {
	if len(name) < 2 || name[0] != '"' {
		return name
	}
	return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
}
