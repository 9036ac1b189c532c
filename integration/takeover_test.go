package integration_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

func TestSecondControlOnABusIsRefused(t *testing.T) {
	t.Parallel()
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": newReplica(t)})
	p.useNATS("64MiB")
	running := p.serve("capture", "control", "apply-postgres")
	p.wait()
	p.fails(1, runOnce, "another control service", "fix:")
	p.fails(1, []string{"serve", "control"}, "another control service")
	writeLedger(p.source, 1, 10)
	p.wait()
	expect(t, "capture parked", strings.Contains(running.running["capture"].Stderr(), "standing by"), false)

	running.crash("control")
	writeLedger(p.source, 11, 20)
	p.wait()
	p.requireEqual()
	running.stop()
}

func TestStandbyCaptureOutlastsALockoutAndTakesOver(t *testing.T) {
	t.Parallel()
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": newReplica(t)})
	role := p.source.Name
	p.source.MustExec("CREATE ROLE " + role + " SUPERUSER LOGIN")
	p.extra["source"] = settings{"url": p.source.URLAs(role, "")}
	p.useNATS("64MiB")
	running := p.serve("capture", "control", "apply-postgres")
	p.wait()
	standby := p.start("serve", "capture")
	standby.MustLog("standing by")

	// Only a standby that keeps reading the source notices this.
	p.source.MustExec("ALTER ROLE " + role + " NOLOGIN")
	p.source.MustExec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1", role)
	standby.MustLog("not permitted to log in")
	p.source.MustExec("ALTER ROLE " + role + " LOGIN")

	running.running["capture"].MustStop()
	running.running["capture"] = standby
	writeLedger(p.source, 1, 10)
	p.wait()
	p.requireEqual()
	running.stop()
}

func TestSourceRestoredUnderARunningPipeline(t *testing.T) {
	t.Parallel()
	cluster, replica := testbed.NewPostgres(t, testbed.PostgresOptions{}), newReplica(t)
	p := newLedger(t, testbed.NewDB(t, cluster), map[string]target{"replica": replica})
	p.once()
	whileDown := func(program string, args ...string) {
		testbed.Must(t, cluster.Stop(t.Context(), testbed.Fast))
		testbed.Run(t, testbed.Command{Path: program, Args: args})
		testbed.Must(t, cluster.Start(t.Context()))
	}
	backup := t.TempDir() + "/backup"
	whileDown("cp", "-Rp", cluster.DataDir, backup)
	process := p.start("run")
	fillWAL(p.source, 2)
	writeLedger(p.source, 1, 10)
	p.wait()
	whileDown("sh", "-c", `rm -r "$1" && cp -Rp "$2" "$1"`, "sh", cluster.DataDir, backup)

	const cause = "the source was restored to an earlier point"
	process.MustLog(cause)
	// New WAL that passes the target's position must not make it look sound again.
	fillWAL(p.source, 4)
	writeLedger(p.source, 11, 20)
	p.fails(1, []string{"wait"}, cause, "fix:")
	testbed.Eventually(t, func() error {
		if _, exit := p.status(); exit != 1 {
			return errors.New("status reports no problem")
		}
		return nil
	})
	expect(t, "rows in the target", testbed.MustValue[int](replica.DB, "SELECT count(*) FROM entries"), 11)
}

func TestOnceEndsWhenItsOnlyTargetStopsBeforeAFullBus(t *testing.T) {
	t.Parallel()
	replica := newReplica(t)
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": replica})
	p.extra["bus"] = settings{"max_bytes": "1MiB"}
	p.once()
	// The target stops before it reads anything, so nothing makes room on the bus.
	replica.MustExec("ALTER TABLE entries ALTER note TYPE int USING 0")
	p.source.MustExec("INSERT INTO entries SELECT g, repeat(md5(g::text), 30) FROM generate_series(1, 30000) g")
	p.fails(1, runOnce, `target "replica"`, "note")
}
