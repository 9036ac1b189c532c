package integration_test

import (
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace/tailrace/integration/testbed"
)

const shopRows, shopChanges = 1_100_500, 1_501

func newShop(t *testing.T) *pipeline {
	t.Helper()
	source := testbed.NewSource(t)
	source.MustRunFile("workloads", "shop", "setup.sql")
	return newPipeline(t, source, map[string]target{"replica": newReplica(t), "warehouse": newWarehouse(t)})
}

func TestShopCatchesUpOnce(t *testing.T) {
	t.Parallel()
	for name, diskless := range map[string]bool{"one data folder": false, "a new data folder for each run": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newShop(t)
			catchUp := func(rows, changes int) {
				t.Helper()
				if diskless {
					p.loseDataFolder()
				}
				start := p.head()
				result := p.once()
				expect(t, "loaded rows", result.LoadedRows, rows)
				expect(t, "changes", result.Changes, changes)
				if confirmed := p.confirmed(); confirmed < start {
					t.Fatalf("the slot is confirmed at %s, before the run's start at %s", confirmed, start)
				}
				expect(t, "slots", fmt.Sprint(p.source.MustSlots()), "["+p.slot()+"]")
				p.requireEqual()
			}
			catchUp(shopRows, 0)
			p.source.MustRunFile("workloads", "shop", "changes.sql")
			catchUp(0, shopChanges)
			catchUp(0, 0)
		})
	}
}

func TestShopThroughSeparateServices(t *testing.T) {
	t.Parallel()
	p := newShop(t)
	server := p.useNATS("1GiB")
	running := p.serve(serviceNames...)
	catchUp := func(changes int) {
		t.Helper()
		start := p.head()
		p.wait()
		p.requireEqual()
		p.awaitSlot("confirmed_flush_lsn", start)
		current, exit := p.status("--max-lag", "1m")
		expect(t, "exit status of status", exit, 0)
		for _, target := range current.Targets {
			expect(t, target.Name+"'s state", target.State, "streaming")
			expect(t, target.Name+"'s loaded rows", target.LoadedRows, shopRows)
			expect(t, target.Name+"'s changes", target.Changes, changes)
		}
	}
	catchUp(0)

	conn, err := nats.Connect(server.URL())
	testbed.Must(t, err)
	defer conn.Close()
	orders, err := conn.SubscribeSync("tailrace." + p.source.Name + ".table.public.orders")
	testbed.Must(t, err)
	testbed.Must(t, conn.Flush())
	p.source.MustRunFile("workloads", "shop", "changes.sql")
	catchUp(shopChanges)
	catchUp(shopChanges)
	if _, err := orders.NextMsgWithContext(testbed.Context(t)); err != nil {
		t.Fatalf("nothing came on the table's subject: %v", err)
	}

	js, err := jetstream.New(conn)
	testbed.Must(t, err)
	testbed.Eventually(t, func() error {
		stream, err := js.Stream(t.Context(), p.slot())
		if err != nil {
			return err
		}
		if state := stream.CachedInfo().State; state.Consumers != 2 || state.Bytes > 10_000 {
			return fmt.Errorf("the stream has %d consumers and %d bytes, want 2 and only heartbeats", state.Consumers, state.Bytes)
		}
		return nil
	})
	running.stop()
}

// startPgbench writes to pgbench's tables, one of them keyless, until the function that it returns is called.
func startPgbench(t *testing.T, source *testbed.DB, rate string) (stop func()) {
	t.Helper()
	const written = "SELECT count(*) FROM pgbench_history"
	before := testbed.MustValue[int](source, written)
	process := testbed.Start(t, source.Pgbench("--no-vacuum", "--client=2", "--time=3600", "--rate="+rate))
	testbed.Eventually(t, func() error {
		if testbed.MustValue[int](source, written) == before {
			return fmt.Errorf("pgbench has written nothing: %s", process.Stderr())
		}
		return nil
	})
	return func() {
		t.Helper()
		if process.Exited() {
			t.Fatalf("pgbench ended early: %s", process.Stderr())
		}
		process.Kill()
		testbed.Eventually(t, func() error {
			const left = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgbench'"
			if n := testbed.MustValue[int](source, left); n > 0 {
				return fmt.Errorf("%d of pgbench's backends are still running", n)
			}
			return nil
		})
	}
}

func newPgbenchSource(t *testing.T, scale string) *testbed.DB {
	t.Helper()
	source := testbed.NewSource(t)
	testbed.Run(t, source.Pgbench("--initialize", "--quiet", "--scale="+scale))
	source.MustExec("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
	return source
}

func TestFirstLoadUnderWrites(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"once", "services"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			source := newPgbenchSource(t, "2")
			p := newPipeline(t, source, map[string]target{"replica": newReplica(t), "warehouse": newWarehouse(t)})
			stopWrites := startPgbench(t, source, "300")
			if mode == "services" {
				p.useNATS("1GiB")
				defer p.serve(serviceNames...).stop()
				p.wait()
				stopWrites()
				p.wait()
				p.requireEqual()
				return
			}
			first, second := p.once(), p.once()
			stopWrites()
			third := p.once()
			p.requireEqual()
			// Every transaction is in the load, as one row of history, or in the stream, as four changes.
			const otherRows = 200_000 + 20 + 2
			streamed := first.Changes + second.Changes + third.Changes
			expect(t, "changes", streamed, 4*(testbed.MustValue[int](source, "SELECT count(*) FROM pgbench_history")-(first.LoadedRows-otherRows)))
			if streamed == 0 {
				t.Fatal("pgbench wrote nothing during the load")
			}
		})
	}
}
