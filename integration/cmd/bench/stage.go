package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/integration/testbed"
)

// workload is a folder of integration/testdata/workloads.
type workload struct {
	name    string
	setup   string
	changes string // empty if the first load is what is timed
	scale   int
}

func findWorkload(name string) (workload, error) {
	dir, err := testbed.TestdataPath("workloads")
	if err != nil {
		return workload{}, err
	}
	w := workload{name: name, scale: 1, setup: filepath.Join(dir, name, "setup.sql"), changes: filepath.Join(dir, name, "changes.sql")}
	if _, err := os.Stat(w.setup); err != nil {
		entries, _ := os.ReadDir(dir)
		var known []string
		for _, entry := range entries {
			known = append(known, entry.Name())
		}
		return workload{}, fmt.Errorf("no workload %q; choose from %s", name, strings.Join(known, ", "))
	}
	if _, err := os.Stat(w.changes); err != nil {
		w.changes = ""
	}
	return w, nil
}

// bench is the pair of clusters on which everything runs.
type bench struct {
	options
	sourceCluster, targetCluster *testbed.Postgres
	version                      int
	trials                       int // how many there have been
}

func startBench(ctx context.Context, o options) (*bench, error) {
	start := func(settings map[string]string) (*testbed.Postgres, error) {
		maps.Copy(settings, map[string]string{
			// PostgreSQL's default, which the testbed raises.
			"max_connections": "100",
			// Every run of a workload has its slots from the start.
			"max_replication_slots": strconv.Itoa(20 * (1 + max(o.runs, o.scaleRuns))),
			// No checkpoint but those between the steps.
			"max_wal_size": "64GB", "checkpoint_timeout": "1d",
			// The launcher otherwise leaves five seconds between two starts of a subscription's workers.
			"wal_retrieve_retry_interval": "10ms",
		})
		return testbed.StartPostgres(ctx, testbed.PostgresOptions{Durable: true, Settings: settings})
	}
	b := &bench{options: o}
	var err error
	if b.sourceCluster, err = start(map[string]string{"wal_level": "logical"}); err != nil {
		return nil, err
	}
	if b.version, err = b.sourceCluster.MajorVersion(ctx); err != nil {
		return nil, err
	}
	b.targetCluster, err = start(map[string]string{"wal_level": "replica"})
	return b, err
}

// finishLine is a table that takes one row after the backlog. Transactions are applied in commit
// order, so that row's arrival marks the end.
const finishLine = "bench_finish_line"

// stage is a source database that holds a workload. All trials of the workload share it, each through
// slots of its own, so its rows and its backlog are made only once.
type stage struct {
	*bench
	workload workload
	// loaded says that the targets get their first load before anything is timed.
	loaded   bool
	source   *testbed.Database
	template *testbed.Database
	dir      string
}

// onStage sets a workload up for the duration of use.
func (b *bench) onStage(ctx context.Context, w workload, loaded bool, use func(*stage) error) (err error) {
	s := &stage{bench: b, workload: w, loaded: loaded}
	if s.dir, err = testbed.TempDir("stage"); err != nil {
		return err
	}
	if s.source, err = b.sourceCluster.CreateDatabase(ctx, "bench", ""); err != nil {
		return err
	}
	defer func() {
		if s.template != nil {
			err = errors.Join(err, s.template.Drop(ctx))
		}
		err = errors.Join(err, s.source.Drop(ctx), os.RemoveAll(s.dir))
	}()
	if err := s.runFile(ctx, w.setup); err != nil {
		return err
	}
	if loaded {
		if err := s.source.Exec(ctx, "CREATE TABLE "+finishLine+" (crossed bool PRIMARY KEY)"); err != nil {
			return err
		}
	}
	if err := s.source.Exec(ctx, "VACUUM (FREEZE, ANALYZE)"); err != nil {
		return err
	}
	return use(s)
}

func (s *stage) runFile(ctx context.Context, path string) error {
	_, err := s.source.Psql("--set", "scale="+strconv.Itoa(s.workload.scale), "--file", path).Run(ctx)
	return err
}

// buildBacklog changes the source. It is vacuumed, so that autovacuum does not clear up in the
// middle of some timed runs and not of others.
func (s *stage) buildBacklog(ctx context.Context) error {
	// A production server's WAL holds the page images that follow a checkpoint.
	if err := s.source.Exec(ctx, "CHECKPOINT"); err != nil {
		return err
	}
	if err := s.runFile(ctx, s.workload.changes); err != nil {
		return err
	}
	return errors.Join(s.source.Exec(ctx, "VACUUM (ANALYZE)"), s.source.Exec(ctx, "INSERT INTO "+finishLine+" VALUES (true)"))
}
