package integration_test

import (
	"testing"
)

var (
	softDeletes = settings{"deletes": "soft"}
	skipDeletes = settings{"deletes": "skip"}
	appendMode  = settings{"mode": "append"}
)

const (
	marked = "id v _tailrace_deleted"

	everyChange = `INSERT INTO t VALUES (4, 'd')
		UPDATE t SET v = 'A' WHERE id = 1
		DELETE FROM t WHERE id = 2
		UPDATE t SET id = 30 WHERE id = 3
		INSERT INTO t VALUES (5, 'e'); UPDATE t SET v = 'E' WHERE id = 5; DELETE FROM t WHERE id = 5`
	rowsReturn = `INSERT INTO t VALUES (2, 'back')
		UPDATE t SET id = 3 WHERE id = 30
		UPDATE t SET v = 'D' WHERE id = 4; DELETE FROM t WHERE id = 4`
	truncateAndRefill = `INSERT INTO t VALUES (6, 'f')
		TRUNCATE t; INSERT INTO t VALUES (1, 'new')`

	keylessChanges = `DELETE FROM t WHERE ctid = (SELECT min(ctid::text)::tid FROM t WHERE id = 1)
		UPDATE t SET v = 'B' WHERE id = 2`
	toastChanges = `UPDATE t SET v = 'b' WHERE id = 1
		UPDATE t SET id = 20 WHERE id = 2
		UPDATE t SET v = 'c' WHERE id = 20
		UPDATE t SET v = 'd' WHERE id = 3; DELETE FROM t WHERE id = 3`
	// keptToast is the table after toastChanges, with the rows that have gone.
	keptToast = `SELECT id, v, repeat(was::text, 5000) AS big FROM (VALUES (1, 'b', 1), (2, 'a', 2), (20, 'c', 2), (3, 'd', 3), (4, 'a', 4)) AS r (id, v, was)`
)

var writePolicies = []scenario{
	{name: "hard", setup: threeRows, steps: []step{
		do(everyChange, mirrors("t")),
		do(rowsReturn+"\n"+truncateAndRefill, holds("t", "id v", "1 new")),
	}},
	{name: "soft", options: softDeletes, setup: threeRows, loaded: []check{holds("t", marked, "1 a false", "2 b false", "3 c false")}, steps: []step{
		do(everyChange, holds("t", marked, "1 A false", "2 b true", "3 c true", "30 c false", "4 d false", "5 E true")),
		do(rowsReturn, holds("t", marked, "1 A false", "2 back false", "3 c false", "30 c true", "4 D true", "5 E true")),
		do(truncateAndRefill, holds("t", marked, "1 new false", "2 back true", "3 c true", "30 c true", "4 D true", "5 E true", "6 f true")),
	}},
	{name: "skip", options: skipDeletes, setup: threeRows, steps: []step{
		do(everyChange, holds("t", "id v", "1 A", "2 b", "3 c", "30 c", "4 d", "5 E")),
		do(rowsReturn, holds("t", "id v", "1 A", "2 back", "3 c", "30 c", "4 D", "5 E")),
		do(truncateAndRefill, holds("t", "id v", "1 new", "2 back", "3 c", "30 c", "4 D", "5 E", "6 f")),
	}},
	{name: "append", options: appendMode, setup: threeRows, loaded: []check{entries("t", "id v", "load 1 a", "load 2 b", "load 3 c")}, steps: []step{
		do(everyChange, mirrors("t"), entries("t", "id v", "load 1 a", "load 2 b", "load 3 c",
			"insert 4 d", "update 1 A", "delete 2 -", "delete 3 -", "insert 30 c", "insert 5 e", "update 5 E", "delete 5 -")),
		do(truncateAndRefill, mirrors("t"), entries("t", "id", "load 1", "load 2", "load 3",
			"insert 4", "update 1", "delete 2", "delete 3", "insert 30", "insert 5", "update 5", "delete 5",
			"insert 6", "delete 1", "insert 1", "delete 4", "delete 6", "delete 30")),
	}},
	{name: "append_skip", options: settings{"mode": "append", "deletes": "skip"}, setup: threeRows, steps: []step{
		do(everyChange+"\nTRUNCATE t", entries("t", "id v", "load 1 a", "load 2 b", "load 3 c", "insert 4 d", "update 1 A", "insert 30 c", "insert 5 e", "update 5 E")),
	}},
	{name: "soft_keyless", options: softDeletes, setup: keylessRows, steps: []step{
		do(keylessChanges, mirrors("t")),
		do("DELETE FROM t WHERE id = 2", mirrors("t")),
	}},
	{name: "append_keyless", options: appendMode, setup: keylessRows, steps: []step{
		do(keylessChanges, entries("t", "id v", "load 1 a", "load 1 a", "load 2 b", "delete 1 a", "delete 2 b", "insert 2 B")),
		do("TRUNCATE t\nINSERT INTO t VALUES (1, 'a')",
			entries("t", "id v", "load 1 a", "load 1 a", "load 2 b", "delete 1 a", "delete 2 b", "insert 2 B", "delete 1 a", "delete 2 B", "insert 1 a")),
	}},
	{name: "soft_toast", options: softDeletes, setup: toastedRows, steps: []step{
		do(toastChanges, mirrors("t"), holds("t", marked, "1 b false", "2 a true", "20 c false", "3 d true", "4 a false")),
		do("UPDATE t SET id = 3 WHERE id = 4", mirrors("t")),
	}},
	{name: "skip_toast", options: skipDeletes, setup: toastedRows, steps: []step{do(toastChanges, shows("t", keptToast))}},
	{name: "append_toast", options: appendMode, setup: toastedRows, steps: []step{
		do(toastChanges, mirrors("t")),
		do("UPDATE t SET v = 'e'", mirrors("t")),
	}},
}

