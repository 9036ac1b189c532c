package config

import "fmt"

// tableEntry is one entry of a tables: list.
type tableEntry struct {
	pattern pattern
	policy  Policy
	options options
	at      position
}

// tableEntries is a tables: list, the pipeline's or a target's.
type tableEntries struct {
	// all and patterns are in the file's order.
	all, patterns []*tableEntry
	byText        map[string]*tableEntry
	byIdentity    map[string]*tableEntry
}

// identity is the same for all spellings of a name or pattern.
func identity(schema, table glob) string { return fmt.Sprintf("%q.%q", schema, table) }

// matching returns a table's entries: the one that names it, then the patterns.
func (t *tableEntries) matching(schema, table string) []*tableEntry {
	var found []*tableEntry
	if e, ok := t.byIdentity[identity(glob{schema}, glob{table})]; ok {
		found = append(found, e)
	}
	for _, e := range t.patterns {
		if e.pattern.matches(schema, table) {
			found = append(found, e)
		}
	}
	return found
}

// read fills t and the selection from a list. own gives an entry's keys besides its name and policies.
func (t *tableEntries) read(v value, selection *Selection, own func(*tableEntry) keys) error {
	if v.empty() {
		return v.errorf("%s is empty", v.name()).WithFix("list at least one table, or remove the key to replicate all of them")
	}
	t.byText, t.byIdentity = map[string]*tableEntry{}, map[string]*tableEntry{}
	err := each(func(v value) error {
		e := &tableEntry{at: v.position}
		if err := e.read(v, own(e)); err != nil {
			return err
		}
		selection.include = append(selection.include, e.pattern)
		return t.add(e)
	})(v)
	if err != nil {
		return err
	}
	for _, e := range t.all {
		applied := e.options
		if e.pattern.named() {
			applied = merge(t.matching(e.pattern.schema[0], e.pattern.table[0]))
		}
		if err := applied.checkKey(); err != nil {
			return err
		}
	}
	return nil
}

func (t *tableEntries) add(e *tableEntry) error {
	id := identity(e.pattern.schema, e.pattern.table)
	if first, repeated := t.byIdentity[id]; repeated {
		return e.at.errorf("this entry names the same table as the one on line %d", first.at.line).
			WithFix("put the options of both in one entry")
	}
	t.all, t.byIdentity[id], t.byText[e.pattern.text] = append(t.all, e), e, e
	if e.pattern.named() {
		return nil
	}
	// Exclusions add up, but an allow list would have to win or lose by its place in the file.
	for _, other := range t.patterns {
		a, b := e.options, other.options
		if a.listsColumns() && b.listsColumns() && len(a.columns)+len(b.columns) > 0 && e.pattern.overlaps(other.pattern) {
			return e.at.errorf("this pattern and the one on line %d can match the same table, and their column lists cannot be combined", other.at.line).
				WithFix("use exclude_columns in both, or name the tables of one of them")
		}
	}
	t.patterns = append(t.patterns, e)
	return nil
}

func (e *tableEntry) read(v value, own keys) error {
	name := patternReader(func(text string) (err error) {
		e.pattern, err = parsePattern(text)
		return err
	})
	if v.kind != mapping {
		return name(v)
	}
	own["name"] = name
	if err := own.withPolicies(&e.policy).read(v); err != nil {
		return err
	}
	if !v.has("name") {
		return v.missing("name")
	}
	if excluded, ok := v.get("exclude_columns"); ok && v.has("columns") {
		return excluded.errorf("columns and exclude_columns are both set").
			WithFix("keep one of the two; columns also keeps out columns that are added later")
	}
	if o := &e.options; o.listsColumns() || o.where != "" || o.key != nil {
		o.entry = e.pattern.text
	}
	return nil
}

func pipelineTableKeys(e *tableEntry) keys {
	k := e.options.keys()
	k["column_types"] = onlyEmpty
	return k
}

// targetTableKeys refuses the options that capture applies for all targets at once.
func targetTableKeys(e *tableEntry) keys {
	k := pipelineTableKeys(e)
	for key := range e.options.keys() {
		k[key] = func(v value) error {
			return v.errorf("%s cannot be set for one target", v.name()).
				WithFix("put it in the pipeline's tables:, where it holds for all targets")
		}
	}
	return k
}

func patternReader(add func(string) error) reader {
	return func(v value) error {
		text, err := v.expanded()
		if err != nil {
			return err
		}
		return v.locate(add(text))
	}
}
