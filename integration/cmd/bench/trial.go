package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// side is a way of replicating. Equal values are the same way, and share their runs.
type side interface {
	name() string
	// prepare creates the targets and, on a loaded stage, fills them. It leaves nothing replicating.
	prepare(ctx context.Context, t *trial) error
	// work does what is timed: the catch-up on a loaded stage, or else the first load.
	work(ctx context.Context, t *trial) (cost, error)
	// follow replicates until the trial is closed.
	follow(ctx context.Context, t *trial) error
	// check compares the targets with the source.
	check(ctx context.Context, t *trial) error
}

// layout is where a side's PostgreSQL targets are. The zero value is one target, close by.
type layout struct{ threeTargets, distant bool }

func (l layout) targetCount() int {
	if l.threeTargets {
		return 3
	}
	return 1
}

func (l layout) suffix() string {
	switch {
	case l.threeTargets:
		return ", three targets"
	case l.distant:
		return fmt.Sprintf(", %d ms away", 2*oneWayDelay/time.Millisecond)
	}
	return ""
}

// reach returns the URL of a database at the other end of the link between source and target.
func (l layout) reach(t *trial, db *testbed.Database) (string, error) {
	if !l.distant {
		return db.URL(), nil
	}
	address := fmt.Sprintf("127.0.0.1:%d", db.Cluster.Port)
	link, err := startDelay(address)
	if err != nil {
		return "", err
	}
	t.onClose(func(context.Context) error { return link.Close() })
	return strings.Replace(db.URL(), address, link.Addr().String(), 1), nil
}

// trial is one run of one side.
type trial struct {
	*stage
	side side
	// id names the trial's pipeline, and starts the names of its databases.
	id      string
	home    string // the working directory of its processes
	targets []*testbed.Database
	// warehouse is the target of the Snowflake side.
	warehouse *warehouse
	// running is the continuous `tailrace run`, if there is one.
	running  *testbed.Process
	cleanups []func(context.Context) error
}

// cost is what a side measures of itself. The zero value of a field means "does not apply".
type cost struct {
	elapsed time.Duration
	// standin is the Snowflake stand-in's time, which has been taken off elapsed.
	standin time.Duration
	cpu     time.Duration
	peakRSS int64 // bytes
}

type measurement struct {
	cost
	sourceCPU, targetCPU time.Duration
}

// newTrial prepares a run. The caller closes it, unless there is an error.
func (s *stage) newTrial(ctx context.Context, way side) (*trial, error) {
	s.trials++
	t := &trial{stage: s, side: way, id: fmt.Sprintf("run%d", s.trials)}
	t.home = filepath.Join(s.dir, t.id)
	if err := os.Mkdir(t.home, 0o700); err != nil {
		return nil, err
	}
	t.onClose(func(context.Context) error { return os.RemoveAll(t.home) })
	limited, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	if err := way.prepare(limited, t); err != nil {
		return nil, errors.Join(err, t.close(ctx))
	}
	return t, nil
}

func (t *trial) onClose(cleanup func(context.Context) error) {
	t.cleanups = append(t.cleanups, cleanup)
}

// close undoes all that the trial has set up. It may be called again.
func (t *trial) close(ctx context.Context) (err error) {
	for _, cleanup := range slices.Backward(t.cleanups) {
		err = errors.Join(err, cleanup(ctx))
	}
	t.cleanups = nil
	return err
}

func (t *trial) createTargets(ctx context.Context, count int, options string) error {
	for i := range count {
		target, err := t.targetCluster.CreateDatabase(ctx, fmt.Sprintf("%s_%d", t.id, i+1), options)
		if err != nil {
			return err
		}
		t.targets = append(t.targets, target)
		t.onClose(target.Drop)
	}
	return nil
}

// measure times a step, checks the targets and closes the trial.
func (t *trial) measure(ctx context.Context, step func(context.Context, *trial) (cost, error)) (m measurement, err error) {
	defer func() { err = errors.Join(err, t.close(ctx)) }()
	limited, cancel := context.WithTimeout(ctx, t.timeout)
	defer cancel()
	if err := errors.Join(t.source.Exec(limited, "CHECKPOINT"), t.targetCluster.Admin().Exec(limited, "CHECKPOINT")); err != nil {
		return m, err
	}
	sourceBefore, targetBefore := cpuSoFar(t.sourceCluster.PID()), cpuSoFar(t.targetCluster.PID())
	if m.cost, err = step(limited, t); err != nil {
		return m, err
	}
	m.sourceCPU = cpuSoFar(t.sourceCluster.PID()) - sourceBefore
	if len(t.targets) > 0 {
		m.targetCPU = cpuSoFar(t.targetCluster.PID()) - targetBefore
	}
	return m, t.side.check(limited, t)
}

func (t *trial) checkTargets(ctx context.Context) (err error) {
	for _, target := range t.targets {
		err = errors.Join(err, testbed.Compare(ctx, t.source, target), checkKeys(ctx, t.source, target))
	}
	return err
}

// checkKeys makes sure that a side has not saved time by leaving out a primary key.
func checkKeys(ctx context.Context, source, target *testbed.Database) error {
	const listKeys = `
		SELECT coalesce(array_agg(k.conrelid::regclass || ' ' || pg_get_constraintdef(k.oid)), '{}')
		FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
		WHERE k.contype = 'p' AND NOT c.relispartition`
	keys, err := testbed.Value[[]string](ctx, source, listKeys)
	if err != nil {
		return err
	}
	missing, err := testbed.Column[string](ctx, target, "SELECT unnest($1::text[]) EXCEPT SELECT unnest(("+listKeys+"))", keys)
	if err == nil && len(missing) > 0 {
		return fmt.Errorf("the target lacks keys: %s", strings.Join(missing, "; "))
	}
	return err
}
