package integration_test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pglogrepl"

	"github.com/tailrace/tailrace/integration/testbed"
)

// gearsIn returns the gears that a verbose log shows, in order.
func gearsIn(log string) string {
	gears := regexp.MustCompile(`DBG (streaming|reading a chunk)`).FindAllString(log, -1)
	return strings.NewReplacer("DBG streaming", "stream", "DBG reading a chunk", "chunks").Replace(strings.Join(slices.Compact(gears), " "))
}

// hasChunks reports whether the source can copy a slot, which the second gear needs.
func hasChunks(source *testbed.DB) bool { return majorVersion(source) >= 12 }

// fillWAL writes about 1.2 MB of WAL for each of so many steps, none of it replicated.
func fillWAL(source *testbed.DB, steps int) {
	source.MustExec("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 1200000)) FROM generate_series(1, $1::int)", steps)
}

func TestBothGearsGiveTheSameChanges(t *testing.T) {
	t.Parallel()
	source := testbed.NewDB(t, testbed.NewPostgres(t, testbed.PostgresOptions{}))
	source.MustExec(ledgerSQL + `CREATE ROLE streamer SUPERUSER LOGIN`)
	if hasChunks(source) {
		source.MustExec(`ALTER FUNCTION pg_copy_logical_replication_slot(name, name, boolean) RENAME TO copy_slot;
			CREATE FUNCTION pg_catalog.pg_copy_logical_replication_slot(name, name, boolean, OUT lsn pg_lsn) LANGUAGE plpgsql AS $$ BEGIN
				IF session_user = 'streamer' THEN RAISE configuration_limit_exceeded; END IF;
				lsn := (SELECT copied.lsn FROM copy_slot($1, $2, $3) AS copied);
			END $$`)
	}
	// A log in append mode records every change with its position. One pipeline's role cannot copy the slot, so reads no chunks.
	start := func(name string, role string) (*pipeline, *postgresTarget, *testbed.TestProcess) {
		log := newReplica(t)
		p := newPipeline(t, source, map[string]target{"log": log})
		p.extra = settings{"pipeline": name, "defaults": settings{"mode": "append"}, "source": settings{"url": source.URLAs(role, "")}}
		process := p.start("run", "--verbose")
		p.wait()
		return p, log, process
	}
	switching, switchingLog, process := start("switching", "postgres")
	steady, steadyLog, steadyProcess := start("steady", "streamer")

	slow, err := source.Connect(testbed.Context(t))
	testbed.Must(t, err)
	defer slow.Close(t.Context())
	source.MustExec("CREATE TABLE patient (id int PRIMARY KEY)")
	switching.wait()
	steady.wait()
	inSlow := func(sql string) {
		_, err := slow.Exec(t.Context(), sql)
		testbed.Must(t, err)
	}
	for round, ddl := range []string{"ADD extra int DEFAULT 7", "RENAME note TO remark"} {
		// This transaction begins in one gear and commits in the other, and the next the other way round.
		inSlow(fmt.Sprintf("BEGIN; INSERT INTO patient VALUES (%d)", 10*round))
		var walsender int
		testbed.Eventually(t, func() error {
			const holder = "SELECT coalesce(max(active_pid), 0) FROM pg_replication_slots WHERE slot_name = 'tailrace_switching'"
			if walsender = testbed.MustValue[int](source, holder); walsender == 0 {
				return errors.New("the pipeline is not streaming")
			}
			return nil
		})
		testbed.Must(t, syscall.Kill(walsender, syscall.SIGSTOP))
		writeLedger(source, 10_000*round+1, 10_000*round+2000)
		fillWAL(source, 15*(round+1))
		source.MustExec("ALTER TABLE entries " + ddl + "; UPDATE entries SET id = -id WHERE id % 100 = 1; DELETE FROM entries WHERE id % 100 = 2")
		inSlow(fmt.Sprintf("SAVEPOINT s; INSERT INTO patient VALUES (-1); ROLLBACK TO s; COMMIT; BEGIN; INSERT INTO patient VALUES (%d)", 10*round+1))
		source.MustExec("TRUNCATE journal; INSERT INTO journal VALUES (1, 'after')")
		fillWAL(source, 3)
		written := switching.head()
		testbed.Eventually(t, func() error {
			current, _ := switching.status()
			if seen, _ := pglogrepl.ParseLSN(current.Source.Position); seen < written {
				return fmt.Errorf("capture sees the head at %s", seen)
			}
			return nil
		})
		testbed.Must(t, syscall.Kill(walsender, syscall.SIGCONT))
		switching.wait()
		inSlow("COMMIT")
		switching.wait()
		steady.wait()
	}

	if gears := gearsIn(process.Stderr()); hasChunks(source) && !strings.HasPrefix(gears, "stream chunks stream chunks stream") {
		t.Errorf("the gears were: %s", gears)
	}
	expect(t, "the steady pipeline's gears", gearsIn(steadyProcess.Stderr()), "stream")
	const entries = `SELECT (to_jsonb(t) - '{_tailrace_loaded_at,_tailrace_run_id,_tailrace_run_started_at}'::text[])::text
		FROM %s AS t WHERE _tailrace_operation <> 'load' ORDER BY 1`
	for table, count := range map[string]int{"entries": 4000 + 2*(2*20+20), "journal": 2*4000 + 2 + 1, "patient": 4} {
		got, want := testbed.MustColumn[string](switchingLog.DB, fmt.Sprintf(entries, table)), testbed.MustColumn[string](steadyLog.DB, fmt.Sprintf(entries, table))
		if expect(t, "entries of "+table, len(got), count); !slices.Equal(got, want) {
			t.Errorf("the gears disagree about %s", table)
		}
	}
	process.MustStop()
	steadyProcess.MustStop()
}

