package apply

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// outdatedPatience is the OutdatedError of a table at which it is loaded again. After the first, following the
// catalog may be enough.
const outdatedPatience = 2

// firstPlanTimeout is how long a target that fails from the start waits to hear whether the pipeline exists.
const firstPlanTimeout = 3 * time.Second

// Target is a target and how to apply to it.
type Target struct {
	config.Target
	Settings *config.Config
	// Connect opens a new session.
	Connect func(context.Context) (Writer, error)
	// Ordered has changes written one by one instead of folded.
	Ordered bool
	// Freshness is how long changes may gather before they are committed.
	Freshness time.Duration
	// SpoolDir is a folder for temporary files.
	SpoolDir string
	// DropColumnSQL returns the statement with which a person would remove a column.
	DropColumnSQL func(table *event.Table, column string) string
	// AwaitsDecision holds the first session back until a decision has come.
	AwaitsDecision bool
	// ConfirmOverwrite, if set, asks whether a first load may go ahead despite an ErrForeignRows.
	ConfirmOverwrite func(ctx context.Context, refusal error) bool
}

type applier struct {
	Target
	Bus      *bus.Bus
	log      *slog.Logger
	instance string
	plan     watch.Value[*pb.Plan]
	report   *bus.Reporter[*pb.TargetReport]
	progress progress
	// claimed says that some session has got as far as writing.
	claimed   bool
	decisions decisions
	// overwriteAll is the answer to ConfirmOverwrite. It holds for the first load.
	overwriteAll atomic.Bool
	// streamsWhileLoading says that some table takes changes while it is loaded. If the target refuses those,
	// superseding is set, and the load replaces them.
	streamsWhileLoading, superseding bool
	// outdated counts each table's OutdatedErrors since the target last got any further than outdatedAt.
	outdated   map[uint32]int
	outdatedAt uint64
	// refreshed holds the tables in replace mode whose load this process has committed.
	refreshed map[uint32]bool
}

// Run keeps a target up to date until ctx ends. It outlasts every failure, reporting it to control, but for one:
// it returns the error of a target that does not work when the pipeline is first set up.
func Run(ctx context.Context, b *bus.Bus, target Target, log *slog.Logger) error {
	a := &applier{Target: target, Bus: b, log: log.With("target", target.Name), instance: rand.Text(), refreshed: make(map[uint32]bool), outdated: make(map[uint32]int)}
	a.report = bus.NewReporter(b, bus.TargetReports,
		&pb.TargetReport{Name: target.Name, Instance: a.instance, Phase: pb.TargetPhase_TARGET_PHASE_CONNECTING})
	a.progress.report, a.report.Abridge = a.report, abridge

	// Reports outlive the session, so that the last one tells of all that was committed.
	reporting, stopReporting := context.WithCancel(context.WithoutCancel(ctx))
	var reporter sync.WaitGroup
	defer reporter.Wait()
	defer stopReporting()
	reporter.Go(func() { a.report.Run(reporting, func(report *pb.TargetReport) { report.Leaving = true }) })

	err := bus.Listen(reporting, b, bus.Plans, func(plan *pb.Plan) {
		if a.plan.Set(plan); plan.Greeting {
			a.report.Repeat()
		}
	})
	if err != nil {
		return err
	}
	a.report.Repeat()
	reporter.Go(func() { _ = bus.Serve(reporting, b, bus.Decisions(a.instance), a.serveDecision) })
	if a.AwaitsDecision {
		_ = a.decisions.interrupt(ctx)
	}
	return retry.Forever(ctx, a.log, a.serve, func(err error, failure *pb.Failure) error {
		if !a.claimed && !failure.Transient && !a.pipelineExists(ctx) {
			return err
		}
		a.report.Tell(func(report *pb.TargetReport) {
			report.Phase, report.Failure = pb.TargetPhase_TARGET_PHASE_STOPPED, failure
		})
		return nil
	})
}

// serve runs sessions for as long as they end only because the grant has changed.
func (a *applier) serve(ctx context.Context) error {
	for {
		mayWrite := func(plan *pb.Plan) bool {
			grant := a.grantIn(plan)
			return grant == nil || grant.Instance == a.instance
		}
		if !mayWrite(a.plan.Load()) {
			a.log.Info("standing by: another process applies to this target")
			a.report.Tell(func(report *pb.TargetReport) {
				describe(report, State{})
				report.StateKnown = false
			})
		}
		a.setPhase(pb.TargetPhase_TARGET_PHASE_CONNECTING)
		if _, err := a.plan.Await(ctx, mayWrite); err != nil {
			return err
		}
		waiting := a.decisions.waiting.Load()
		writer, err := a.Connect(ctx)
		if err == nil {
			err = (&session{applier: a, writer: writer}).run(ctx)
			writer.Close()
		}
		if errors.Is(err, errRegranted) {
			continue
		}
		if refusal, ok := errors.AsType[*OutdatedError](err); ok {
			a.report.Update(func(report *pb.TargetReport) {
				if report.AppliedLsn != a.outdatedAt {
					clear(a.outdated)
					a.outdatedAt = report.AppliedLsn
				}
			})
			if a.outdated[refusal.TableID]++; a.outdated[refusal.TableID] <= outdatedPatience {
				err = fault.Transient(err)
			}
		}
		if a.streamsWhileLoading && !fault.IsTransient(err) {
			err, a.superseding = fault.Transient(err), true
		}
		a.streamsWhileLoading = false
		if err = named(a.Name, err); !fault.IsTransient(err) {
			a.decisions.answer(waiting, err)
		}
		return err
	}
}

func named(target string, err error) error {
	if fault.IsTransient(err) || strings.Contains(err.Error(), fmt.Sprintf("target %q", target)) {
		return err
	}
	return fmt.Errorf("target %q: %w", target, err)
}

func (a *applier) pipelineExists(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, firstPlanTimeout)
	defer cancel()
	plan, _ := a.plan.Await(ctx, (*pb.Plan).GetSourceKnown)
	return plan.GetSlotExists()
}

func (a *applier) grantIn(plan *pb.Plan) *pb.Grant {
	if i := slices.IndexFunc(plan.GetGrants(), func(grant *pb.Grant) bool { return grant.Target == a.Name }); i >= 0 {
		return plan.Grants[i]
	}
	return nil
}

func (a *applier) setPhase(phase pb.TargetPhase) {
	a.report.Tell(func(report *pb.TargetReport) { report.Phase = phase })
}

// Inspect reads a target's stored state into a report, for when no applier is running.
func Inspect(ctx context.Context, target Target) *pb.TargetReport {
	report := &pb.TargetReport{Name: target.Name}
	writer, err := target.Connect(ctx)
	if err == nil {
		defer writer.Close()
		var state State
		if state, err = writer.State(ctx); err == nil {
			describe(report, state)
		}
	}
	if err != nil {
		report.Phase, report.Failure = pb.TargetPhase_TARGET_PHASE_STOPPED, &pb.Failure{Message: fault.Text(err)}
	}
	return report
}
