package integration_test

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// check returns an error unless a schema of a target is as it should be.
type check func(source, target *reader, schema string) error

func sameRows(what string, got, want []string) error {
	if slices.Equal(got, want) {
		return nil
	}
	return fmt.Errorf("%s:\n got %.600s\nwant %.600s", what, strings.Join(got, ", "), strings.Join(want, ", "))
}

func sameSet(what string, got, want []string) error {
	return sameRows(what, slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want)))
}

// holds checks some columns of all of a table's rows, in any order.
func holds(table, columns string, want ...string) check {
	return func(_, target *reader, schema string) error {
		g, err := target.table(schema, table)
		if err != nil {
			return err
		}
		got, err := g.pick(strings.Fields(columns)...)
		return cmp.Or(err, sameSet(table+" ("+columns+")", got, want))
	}
}

// entries checks the operation and some columns of the rows of a table in append mode. They are ordered by their
// position, and those of a transaction or load by the first column and then their sequence.
func entries(table, columns string, want ...string) check {
	return func(_, target *reader, schema string) error {
		names := strings.Fields(columns)
		g, err := target.query(fmt.Sprintf("SELECT * FROM %s.%s ORDER BY _tailrace_position, %s, _tailrace_sequence", schema, table, names[0]))
		if err != nil {
			return err
		}
		got, err := g.pick(append([]string{"_tailrace_operation"}, names...)...)
		return cmp.Or(err, sameRows("entries of "+table, got, want))
	}
}

// mirrors checks that a table's live rows and its columns are the source's.
func mirrors(table string) check { return shows(table, "SELECT * FROM %s."+table) }

// shows checks that a table's live rows and its columns are those of a query of the source, where %s is the schema.
// A table in append mode must have the key id.
func shows(table, query string) check {
	return func(source, target *reader, schema string) error {
		want, err := source.query(strings.ReplaceAll(query, "%s", schema))
		if err != nil {
			return err
		}
		got, err := target.table(schema, table)
		if err != nil {
			return err
		}
		if slices.Contains(got.columns, "_tailrace_deleted") {
			got, err = target.query(fmt.Sprintf("SELECT * FROM %s.%s WHERE NOT _tailrace_deleted", schema, table))
		} else if strings.Contains(schema, "append") {
			got, err = target.query(fmt.Sprintf(`SELECT * FROM (SELECT x.*, ROW_NUMBER() OVER (PARTITION BY id ORDER BY _tailrace_position DESC, _tailrace_sequence DESC)
				AS _tailrace_age FROM %s.%s AS x) AS y WHERE _tailrace_age = 1 AND _tailrace_operation <> 'delete'`, schema, table))
		}
		if err != nil {
			return err
		}
		own := slices.DeleteFunc(slices.Clone(got.columns), func(name string) bool { return strings.HasPrefix(name, "_tailrace_") })
		if err := sameSet("columns of "+table, own, want.columns); err != nil {
			return err
		}
		gotRows, err := got.pick(want.columns...)
		wantRows, _ := want.pick(want.columns...)
		return cmp.Or(err, sameSet(fmt.Sprint(table, want.columns), gotRows, wantRows))
	}
}

var asidePosition = regexp.MustCompile(`^(_tailrace_dropped_.*_)[0-9a-f]+$`)

// hasTables checks the names of all tables. The position in the name of one that was set aside is written as *.
func hasTables(want ...string) check {
	return func(_, target *reader, schema string) error {
		got, err := target.tables(schema)
		for i, name := range got {
			got[i] = asidePosition.ReplaceAllString(name, "$1*")
		}
		return cmp.Or(err, sameSet("tables", got, want))
	}
}

// logged checks the kinds of all that tailrace.schema_changes has for the schema.
func logged(want ...string) check {
	return func(_, target *reader, schema string) error {
		g, err := target.query("SELECT change FROM tailrace.schema_changes WHERE LOWER(schema_name) = '" + schema + "'")
		if err != nil {
			return err
		}
		got, err := g.pick("change")
		return cmp.Or(err, sameSet("schema changes", got, want))
	}
}

// scenario is a story about some tables. It has a schema of its name to itself, so that many can share a pipeline.
// The name contains "append" if the tables are in that mode.
type scenario struct {
	name string
	// options are those of the table t.
	options settings
	setup   string
	// loaded holds after the first load.
	loaded []check
	steps  []step
}

// step is a script with a transaction on each line, and what holds once the targets have caught up with it.
type step struct {
	script string
	checks []check
}

func do(script string, checks ...check) step { return step{script, checks} }

const (
	threeRows   = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
	keylessRows = "CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a'), (1, 'a'), (2, 'b')"
	// toastedRows has values that an update of another column does not send.
	toastedRows = `CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL
		INSERT INTO t SELECT g, 'a', repeat(g::text, 5000) FROM generate_series(1, 4) g`
)

// stage is a pipeline that plays scenarios side by side.
type stage struct {
	*trio
	scenarios []scenario
}

func newStage(t *testing.T, scenarios []scenario) *stage {
	t.Helper()
	s := &stage{newTrio(t, "CREATE SCHEMA elsewhere"), scenarios}
	for _, scenario := range scenarios {
		s.change(scenario.name, "CREATE SCHEMA "+scenario.name+"\n"+scenario.setup)
	}
	s.configureTables()
	return s
}

func (s *stage) configureTables() {
	tables := []any{"*.*"}
	for _, scenario := range s.scenarios {
		if scenario.options != nil {
			entry := settings{"name": scenario.name + ".t"}
			maps.Copy(entry, scenario.options)
			tables = append(tables, entry)
		}
	}
	s.extra["tables"] = tables
}

// play makes the first load, and then takes the scenarios' steps in rounds. It returns the log of each round.
func (s *stage) play(continuous bool) (logs []string) {
	s.t.Helper()
	seen := len(s.begin(continuous))
	rounds := 0
	for _, scenario := range s.scenarios {
		s.verify("after the first load", scenario.name, scenario.loaded...)
		rounds = max(rounds, len(scenario.steps))
	}
	for round := range rounds {
		for _, scenario := range s.scenarios {
			if round < len(scenario.steps) {
				s.change(scenario.name, scenario.steps[round].script)
			}
		}
		log := s.catchUp()
		if continuous {
			log, seen = log[seen:], len(log)
		}
		logs = append(logs, log)
		for _, scenario := range s.scenarios {
			if round < len(scenario.steps) {
				s.verify(fmt.Sprint("after step ", round+1), scenario.name, scenario.steps[round].checks...)
			}
		}
	}
	return logs
}

// verifyOutcome repeats the checks of each scenario's last step.
func (s *stage) verifyOutcome(when string) {
	s.t.Helper()
	for _, scenario := range s.scenarios {
		s.verify(when, scenario.name, scenario.steps[len(scenario.steps)-1].checks...)
	}
}
