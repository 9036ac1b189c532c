package integration_test

import (
	"regexp"
	"slices"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

func TestPolicyExcludedValuesStayOffTheBus(t *testing.T) {
	bothWays(t, func(t *testing.T, continuous bool) {
		// secret() says which scenario a value has leaked from.
		const cards = `CREATE TABLE t (id int PRIMARY KEY, card text, v text); INSERT INTO t VALUES (1, public.secret(), 'OPEN_load'), (2, public.secret(), 'b')`
		const insert, update = "INSERT INTO t VALUES (3, public.secret(), 'OPEN_stream')\n", "UPDATE t SET id = id + 10\n"
		deny, allow := settings{"exclude_columns": []string{"card"}}, settings{"columns": []string{"id", "v"}}
		open := shows("t", "SELECT id, v FROM %s.t")
		const swap = "ALTER TABLE t RENAME card TO x; ALTER TABLE t RENAME v TO card; ALTER TABLE t RENAME x TO v\n"
		renamed := []step{
			do(insert+"ALTER TABLE t RENAME card TO pan\n"+update, open),
			do("ALTER TABLE t RENAME TO u\nUPDATE u SET id = id + 10", shows("u", "SELECT id, v FROM %s.u")),
		}
		define := "CREATE OR REPLACE FUNCTION public.secret() RETURNS text STABLE LANGUAGE sql AS $$ SELECT 'SECRET_' || current_schema() || '!' $$\n"
		scenarios := []scenario{
			{name: "deny", options: deny, setup: define + cards, loaded: []check{open}, steps: renamed},
			{name: "allow", options: allow, setup: cards, loaded: []check{open}, steps: renamed},
			{name: "old_rows", options: deny, setup: cards + "; ALTER TABLE t REPLICA IDENTITY FULL", steps: []step{
				do(update+"ALTER TABLE t RENAME card TO pan\nDELETE FROM t WHERE id = 12", open),
			}},
			{name: "deny_swap", options: deny, setup: cards, steps: []step{
				// Both what the name meant and what it means now stay out. The target keeps the values that it has.
				do(swap+insert+update, holds("t", "id v", "11 OPEN_load", "12 b", "13 -")),
			}},
			{name: "allow_swap", options: allow, setup: cards, steps: []step{do(insert+swap+update, shows("t", "SELECT id, card FROM %s.t"))}},
			{name: "there_and_back", options: deny, setup: cards, steps: []step{do(swap+insert+update+swap, holds("t", "id", "11", "12", "13"))}},
			{name: "allow_added", options: allow, setup: cards, steps: []step{
				do("ALTER TABLE t ADD pin text DEFAULT 'SECRET_default!'\n"+insert+update, open),
			}},
			{name: "deny_shifted", options: deny, setup: "CREATE TABLE t (gone text, id int PRIMARY KEY, card text, v text); INSERT INTO t VALUES ('g', 1, public.secret(), 'a')", steps: []step{
				do(update+"ALTER TABLE t RENAME card TO pan\n"+update+"ALTER TABLE t DROP gone; ALTER TABLE t ADD n text\n"+update, shows("t", "SELECT id, v, n FROM %s.t")),
			}},
			{name: "deny_dropped", options: deny, setup: cards, steps: []step{
				do("ALTER TABLE t RENAME card TO pan\n"+insert+"ALTER TABLE t DROP pan\n"+update, open),
				do("ALTER TABLE t ADD card text DEFAULT 'SECRET_readded!'\n"+update, open),
			}},
			{name: "deny_recreated", options: deny, setup: cards, steps: []step{
				do(insert+"DROP TABLE t; CREATE TABLE t (card text, v text, id int PRIMARY KEY); INSERT INTO t VALUES (public.secret(), 'a', 1)\n"+update, open),
			}},
		}
		if majorVersion(testbed.NewSource(t)) >= 15 {
			// A row that moves into a filter is fetched from the source.
			scenarios = append(scenarios, scenario{
				name: "fetched", options: settings{"exclude_columns": []string{"card"}, "where": "id > 10"},
				setup: cards + "; ALTER TABLE t ALTER v SET STORAGE EXTERNAL; UPDATE t SET v = repeat('v', 5000)",
				steps: []step{do(update, open)},
			})
		}
		s := newStage(t, scenarios)
		// The server logs every message, on any subject.
		bus := testbed.NewNATS(t, testbed.NATSOptions{Config: "trace: true"})
		s.extra["bus"] = settings{"url": bus.URL(), "max_bytes": "64MiB"}
		s.play(continuous)

		// A new target has no memory of the renames, and the file still has the old names.
		s.stop()
		s.addTarget("late", "collapsed")
		s.catchUp()
		s.verifyIn("late", "after its load", "deny", shows("u", "SELECT id, v FROM deny.u"))
		s.verifyIn("late", "after its load", "deny_swap", shows("t", "SELECT id FROM deny_swap.t"))
		s.verifyIn("late", "after its load", "allow_swap", shows("t", "SELECT id, card FROM allow_swap.t"))
		delete(s.copies, "late")
		s.verifyOutcome("after a restart")

		testbed.Must(t, bus.Stop(testbed.Context(t)))
		find := func(pattern string) []string {
			return slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(pattern).FindAllString(bus.Log(), -1))))
		}
		if leaks := find(`SECRET_\w*`); len(leaks) > 0 {
			t.Errorf("excluded values reached the bus: %v", leaks)
		}
		expect(t, "kinds of other values seen on the bus", len(find("OPEN_(load|stream)")), 2)
	})
}

