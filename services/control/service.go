// Package control decides who may write and what may be forgotten. It alone chooses the position up to which the
// slot is confirmed: the lowest that every target on the roster has durably applied.
package control

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Service is the control service of one pipeline.
type Service struct {
	settings *config.Config
	bus      *bus.Bus
	log      *slog.Logger

	mu    sync.Mutex
	board *board
	// verdict is set, under mu, after every change to the board.
	verdict watch.Value[*verdict]
	// contested is set once another control service has objected to this one.
	contested watch.Value[bool]
}

func newBoard(settings *config.Config) *board {
	b := &board{instance: rand.Text(), slot: settings.Slot(), newDeployment: rand.Text(), targets: make(map[string]*heardTarget)}
	for _, target := range settings.Targets {
		b.names = append(b.names, target.Name)
	}
	return b
}

// New returns a service that does nothing until it is run. With once, capture reads only as far as CatchUp needs.
func New(b *bus.Bus, settings *config.Config, once bool, log *slog.Logger) *Service {
	s := &Service{settings: settings, bus: b, log: log, board: newBoard(settings)}
	s.board.once = once
	s.verdict.Set(s.board.decide(time.Now()))
	return s
}

// Run hears reports, announces plans and trims the stream until ctx ends.
func (s *Service) Run(ctx context.Context) error {
	// A bus that cannot hold the stream should fail before anything is created in the source.
	if _, err := s.bus.Stream(ctx); err != nil {
		return err
	}
	err := bus.Listen(ctx, s.bus, bus.SourceReports, func(r *pb.SourceReport) {
		s.update(false, func(b *board, now time.Time) { b.hearSource(r, now) })
	})
	if err != nil {
		return err
	}
	err = bus.Listen(ctx, s.bus, bus.TargetReports, func(r *pb.TargetReport) {
		// A target that is ready waits for an answer, even if the plan is the same.
		s.update(r.Phase == pb.TargetPhase_TARGET_PHASE_READY, func(b *board, now time.Time) { b.hearTarget(r, now) })
	})
	if err != nil {
		return err
	}
	_ = s.bus.Announce(bus.Plans, &pb.Plan{Greeting: true, ControlInstance: s.board.instance}) // Reports come within a second anyway.

	var trimming sync.WaitGroup
	defer trimming.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	trimming.Go(func() { _ = retry.Forever(ctx, s.log, s.trim, func(error, *pb.Failure) error { return nil }) })
	for retry.Sleep(ctx, bus.ReportInterval) == nil {
		if s.contested.Load() {
			return errSecondControl
		}
		s.update(true, func(*board, time.Time) {})
	}
	return nil
}

// update changes the board, and announces the plan if it has changed or repeat is set.
func (s *Service) update(repeat bool, change func(*board, time.Time)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, previous := time.Now(), s.verdict.Load()
	change(s.board, now)
	next := s.board.decide(now)
	s.verdict.Set(next)
	if repeat || !proto.Equal(previous.plan, next.plan) {
		_ = s.bus.Announce(bus.Plans, next.plan) // It is repeated within a second.
	}
}

// await blocks until done, which may read the board, returns true or an error.
func (s *Service) await(ctx context.Context, done func(*board, *verdict) (bool, error)) error {
	var failure error
	_, err := s.verdict.Await(ctx, func(*verdict) (finished bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		finished, failure = done(s.board, s.verdict.Load())
		return finished || failure != nil
	})
	if failure != nil {
		return failure
	}
	return err
}

// Status returns the pipeline's present status.
func (s *Service) Status() *pb.StatusResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.board.status(s.settings, s.verdict.Load(), time.Now())
}

// SourceAddress returns where the source is, with no secret.
func SourceAddress(settings *config.Config) string {
	location, _ := postgres.Locate(settings.Source.URL) // Loading the configuration has checked it.
	return fmt.Sprintf("%s/%s", net.JoinHostPort(location.Host, strconv.Itoa(int(location.Port))), location.Database)
}
