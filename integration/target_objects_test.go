package integration_test

import (
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// intoExisting is a pipeline whose target has been set up by hand.
func intoExisting(t *testing.T, sourceSetup, targetSetup string) (*pipeline, *postgresTarget) {
	t.Helper()
	source, replica := testbed.NewSource(t), newReplica(t)
	source.MustExec(sourceSetup)
	replica.MustExec(targetSetup)
	return newPipeline(t, source, map[string]target{"replica": replica}), replica
}

func expectHeld(t *testing.T, db *testbed.DB, checks ...check) {
	t.Helper()
	target := readPostgres(t, db)
	for _, check := range checks {
		testbed.Must(t, check(nil, target, "public"))
	}
}

func TestViewOnARetypedColumnStopsATableThatKeepsRows(t *testing.T) {
	t.Parallel()
	p, replica := intoExisting(t, "CREATE TABLE t (id int PRIMARY KEY, n int, v text); INSERT INTO t VALUES (1, 1, '1'), (2, 2, 'two')", "")
	p.extra["tables"] = []any{settings{"name": "public.t", "deletes": "soft"}}
	p.once()
	p.source.MustExec("DELETE FROM t WHERE id = 2")
	p.once()
	// All the values of n can be converted, and not all of v.
	for _, column := range []string{"n", "v"} {
		replica.MustExec("CREATE VIEW report AS SELECT " + column + " FROM t")
		p.source.MustExec("ALTER TABLE t ALTER " + column + " TYPE bigint USING " + column + "::bigint")
		p.fails(1, runOnce, "view public.report", "fix: remove what is in the way")
		replica.MustExec("DROP VIEW report")
		p.once()
	}
	expectHeld(t, replica.DB, holds("t", "id n v _tailrace_dropped_*", "1 1 1 1", "2 2 - two"))
}

func TestReloadSavesExtraValuesOfRowsThatItCannotPair(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(keylessRows + "; CREATE TABLE ledger (id int PRIMARY KEY); INSERT INTO ledger VALUES (1)")
	replica, role := modestReplica(t)
	replica.MustExec(`CREATE TABLE ledger (id int PRIMARY KEY, note text); ALTER TABLE ledger ENABLE ROW LEVEL SECURITY;
		CREATE POLICY visible ON ledger USING (true); GRANT ALL ON ledger TO ` + role + "; GRANT CREATE ON SCHEMA public TO " + role)
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.once()
	replica.MustExec("UPDATE ledger SET note = 'paid'")
	source.MustExec("ALTER TABLE t DROP v, ADD w numeric DEFAULT random()")
	process := p.start("run")
	p.wait()
	// The second load of t finds its rows right, and copies nothing.
	testbed.Run(t, p.command("resync", "--yes", "t", "ledger"))
	p.wait()
	process.MustStop()
	expectSourceColumns(t, source, replica.DB, "t", "ledger")
	expectHeld(t, replica.DB, holds("_tailrace_dropped_t_*", "id _tailrace_dropped_v_*", "1 a", "1 a", "2 b"), holds("_tailrace_dropped_ledger_*", "id note", "1 paid"))
	expectRowsOf(t, replica.DB, "SELECT relrowsecurity FROM pg_class WHERE relname LIKE '_tailrace_dropped_ledger%'", "(t)")
}

func TestUniqueIndexThatKeptRowsWouldJamIsRefused(t *testing.T) {
	t.Parallel()
	p, replica := intoExisting(t, threeRows, "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE, ticket serial UNIQUE)")
	for _, refusal := range [][2]string{{"skip", "deletes: hard"}, {"soft", "WHERE NOT _tailrace_deleted"}} {
		p.extra["tables"] = []any{settings{"name": "public.t", "deletes": refusal[0]}}
		p.fails(1, runOnce, "t_v_key", refusal[1])
	}
	testbed.Run(t, p.command("prepare"))
	replica.MustExec("ALTER TABLE t DROP CONSTRAINT t_v_key; CREATE UNIQUE INDEX ON t (v) WHERE NOT _tailrace_deleted")
	p.once()
	p.source.MustExec("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (4, 'a')")
	p.once()
	expectHeld(t, replica.DB, holds("t", "id v _tailrace_deleted", "1 a true", "2 b false", "3 c false", "4 a false"))
}

func TestPrimaryKeyThatKeptRowsWouldJamGoesWithThePolicy(t *testing.T) {
	t.Parallel()
	p, replica := intoExisting(t, threeRows+"; ALTER TABLE t ALTER v SET NOT NULL, ADD UNIQUE (v); ALTER TABLE t REPLICA IDENTITY USING INDEX t_v_key", "")
	p.once()
	p.extra["tables"] = []any{settings{"name": "public.t", "deletes": "soft"}}
	p.once()
	p.source.MustExec("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 'd')")
	p.once()
	expectHeld(t, replica.DB, holds("t", "id v _tailrace_deleted", "1 a true", "2 b false", "3 c false", "1 d false"))
}

func TestPartitionThatTheTargetLacksGetsAFix(t *testing.T) {
	t.Parallel()
	const (
		table = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF t FOR VALUES IN (1);"
		added = "CREATE TABLE two PARTITION OF t FOR VALUES IN (2);"
	)
	p, replica := intoExisting(t, table, table)
	if majorVersion(p.source) < 13 {
		t.Skip("a partitioned table is published as its root from PostgreSQL 13")
	}
	p.once()
	p.source.MustExec(added + "INSERT INTO t VALUES (1), (2)")
	p.fails(1, runOnce, "fix: create a partition")
	replica.MustExec(added)
	p.once()
	expectHeld(t, replica.DB, holds("t", "id", "1", "2"))
}
