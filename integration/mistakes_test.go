package integration_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

func closedPortURL(t *testing.T) string {
	t.Helper()
	port, err := testbed.FreePort()
	testbed.Must(t, err)
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/nowhere", port)
}

func TestMistakesEndInOneMessageAndLeaveNothing(t *testing.T) {
	t.Parallel()
	const secret = "not-the-password"
	locked := testbed.NewDB(t, testbed.NewPostgres(t, testbed.PostgresOptions{Password: "right"}))
	mistakes := map[string]struct {
		make   func(p *pipeline, replica *postgresTarget)
		status int
		texts  []string
	}{
		"wrong source password": {func(p *pipeline, _ *postgresTarget) {
			p.extra["source"] = settings{"url": locked.URLAs("postgres", secret)}
		}, 1, []string{"source", "password"}},
		"wrong target password": {func(_ *pipeline, replica *postgresTarget) {
			replica.options["url"] = locked.URLAs("postgres", secret)
		}, 1, []string{`target "replica"`, "password"}},
		"unreachable source": {func(p *pipeline, _ *postgresTarget) {
			p.extra["source"] = settings{"url": closedPortURL(p.t)}
		}, 1, []string{"source", "refused"}},
		"one unreachable target of two": {func(p *pipeline, _ *postgresTarget) {
			p.targets["other"] = &postgresTarget{options: settings{"url": closedPortURL(p.t)}}
		}, 1, []string{`target "other"`, "refused"}},
		"unreachable Snowflake": {func(p *pipeline, _ *postgresTarget) {
			warehouse := newWarehouse(p.t)
			p.targets["warehouse"] = warehouse
			testbed.Must(p.t, warehouse.Stop())
		}, 1, []string{`target "warehouse"`}},
		"unreachable bus": {func(p *pipeline, _ *postgresTarget) {
			p.extra["bus"] = settings{"url": strings.NewReplacer("postgres://postgres", "nats://user:"+secret, "/nowhere", "").Replace(closedPortURL(p.t))}
		}, 1, []string{"cannot connect to NATS", "bus.url"}},
		"wal_level replica": {func(p *pipeline, _ *postgresTarget) {
			p.source = testbed.NewDB(p.t, testbed.NewPostgres(p.t, testbed.PostgresOptions{Settings: map[string]string{"wal_level": "replica"}}))
		}, 1, []string{"wal_level = replica", "ALTER SYSTEM SET wal_level = logical"}},
		"misspelt key": {func(_ *pipeline, replica *postgresTarget) {
			replica.options["aply"] = "ordered"
		}, 2, []string{"aply", "tailrace.yaml:", "apply"}},
		"misspelt table": {func(p *pipeline, _ *postgresTarget) {
			p.extra["tables"] = []string{"public.entrys"}
		}, 1, []string{"no table of the source matches public.entrys"}},
		"table without an identity": {func(p *pipeline, _ *postgresTarget) {
			p.source.MustExec("CREATE TABLE loose (n int)")
		}, 1, []string{`ALTER TABLE "public"."loose" REPLICA IDENTITY FULL`}},
		"somebody else's rows in the target": {func(_ *pipeline, replica *postgresTarget) {
			replica.MustExec("CREATE TABLE entries (id int PRIMARY KEY, note text); INSERT INTO entries VALUES (7, 'precious')")
		}, 1, []string{"holds rows that this pipeline did not write"}},
		"the source as target": {func(p *pipeline, replica *postgresTarget) {
			p.source.MustExec("DELETE FROM entries")
			replica.options["url"] = strings.Replace(p.source.URL(), "127.0.0.1", "[::ffff:127.0.0.1]", 1)
		}, 0, []string{"source"}},
	}
	if majorVersion(testbed.NewSource(t)) < 13 {
		tooOld := mistakes["the source as target"]
		tooOld.texts = []string{"upgrade it to 13"}
		mistakes["the source as target"] = tooOld
	}
	for name, mistake := range mistakes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			replica := newReplica(t)
			p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": replica})
			mistake.make(p, replica)
			for _, args := range [][]string{{"run"}, runOnce} {
				printed := p.fails(max(mistake.status, 1), args, mistake.texts...)
				if strings.Count(printed, "tailrace: ") != 1 || strings.Count(printed, "fix: ") != 1 || strings.Contains(printed, secret) {
					t.Fatalf("want one message with one fix and no secret, got:\n%s", printed)
				}
			}
			expect(t, "slots", len(p.source.MustSlots())+len(locked.MustSlots()), 0)
			expect(t, "publications", testbed.MustValue[int](p.source, "SELECT count(*) FROM pg_publication"), 0)
		})
	}
}