func TestWALIsFreed(t *testing.T) {
	t.Parallel()
	// An open transaction anywhere in a cluster keeps a slot's restart position back, so each has its own.
	setUp := func(t *testing.T, replica *postgresTarget) *pipeline {
		t.Parallel()
		p := newLedger(t, testbed.NewDB(t, testbed.NewPostgres(t, testbed.PostgresOptions{})), map[string]target{"replica": replica})
		p.once()
		return p
	}
	for name, filler := range map[string]int{"once, streaming": 0, "once, in chunks": 10} {
		t.Run(name, func(t *testing.T) {
			p := setUp(t, newReplica(t))
			writeLedger(p.source, 1, 1000)
			p.source.MustExec("CHECKPOINT")
			fillWAL(p.source, filler)
			writeLedger(p.source, 1001, 2000)
			written := p.head()
			log := testbed.Run(t, p.command("run", "--once", "--verbose")).Stderr()
			expect(t, "reading in chunks", strings.Contains(gearsIn(log), "chunks"), filler > 0 && hasChunks(p.source))
			if restart := p.slotAt("restart_lsn"); restart < written {
				t.Fatalf("the slot restarts at %s, before the end of the backlog at %s", restart, written)
			}
			p.requireEqual()
		})
	}
	t.Run("streaming", func(t *testing.T) {
		p := setUp(t, newReplica(t))
		process := p.start("run", "--verbose")
		writeLedger(p.source, 1, 1000)
		p.wait()
		written := p.head()
		testbed.Eventually(t, func() error {
			p.source.MustExec("CHECKPOINT")
			if restart := p.slotAt("restart_lsn"); restart < written {
				return fmt.Errorf("the slot restarts at %s, before %s", restart, written)
			}
			return nil
		})
		expect(t, "gears", gearsIn(process.Stderr()), "stream")
	})
	t.Run("in chunks", func(t *testing.T) {
		replica := newReplica(t)
		replica.options["apply"] = "ordered"
		p := setUp(t, replica)
		p.source.MustExec("CREATE DOMAIN slow AS int; CREATE TABLE bulk (id slow PRIMARY KEY, body text); ALTER TABLE bulk ALTER body SET STORAGE EXTERNAL")
		replica.MustExec("CREATE DOMAIN slow AS int CHECK (pg_sleep(1) IS NOT NULL)")
		p.extra["bus"] = settings{"max_bytes": "1MiB"}
		p.once()
		written := p.head()
		p.source.MustExec("CHECKPOINT")
		// The target takes a second for each row, so the backlog outlasts the test.
		p.source.MustExec("DO $$ BEGIN FOR i IN 1..60 LOOP INSERT INTO bulk VALUES (i, repeat('x', 1100000)); COMMIT; END LOOP; END $$")
		process := p.start("run", "--verbose")
		p.awaitSlot("restart_lsn", written)
		if hasChunks(p.source) {
			expect(t, "gears", gearsIn(process.Stderr()), "chunks")
		}
	})
}
