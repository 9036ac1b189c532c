package control

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// barrier gets a position past all that the source has committed, and has the pipeline flush up to it.
func (s *Service) barrier(ctx context.Context, freeWAL bool) (event.LSN, error) {
	for {
		var position event.LSN
		var failure error
		for packet, err := range s.bus.Ask(ctx, bus.BarrierRequests, &pb.BarrierRequest{FreeWal: freeWAL}) {
			position, failure = event.LSN(packet.GetBarrier()), err
		}
		if failure == nil {
			s.update(false, func(b *board, _ time.Time) { b.flush = max(b.flush, position) })
		}
		if !fault.IsTransient(failure) {
			return position, failure
		}
		if err := retry.Sleep(ctx, bus.ReportInterval/4); err != nil {
			return 0, err
		}
	}
}

// holds reports whether a target has durably applied a position to all of its tables.
func (b *board) holds(name string, position event.LSN, v *verdict) bool {
	r := b.targetReport(name)
	loading := func(table *pb.TableReport) bool { return table.Phase == pb.TablePhase_TABLE_PHASE_LOADING }
	return v.members[name] != "" && r.AckedLsn >= max(uint64(position), r.AwaitedLsn) && !slices.ContainsFunc(r.Tables, loading)
}

// stale says which tables a target has but no longer gets changes for, although it should.
func (b *board) stale() error {
	var names []string
	for _, name := range b.names {
		for _, table := range b.targetReport(name).GetTables() {
			if table.Stale && !slices.Contains(names, table.Schema+"."+table.Name) {
				names = append(names, table.Schema+"."+table.Name)
			}
		}
	}
	if len(names) == 0 {
		return nil
	}
	return fmt.Errorf("the copies of %s are no longer kept up to date:\n%s", strings.Join(names, ", "), strings.Join(b.sourceReport().GetLeftOut(), "\n"))
}

// failure returns why a target needs a person, if it does.
func (b *board) failure(name string, v *verdict) error {
	if refusal := v.refusals[name]; refusal != nil {
		return fmt.Errorf("target %q: %w", name, refusal)
	}
	failure := b.targetReport(name).GetFailure()
	switch {
	case !stopped(failure):
		return nil
	case strings.Contains(failure.Message, fmt.Sprintf("target %q", name)):
		return errors.New(failure.Message)
	default:
		return fmt.Errorf("target %q: %s", name, failure.Message)
	}
}

// Wait returns once every target holds a position. Zero stands for all that the source has committed by now.
func (s *Service) Wait(ctx context.Context, position event.LSN) (event.LSN, error) {
	barrier, err := s.barrier(ctx, false)
	// A position in the future is flushed when the source gets there.
	for err == nil && barrier < position {
		err = s.await(ctx, func(b *board, _ *verdict) (bool, error) {
			return b.sourceReport().GetHeadLsn() >= uint64(position), nil
		})
		if err == nil {
			barrier, err = s.barrier(ctx, false)
		}
	}
	if err != nil {
		return 0, err
	}
	if position == 0 {
		position = barrier
	}
	return position, s.await(ctx, func(b *board, v *verdict) (bool, error) {
		if slices.ContainsFunc(b.names, func(name string) bool { return !b.holds(name, position, v) }) {
			return false, v.broken
		}
		return true, b.stale()
	})
}

// Outcome is what CatchUp achieved. Where targets differ, the counts are those of the one that needed most.
type Outcome struct {
	// Position is zero if no target got there.
	Position            event.LSN
	LoadedRows, Changes uint64
}

// CatchUp brings every target that works up to the source's present position, and has the slot confirmed as far as
// the roster allows. The outcome counts even if there is an error.
func (s *Service) CatchUp(ctx context.Context) (outcome Outcome, err error) {
	if _, err := s.barrier(ctx, true); err != nil {
		return outcome, err
	}
	var failures []error
	err = s.await(ctx, func(b *board, v *verdict) (bool, error) {
		outcome, failures = Outcome{}, nil
		pending := 0
		for _, name := range b.names {
			r := b.targetReport(name)
			outcome.LoadedRows, outcome.Changes = max(outcome.LoadedRows, r.GetLoadedRows()), max(outcome.Changes, r.GetChanges())
			if b.holds(name, b.flush, v) {
				if outcome.Position == 0 || event.LSN(r.AckedLsn) < outcome.Position {
					outcome.Position = event.LSN(r.AckedLsn)
				}
			} else if failure := b.failure(name, v); failure != nil {
				failures = append(failures, failure)
			} else if !r.GetStateKnown() || v.plan.Deployment != "" || r.Membership != nil {
				// Any other target is new, and waits for one that proves the slot ours.
				pending++
			}
		}
		done := pending == 0 && (len(failures) > 0 || v.plan.Deployment != "")
		failures = append(failures, b.stale())
		return done, b.fatal(v)
	})
	if err != nil {
		return outcome, err
	}

	if outcome.Position == 0 {
		// With no target reading, capture may never get past a full bus to where it would finish.
		return outcome, errors.Join(failures...)
	}

	s.update(false, func(b *board, _ time.Time) { b.finishing = true })
	err = s.await(ctx, func(b *board, v *verdict) (bool, error) {
		source := b.sourceReport()
		return v.plan.ReleaseLsn == 0 || source.Finished, b.fatal(v)
	})
	return outcome, errors.Join(append(failures, err)...)
}

func (b *board) fatal(v *verdict) error {
	if failure := b.sourceReport().GetFailure(); v.broken == nil && stopped(failure) {
		return errors.New(failure.Message)
	}
	return v.broken
}

// AwaitHopeless returns an error when there is no point in running on: continuity is broken, or none of the targets
// has worked since the start. It returns nil when ctx ends.
func (s *Service) AwaitHopeless(ctx context.Context) error {
	worked := false
	err := s.await(ctx, func(b *board, v *verdict) (bool, error) {
		var failures []error
		for _, name := range b.names {
			worked = worked || b.targetReport(name).GetAckedLsn() != 0
			if failure := b.failure(name, v); failure != nil {
				failures = append(failures, failure)
			}
		}
		if v.broken == nil && !worked && len(failures) == len(b.names) {
			return false, errors.Join(failures...)
		}
		return false, v.broken
	})
	if ctx.Err() != nil {
		return nil //nolint:nilerr // The end of the context is the normal way out.
	}
	return err
}