func TestPolicyColumnListMistakes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		entry settings
		says  []string
	}{
		"deny":    {settings{"name": "t", "exclude_columns": []string{"crad"}}, []string{`"crad"`, "card"}},
		"allow":   {settings{"name": "t", "columns": []string{"id", "crad"}}, []string{`"crad"`, "card"}},
		"pattern": {settings{"name": "public.*", "exclude_columns": []string{"crad"}}, []string{`"crad"`, "card"}},
		"key":     {settings{"name": "t", "exclude_columns": []string{"id"}}, []string{"key"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, replica := testbed.NewSource(t), newReplica(t)
			source.MustExec("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, 'x'); CREATE TABLE other (LIKE t INCLUDING ALL)")
			p := newPipeline(t, source, map[string]target{"replica": replica})
			p.extra["tables"] = []any{"*.*", c.entry}
			p.fails(1, runOnce, c.says...)
			expect(t, "slots", len(source.MustSlots()), 0)
			testbed.Must(t, hasTables()(nil, readPostgres(t, replica.DB), "public"))
		})
	}
}

func TestPolicyLateExclusionPrintsThePurge(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "CREATE TABLE t (id int PRIMARY KEY, card text NOT NULL, v text); INSERT INTO t VALUES (1, 'old', 'a')")
	p.begin(false)
	p.change("public", "INSERT INTO t VALUES (2, 'new', 'b')")
	p.extra["tables"] = []any{settings{"name": "t", "exclude_columns": []string{"card"}}}
	log := p.catchUp()
	p.verify("after the exclusion", "public", holds("t", "id card v", "1 old a", "2 - b"))

	for name, replica := range p.copies {
		match := regexp.MustCompile(`(ALTER TABLE .* DROP COLUMN \S+) .*target=` + name).FindStringSubmatch(log)
		if match == nil {
			t.Fatalf("the log has no SQL that purges the column from target %s", name)
		}
		// A person copies the statement as it is printed.
		replica.exec(match[1])
	}
	p.change("public", "UPDATE t SET v = 'c', card = 'newer'")
	p.catchUp()
	p.verify("after the purge", "public", shows("t", "SELECT id, v FROM t"))

	delete(p.extra, "tables")
	p.catchUp()
	p.verify("after the exclusion is lifted", "public", mirrors("t"))
}
