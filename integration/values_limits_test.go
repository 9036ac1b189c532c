package integration_test

import (
	"fmt"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// inBothApplyModes returns a pipeline with the targets "collapsed" and "ordered", in each of which ddl has been run.
func inBothApplyModes(t *testing.T, source *testbed.DB, ddl string) (*pipeline, []*postgresTarget) {
	t.Helper()
	p := newPipeline(t, source, make(map[string]target))
	var replicas []*postgresTarget
	for _, mode := range []string{"collapsed", "ordered"} {
		replica := newReplica(t)
		replica.MustExec(ddl)
		replica.options["apply"] = mode
		p.targets[mode], replicas = replica, append(replicas, replica)
	}
	return p, replicas
}

// plainRoleIn creates a role with the attributes and no privileges, and returns its name and its URL for the database.
func plainRoleIn(db *testbed.DB, attributes string) (role, url string) {
	db.MustExec("CREATE ROLE " + db.Name + " LOGIN " + attributes)
	return db.Name, db.URLAs(db.Name, "")
}

// expectRowsOf checks the rows of a query, which are written as in "(1,a) (2,b)" and sorted as text.
func expectRowsOf(t *testing.T, db *testbed.DB, query, want string) {
	t.Helper()
	expect(t, query, testbed.MustValue[string](db, "SELECT coalesce(string_agg(found::text, ' ' ORDER BY found::text), '') FROM ("+query+") AS found"), want)
}

func expectNoTraceInSource(t *testing.T, source *testbed.DB) {
	t.Helper()
	expectRowsOf(t, source, "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() UNION ALL SELECT pubname FROM pg_publication", "")
}

func TestConfiguredMergeKey(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(`CREATE TABLE orders (region text, "No" int, total int, note text);
		ALTER TABLE orders REPLICA IDENTITY FULL, ALTER note SET STORAGE EXTERNAL;
		INSERT INTO orders SELECT 'eu', n, n, repeat(n::text, 3000) FROM generate_series(1, 5) n`)
	p, replicas := inBothApplyModes(t, source, "")
	keyed := func(columns ...string) { p.extra["tables"] = []settings{{"name": "orders", "key": columns}} }

	keyed("region", "number")
	p.fails(1, runOnce, "number", "orders")
	expectNoTraceInSource(t, source)

	keyed("region", "No")
	p.once()
	for _, replica := range replicas {
		expectRowsOf(t, replica.DB, `SELECT indkey FROM pg_index WHERE indrelid = 'orders'::regclass AND indisunique`, `("1 2")`)
	}
	// Nothing in the source keeps such a key unique between two rows' updates.
	source.MustExec(`UPDATE orders SET "No" = 3 - "No" WHERE "No" < 3; UPDATE orders SET "No" = "No" + 1; DELETE FROM orders WHERE total = 4;
		UPDATE orders SET total = 0 WHERE total = 5; INSERT INTO orders VALUES ('us', 1, 6, 'new')`)
	p.once()
	p.requireEqual()

	// A key that turns out to be repeated costs no row, and one that is NULL stops the target until it is corrected.
	source.MustExec(`INSERT INTO orders VALUES ('us', 1, 7, 'same key'), ('us', 1, 8, 'same key'); UPDATE orders SET note = '' WHERE total = 6;
		DELETE FROM orders WHERE total = 8`)
	p.once()
	p.requireEqual()
	source.MustExec(`INSERT INTO orders VALUES (NULL, 1, 9, 'no key')`)
	p.fails(1, runOnce, "region", "must not be NULL", "tailrace resync public.orders")
	source.MustExec("UPDATE orders SET region = total WHERE total > 6")
	testbed.Run(t, p.command("resync", "orders", "--yes"))
	p.once()
	p.requireEqual()
}

func TestRowOf100MB(t *testing.T) {
	t.Parallel()
	source, replica := testbed.NewSource(t), newReplica(t)
	// The value compresses, so that it is large only where it passes through Tailrace.
	const insert = `INSERT INTO files VALUES ($1::int, 0, convert_to(repeat(repeat(md5($1::int::text), 1024) || '.', 3200), 'UTF8'))`
	source.MustExec("CREATE TABLE files (id int PRIMARY KEY, version int, body bytea)")
	source.MustExec(insert, 1)
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.once()
	source.MustExec(insert, 2)
	source.MustExec("UPDATE files SET version = 1, id = id + 10")
	p.once()
	const digests = "SELECT string_agg((id, version, length(body), md5(body))::text, ' ' ORDER BY id) FROM files"
	expect(t, "the files", testbed.MustValue[string](replica.DB, digests), testbed.MustValue[string](source, digests))
}

func TestRowSecurityThatHidesSourceRowsIsAnError(t *testing.T) {
	t.Parallel()
	source, replica := testbed.NewSource(t), newReplica(t)
	role, url := plainRoleIn(source, "REPLICATION")
	source.MustExec(fmt.Sprintf(`CREATE TABLE ledger (id int PRIMARY KEY); INSERT INTO ledger VALUES (1), (2);
		CREATE POLICY only_first ON ledger USING (id = 1); ALTER TABLE ledger ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, OWNER TO %s;
		GRANT CREATE ON DATABASE %s TO %[1]s`, role, source.Name))
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.extra["source"] = settings{"url": url}
	p.fails(1, runOnce, "ledger", "row-level security", "BYPASSRLS")
	expectNoTraceInSource(t, source)

	source.MustExec("ALTER ROLE " + role + " BYPASSRLS")
	p.once()
	p.requireEqual()

	// A reload that saw one row would delete the other from the target.
	source.MustExec("ALTER ROLE " + role + " NOBYPASSRLS; ALTER TABLE ledger ADD amount float8 DEFAULT random()")
	p.fails(1, runOnce, "ledger", "row-level security")
	expectRowsOf(t, replica.DB, "SELECT id FROM ledger", "(1) (2)")
}

func TestWhatTheTargetLacksIsNamedBeforeAnythingMoves(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ source, target, named string }{
		"an extension for superusers": {
			source: "CREATE EXTENSION earthdistance CASCADE; CREATE TABLE odd (id int PRIMARY KEY, place earth)", named: "earthdistance",
		},
		"a schema that is not the role's": {
			source: "CREATE SCHEMA locked; CREATE TABLE locked.odd (id int PRIMARY KEY)", target: "CREATE SCHEMA locked", named: "schema locked",
		},
		"a base type": {
			source: `CREATE TYPE code;
				CREATE FUNCTION code_in(cstring) RETURNS code LANGUAGE internal STRICT AS 'textin';
				CREATE FUNCTION code_out(code) RETURNS cstring LANGUAGE internal STRICT AS 'textout';
				CREATE TYPE code (INPUT = code_in, OUTPUT = code_out, LIKE = text); CREATE TABLE odd (id int PRIMARY KEY, c code[])`,
			named: "public.code",
		},
		"a type of the same name that would round": {
			source: "CREATE DOMAIN price AS numeric(9, 2); CREATE TABLE odd (id int PRIMARY KEY, p price); INSERT INTO odd VALUES (1, 1.25)",
			target: "CREATE DOMAIN price AS numeric(9, 1)", named: "price",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, replica := testbed.NewSource(t), newReplica(t)
			source.MustExec("CREATE TABLE fine (id int PRIMARY KEY); INSERT INTO fine VALUES (1);" + c.source)
			role, url := plainRoleIn(replica.DB, "")
			replica.MustExec(fmt.Sprintf("GRANT CREATE ON DATABASE %s TO %s; GRANT CREATE ON SCHEMA public TO %[2]s; %s", replica.Name, role, c.target))
			replica.options["url"] = url
			newPipeline(t, source, map[string]target{"replica": replica}).fails(1, runOnce, c.named, "fix:")
			expectNoTraceInSource(t, source)
			expectRowsOf(t, replica.DB, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'", "")
		})
	}
}

func TestCharacterThatTheTargetsEncodingLacksStopsIt(t *testing.T) {
	t.Parallel()
	source, replica := testbed.NewSource(t), newReplica(t, "ENCODING 'LATIN1' TEMPLATE template0")
	source.MustExec("CREATE TABLE words (id int PRIMARY KEY, spelling text); INSERT INTO words VALUES (1, 'café')")
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.once()
	p.requireEqual()
	source.MustExec("INSERT INTO words VALUES (2, 'plain'), (4711, '日本')")
	p.fails(1, runOnce, "words", "LATIN1", "spelling", "4711")
	expectRowsOf(t, replica.DB, "SELECT id FROM words", "(1)")
}
