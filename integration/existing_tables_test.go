package integration_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// expectApplyMethods checks what status says of a running target. Each table maps to its way of applying and a part of the reason.
func expectApplyMethods(p *pipeline, name string, want map[string][2]string) {
	p.t.Helper()
	var report struct {
		Targets []struct {
			Name   string
			Tables []struct {
				Name, Apply string
				Reason      string `json:"apply_reason"`
			}
		}
	}
	testbed.Eventually(p.t, func() error {
		testbed.Must(p.t, json.Unmarshal([]byte(testbed.Run(p.t, p.command("status", "--json")).Stdout()), &report))
		matches := 0
		for _, target := range report.Targets {
			for _, table := range target.Tables {
				method, wanted := want[table.Name]
				if wanted && target.Name == name && table.Apply == method[0] && strings.Contains(table.Reason, method[1]) && (table.Reason == "") == (method[1] == "") {
					matches++
				}
			}
		}
		if matches != len(want) {
			return fmt.Errorf("status has %+v, want %q for %s", report.Targets, want, name)
		}
		return nil
	})
}

// expectSourceColumns compares all the source's columns of tables that have further ones in the target.
func expectSourceColumns(t *testing.T, source, replica *testbed.DB, tables ...string) {
	t.Helper()
	for _, table := range tables {
		columns := testbed.MustValue[string](source, "SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped", table)
		query := fmt.Sprintf("SELECT coalesce(string_agg(line, ' ' ORDER BY line), '') FROM (SELECT ROW(%s)::text FROM %s) AS lines (line)", columns, table)
		expect(t, "table "+table+" in "+replica.Name, testbed.MustValue[string](replica, query), testbed.MustValue[string](source, query))
	}
}

func TestExtraColumnsSurviveUpdatesKeyChangesAndResyncs(t *testing.T) {
	t.Parallel()
	// Each table of the target has its own reason to be written differently. A row's "origin" never changes.
	const extra = "note text DEFAULT 'new', ticket int GENERATED ALWAYS AS IDENTITY, twice int GENERATED ALWAYS AS (seat * 2) STORED"
	tables := []string{"plain", "contested", "numbered", "deferred", "parted", "keyless"}
	source := testbed.NewSource(t)
	p, replicas := inBothApplyModes(t, source, strings.ReplaceAll(`
		CREATE TABLE plain (EXTRA, seat int, origin int, id int PRIMARY KEY);
		CREATE TABLE contested (EXTRA, seat int UNIQUE, origin int, id int PRIMARY KEY);
		CREATE TABLE numbered (EXTRA, seat int GENERATED ALWAYS AS IDENTITY, origin int, id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
		CREATE TABLE deferred (EXTRA, seat int UNIQUE DEFERRABLE, origin int, id int PRIMARY KEY DEFERRABLE);
		CREATE TABLE parted (note text DEFAULT 'new', ticket serial, seat int, origin int, id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (10); CREATE TABLE high PARTITION OF parted DEFAULT;
		CREATE TABLE keyless (EXTRA, seat int, origin int, id int)`, "EXTRA", extra))
	onEach := func(db *testbed.DB, sql string) {
		var script strings.Builder
		for _, table := range tables {
			script.WriteString(strings.ReplaceAll(sql, "$t", table) + ";")
		}
		db.MustExec(script.String())
	}
	onEach(source, "CREATE TABLE $t (id int PRIMARY KEY, origin int, seat int); INSERT INTO $t SELECT n, n, n FROM generate_series(1, 6) n")
	source.MustExec("ALTER TABLE keyless DROP CONSTRAINT keyless_pkey, REPLICA IDENTITY FULL")
	process := p.start("run")
	p.wait()
	for _, replica := range replicas {
		onEach(replica.DB, "UPDATE $t SET note = origin || ':' || ticket")
	}
	check := func(when string) {
		t.Helper()
		p.wait()
		for _, replica := range replicas {
			expectSourceColumns(t, source, replica.DB, tables...)
			for _, table := range tables {
				expectRowsOf(t, replica.DB, fmt.Sprintf("SELECT origin, note FROM %s WHERE note IS DISTINCT FROM origin || ':' || ticket -- %s, %s\n", table, replica.options["apply"], when), "(7,new)")
			}
		}
	}

	onEach(source, `UPDATE $t SET seat = 0 WHERE id = 1; UPDATE $t SET seat = 1 WHERE id = 2; UPDATE $t SET seat = 2 WHERE id = 1;
		UPDATE $t SET id = 0 WHERE id = 3; UPDATE $t SET id = 3 WHERE id = 4; UPDATE $t SET id = 4 WHERE id = 0;
		UPDATE $t SET id = 50 WHERE id = 5; DELETE FROM $t WHERE id = 6; INSERT INTO $t VALUES (6, 7, 6)`)
	check("after changes")
	expectApplyMethods(p, "collapsed", map[string][2]string{"plain": {"collapsed", ""}, "contested": {"collapsed", "contested_seat_key"}, "numbered": {"collapsed", "identity"}})

	// The keyless table is left alone: without a key, only a row that is already right can be recognised.
	for _, replica := range replicas {
		replica.MustExec(`UPDATE plain SET seat = -1; UPDATE contested SET seat = -seat; UPDATE contested SET seat = 3 + seat WHERE seat > -3;
			UPDATE deferred SET seat = seat + 1; UPDATE parted SET seat = -1; UPDATE numbered SET seat = DEFAULT`)
	}
	testbed.Run(t, p.command(append([]string{"resync", "--yes"}, tables...)...))
	check("after a resync")
	process.MustStop()
}

