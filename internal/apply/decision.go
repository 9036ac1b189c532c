package apply

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	"github.com/tailrace/tailrace/internal/watch"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// decision is a person's decision on its way to the target. A session stores it before it does anything else.
type decision struct {
	*pb.Decision
	selections []config.Selection
	// tables and err are set before done is closed.
	tables []string
	err    error
	done   chan struct{}
}

func (d *decision) matches(name event.Name) bool {
	return len(d.selections) == 0 ||
		slices.ContainsFunc(d.selections, func(s config.Selection) bool { return s.Includes(name.Schema, name.Table) })
}

// decisions is the queue of those that are not stored yet.
type decisions struct {
	mu      sync.Mutex
	waiting watch.Value[[]*decision]
	// overwrites are the resyncs that may replace rows which the pipeline did not write.
	overwrites []*decision
}

func (a *applier) serveDecision(ctx context.Context, request *pb.Decision, sender *bus.Sender) error {
	d := &decision{Decision: request, done: make(chan struct{})}
	for _, text := range request.Tables {
		selection, err := config.ParseTableName(text)
		if err != nil {
			return err
		}
		d.selections = append(d.selections, selection)
	}
	a.decisions.mu.Lock()
	a.decisions.waiting.Set(append(slices.Clone(a.decisions.waiting.Load()), d))
	if d.Kind == pb.Decision_KIND_RESYNC && d.Overwrite {
		a.decisions.overwrites = append(a.decisions.overwrites, d)
	}
	a.decisions.mu.Unlock()

	select {
	case <-d.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	for i := 0; i < len(d.tables) && d.err == nil; i++ {
		d.err = sender.Send(ctx, &pb.Packet{Body: &pb.Packet_DecidedTable{DecidedTable: d.tables[i]}})
	}
	return d.err
}

// answer ends the wait for some decisions.
func (q *decisions) answer(answered []*decision, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiting := slices.Clone(q.waiting.Load())
	for _, d := range answered {
		if i := slices.Index(waiting, d); i >= 0 {
			d.err, waiting = err, slices.Delete(waiting, i, i+1)
			close(d.done)
		}
	}
	q.waiting.Set(waiting)
}

// interrupt ends a session when a decision is waiting, so that the next one stores it.
func (q *decisions) interrupt(ctx context.Context) error {
	if _, err := q.waiting.Await(ctx, func(waiting []*decision) bool { return len(waiting) > 0 }); err != nil {
		return err
	}
	return errRegranted
}

// storeDecisions applies the waiting decisions to the tables and answers them. Without a position there is nothing
// to store.
func (s *session) storeDecisions(ctx context.Context, c *catalog, tables *tableSet, at Checkpoint) error {
	waiting := s.decisions.waiting.Load()
	if len(waiting) == 0 {
		return nil
	}
	for _, d := range waiting {
		d.tables = tables.decide(c, d.Kind, d.matches)
	}
	checkpoint := Checkpoint{Position: at.Position, CommitTime: at.CommitTime}
	if tables.fill(&checkpoint); len(checkpoint.Tables) > 0 {
		if err := s.writer.Commit(ctx, checkpoint); err != nil {
			return err
		}
		tables.stored()
	}
	s.report.Tell(func(report *pb.TargetReport) {
		const remembered = 16
		report.Failure, report.Decisions = nil, report.Decisions[max(0, len(report.Decisions)-remembered):]
		for _, d := range waiting {
			report.Decisions = append(report.Decisions, d.Id)
		}
		showTables(report, tables)
	})
	s.decisions.answer(waiting, nil)
	return nil
}

func (a *applier) mayOverwrite(name event.Name) bool {
	a.decisions.mu.Lock()
	defer a.decisions.mu.Unlock()
	return a.overwriteAll.Load() || slices.ContainsFunc(a.decisions.overwrites, func(d *decision) bool { return d.matches(name) })
}

// checkFirstLoad checks a target that has no position yet, asking before it lets a load replace somebody's rows.
func (s *session) checkFirstLoad(ctx context.Context, loads []TableLoad) error {
	for i, load := range loads {
		loads[i].Overwrite = s.mayOverwrite(schema.SourceName(load.Table))
		load.Table.Policy.Sparse = !s.Settings.Source.InitialLoad
	}
	err := s.writer.Check(ctx, loads)
	if errors.Is(err, ErrForeignRows) && !s.overwriteAll.Load() && s.ConfirmOverwrite != nil && s.ConfirmOverwrite(ctx, err) {
		s.overwriteAll.Store(true)
		return s.checkFirstLoad(ctx, loads)
	}
	return err
}