func TestPolicyModesAndDeletes(t *testing.T) {
	bothWays(t, func(t *testing.T, continuous bool) {
		s := newStage(t, writePolicies)
		s.play(continuous)
		s.run("resync", "--all")
		if continuous {
			s.wait()
		}
		s.verifyOutcome("after a resync")
	})
}

// A key of the target overrides the pipeline's default, and a table's entry overrides both.
func TestPolicyLevels(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "SELECT")
	p.change("public", threeRows+`
		CREATE TABLE by_pipeline (LIKE t INCLUDING ALL); INSERT INTO by_pipeline TABLE t
		CREATE TABLE by_target (LIKE t INCLUDING ALL); INSERT INTO by_target TABLE t`)
	p.extra["defaults"] = softDeletes
	p.extra["tables"] = []any{"public.*", settings{"name": "by_pipeline", "deletes": "hard"}}
	p.configureTargets("tables", []any{"public.*", settings{"name": "by_target", "mode": "append", "deletes": "hard"}})
	p.target("ordered").extra["deletes"] = "skip"
	p.begin(false)
	p.change("public", "DELETE FROM t WHERE id = 1; DELETE FROM by_pipeline WHERE id = 1; DELETE FROM by_target WHERE id = 1")
	p.catchUp()
	p.verify("after a delete", "public", holds("by_pipeline", "id", "2", "3"), entries("by_target", "id", "load 1", "load 2", "load 3", "delete 1"))
	p.verifyIn("ordered", "after a delete", "public", shows("t", "SELECT * FROM t UNION ALL VALUES (1, 'a')"))
	for _, name := range []string{"collapsed", "snowflake"} {
		p.verifyIn(name, "after a delete", "public", holds("t", marked, "1 a true", "2 b false", "3 c false"))
	}
}

