package integration_test

import (
	"slices"
	"testing"
)

// requireStopped checks that every target stops with an error that has the texts.
func (p *trio) requireStopped(texts ...string) {
	p.t.Helper()
	if p.process == nil {
		p.loseDataFolder()
		p.fails(1, runOnce, slices.Concat(texts, trioNames)...)
		return
	}
	for _, name := range trioNames {
		requireMentions(p.t, "the error of "+name, p.awaitStopped(name).Error, texts...)
	}
	_, exit := p.status()
	expect(p.t, "the exit status of status", exit, 1)
}

func TestPolicyTruncateStops(t *testing.T) {
	bothWays(t, func(t *testing.T, continuous bool) {
		p := newTrio(t, threeRows+"; CREATE TABLE other (id int PRIMARY KEY)")
		p.extra["defaults"] = settings{"truncate": "stop"}
		p.begin(continuous)
		p.change("public", "INSERT INTO t VALUES (4, 'before')\nINSERT INTO other VALUES (1); TRUNCATE t; INSERT INTO t VALUES (1, 'after')")
		p.requireStopped("public.t", "truncated", "tailrace accept public.t", "--ignore")
		p.verify("while stopped", "public", holds("t", "id v", "1 a", "2 b", "3 c", "4 before"), holds("other", "id"))

		p.run("accept", "t", "--ignore", "--name", "ordered")
		p.run("accept", "t", "--name", "collapsed")
		p.run("accept", "t", "--name", "snowflake")
		p.catchUp()
		p.verify("after accept", "public", mirrors("other"))
		p.verifyIn("ordered", "after accept --ignore", "public", holds("t", "id v", "1 after", "2 b", "3 c", "4 before"), logged("ignore truncate"))
		p.verifyIn("collapsed", "after accept", "public", mirrors("t"))
		p.verifyIn("snowflake", "after accept", "public", mirrors("t"))

		// Leave was given for one truncate only.
		p.change("public", "INSERT INTO t VALUES (2, 'again')\nTRUNCATE t")
		p.requireStopped("truncated")
		p.verifyIn("ordered", "stopped again", "public", holds("t", "id v", "1 after", "2 again", "3 c", "4 before"))
		p.run("accept", "public.t", "--ignore")
		p.change("public", "INSERT INTO t VALUES (1, 'last')")
		p.catchUp()
		p.verifyIn("collapsed", "after accept --ignore", "public", holds("t", "id v", "1 last", "2 again"))
		p.verifyIn("snowflake", "after accept --ignore", "public", holds("t", "id v", "1 last", "2 again"))
	})
}

func TestPolicyTruncateIgnored(t *testing.T) {
	t.Parallel()
	ignore := settings{"truncate": "ignore"}
	const script = "INSERT INTO t VALUES (4, 'd')\nTRUNCATE t; INSERT INTO t VALUES (1, 'new')\nINSERT INTO t VALUES (2, 'x'); DELETE FROM t WHERE id = 2"
	s := newStage(t, []scenario{
		{name: "hard", options: ignore, setup: threeRows, steps: []step{
			do(script, holds("t", "id v", "1 new", "3 c", "4 d"), logged("ignore truncate")),
			do("UPDATE t SET id = 3 WHERE id = 1\nALTER TABLE t ADD n int", holds("t", "id v n", "3 new -", "4 d -")),
		}},
		{name: "soft", options: settings{"truncate": "ignore", "deletes": "soft"}, setup: threeRows, steps: []step{
			do(script, holds("t", marked, "1 new false", "2 x true", "3 c false", "4 d false")),
		}},
		{name: "with_column", options: ignore, setup: threeRows, steps: []step{
			do("TRUNCATE t\nALTER TABLE t ADD n int\nINSERT INTO t VALUES (4, 'd', 4)", holds("t", "id v n", "1 a -", "2 b -", "3 c -", "4 d 4")),
		}},
		{name: "keyless", options: ignore, setup: keylessRows, steps: []step{do(script, holds("t", "id v", "1 a", "1 a", "2 b", "4 d", "1 new"))}},
	})
	requireMentions(t, "the log", s.play(false)[0], "WRN", "ignored a truncate", "hard.t", "soft.t", "keyless.t")
}

