package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// workload is a folder of integration/testdata/workloads.
type workload struct {
	name    string
	setup   string
	changes string // empty if the first load is what is timed
}

func findWorkload(name string) (workload, error) {
	dir, err := testbed.TestdataPath("workloads")
	if err != nil {
		return workload{}, err
	}
	w := workload{name: name, setup: filepath.Join(dir, name, "setup.sql"), changes: filepath.Join(dir, name, "changes.sql")}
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

// side is a way of replicating.
type side interface {
	name() string
	// prepare does, untimed, what must precede the first load.
	prepare(ctx context.Context, t *trial) error
	// load does the first load and stops replicating.
	load(ctx context.Context, t *trial) (cost, error)
	// catchUp applies what the source has committed since the load, and stops replicating.
	catchUp(ctx context.Context, t *trial) (cost, error)
	// release undoes whatever would keep the trial's databases from being dropped.
	release(ctx context.Context, t *trial) error
}

// trial is the state of one run of one side.
type trial struct {
	source, target *testbed.Database
	dir            string
	// timed is true during the step that counts.
	timed bool
}

// cost is what a side measures of itself. The zero value of a field means "does not apply".
type cost struct {
	elapsed time.Duration
	cpu     time.Duration
	peakRSS int64 // bytes
}

type measurement struct {
	cost
	sourceCPU, targetCPU time.Duration
}

// bench is the pair of clusters on which every trial runs.
type bench struct {
	source, target *testbed.Postgres
}

const (
	templateName = "workload"
	databaseName = "bench"
)

func startBench(ctx context.Context) (*bench, error) {
	start := func(walLevel string) (*testbed.Postgres, error) {
		return testbed.StartPostgres(ctx, testbed.PostgresOptions{Durable: true, Settings: map[string]string{
			"wal_level": walLevel,
			// PostgreSQL's defaults, which the testbed raises.
			"max_connections": "100", "max_wal_senders": "10", "max_replication_slots": "10",
			// No checkpoint but those between the steps.
			"max_wal_size": "64GB", "checkpoint_timeout": "1d",
			// The launcher otherwise leaves five seconds between two starts of a subscription's workers.
			"wal_retrieve_retry_interval": "10ms",
		}})
	}
	source, err := start("logical")
	if err != nil {
		return nil, err
	}
	target, err := start("replica")
	return &bench{source: source, target: target}, err
}

// makeTemplate runs a workload's set-up once, for each trial to copy.
func (b *bench) makeTemplate(ctx context.Context, w workload) error {
	if err := b.source.Database(templateName).Drop(ctx); err != nil {
		return err
	}
	template, err := b.source.CreateDatabase(ctx, templateName, "")
	if err != nil {
		return err
	}
	if err := template.RunFile(ctx, w.setup); err != nil {
		return err
	}
	return template.Exec(ctx, "VACUUM (FREEZE, ANALYZE)")
}

// measure runs one trial on new databases and checks its target.
func (b *bench) measure(ctx context.Context, w workload, s side) (measurement, error) {
	t, err := b.newTrial(ctx)
	if err != nil {
		return measurement{}, err
	}
	if err := s.prepare(ctx, t); err != nil {
		return measurement{}, err
	}
	step := s.load
	if w.changes != "" {
		if err := buildBacklog(ctx, w, s, t); err != nil {
			return measurement{}, err
		}
		step = s.catchUp
	}
	if err := errors.Join(t.source.Exec(ctx, "CHECKPOINT"), t.target.Exec(ctx, "CHECKPOINT")); err != nil {
		return measurement{}, err
	}

	t.timed = true
	sourceBefore, targetBefore := serverCPU(b.source.PID()), serverCPU(b.target.PID())
	c, err := step(ctx, t)
	if err != nil {
		return measurement{}, err
	}
	m := measurement{cost: c, sourceCPU: serverCPU(b.source.PID()) - sourceBefore, targetCPU: serverCPU(b.target.PID()) - targetBefore}

	if err := errors.Join(testbed.Compare(ctx, t.source, t.target), checkKeys(ctx, t), s.release(ctx, t)); err != nil {
		return measurement{}, err
	}
	return m, errors.Join(t.source.Drop(ctx), t.target.Drop(ctx), os.RemoveAll(t.dir))
}

func (b *bench) newTrial(ctx context.Context) (*trial, error) {
	version, err := b.source.MajorVersion(ctx)
	if err != nil {
		return nil, err
	}
	options := "TEMPLATE " + templateName
	if version >= 15 {
		options += " STRATEGY file_copy" // the default copies through WAL
	}
	var t trial
	if t.source, err = b.source.CreateDatabase(ctx, databaseName, options); err != nil {
		return nil, err
	}
	if t.target, err = b.target.CreateDatabase(ctx, databaseName, ""); err != nil {
		return nil, err
	}
	t.dir, err = testbed.TempDir("trial")
	return &t, err
}

// buildBacklog loads the target and then changes the source. Both are vacuumed, so that autovacuum
// does not clear up after these steps in the middle of some timed runs and not of others.
func buildBacklog(ctx context.Context, w workload, s side, t *trial) error {
	if _, err := s.load(ctx, t); err != nil {
		return fmt.Errorf("first load: %w", err)
	}
	if err := t.source.RunFile(ctx, w.changes); err != nil {
		return err
	}
	return errors.Join(t.source.Exec(ctx, "VACUUM (ANALYZE)"), t.target.Exec(ctx, "VACUUM (ANALYZE)"))
}

// checkKeys makes sure that a side has not saved time by leaving out a primary key.
func checkKeys(ctx context.Context, t *trial) error {
	const listKeys = `
		SELECT coalesce(array_agg(k.conrelid::regclass || ' ' || pg_get_constraintdef(k.oid)), '{}')
		FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
		WHERE k.contype = 'p' AND NOT c.relispartition`
	keys, err := testbed.Value[[]string](ctx, t.source, listKeys)
	if err != nil {
		return err
	}
	missing, err := testbed.Column[string](ctx, t.target, "SELECT unnest($1::text[]) EXCEPT SELECT unnest(("+listKeys+"))", keys)
	if err == nil && len(missing) > 0 {
		return fmt.Errorf("the target lacks keys: %s", strings.Join(missing, "; "))
	}
	return err
}