func TestPolicyChangedBetweenRuns(t *testing.T) {
	t.Parallel()
	const first, second = "DELETE FROM t WHERE id = 1", "DELETE FROM t WHERE id = 2; UPDATE t SET v = 'C' WHERE id = 3"
	changes := []struct {
		name     string
		from, to settings
		want     check
	}{
		{"hard_to_soft", nil, softDeletes, holds("t", marked, "2 b true", "3 C false")},
		{"soft_to_hard", softDeletes, nil, holds("t", "id v", "3 C")},
		{"skip_to_soft", skipDeletes, softDeletes, holds("t", marked, "1 a true", "2 b true", "3 C false")},
		{"mirror_to_append", nil, appendMode, mirrors("t")},
		{"mirror_to_replace", nil, settings{"mode": "replace"}, mirrors("t")},
		{"replace_to_mirror", settings{"mode": "replace"}, nil, mirrors("t")},
	}
	var scenarios []scenario
	for _, c := range changes {
		scenarios = append(scenarios, scenario{name: c.name, options: c.from, setup: threeRows, steps: []step{do(first)}})
	}
	s := newStage(t, scenarios)
	s.play(false)
	for i, c := range changes {
		s.scenarios[i].options = c.to
		s.change(c.name, second)
	}
	s.configureTables()
	s.catchUp()
	for _, c := range changes {
		s.verify("after the change of policy", c.name, c.want)
	}
}

func TestPolicyReplace(t *testing.T) {
	t.Parallel()
	const noIdentity = "CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a'), (1, 'a'), (2, 'b')"
	replace, mirrored := settings{"mode": "replace"}, []check{mirrors("t")}
	// These updates would fail if the tables had been published.
	const changes = "UPDATE t SET v = 'A' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (7, 'g')"
	newStage(t, []scenario{
		{name: "no_identity", options: replace, setup: noIdentity, loaded: mirrored, steps: []step{
			do(changes, mirrors("t")),
			do("ALTER TABLE t ADD n int DEFAULT 5; ALTER TABLE t RENAME v TO w", mirrors("t")),
		}},
		{name: "not_logged", options: replace, setup: threeRows + "; ALTER TABLE t SET UNLOGGED", loaded: mirrored, steps: []step{
			do(changes, mirrors("t")),
			do("TRUNCATE t", holds("t", "id")),
		}},
		{name: "soft", options: settings{"mode": "replace", "deletes": "soft"}, setup: threeRows, steps: []step{
			do(changes, holds("t", marked, "1 A false", "2 b true", "3 c false", "7 g false")),
			do("INSERT INTO t VALUES (2, 'back')", holds("t", marked, "1 A false", "2 back false", "3 c false", "7 g false")),
		}},
		{name: "filtered", options: settings{"mode": "replace", "where": "v <> 'A'"}, setup: noIdentity, steps: []step{do(changes, holds("t", "id v", "7 g"))}},
		{name: "streamed", setup: threeRows, steps: []step{do(changes, mirrors("t"))}},
	}).play(false)
}

func TestPolicyWithoutInitialLoad(t *testing.T) {
	t.Parallel()
	const touched = "SELECT * FROM %s.t WHERE id <> 4"
	fillsIn := func(name string, options settings) scenario {
		return scenario{name: name, options: options, setup: toastedRows, loaded: []check{holds("t", "id v big")}, steps: []step{
			do(toastChanges, shows("t", touched)),
			do("UPDATE t SET v = 'e' WHERE id = 1\nALTER TABLE t ADD n int DEFAULT 5", shows("t", touched)),
		}}
	}
	s := newStage(t, []scenario{
		fillsIn("hard", nil), fillsIn("soft", softDeletes), fillsIn("append", appendMode),
		{name: "keyed", setup: threeRows, steps: []step{do(everyChange, holds("t", "id v", "1 A", "30 c", "4 d"), mirrors("t"))}},
		{name: "keyless", setup: keylessRows, steps: []step{do(keylessChanges, holds("t", "id v", "2 B"))}},
	})
	s.extra["source"] = settings{"url": s.source.URL(), "initial_load": false}
	s.play(false)

	s.run("resync", "hard.t", "append.t", "keyless.t")
	for _, schema := range []string{"hard", "append", "keyless"} {
		s.verify("after a resync", schema, mirrors("t"))
	}
	s.verify("after a resync of others", "soft", shows("t", touched))
}