const (
	familySchema = `CREATE TABLE parents (id int PRIMARY KEY, name text UNIQUE, boss int REFERENCES parents);
		CREATE TABLE children (id int PRIMARY KEY, parent int NOT NULL REFERENCES parents ON DELETE CASCADE ON UPDATE CASCADE);
		CREATE TABLE pets (id int PRIMARY KEY, child int REFERENCES children ON DELETE SET NULL);
		CREATE TABLE loners (id int PRIMARY KEY);`
	familyRows = `INSERT INTO parents VALUES (1, 'a', 2), (2, 'b', NULL), (3, 'c', NULL), (4, 'd', NULL);
		INSERT INTO children VALUES (1, 1), (3, 3), (4, 4); INSERT INTO pets VALUES (1, 1), (3, 3); INSERT INTO loners VALUES (1);`
	// The function names its table as people do, without a schema.
	familyAudit = `CREATE TABLE audit (n serial, entry text);
		CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
		BEGIN INSERT INTO audit (entry) VALUES (left(TG_OP, 1) || coalesce(NEW.name, OLD.name)); RETURN NULL; END $$;
		CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON parents FOR EACH ROW EXECUTE FUNCTION audit();`
)

func TestTriggersAndForeignKeysInTheTarget(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(familySchema + familyRows)
	skip, fire, always := newReplica(t), newReplica(t), newReplica(t)
	fire.options["triggers"] = "fire"
	for _, replica := range []*postgresTarget{skip, fire, always} {
		replica.MustExec(familySchema + familyAudit)
	}
	always.MustExec("ALTER TABLE parents ENABLE ALWAYS TRIGGER audit")
	p := newPipeline(t, source, map[string]target{"skip": skip, "fire": fire, "always": always})
	process := p.start("run")
	step := func(sql, audited string) {
		t.Helper()
		source.MustExec(sql)
		p.wait()
		p.requireEqual()
		expectRowsOf(t, skip.DB, "TABLE audit", "")
		for _, replica := range []*postgresTarget{fire, always} {
			const drain = "WITH seen AS (DELETE FROM audit RETURNING *) SELECT coalesce(string_agg(entry, ' ' ORDER BY n), '') FROM seen"
			expect(t, "the audit of "+sql, testbed.MustValue[string](replica.DB, drain), audited)
		}
	}
	step("", "Ia Ib Ic Id")
	expectApplyMethods(p, "fire", map[string][2]string{"parents": {"ordered", "triggers"}, "children": {"ordered", "foreign keys"}, "loners": {"collapsed", ""}})
	expectApplyMethods(p, "always", map[string][2]string{"parents": {"ordered", "triggers"}, "children": {"collapsed", ""}})

	step(`INSERT INTO parents VALUES (5, 'e'); INSERT INTO children VALUES (5, 5); UPDATE parents SET name = 'f' WHERE id = 5;
		UPDATE children SET parent = 5 WHERE id = 1; DELETE FROM parents WHERE id = 1`, "Ie Uf Da")
	step("DELETE FROM parents WHERE id = 3; UPDATE parents SET id = 40 WHERE id = 4", "Dc Ud")
	// The source checks these at the end of the statement, when both rows are there.
	step("INSERT INTO parents VALUES (6, 'g', 7), (7, 'h', 6)", "Ig Ih")

	testbed.Run(t, p.command("resync", "parents", "--yes"))
	step("", "")

	source.MustExec("TRUNCATE parents CASCADE; INSERT INTO parents VALUES (1, 'z'); INSERT INTO children VALUES (1, 1)")
	p.wait()
	p.requireEqual()
	process.MustStop()
}

