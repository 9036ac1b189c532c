package integration_test

import (
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// preparedTarget is a target with create_tables: false.
type preparedTarget struct{ *postgresTarget }

func (p preparedTarget) settings() settings {
	return settings{"postgres": p.options, "create_tables": false}
}

func TestPrepareCreatesTablesAndMissingKeys(t *testing.T) {
	t.Parallel()
	source, replica, byHand := testbed.NewSource(t), newReplica(t), newReplica(t)
	source.MustExec(`CREATE SCHEMA app; CREATE TYPE app.mood AS ENUM ('calm'); CREATE TABLE app.absent (id int PRIMARY KEY, mood app.mood);
		CREATE TABLE bare (id int PRIMARY KEY, v int); CREATE TABLE surrogate (id int PRIMARY KEY, v int);
		INSERT INTO app.absent VALUES (1, 'calm'); INSERT INTO bare VALUES (1, 1); INSERT INTO surrogate VALUES (1, 1)`)
	const existing = "CREATE TABLE bare (v int, id int); CREATE TABLE surrogate (own serial PRIMARY KEY, id int, v int)"
	const keys = `SELECT indrelid::regclass, indkey, indisprimary FROM pg_index WHERE indisunique
		AND indrelid IN (to_regclass('app.absent'), 'bare'::regclass, 'surrogate'::regclass)`
	const prepared = "(app.absent,1,t) (bare,2,t) (surrogate,1,t) (surrogate,2,f)"
	replica.MustExec(existing)
	p := newPipeline(t, source, map[string]target{"replica": preparedTarget{replica}})
	p.fails(1, runOnce, "tailrace prepare")

	script := byHand.Psql("--command", existing, "--file", "-")
	script.Stdin = strings.NewReader(testbed.Run(t, p.command("prepare", "--dry-run")).Stdout())
	testbed.Run(t, script)
	expectRowsOf(t, byHand.DB, keys, prepared)
	expectRowsOf(t, replica.DB, keys, "(surrogate,1,t)")

	for range 2 {
		testbed.Run(t, p.command("prepare"))
		expectRowsOf(t, replica.DB, keys, prepared)
	}
	expectNoTraceInSource(t, source)
	p.once()
	source.MustExec("UPDATE bare SET id = 2; UPDATE surrogate SET id = 2; INSERT INTO surrogate VALUES (1, 5)")
	p.once()
	expectSourceColumns(t, source, replica.DB, "app.absent", "bare", "surrogate")

	source.MustExec("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
	p.fails(1, runOnce, "late", "tailrace prepare")
	expectRowsOf(t, replica.DB, "SELECT to_regclass('late') IS NULL", "(t)")
	testbed.Run(t, p.command("prepare"))
	p.once()
	expectSourceColumns(t, source, replica.DB, "late")
}

func TestLoadReplacesForeignRowsOnlyWhenConfirmed(t *testing.T) {
	t.Parallel()
	const first, late = "CREATE TABLE first (id int PRIMARY KEY, v text);", "CREATE TABLE late (id int, v text); ALTER TABLE late REPLICA IDENTITY FULL;"
	const theirs = "(1,theirs) (9,theirs)"
	source, replica := testbed.NewSource(t), newReplica(t)
	source.MustExec(first + "INSERT INTO first VALUES (1, 'ours'), (2, 'ours')")
	replica.MustExec(first + late + "INSERT INTO first VALUES (1, 'theirs'), (9, 'theirs'); INSERT INTO late TABLE first")
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.fails(1, runOnce, "first", "--yes")
	expectNoTraceInSource(t, source)
	expectRowsOf(t, replica.DB, "TABLE first", theirs)
	testbed.Run(t, p.command("run", "--once", "--yes"))
	p.requireEqual()

	// That answer does not cover a table that the source gets later, whether it is created or renamed.
	source.MustExec(late + "INSERT INTO late VALUES (1, 'ours')")
	p.fails(1, runOnce, "late", "resync", "--yes")
	p.fails(1, []string{"resync", "late"}, "--yes")
	expectRowsOf(t, replica.DB, "TABLE late", theirs)
	testbed.Run(t, p.command("resync", "late", "--yes"))
	p.once()
	p.requireEqual()

	replica.MustExec("CREATE TABLE taken (LIKE first INCLUDING ALL); INSERT INTO taken VALUES (1, 'theirs'), (9, 'theirs')")
	source.MustExec("ALTER TABLE first RENAME TO taken; INSERT INTO taken VALUES (3, 'ours')")
	p.fails(1, runOnce, "taken", "fix:")
	expectRowsOf(t, replica.DB, "TABLE taken", theirs)
}

func TestTableThatCannotHoldTheRowsIsRefused(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec("CREATE TABLE prices (id int PRIMARY KEY, amount numeric(9, 2)); INSERT INTO prices VALUES (1, 1.25)")
	replica := newReplica(t)
	p := newPipeline(t, source, map[string]target{"replica": replica})
	for _, c := range []struct{ ddl, complaint string }{
		{"TABLE prices (id int PRIMARY KEY, amount numeric(9, 1))", "numeric(9,1)"},
		{"TABLE prices (id int PRIMARY KEY)", "is missing"},
		{"TABLE prices (id int PRIMARY KEY, amount numeric(9, 2) GENERATED ALWAYS AS (id) STORED)", "generated"},
		{"TABLE prices (id int PRIMARY KEY, amount numeric(9, 2), approver text NOT NULL)", "approver"},
		{"VIEW prices AS SELECT 1 AS id", "not a table"},
	} {
		replica.MustExec("DROP TABLE IF EXISTS prices; CREATE " + c.ddl)
		p.fails(1, runOnce, "prices", c.complaint, "fix:")
	}
	expectNoTraceInSource(t, source)
}
