package integration_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// addGates gives each PostgreSQL target a gate, before any table has the source's domain.
func (p *trio) addGates() (gates []*gate) {
	for name := range p.targets {
		if replica, ok := p.target(name).target.(*postgresTarget); ok {
			p.source.MustExec("DROP DOMAIN IF EXISTS gated")
			gates = append(gates, newGate(p.t, p.source, replica.DB))
		}
	}
	return gates
}

// holdLoads makes each PostgreSQL target wait at its gate, and each warehouse at its nth upload of rows from now.
func (p *trio) holdLoads(gates []*gate, nth int32) (await, release func()) {
	var waits, releases []func()
	for _, gate := range gates {
		waits, releases = append(waits, gate.awaitWriter), append(releases, gate.shut())
	}
	for name := range p.targets {
		if warehouse, ok := p.target(name).target.(*warehouseTarget); ok {
			var uploads atomic.Int32
			var seen sync.Map
			held, free := context.WithCancel(p.t.Context())
			warehouse.Intercept(func(sql string) error {
				if !strings.HasPrefix(sql, "PUT") || !strings.Contains(sql, ".parquet") {
					return nil
				}
				// The driver sends each PUT twice.
				if _, again := seen.LoadOrStore(sql, true); !again && uploads.Add(1) == nth {
					<-held.Done()
				}
				return nil
			})
			waits, releases = append(waits, func() {
				testbed.Eventually(p.t, func() error {
					if n := uploads.Load(); n < nth {
						return fmt.Errorf("the warehouse has had %d uploads, want %d", n, nth)
					}
					return nil
				})
			}), append(releases, free)
		}
	}
	all := func(calls []func()) func() {
		return func() {
			for _, call := range calls {
				call()
			}
		}
	}
	return all(waits), all(releases)
}

func (p *trio) eventually(schema string, c check) {
	p.t.Helper()
	for _, replica := range p.copies {
		testbed.Eventually(p.t, func() error { return c(p.origin, replica, schema) })
	}
}

// watch reads each target over and over until it is stopped. Every read must pass the check.
func (p *trio) watch(schema string, c check) (stop func()) {
	ctx, cancel := context.WithCancel(p.t.Context())
	var readers sync.WaitGroup
	for name, replica := range p.copies {
		readers.Go(func() {
			for ctx.Err() == nil {
				if err := c(p.origin, replica, schema); err != nil {
					p.t.Errorf("a reader of target %s: %v", name, err)
					return
				}
			}
		})
	}
	stop = func() { cancel(); readers.Wait() }
	p.t.Cleanup(stop)
	return stop
}

func TestPolicyReloadsAreLive(t *testing.T) {
	t.Parallel()
	p := newTrio(t, "SELECT")
	gates := p.addGates()
	p.change("public", `CREATE TABLE t (id int PRIMARY KEY, v text, g gated); INSERT INTO t SELECT n, 'true', CASE n WHEN 40 THEN -1 END FROM generate_series(1, 50) n
		CREATE TABLE other (id int PRIMARY KEY)`)
	p.begin(true)
	for _, replica := range p.copies {
		replica.exec("UPDATE public.t SET v = 'stale'")
		replica.exec("DELETE FROM public.t WHERE id > 45")
		if !replica.snowflake {
			replica.exec(`CREATE VIEW seen AS SELECT id, v FROM t; GRANT SELECT ON t TO PUBLIC; CREATE INDEX by_v ON t (v);
				ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id < 3)`)
		}
	}

	await, release := p.holdLoads(gates, 1)
	p.run("resync", "t")
	await()
	p.change("public", "UPDATE t SET id = 100 WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (101, 'true')\nINSERT INTO other VALUES (1)")
	p.eventually("public", mirrors("other"))
	stale := slices.Repeat([]string{"stale"}, 45)
	p.verify("during the resync", "public", holds("t", "v", stale...))
	stop := p.watch("public", func(_, target *reader, schema string) error {
		g, err := target.table(schema, "t")
		if err != nil {
			return err
		}
		got, err := g.pick("v")
		if err != nil || slices.Equal(got, stale) {
			return err
		}
		if ids, _ := g.pick("id"); !slices.Contains(ids, "101") {
			return fmt.Errorf("the table is behind the others: %s", ids)
		}
		return sameRows("t", got, slices.Repeat([]string{"true"}, 50))
	})
	release()
	p.wait()
	stop()
	p.verify("after the resync", "public", mirrors("t"), hasTables("t", "other"), func(source, target *reader, schema string) error {
		if target.snowflake {
			return nil
		}
		g, err := target.query(`SELECT has_table_privilege('public', 't', 'SELECT') AND relrowsecurity AND to_regclass('by_v') IS NOT NULL
			AND EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid) FROM pg_class c WHERE oid = 't'::regclass`)
		if err == nil && g.rows[0][0] != "true" {
			err = errors.New("the table has lost a grant, index or policy")
		}
		return errors.Join(err, shows("seen", "SELECT id, v FROM t")(source, target, schema))
	})

	await, release = p.holdLoads(gates, 1)
	p.change("public", "CREATE TABLE fresh (LIKE t INCLUDING ALL); INSERT INTO fresh TABLE t")
	await()
	p.change("public", "DELETE FROM fresh WHERE id = 3\nINSERT INTO other VALUES (2)")
	p.eventually("public", mirrors("other"))
	for name, replica := range p.copies {
		if g, err := replica.table("public", "fresh"); err == nil && len(g.rows) > 0 {
			t.Errorf("target %s shows %d rows of a table that it is still loading", name, len(g.rows))
		}
	}
	release()
	p.wait()
	p.verify("after a new table", "public", mirrors("fresh"))

	p.stop()
	p.addTarget("late", "collapsed")
	late := p.copies["late"]
	delete(p.copies, "late")
	late.exec("CREATE DOMAIN gated AS int CHECK (VALUE IS DISTINCT FROM -1 OR pg_advisory_xact_lock_shared(1) IS NOT NULL)")
	replica, _ := p.target("late").target.(*postgresTarget)
	lateGate := &gate{t, replica.DB}
	release = lateGate.shut()
	p.process = p.start("run")
	lateGate.awaitWriter()
	p.change("public", "DELETE FROM t WHERE id = 4\nINSERT INTO other VALUES (3)")
	p.eventually("public", mirrors("other"))
	release()
	p.wait()
	p.copies["late"] = late
	p.verify("after a new target", "public", mirrors("t"), mirrors("fresh"), mirrors("other"))
}

