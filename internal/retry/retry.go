// Package retry keeps a long-running task going.
package retry

import (
	"context"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	firstDelay = 50 * time.Millisecond
	maxDelay   = 5 * time.Second
	// healthyAfter is how long a task must run for its failure to count as a first one.
	healthyAfter = 30 * time.Second
	// patience is how many failures in a row may pass as transient.
	patience = 8
)

// Forever runs task again after each failure, with backoff, until ctx ends or task returns nil.
// It tells failed of each failure, and gives up if that returns an error. It logs each new kind of failure once.
func Forever(ctx context.Context, log *slog.Logger, task func(context.Context) error, failed func(error, *pb.Failure) error) error {
	delays := backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.MaxInterval, delays.Multiplier = firstDelay, maxDelay, 2
	var inARow int
	var logged *pb.Failure
	for {
		started := time.Now()
		err := task(ctx)
		if err == nil || ctx.Err() != nil {
			return nil //nolint:nilerr // Whatever fails during a shutdown is of no interest.
		}
		if time.Since(started) > healthyAfter {
			delays.Reset()
			inARow, logged = 0, nil
		}
		inARow++
		failure := &pb.Failure{Message: fault.Text(err), Transient: fault.IsTransient(err) && inARow <= patience}
		if fatal := failed(err, failure); fatal != nil {
			return fatal
		}
		switch {
		case failure.Message == logged.GetMessage() && failure.Transient == logged.GetTransient():
		case failure.Transient:
			log.Warn("starting again after: " + failure.Message)
		default:
			log.Error("stopped, and trying again every few seconds: " + failure.Message)
		}
		logged = failure
		_ = Sleep(ctx, delays.NextBackOff())
	}
}

// Sleep waits for the duration, or returns why ctx ended sooner.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
