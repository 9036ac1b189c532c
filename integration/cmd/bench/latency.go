package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
)

const (
	latencyRate    = 2000 // transactions a second
	latencyWarmUp  = latencyRate
	latencyTotal   = latencyWarmUp + 5*latencyRate
	latencyWriters = 8
	pollInterval   = 500 * time.Microsecond

	transfer = `WITH credit AS (UPDATE accounts SET balance = balance + 1 WHERE id = $2) INSERT INTO ledger VALUES ($1, $2, 1, now())`
)

// latencies is one run's result. All but rate are in milliseconds.
type latencies struct {
	p50, p99, worst float64
	// resolution is the mean time between two looks at the target.
	resolution float64
	rate       float64
	sourceCPU  float64 // seconds
}

// measureLatency times each transaction from the source's acknowledgement of its commit to the end of
// the first query that sees it in the target.
func (s *stage) measureLatency(ctx context.Context, way side) (latencies, error) {
	t, err := s.newTrial(ctx, way)
	if err != nil {
		return latencies{}, err
	}
	committed, seen := make([]time.Time, latencyTotal), make([]time.Time, latencyTotal)
	var resolution time.Duration
	m, err := t.measure(ctx, func(ctx context.Context, t *trial) (cost, error) {
		if err := way.follow(ctx, t); err != nil {
			return cost{}, err
		}
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() error { return t.writeSteadily(ctx, committed) })
		group.Go(func() (err error) { resolution, err = t.watch(ctx, seen); return err })
		return cost{}, group.Wait()
	})
	if err != nil {
		return latencies{}, err
	}
	l := summarize(committed[latencyWarmUp:], seen[latencyWarmUp:])
	l.resolution, l.sourceCPU = milliseconds(resolution), m.sourceCPU.Seconds()
	return l, nil
}

func summarize(committed, seen []time.Time) latencies {
	delays := make([]float64, len(committed))
	for i := range delays {
		// A change can be seen before its writer has read the acknowledgement.
		delays[i] = milliseconds(max(0, seen[i].Sub(committed[i])))
	}
	slices.Sort(delays)
	percentile := func(p float64) float64 { return delays[int(math.Ceil(p*float64(len(delays))/100))-1] }
	span := slices.MaxFunc(committed, time.Time.Compare).Sub(slices.MinFunc(committed, time.Time.Compare))
	return latencies{p50: percentile(50), p99: percentile(99), worst: percentile(100), rate: float64(len(delays)-1) / span.Seconds()}
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// writeSteadily commits durable transactions on a fixed schedule, and notes when each was acknowledged.
func (t *trial) writeSteadily(ctx context.Context, committed []time.Time) error {
	due := make(chan int, len(committed))
	group, ctx := errgroup.WithContext(ctx)
	for range latencyWriters {
		group.Go(func() error {
			conn, err := t.source.Connect(ctx)
			if err != nil {
				return err
			}
			defer conn.Close(ctx)
			for id := range due {
				if _, err := conn.Exec(ctx, transfer, id, id*7919%10000); err != nil {
					return err
				}
				committed[id] = time.Now()
			}
			return nil
		})
	}
	started := time.Now()
	for id := 0; id < len(committed) && ctx.Err() == nil; id++ {
		sleepUntil(started.Add(time.Duration(id) * time.Second / latencyRate))
		due <- id
	}
	close(due)
	return group.Wait()
}

// watch polls the target until it has seen every transaction, and returns the mean time between polls.
// Each poll reads the key's index from the first row that is still missing.
func (t *trial) watch(ctx context.Context, seen []time.Time) (time.Duration, error) {
	conn, err := t.targets[0].Connect(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, "SET enable_seqscan = off; SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan"); err != nil {
		return 0, err
	}
	started, polls := time.Now(), 0
	for missing := 0; missing < len(seen); polls++ {
		next := time.Now().Add(pollInterval)
		rows, _ := conn.Query(ctx, "SELECT id FROM ledger WHERE id >= $1", missing)
		ids, err := pgx.CollectRows(rows, pgx.RowTo[int])
		if err != nil {
			return 0, fmt.Errorf("waiting for transaction %d: %w", missing, err)
		}
		now := time.Now()
		for _, id := range ids {
			if seen[id].IsZero() {
				seen[id] = now
			}
		}
		for missing < len(seen) && !seen[missing].IsZero() {
			missing++
		}
		sleepUntil(next)
	}
	return time.Since(started) / time.Duration(polls), nil
}
