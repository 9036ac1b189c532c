// Package capture is all that touches the source: slot, publication, catalog, loads and decoding.
//
// It decides nothing about what may be forgotten. It confirms to the slot only what control's plan releases.
package capture

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Confirm is told what is about to be created in the source, and prevents that by returning an error.
type Confirm func(ctx context.Context, description string) error

type service struct {
	settings *config.Config
	bus      *bus.Bus
	log      *slog.Logger
	confirm  Confirm
	instance string
	plan     watch.Value[*pb.Plan]
	report   *bus.Reporter[*pb.SourceReport]
	// working says that the set-up has proved sound, so that later failures are worth outlasting.
	working atomic.Bool
	// restored is set once the source has been seen behind the targets.
	restored atomic.Pointer[restoration]
}

// Run captures until ctx ends. It returns an error only if the source does not work from the start.
func Run(ctx context.Context, b *bus.Bus, settings *config.Config, confirm Confirm, log *slog.Logger) error {
	s := &service{settings: settings, bus: b, log: log, confirm: confirm, instance: rand.Text()}
	s.report = bus.NewReporter(b, bus.SourceReports, &pb.SourceReport{Instance: s.instance})

	reporting, stopReporting := context.WithCancel(context.WithoutCancel(ctx))
	var reporter sync.WaitGroup
	defer reporter.Wait()
	defer stopReporting()
	reporter.Go(func() { s.report.Run(reporting, func(report *pb.SourceReport) { report.Leaving = true }) })

	err := bus.Listen(reporting, b, bus.Plans, func(plan *pb.Plan) {
		if s.plan.Set(plan); plan.Greeting {
			s.report.Repeat()
		}
	})
	if err != nil {
		return err
	}
	return retry.Forever(ctx, log, func(ctx context.Context) error {
		for {
			if err := s.serve(ctx); !errors.Is(err, errReassigned) {
				return err
			}
		}
	}, s.failed)
}

func (s *service) failed(err error, failure *pb.Failure) error {
	if !failure.Transient && !s.working.Load() {
		return err
	}
	s.report.Tell(func(report *pb.SourceReport) { report.Failure = failure })
	return nil
}

// Inspect reads the state of the source into a report, for when no capture is running.
func Inspect(ctx context.Context, settings *config.Config) *pb.SourceReport {
	report := new(pb.SourceReport)
	src, err := connectSource(ctx, settings)
	if err == nil {
		defer src.close()
		var found survey
		if found, err = takeSurvey(ctx, src); err == nil {
			found.describe(report, settings)
		}
	}
	if err != nil {
		report.Failure = &pb.Failure{Message: fault.Text(err)}
	}
	return report
}

// Tables reads the descriptions of the tables that a first run would replicate, changing nothing.
func Tables(ctx context.Context, settings *config.Config) ([]*event.Table, error) {
	src, err := connectSource(ctx, settings)
	if err != nil {
		return nil, err
	}
	defer src.close()
	c, err := src.readCatalog(ctx)
	if err != nil {
		return nil, err
	}
	tables := make([]*event.Table, len(c.tables))
	for i, table := range c.tables {
		tables[i] = table.Table
	}
	return tables, summarize(slices.Concat(c.misconfigured, c.refused))
}
