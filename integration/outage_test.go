package integration_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

const ledgerSQL = `
CREATE TABLE entries (id int PRIMARY KEY, note text);
CREATE TABLE journal (entry int, note text);
ALTER TABLE journal REPLICA IDENTITY FULL;
INSERT INTO entries VALUES (0, 'first');`

// writeLedger adds about 130 bytes for each number to the stream, in transactions of 500.
func writeLedger(source *testbed.DB, from, to int) {
	source.MustExec(fmt.Sprintf(`DO $$ BEGIN FOR i IN %d..%d BY 500 LOOP
		INSERT INTO entries SELECT g, md5(g::text) FROM generate_series(i, least(i + 499, %[2]d)) g;
		INSERT INTO journal SELECT g %% 7, md5((g %% 7)::text) FROM generate_series(i, least(i + 499, %[2]d)) g;
		COMMIT;
	END LOOP; END $$`, from, to))
}

func newLedger(t *testing.T, source *testbed.DB, targets map[string]target) *pipeline {
	t.Helper()
	source.MustExec(ledgerSQL)
	return newPipeline(t, source, targets)
}

func eventuallyEqual(t *testing.T, source *testbed.DB, copied target) {
	t.Helper()
	testbed.Eventually(t, func() error { return copied.compare(source) })
}

func TestTargetDownUntilTheBusOverflows(t *testing.T) {
	t.Parallel()
	for _, down := range []string{"postgres", "snowflake", "postgres with no slot to spare"} {
		t.Run(down, func(t *testing.T) {
			t.Parallel()
			cluster := testbed.NewPostgres(t, testbed.PostgresOptions{Target: true})
			replica, warehouse := replicaIn(t, testbed.NewDB(t, cluster)), newWarehouse(t)
			warehouse.options["freshness"] = "0s"
			var source *testbed.DB
			healing := "replaying"
			if strings.HasSuffix(down, "spare") {
				source = testbed.NewDB(t, testbed.NewPostgres(t, testbed.PostgresOptions{Settings: map[string]string{"max_replication_slots": "1"}}))
				healing = "rewinding the stream"
			} else {
				source = testbed.NewSource(t)
			}
			p := newLedger(t, source, map[string]target{"replica": replica, "warehouse": warehouse})
			p.extra["bus"] = settings{"max_bytes": "2MiB"}
			process := p.start("run")
			p.wait()

			stopped, healthy := "replica", target(warehouse)
			stop := func() error { return cluster.Stop(t.Context(), testbed.Immediate) }
			restart := func() error { return cluster.Start(t.Context()) }
			if down == "snowflake" {
				stopped, healthy, stop, restart = "warehouse", replica, warehouse.Stop, warehouse.Restart
			}
			testbed.Must(t, stop())
			stoppedAt := p.head()
			writeLedger(source, 1, 40_000)
			eventuallyEqual(t, source, healthy)
			// Capture reports the source's position at intervals.
			testbed.Eventually(t, func() error {
				if state := p.awaitStopped(stopped); state.Lag == nil || *state.Lag <= 0 {
					return fmt.Errorf("the stopped target shows no lag: %+v", state)
				}
				return nil
			})
			if _, exit := p.status(); exit != 1 {
				t.Errorf("status exits %d with a stopped target, want 1", exit)
			}
			if confirmed := p.confirmed(); confirmed > stoppedAt {
				t.Fatalf("the slot is at %s, past the stopped target at %s", confirmed, stoppedAt)
			}

			testbed.Must(t, restart())
			written := p.head()
			p.wait()
			p.requireEqual()
			process.MustLog(healing)
			p.awaitSlot("confirmed_flush_lsn", written)
			process.MustStop()
		})
	}
}

