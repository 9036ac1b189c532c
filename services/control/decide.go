package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// applierPatience is how long a decision waits for a target's applier to turn up.
const applierPatience = 10 * time.Second

// Decide has a target, or all of them, store a person's decision. It returns the tables that this concerned.
func (s *Service) Decide(ctx context.Context, decision *pb.Decision, target string) ([]string, error) {
	names := s.board.names
	decision.Id = rand.Text()
	if target != "" {
		if !slices.Contains(names, target) {
			return nil, fault.New("the pipeline has no target %q", target).WithFix("use one of %s", strings.Join(names, ", "))
		}
		names = []string{target}
	}
	var tables []string
	var failures []error
	for _, name := range names {
		decided, err := s.decideAt(ctx, decision, name)
		tables, failures = append(tables, decided...), append(failures, err)
	}
	if err := errors.Join(failures...); err != nil {
		return nil, err
	}
	if len(tables) == 0 {
		return nil, fault.New("no replicated table matches %s", strings.Join(decision.Tables, ", ")).WithFix("see tailrace status for their names")
	}
	slices.Sort(tables)
	return slices.Compact(tables), nil
}

func (s *Service) decideAt(ctx context.Context, decision *pb.Decision, name string) (tables []string, err error) {
	var instance string
	patient, cancel := context.WithTimeout(ctx, applierPatience)
	defer cancel()
	err = s.await(patient, func(b *board, _ *verdict) (bool, error) {
		instance = b.targetReport(name).GetInstance()
		return instance != "" && b.targets[name].alive(time.Now()), nil
	})
	if err != nil {
		return nil, fmt.Errorf("no applier is running for target %q: %w", name, err)
	}
	for packet, err := range s.bus.Ask(ctx, bus.Decisions(instance), decision) {
		if err != nil {
			return nil, err
		}
		tables = append(tables, packet.GetDecidedTable())
	}
	// Until the board shows the decision, a wait would take the state from before it for the outcome.
	return tables, s.await(ctx, func(b *board, _ *verdict) (bool, error) {
		r := b.targetReport(name)
		return r.Instance != instance || slices.Contains(r.Decisions, decision.Id), nil
	})
}