func TestTriggerAddedToARunningTargetSeesEveryChange(t *testing.T) {
	t.Parallel()
	source, replica := testbed.NewSource(t), newReplica(t)
	source.MustExec("CREATE TABLE parents (id int PRIMARY KEY, name text, seat int); INSERT INTO parents VALUES (1, 'a', 1), (2, 'b', 2)")
	replica.options["triggers"] = "fire"
	p := newPipeline(t, source, map[string]target{"replica": replica})
	process := p.start("run")
	p.wait()
	replica.MustExec(familyAudit + "CREATE UNIQUE INDEX ON parents (seat)")
	source.MustExec("UPDATE parents SET seat = 0 WHERE id = 1; UPDATE parents SET seat = 1 WHERE id = 2; UPDATE parents SET seat = 2 WHERE id = 1")
	p.wait()
	p.requireEqual()
	expectRowsOf(t, replica.DB, "SELECT string_agg(entry, '' ORDER BY n) FROM audit", "(UaUbUa)")
	process.MustStop()
}

func TestTruncateNeverReachesTablesThatAreNotReplicated(t *testing.T) {
	t.Parallel()
	const local = familySchema + `CREATE TABLE remarks (loner int REFERENCES loners ON DELETE CASCADE); CREATE TABLE heirs () INHERITS (loners); INSERT INTO heirs VALUES (9)`
	for _, way := range []string{"skip", "fire", "fire, by a role that may only delete"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			triggers, _, modest := strings.Cut(way, ",")
			source := testbed.NewSource(t)
			source.MustExec(familySchema + familyRows)
			p, replicas := inBothApplyModes(t, source, local)
			for _, replica := range replicas {
				if replica.options["triggers"] = triggers; modest {
					role, url := plainRoleIn(replica.DB, "")
					replica.MustExec(fmt.Sprintf("GRANT CREATE ON DATABASE %s TO %s; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO %[2]s", replica.Name, role))
					replica.options["url"] = url
				}
			}
			p.once()
			for _, replica := range replicas {
				replica.MustExec("INSERT INTO remarks VALUES (1)")
			}
			source.MustExec("TRUNCATE loners; INSERT INTO loners VALUES (2)")
			switch {
			case modest:
				// Deleting the rows instead would cascade.
				p.fails(1, runOnce, "loners", "TRUNCATE", "fix:")
			case triggers == "fire":
				// A foreign key that is in force leaves no way to empty the one table and keep the other.
				p.fails(1, runOnce, "loners", "remarks", "fix:")
			default:
				p.once()
				p.requireEqual()
			}
			for _, replica := range replicas {
				expectRowsOf(t, replica.DB, "TABLE remarks UNION ALL TABLE heirs", "(1) (9)")
			}
		})
	}
}