func TestSlotWaitsForATargetThatIsDownOrLeftOut(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewPostgres(t, testbed.PostgresOptions{Target: true})
	steady, flaky := newReplica(t), replicaIn(t, testbed.NewDB(t, cluster))
	p := newLedger(t, testbed.NewSource(t), map[string]target{"steady": steady, "flaky": flaky})
	p.once()
	held := p.confirmed()
	requireHeld := func() {
		t.Helper()
		testbed.Must(t, steady.compare(p.source))
		expect(t, "the slot's position", p.confirmed(), held)
		p.loseDataFolder()
	}

	testbed.Must(t, cluster.Stop(t.Context(), testbed.Fast))
	writeLedger(p.source, 1, 1000)
	p.fails(1, runOnce, `target "flaky"`, "fix:")
	requireHeld()

	delete(p.targets, "flaky")
	writeLedger(p.source, 1001, 2000)
	expect(t, "changes", p.once().Changes, 2000)
	requireHeld()
	current, exit := p.status()
	expect(t, "the left-out target's state", current.target("flaky").State, "absent")
	expect(t, "exit status of status", exit, 1)

	// It keeps its place on the roster under another name.
	testbed.Must(t, cluster.Start(t.Context()))
	p.targets["renamed"] = flaky
	start := p.head()
	expect(t, "changes", p.once().Changes, 4000)
	p.requireEqual()
	p.awaitSlot("confirmed_flush_lsn", start)
}

func TestNewTargetJoins(t *testing.T) {
	t.Parallel()
	p := newLedger(t, testbed.NewSource(t), map[string]target{"first": newReplica(t)})
	p.once()
	writeLedger(p.source, 1, 1000)
	p.targets["second"], p.targets["warehouse"] = newReplica(t), newWarehouse(t)
	result := p.once()
	expect(t, "loaded rows", result.LoadedRows, 2001)
	expect(t, "changes", result.Changes, 2000)
	p.requireEqual()
}

func TestIdleSourceReleasesWAL(t *testing.T) {
	t.Parallel()
	warehouse := newWarehouse(t)
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": newReplica(t), "warehouse": warehouse})
	p.source.MustExec("CREATE TABLE busy (n int)")
	p.extra["exclude"] = []string{"public.busy"}
	process := p.start("run")
	p.wait()
	before := len(warehouse.Statements())

	p.source.MustExec("INSERT INTO busy SELECT generate_series(1, 10000)")
	p.awaitSlot("confirmed_flush_lsn", p.head())
	testbed.NewSource(t).MustExec("CREATE TABLE elsewhere AS SELECT generate_series(1, 10000)")
	p.awaitSlot("confirmed_flush_lsn", p.head())
	for _, statement := range warehouse.Statements()[before:] {
		if statement.Warehouse {
			t.Errorf("an idle pipeline woke the warehouse with: %s", statement.SQL)
		}
	}
	process.MustStop()

	// The idle positions were stored, so a later run does not take them for a gap.
	p.loseDataFolder()
	p.source.MustExec("DROP TABLE busy; INSERT INTO entries VALUES (1, 'after the quiet')")
	expect(t, "changes", p.once().Changes, 1)
	p.requireEqual()
}

func TestLostBusCostsNoData(t *testing.T) {
	t.Parallel()
	source := newPgbenchSource(t, "1")
	p := newPipeline(t, source, map[string]target{"replica": newReplica(t)})
	server := p.useNATS("64MiB")
	running := p.serve("capture", "control", "apply-postgres")
	p.wait()
	stopWrites := startPgbench(t, source, "200")
	testbed.Must(t, server.Wipe())
	testbed.Must(t, server.Start(t.Context()))
	p.wait()
	stopWrites()
	p.wait()
	p.requireEqual()
	running.stop()
}

func TestTransactionLargerThanTheBus(t *testing.T) {
	t.Parallel()
	replica := newReplica(t)
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": replica, "warehouse": newWarehouse(t)})
	p.extra["bus"] = settings{"max_bytes": "1MiB"}
	p.once()
	p.source.MustExec(`INSERT INTO entries SELECT g, repeat(md5(g::text), 30) FROM generate_series(1, 45000) g;
		INSERT INTO journal VALUES (1, repeat('a row larger than the bus ', 100000));
		UPDATE entries SET id = -id WHERE id % 1000 = 1`)
	expect(t, "changes", p.once().Changes, 45_000+1+45)
	p.requireEqual()
	expect(t, "target transactions", testbed.MustValue[int](replica.DB, "SELECT count(DISTINCT xmin::text) FROM entries WHERE id <> 0"), 1)
}