func TestPolicyResyncOfOneTarget(t *testing.T) {
	t.Parallel()
	s := newStage(t, []scenario{
		{name: "hard", setup: threeRows},
		{name: "soft", options: softDeletes, setup: threeRows, steps: []step{do("DELETE FROM t WHERE id = 1")}},
		{name: "append", options: appendMode, setup: threeRows, steps: []step{do("DELETE FROM t WHERE id = 1")}},
	})
	s.play(false)
	for _, replica := range s.copies {
		for _, schema := range []string{"hard", "soft", "append"} {
			replica.exec("UPDATE " + schema + ".t SET v = 'stale' WHERE id = 2")
		}
	}
	// A resync supersedes queued changes, but not the history that they make.
	s.change("soft", "INSERT INTO t VALUES (4, 'd')\nDELETE FROM t WHERE id = 4")
	s.change("append", "INSERT INTO t VALUES (4, 'd')\nDELETE FROM t WHERE id = 4")
	s.run("resync", "hard.t", "--name", "snowflake")
	s.verifyIn("snowflake", "after its resync", "hard", mirrors("t"))
	s.verifyIn("ordered", "after another's resync", "hard", holds("t", "v", "a", "stale", "c"))

	s.change("soft", "INSERT INTO t VALUES (5, 'e')\nDELETE FROM t WHERE id = 5")
	s.change("append", "UPDATE t SET v = 'C' WHERE id = 3")
	s.run("resync", "--all")
	s.verify("after a resync", "hard", mirrors("t"))
	s.verify("after a resync", "soft", holds("t", marked, "1 a true", "2 b false", "3 c false", "4 d true", "5 e true"))
	s.verify("after a resync", "append", entries("t", "id v", "load 1 a", "load 2 stale", "load 3 c", "delete 1 -", "insert 4 d", "delete 4 -", "update 3 C", "load 2 b"))
}

func TestPolicyInterruptedLoadResumes(t *testing.T) {
	t.Parallel()
	const rangePages, ranges = 2048, 6
	p := newTrio(t, "SELECT")
	gates := p.addGates()
	// Each row has a page to itself, so each table has three ranges. The gate is in the last range of all.
	p.change("public", `CREATE TABLE finished (id int PRIMARY KEY, v text, g gated, pad text) WITH (fillfactor = 10)
		CREATE TABLE large (LIKE finished INCLUDING ALL) WITH (fillfactor = 10)
		INSERT INTO finished SELECT n, 'a', NULL, repeat('x', 420) FROM generate_series(1, 4200) n
		INSERT INTO large SELECT n, 'a', CASE n WHEN 4120 THEN -1 END, repeat('x', 420) FROM generate_series(1, 4150) n`)

	await, release := p.holdLoads(gates, ranges)
	process := p.start("run")
	await()
	for _, gate := range gates {
		testbed.Eventually(t, func() error {
			if n := testbed.MustValue[int](gate.replica, "SELECT count(*) FROM tailrace.loads"); n < ranges-1 {
				return fmt.Errorf("%d ranges are stored", n)
			}
			return nil
		})
	}
	process.Kill()
	release()

	for _, table := range []string{"finished", "large"} {
		p.change("public", strings.ReplaceAll(`UPDATE @ SET v = 'b' WHERE id IN (1, 2048, 2049, 4140)
			DELETE FROM @ WHERE id IN (2, 3000, 4141)
			UPDATE @ SET id = -id WHERE id IN (3, 3001, 4142)
			DELETE FROM @ WHERE id = 4; UPDATE @ SET id = 4 WHERE id = 4143
			DELETE FROM @ WHERE id = 4144; UPDATE @ SET id = 4144 WHERE id = 5
			DELETE FROM @ WHERE id = 6; INSERT INTO @ VALUES (6, 'moved'), (9000, 'new')`, "@", table))
	}
	p.loseDataFolder()
	if loaded := p.once().LoadedRows; loaded > rangePages+100 {
		t.Errorf("the second run loaded %d rows, want no more than one range and the changed rows", loaded)
	}
	p.verify("after the second run", "public", mirrors("finished"), mirrors("large"), hasTables("finished", "large"))
}
