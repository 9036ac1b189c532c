package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// run prints each result as it is ready. What fails is reported, and the rest goes on.
func (p *plan) run(ctx context.Context) (err error) {
	if p.wants(tailrace{}) {
		if p.binary, err = findBinary(p.binary); err != nil {
			return err
		}
	}
	b, err := startBench(ctx, p.options)
	if err != nil {
		return err
	}
	version, err := testbed.Value[string](ctx, b.sourceCluster.Admin(), "SHOW server_version")
	if err != nil {
		return err
	}
	fmt.Printf("PostgreSQL %s; %s; medians of %d runs\n", version, hardware(), p.runs)

	r := &report{out: os.Stdout}
	var failed []string
	attempt := func(what string, measure func() error) {
		if ctx.Err() != nil {
			return
		}
		progress("%s: preparing", what)
		if err := measure(); err != nil && ctx.Err() == nil {
			progress("%s FAILED: %v", what, err)
			failed = append(failed, what)
		}
	}
	normal := map[string]series{}
	for _, h := range p.heats {
		attempt(h.workload.name, func() error {
			results, err := b.race(ctx, h.workload, h.sides, p.runs)
			for _, c := range h.contests {
				r.speed(h.workload.name, c, results)
			}
			normal[h.workload.name] = results[tailrace{}]
			return err
		})
	}
	if p.has("latency") {
		sides := slices.DeleteFunc([]side{builtin{}, tailrace{}}, func(way side) bool { return !p.wants(way) })
		attempt("latency", func() error { return b.latency(ctx, sides, r) })
	}
	if p.has("idle") && p.wants(tailrace{}) {
		attempt("idle", func() error { return b.idle(ctx, r) })
	}
	for _, h := range p.heats {
		if w := h.workload; slices.Contains(p.scaled, w.name) && normal[w.name] != nil {
			w.scale = p.scale
			attempt(fmt.Sprintf("%s at %d times the size", w.name, w.scale), func() error {
				results, err := b.race(ctx, w, []side{tailrace{}}, p.scaleRuns)
				if err == nil {
					r.growth(w, normal[w.name], results[tailrace{}])
				}
				return err
			})
		}
	}
	if failed != nil {
		return fmt.Errorf("failed, as shown above: %q", failed)
	}
	return ctx.Err()
}

func findBinary(path string) (string, error) {
	if path == "" {
		return testbed.TailraceBinary()
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return exec.LookPath(path)
}

var launched = time.Now()

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "[%4.0f s] %s\n", time.Since(launched).Seconds(), fmt.Sprintf(format, args...))
}

// race prepares every run of every side, builds the backlog once, and then has the sides take turns.
// A side that fails in any run has a nil series.
func (b *bench) race(ctx context.Context, w workload, sides []side, runs int) (map[side]series, error) {
	results := map[side]series{}
	var failures []error
	failed := func(way side) bool {
		result, ran := results[way]
		return ran && result == nil
	}
	fail := func(way side, err error) {
		results[way], failures = nil, append(failures, fmt.Errorf("%s: %w", way.name(), err))
	}
	err := b.onStage(ctx, w, w.changes != "", func(s *stage) (err error) {
		var trials []*trial
		defer func() {
			for _, t := range trials {
				err = errors.Join(err, t.close(ctx))
			}
		}()
		for _, way := range slices.Repeat(sides, runs) {
			if failed(way) {
				continue
			}
			if t, err := s.newTrial(ctx, way); err != nil {
				fail(way, err)
			} else {
				trials = append(trials, t)
			}
		}
		if s.loaded {
			if err := s.buildBacklog(ctx); err != nil {
				return err
			}
		}
		for _, t := range trials {
			if failed(t.side) {
				continue
			}
			if m, err := t.measure(ctx, t.side.work); err != nil {
				fail(t.side, err)
			} else {
				results[t.side] = append(results[t.side], m)
				progress("%s: %s: %.2f s, target checked", w.name, t.side.name(), m.elapsed.Seconds())
			}
		}
		return nil
	})
	return results, errors.Join(append(failures, err)...)
}

func (b *bench) onLiveStage(ctx context.Context, use func(*stage) error) error {
	w, err := findWorkload("live")
	if err != nil {
		return err
	}
	return b.onStage(ctx, w, true, use)
}

func (b *bench) latency(ctx context.Context, sides []side, r *report) error {
	results := map[side][]latencies{}
	for _, way := range slices.Repeat(sides, b.runs) {
		err := b.onLiveStage(ctx, func(s *stage) error {
			l, err := s.measureLatency(ctx, way)
			results[way] = append(results[way], l)
			return err
		})
		if err != nil {
			return fmt.Errorf("%s: %w", way.name(), err)
		}
	}
	for _, way := range sides {
		r.latency(way, results[way])
	}
	return nil
}

const (
	emptyRuns              = 5
	idleSettle, idleWindow = 2 * time.Second, 10 * time.Second
)

// idle measures `run --once` with nothing to do, and then `run` on a source that nobody writes to.
func (b *bench) idle(ctx context.Context, r *report) error {
	return b.onLiveStage(ctx, func(s *stage) error {
		t, err := s.newTrial(ctx, tailrace{})
		if err != nil {
			return err
		}
		_, err = t.measure(ctx, func(ctx context.Context, t *trial) (cost, error) {
			var empty series
			for range max(emptyRuns, b.runs) {
				c, err := t.runOnce(ctx)
				if err != nil {
					return cost{}, err
				}
				empty = append(empty, measurement{cost: c})
			}
			r.emptyRun(empty)

			if err := t.side.follow(ctx, t); err != nil {
				return cost{}, err
			}
			time.Sleep(idleSettle)
			own, source := cpuSoFar(t.running.PID()), cpuSoFar(b.sourceCluster.PID())
			if source == 0 {
				return cost{}, errors.New("measuring idle CPU needs /proc, as on Linux")
			}
			time.Sleep(idleWindow)
			own, source = cpuSoFar(t.running.PID())-own, cpuSoFar(b.sourceCluster.PID())-source
			// A process that has died or stalled is idle too.
			if err := t.wait(ctx, t.running); err != nil {
				return cost{}, err
			}
			r.idle(own, source)
			return cost{}, nil
		})
		return err
	})
}
