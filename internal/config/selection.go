package config

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/fault"
)

// Selection says which tables are replicated. The zero value selects all of them.
// Leaving out the system schemas is the job of whoever lists the tables.
type Selection struct {
	include, exclude []pattern
}

// NewSelection builds a selection from entries written as under tables: and exclude:.
func NewSelection(tables, exclude []string) (Selection, error) {
	var s Selection
	for _, text := range tables {
		if err := s.addTable(text); err != nil {
			return Selection{}, err
		}
	}
	for _, text := range exclude {
		if err := s.addExclusion(text); err != nil {
			return Selection{}, err
		}
	}
	return s, nil
}

// ParseTableName reads a name or pattern from the command line, as if it were an entry of tables:.
func ParseTableName(text string) (Selection, error) { return NewSelection([]string{text}, nil) }

func (s *Selection) addTable(text string) error {
	p, err := parsePattern(text)
	if err == nil {
		s.include = append(s.include, p)
	}
	return err
}

// addExclusion also excludes an unquoted name in the case it is written in. An exclusion
// that misses goes unnoticed, so public.Secrets must not let the table "Secrets" through.
func (s *Selection) addExclusion(text string) error {
	p, err := parsePattern(text)
	if err == nil {
		s.exclude = append(s.exclude, p, p.asWritten())
	}
	return err
}

// Includes reports whether a table matches tables: and does not match exclude:.
func (s Selection) Includes(schema, table string) bool {
	matches := func(p pattern) bool { return p.matches(schema, table) }
	return (len(s.include) == 0 || slices.ContainsFunc(s.include, matches)) && !s.Excludes(schema, table)
}

// Excludes reports whether a table matches exclude:.
func (s Selection) Excludes(schema, table string) bool {
	return slices.ContainsFunc(s.exclude, func(p pattern) bool { return p.matches(schema, table) })
}

func (s Selection) lists(schema, table string) bool {
	return slices.ContainsFunc(s.include, func(p pattern) bool { return p.named() && p.matches(schema, table) })
}

// Unmatched returns the entries of tables:, as written, that match none of the given
// {schema, name} pairs.
func (s Selection) Unmatched(tables [][2]string) []string {
	var unmatched []string
	for _, p := range s.include {
		if !slices.ContainsFunc(tables, func(t [2]string) bool { return p.matches(t[0], t[1]) }) {
			unmatched = append(unmatched, p.text)
		}
	}
	return unmatched
}

type pattern struct {
	text          string
	schema, table glob
}

func (p pattern) matches(schema, table string) bool {
	return p.table.matches(table) && p.schema.matches(schema)
}

// named reports whether p has no wildcard.
func (p pattern) named() bool { return len(p.schema) == 1 && len(p.table) == 1 }

// overlaps reports whether some table could match both patterns.
func (p pattern) overlaps(other pattern) bool {
	return p.schema.overlaps(other.schema) && p.table.overlaps(other.table)
}

// glob is the literal pieces of a name, with a wildcard between each two.
type glob []string

func (g glob) matches(name string) bool {
	if len(g) == 1 {
		return name == g[0]
	}
	rest, ok := strings.CutPrefix(name, g[0])
	for _, piece := range g[1 : len(g)-1] {
		if !ok {
			return false
		}
		_, rest, ok = strings.Cut(rest, piece)
	}
	return ok && strings.HasSuffix(rest, g[len(g)-1])
}

func (g glob) overlaps(other glob) bool {
	switch {
	case len(g) == 1:
		return other.matches(g[0])
	case len(other) == 1:
		return g.matches(other[0])
	}
	// The wildcards of each can hold the middle pieces of the other, so only the ends can disagree.
	last, otherLast := g[len(g)-1], other[len(other)-1]
	return (strings.HasPrefix(g[0], other[0]) || strings.HasPrefix(other[0], g[0])) &&
		(strings.HasSuffix(last, otherLast) || strings.HasSuffix(otherLast, last))
}

const namePart = `((?:"(?:[^"]|"")+"|[^".,\s])+)`

var (
	qualifiedName = regexp.MustCompile(`^\s*(?:` + namePart + `\s*\.\s*)?` + namePart + `\s*$`)
	nameToken     = regexp.MustCompile(`"(?:[^"]|"")+"|\*|[^"*]+`)
)

func parsePattern(text string) (pattern, error) {
	if !qualifiedName.MatchString(text) {
		return pattern{}, fault.New("this is not a table name or pattern").
			WithFix(`write one schema.table per entry, with double quotes around a part that has capitals, spaces, commas or dots: public."Order Items"`)
	}
	return compile(text, foldASCII), nil
}

func (p pattern) asWritten() pattern { return compile(p.text, func(r rune) rune { return r }) }

// compile reads a well-formed pattern, passing its unquoted letters through fold.
func compile(text string, fold func(rune) rune) pattern {
	parts := qualifiedName.FindStringSubmatch(text)
	return pattern{text, parseGlob(cmp.Or(parts[1], "public"), fold), parseGlob(parts[2], fold)}
}

func parseGlob(part string, fold func(rune) rune) glob {
	pieces := glob{""}
	for _, token := range nameToken.FindAllString(part, -1) {
		switch token[0] {
		case '*':
			pieces = append(pieces, "")
		case '"':
			pieces[len(pieces)-1] += strings.ReplaceAll(token[1:len(token)-1], `""`, `"`)
		default:
			pieces[len(pieces)-1] += strings.Map(fold, token)
		}
	}
	return pieces
}

// foldASCII lowers a letter as PostgreSQL does in an unquoted name.
func foldASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}
