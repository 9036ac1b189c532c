package integration_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// gate is a domain whose check waits for an advisory lock in the target alone. Holding that lock stops the target's
// writer in the middle of a load or a transaction, so that a test can strike exactly there.
type gate struct {
	t       *testing.T
	replica *testbed.DB
}

func newGate(t *testing.T, source, replica *testbed.DB) *gate {
	t.Helper()
	source.MustExec("CREATE DOMAIN gated AS int")
	replica.MustExec("CREATE DOMAIN gated AS int CHECK (VALUE IS DISTINCT FROM -1 OR pg_advisory_xact_lock_shared(1) IS NOT NULL)")
	return &gate{t, replica}
}

// shut makes the writer wait at the next row whose gated value is -1.
func (g *gate) shut() (open func()) {
	conn, err := g.replica.Connect(testbed.Context(g.t))
	testbed.Must(g.t, err)
	_, err = conn.Exec(g.t.Context(), "SELECT pg_advisory_lock(1)")
	testbed.Must(g.t, err)
	return func() { testbed.Must(g.t, conn.Close(g.t.Context())) }
}

func (g *gate) awaitWriter() {
	g.t.Helper()
	testbed.Eventually(g.t, func() error {
		const waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
		if testbed.MustValue[int](g.replica, waiting) == 0 {
			return errors.New("the writer has not reached the gate")
		}
		return nil
	})
}

// gatedSQL adds a keyless table of duplicates, with the gate near its start. It is larger than a load's buffers,
// so every service is still at work when the writer stops.
const gatedSQL = `
CREATE TABLE readings (sensor gated, note text);
ALTER TABLE readings REPLICA IDENTITY FULL;
INSERT INTO readings SELECT CASE g WHEN 10 THEN -1 ELSE g % 100 END, repeat('x', 1500) FROM generate_series(1, 20000) g`

func TestKillAnyService(t *testing.T) {
	t.Parallel()
	for _, victim := range serviceNames {
		t.Run(victim, func(t *testing.T) {
			t.Parallel()
			source, replica, warehouse := newPgbenchSource(t, "1"), newReplica(t), newWarehouse(t)
			warehouse.options["freshness"] = "200ms"
			gate := newGate(t, source, replica.DB)
			source.MustExec(gatedSQL)
			p := newPipeline(t, source, map[string]target{"replica": replica, "warehouse": warehouse})
			p.useNATS("256MiB")
			stopWrites := startPgbench(t, source, "50")

			open := gate.shut()
			running := p.serve(serviceNames...)
			gate.awaitWriter()
			running.crash(victim)
			open()
			p.wait()

			// Now strike while both targets are inside a transaction.
			var hold atomic.Bool
			held, released := make(chan struct{}), make(chan struct{})
			warehouse.Intercept(func(sql string) error {
				if sql == "COMMIT" && hold.CompareAndSwap(true, false) {
					close(held)
					<-released
				}
				return nil
			})
			open = gate.shut()
			source.MustExec(`INSERT INTO readings SELECT g % 3, 'copy' FROM generate_series(1, 9) g;
				DELETE FROM readings WHERE ctid IN (SELECT ctid FROM readings WHERE sensor = 5 LIMIT 7);
				INSERT INTO readings VALUES (-1, 'gate')`)
			gate.awaitWriter()
			hold.Store(true)
			select {
			case <-held:
			case <-testbed.Context(t).Done():
				t.Fatal("the warehouse never began to commit")
			}
			running.crash(victim)
			close(released)
			open()
			p.wait()

			stopWrites()
			p.wait()
			p.requireEqual()
			const shadows = `SELECT count(*) FROM pg_class WHERE relname LIKE '\_tailrace%'`
			expect(t, "leftover shadow tables", testbed.MustValue[int](replica.DB, shadows), 0)
			running.stop()
		})
	}
}

func TestRunStopsAndResumes(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			source, replica := testbed.NewSource(t), newReplica(t)
			gate := newGate(t, source, replica.DB)
			source.MustExec(gatedSQL)
			p := newPipeline(t, source, map[string]target{"replica": replica})
			interrupt := func() {
				t.Helper()
				open := gate.shut()
				process := p.start("run")
				gate.awaitWriter()
				testbed.Must(t, process.Signal(signal))
				if signal == syscall.SIGKILL {
					<-process.Done()
				} else {
					process.MustExit(0)
				}
				open()
			}

			interrupt()
			expect(t, "a half-loaded table exists", testbed.MustValue[bool](replica.DB, "SELECT to_regclass('readings') IS NOT NULL"), false)
			expect(t, "loaded rows", p.once().LoadedRows, 20_000)
			source.MustExec("INSERT INTO readings VALUES (1, 'twin'), (1, 'twin'), (-1, 'gate')")
			interrupt()
			expect(t, "changes", p.once().Changes, 3)
			p.requireEqual()
			testbed.Eventually(t, func() error {
				if slots := source.MustSlots(); len(slots) != 1 {
					return fmt.Errorf("the source has the slots %v, want one", slots)
				}
				return nil
			})
		})
	}
}

func TestReadersSeeWholeTransactions(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"collapsed", "ordered"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			source, replica := testbed.NewSource(t), newReplica(t)
			replica.options["apply"] = mode
			source.MustExec(`CREATE TABLE checking (id int PRIMARY KEY, balance int); CREATE TABLE savings (LIKE checking INCLUDING ALL);
				INSERT INTO checking SELECT g, 100 FROM generate_series(1, 2000) g; INSERT INTO savings TABLE checking`)
			const total = 400_000
			transfers := source.Pgbench("--no-vacuum", "--client=2", "--time=3600", "--rate=300", "--file=-")
			transfers.Stdin = strings.NewReader(`\set a random(1, 2000)
				\set b random(1, 2000)
				\set amount random(1, 50)
				BEGIN;
				UPDATE checking SET balance = balance - :amount WHERE id = :a;
				UPDATE savings SET balance = balance + :amount WHERE id = :b;
				COMMIT;`)
			writes := testbed.Start(t, transfers)
			p := newPipeline(t, source, map[string]target{"replica": replica})
			process := p.start("run")

			// Reading starts before the first load, and goes on until it has seen many different states.
			reader, err := replica.Connect(testbed.Context(t))
			testbed.Must(t, err)
			defer reader.Close(t.Context())
			ctx := testbed.Context(t)
			for seen := make(map[int]bool); len(seen) < 300; {
				var tables, checking, savings int
				testbed.Must(t, reader.QueryRow(ctx, "SELECT count(*) FROM pg_tables WHERE tablename IN ('checking', 'savings')").Scan(&tables))
				if tables == 0 {
					testbed.Must(t, reader.QueryRow(ctx, "SELECT 1 FROM pg_sleep(0.005)").Scan(&tables))
					continue
				}
				testbed.Must(t, reader.QueryRow(ctx, "SELECT (SELECT sum(balance) FROM checking), (SELECT sum(balance) FROM savings)").Scan(&checking, &savings))
				expect(t, "the total", checking+savings, total)
				seen[checking] = true
			}
			writes.Kill()
			process.MustStop()
		})
	}
}