func TestBrokenContinuityStopsWithTheTargetUntouched(t *testing.T) {
	t.Parallel()
	breaks := map[string]struct {
		make func(p *pipeline)
		text string
	}{
		"slot dropped": {func(p *pipeline) { p.source.MustExec("SELECT pg_drop_replication_slot($1)", p.slot()) }, "is gone from the source"},
		"slot advanced": {func(p *pipeline) {
			p.source.MustExec("SELECT pg_replication_slot_advance($1, pg_current_wal_flush_lsn())", p.slot())
		}, "somebody advanced the slot"},
		"another source": {func(p *pipeline) {
			p.extra["pipeline"], p.source = p.source.Name, testbed.NewDB(p.t, testbed.NewPostgres(p.t, testbed.PostgresOptions{}))
			p.source.MustExec(ledgerSQL)
		}, "holds a copy of another source"},
		"another deployment's slot": {func(p *pipeline) { p.targets["replica"] = newReplica(p.t) }, "feeds none of these targets"},
	}
	for name, broken := range breaks {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			replica := newReplica(t)
			p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": replica})
			p.once()
			p.source.MustExec("INSERT INTO entries VALUES (1, 'missed')")
			broken.make(p)
			p.source.MustExec("INSERT INTO entries VALUES (2, 'after the gap')")
			const slots = "SELECT coalesce(string_agg(confirmed_flush_lsn::text, ','), '') FROM pg_replication_slots WHERE database = current_database()"
			before := testbed.MustValue[string](p.source, slots)
			p.fails(1, runOnce, broken.text, "fix:")
			p.fails(1, []string{"run"}, broken.text)
			p.fails(1, []string{"status"}, broken.text)
			expect(t, "rows in the target", testbed.MustValue[int](replica.DB, "SELECT count(*) FROM entries"), 1)
			expect(t, "slots", testbed.MustValue[string](p.source, slots), before)
		})
	}
}

func TestSecondRunIsRefused(t *testing.T) {
	t.Parallel()
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": newReplica(t)})
	first, firstDir := p.start("run"), p.dir
	p.wait()
	p.fails(1, runOnce, "is using the data folder")
	p.loseDataFolder()
	p.fails(1, runOnce, "already capturing")

	p.dir = firstDir
	writeLedger(p.source, 1, 10)
	p.wait()
	p.requireEqual()
	first.MustStop()
}

func TestRejectedRowStopsTheTargetUntilItIsMended(t *testing.T) {
	t.Parallel()
	replica := newReplica(t)
	p := newLedger(t, testbed.NewSource(t), map[string]target{"replica": replica})
	process := p.start("run")
	p.wait()
	replica.MustExec("DELETE FROM entries")
	p.source.MustExec("UPDATE entries SET note = 'changed'")
	if state := p.awaitStopped("replica"); !strings.Contains(state.Error, "something else has written to it") {
		t.Fatalf("the target stopped with: %s", state.Error)
	}
	p.fails(1, []string{"wait", "--timeout", "200ms"}, "have not caught up")
	replica.MustExec("DROP TABLE entries")
	p.wait()
	p.requireEqual()
	process.MustStop()
}