// A load that a schema change calls for must not carry out a truncate that the policy forbids.
func TestPolicyTruncateStopsDespiteAReload(t *testing.T) {
	t.Parallel()
	p := newTrio(t, threeRows)
	p.extra["defaults"] = settings{"truncate": "stop"}
	p.begin(false)
	p.change("public", "TRUNCATE t\nALTER TABLE t ALTER id TYPE bigint\nINSERT INTO t VALUES (4, 'd')")
	p.requireStopped("public.t", "truncated")
	p.verify("while stopped", "public", holds("t", "id", "1", "2", "3"))
	p.run("accept", "t")
	p.catchUp()
	p.verify("after accept", "public", mirrors("t"))
}

func TestPolicyTruncatedPartition(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "SELECT")
	p.change("public", partitionedRows)
	p.extra["tables"] = []string{"t"}
	if majorVersion(p.source) < 13 {
		p.fails(1, runOnce, "partitioned", "PostgreSQL 13")
		return
	}
	p.extra["defaults"] = settings{"truncate": "stop"}
	p.begin(true)
	p.change("public", "TRUNCATE low\nINSERT INTO t VALUES (1, 'new')")
	p.requireStopped("public.t", "truncated")
	p.verify("while stopped", "public", holds("t", "id v", "1 a", "2 b", "11 k"))
	p.run("accept", "t", "--name", "ordered")
	p.run("accept", "t", "--ignore", "--name", "collapsed")
	p.run("accept", "t", "--ignore", "--name", "snowflake")
	p.catchUp()
	p.verifyIn("ordered", "after accept", "public", mirrors("t"))
	for _, name := range []string{"collapsed", "snowflake"} {
		p.verifyIn(name, "after accept --ignore", "public", holds("t", "id v", "1 new", "2 b", "11 k"), logged("ignore truncate"))
	}
}

func TestPolicySchemaChangesStop(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "CREATE TABLE t (id int PRIMARY KEY, old_name text, doomed text); INSERT INTO t VALUES (1, 'a', 'x'); CREATE TABLE other (id int PRIMARY KEY)")
	p.extra["defaults"] = settings{"schema_changes": "stop"}
	p.begin(true)
	p.change("public", "TRUNCATE other\nVACUUM FULL t\nCREATE INDEX ON t (doomed); ALTER TABLE t ALTER doomed SET DEFAULT 'x'")
	p.catchUp() // None of that changes a column.

	p.change("public", `ALTER TABLE t ADD fresh int DEFAULT 1; UPDATE t SET old_name = 'b'; INSERT INTO other VALUES (1)`)
	p.requireStopped("public.t", "add column fresh", "tailrace accept public.t")
	untouched := []check{shows("t", "SELECT 1 AS id, 'a' AS old_name, 'x' AS doomed"), holds("other", "id"), logged()}
	p.verify("while stopped", "public", untouched...)
	p.run("accept", "t")
	p.catchUp()
	p.verify("after accept", "public", mirrors("t"), mirrors("other"), logged("add column"))

	p.change("public", "ALTER TABLE t RENAME old_name TO new_name; ALTER TABLE t DROP doomed, ALTER fresh TYPE bigint; UPDATE t SET new_name = 'c'")
	p.requireStopped("old_name to new_name", "drop column doomed", "fresh from integer to bigint")
	p.verify("stopped again", "public", holds("t", "id old_name doomed", "1 b x"))
	p.run("accept", "t")
	p.catchUp()
	p.verify("after the second accept", "public", mirrors("t"), holds("t", "_tailrace_dropped_doomed_*", "x"))
}

func TestPolicyAddColumnsOnly(t *testing.T) {
	t.Parallel()
	p := newTrio(t, threeRows+"; CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)")
	p.configureTargets("schema_changes", "add_columns")
	p.begin(true)
	p.change("public", "ALTER TABLE t ADD n int DEFAULT 7, ADD s serial\nINSERT INTO t VALUES (4, 'd')\nCREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1)")
	p.catchUp()
	p.verify("after additions", "public", mirrors("t"), mirrors("fresh"))

	p.change("public", "ALTER TABLE t DROP v; DROP TABLE other; DELETE FROM t WHERE id = 1")
	p.requireStopped("drop column v", "drop table", "public.other", "add_columns")
	p.verify("while stopped", "public", holds("t", "id v", "1 a", "2 b", "3 c", "4 d"), holds("other", "id", "1"))
	p.fails(1, []string{"accept", "missing"}, "missing")
	p.fails(1, []string{"accept", "t", "--name", "nowhere"}, "nowhere", "collapsed")
	p.run("accept", "t", "other")
	p.catchUp()
	p.verify("after accept", "public", mirrors("t"), hasTables("t", "fresh", "_tailrace_dropped_other_*"))
}
