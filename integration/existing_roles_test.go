package integration_test

import (
	"fmt"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// modestReplica is a target whose role has only CONNECT, CREATE and TEMPORARY on the database.
func modestReplica(t *testing.T) (replica *postgresTarget, role string) {
	t.Helper()
	replica = newReplica(t)
	role, replica.options["url"] = plainRoleIn(replica.DB, "")
	replica.MustExec(fmt.Sprintf("REVOKE ALL ON DATABASE %s FROM PUBLIC; GRANT CONNECT, CREATE, TEMPORARY ON DATABASE %[1]s TO %s", replica.Name, role))
	return replica, role
}

func TestModestRoleSufficesForTablesThatWeCreate(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(`CREATE SCHEMA app; SET search_path = app; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('calm');` + familySchema + familyRows + `
		CREATE TABLE seats (id int PRIMARY KEY DEFERRABLE, holder citext, mood mood); ALTER TABLE seats REPLICA IDENTITY FULL;
		INSERT INTO seats VALUES (1, 'A', 'calm'), (2, 'b', NULL)`)
	replica, _ := modestReplica(t)
	p := newPipeline(t, source, map[string]target{"replica": replica})
	p.once()
	source.MustExec("ALTER TYPE app.mood ADD VALUE 'glad'")
	source.MustExec(`SET search_path = app; UPDATE seats SET id = 3 - id, mood = 'glad'; DELETE FROM parents WHERE id = 3; TRUNCATE loners;
		ALTER TABLE pets ADD weight float8 DEFAULT random(); ALTER TABLE children RENAME TO kids; CREATE TABLE toys (id int PRIMARY KEY)`)
	p.once()
	p.requireEqual()
}

func TestRoleThatMayNotSkipTriggersGetsBothFixes(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(familySchema + familyRows)
	p := newPipeline(t, source, make(map[string]target))
	fixes := map[string]func(replica *postgresTarget, role string){
		"fire": func(replica *postgresTarget, _ string) { replica.options["triggers"] = "fire" },
		"grant": func(replica *postgresTarget, role string) {
			if majorVersion(replica.DB) < 15 {
				replica.MustExec("ALTER ROLE " + role + " SUPERUSER")
				return
			}
			replica.MustExec("GRANT SET ON PARAMETER session_replication_role TO " + role)
		},
	}
	replicas, roles := make(map[string]*postgresTarget), make(map[string]string)
	for name := range fixes {
		replicas[name], roles[name] = modestReplica(t)
		replicas[name].MustExec(familySchema + familyAudit + "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO " + roles[name] +
			"; GRANT USAGE ON audit_n_seq TO " + roles[name])
		p.targets[name] = replicas[name]
	}
	p.fails(1, runOnce, "session_replication_role", "triggers: fire")
	expectNoTraceInSource(t, source)

	for name, fix := range fixes {
		fix(replicas[name], roles[name])
	}
	p.once()
	source.MustExec("DELETE FROM parents WHERE id = 3; TRUNCATE loners")
	p.once()
	p.requireEqual()
	expectRowsOf(t, replicas["fire"].DB, "SELECT count(*) FROM audit", "(5)")
	expectRowsOf(t, replicas["grant"].DB, "SELECT count(*) FROM audit", "(0)")
}

func TestRowSecurityInTheTarget(t *testing.T) {
	t.Parallel()
	const table = "CREATE TABLE ledger (id int PRIMARY KEY, amount int);"
	source := testbed.NewSource(t)
	source.MustExec(table + "INSERT INTO ledger VALUES (1, 1), (2, 2), (3, 3)")
	replica, role := modestReplica(t)
	replica.MustExec(table + "ALTER TABLE ledger ENABLE ROW LEVEL SECURITY; CREATE POLICY visible ON ledger USING (true); GRANT SELECT, INSERT, UPDATE, DELETE ON ledger TO " + role)
	p := newPipeline(t, source, map[string]target{"replica": replica})
	process := p.start("run")
	p.wait()
	source.MustExec("INSERT INTO ledger VALUES (4, 4); UPDATE ledger SET amount = 0 WHERE id = 1; DELETE FROM ledger WHERE id = 2")
	p.wait()
	p.requireEqual()
	expectApplyMethods(p, "replica", map[string][2]string{"ledger": {"ordered", "row-level security"}})
	process.MustStop()

	// A change that a policy keeps from its row must not count as applied.
	replica.MustExec("ALTER POLICY visible ON ledger USING (id < 3)")
	source.MustExec("DELETE FROM ledger WHERE id = 3")
	p.fails(1, runOnce, "ledger", "row-level security")
	replica.MustExec("ALTER POLICY visible ON ledger USING (id < 4)")
	p.once()
	p.requireEqual()

	source.MustExec("TRUNCATE ledger")
	p.fails(1, runOnce, "ledger", "TRUNCATE", "fix:")
	replica.MustExec("GRANT TRUNCATE ON ledger TO " + role)
	p.once()
	p.requireEqual()
}