func TestPolicyRowFilters(t *testing.T) {
	t.Parallel()
	const low, lowRows = "id < 3", "SELECT * FROM %s.t WHERE id < 3"
	const crossing = `UPDATE t SET id = 10 WHERE id = 1
			UPDATE t SET id = 0 WHERE id = 3
			UPDATE t SET v = 'x'
			INSERT INTO t VALUES (-1, 'in'), (11, 'out')`
	moves := func(name string, options settings) scenario {
		return scenario{name: name, options: options, setup: toastedRows, loaded: []check{shows("t", lowRows)}, steps: []step{
			do(crossing, shows("t", lowRows)),
			do("UPDATE t SET id = 1 WHERE id = 4\nUPDATE t SET id = 12 WHERE id = 2\nUPDATE t SET id = 2 WHERE id = 10", shows("t", lowRows)),
		}}
	}
	s := newStage(t, []scenario{
		moves("hard", settings{"where": low}),
		moves("soft", settings{"where": low, "deletes": "soft"}),
		moves("append", settings{"where": low, "mode": "append"}),
		{name: "by_value", options: settings{"where": "v <> 'b'"}, setup: threeRows + "; ALTER TABLE t REPLICA IDENTITY FULL", steps: []step{
			do("UPDATE t SET v = 'b' WHERE id = 1\nUPDATE t SET v = 'in' WHERE id = 2\nUPDATE t SET v = NULL WHERE id = 3", holds("t", "id v", "2 in")),
			do("ALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME TO u\nINSERT INTO u VALUES (4, 'b'), (5, 'e')", holds("u", "id w", "2 in", "5 e")),
			do("UPDATE u SET w = 'b' WHERE id = 2; UPDATE u SET w = 'in' WHERE id = 4", holds("u", "id w", "4 in", "5 e")),
		}},
	})
	if majorVersion(s.source) < 15 {
		s.fails(1, runOnce, "where:", "PostgreSQL 15")
		expect(t, "slots", len(s.source.MustSlots()), 0)
		return
	}
	s.play(true)
	s.stop()

	s.extra["tables"] = []any{settings{"name": "hard.t", "where": "id > 0"}, "by_value.*", settings{"name": "by_value.t", "where": "v <> 'b'"}}
	s.run("resync", "by_value.u")
	s.verify("after a change of the filter", "hard", shows("t", "SELECT * FROM hard.t WHERE id > 0"))
	s.verify("after a resync", "by_value", holds("u", "id w", "4 in", "5 e"))
}

func TestPolicyTargetTablesAndSchema(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "CREATE SCHEMA eu; CREATE SCHEMA us")
	p.change("eu", threeRows)
	p.change("us", threeRows+"; CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
	p.configureTargets("schema", "merged")
	p.fails(1, runOnce, "eu.t", "us.t", "merged.t")
	p.verify("after the refusal", "merged", hasTables())

	p.configureTargets("tables", []string{"eu.*", "us.u"})
	p.target("ordered").extra["tables"] = []string{"us.t"}
	p.run("prepare", "--name", "snowflake")
	p.verifyIn("snowflake", "after prepare", "merged", hasTables("t", "u"), holds("t", "id v"))
	p.verifyIn("collapsed", "after another's prepare", "merged", hasTables())

	p.begin(true)
	p.change("eu", "UPDATE t SET v = 'eu'\nCREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1)")
	p.change("us", "UPDATE t SET v = 'us'; INSERT INTO u VALUES (2)")
	p.catchUp()
	for _, name := range []string{"collapsed", "snowflake"} {
		p.verifyIn(name, "after changes", "merged", hasTables("t", "u", "fresh"), shows("t", "TABLE eu.t"), shows("u", "TABLE us.u"), holds("fresh", "id", "1"))
	}
	p.verifyIn("ordered", "after changes", "merged", hasTables("t"), shows("t", "TABLE us.t"))
	p.verify("after changes", "eu", hasTables())
	p.verify("after changes", "us", hasTables())

	// A clash that arises later stops the targets that it concerns, and mixes nothing.
	p.change("eu", "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (99)")
	for _, name := range []string{"collapsed", "snowflake"} {
		requireMentions(t, "the error", p.awaitStopped(name).Error, "eu.u", "us.u")
		p.verifyIn(name, "after a clash", "merged", shows("u", "TABLE us.u"))
	}
	p.change("eu", "ALTER TABLE u RENAME TO u2")
	p.catchUp()
	p.verifyIn("snowflake", "after the clash is mended", "merged", shows("u", "TABLE us.u"), holds("u2", "id", "99"))
}
