package apply

import (
	"context"
	"maps"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// write carries out jobs, and acks what has been committed.
func (s *session) write(ctx context.Context, jobs <-chan job, consumer *bus.Consumer, from Checkpoint) error {
	if err := s.learnMethods(ctx, from.Tables); err != nil {
		return err
	}
	stored, written := from.Position, false
	for {
		var next job
		select {
		case next = <-jobs:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if !next.batch.empty() {
			started := time.Now()
			if err := s.writer.Write(ctx, next.batch); err != nil {
				return err
			}
			s.log.Debug("wrote a batch", "changes", next.batch.changes, "took", time.Since(started))
			written = true
		}
		done := next.commit
		if done == nil {
			continue
		}
		if written || done.Position > stored || len(done.Tables)+len(done.Log) > 0 {
			if err := s.writer.Commit(ctx, done.Checkpoint); err != nil {
				return err
			}
		}
		if written, stored = done.Lazy, done.Position; !done.Lazy {
			consumer.Ack(done.receipt)
		}
		s.logChanges(done.Log)
		if err := s.learnMethods(ctx, done.Tables); err != nil {
			return err
		}
		s.progress.committed(done)
	}
}

func (s *session) logChanges(entries []LogEntry) {
	for _, entry := range entries {
		if entry.Change == ignoredTruncate {
			s.log.Warn("ignored a truncate, so the target keeps rows that the source no longer has", "table", entry.Table.String())
		} else {
			s.log.Info("applied a schema change", "table", entry.Table.String(), "change", entry.String())
		}
	}
}

// learnMethods asks the writer how it will write those of the tables that are streaming.
func (s *session) learnMethods(ctx context.Context, states []*pb.TableState) error {
	var tables []*event.Table
	for _, state := range states {
		if state.Phase == streaming {
			tables = append(tables, state.Table)
		}
	}
	if len(tables) == 0 {
		return nil
	}
	methods, err := s.writer.Methods(ctx, tables)
	if err != nil {
		return err
	}
	replayed := make(map[uint32]bool)
	maps.Copy(replayed, s.replayed.Load())
	s.report.Update(func(report *pb.TargetReport) {
		for i, table := range tables {
			replayed[table.Id] = methods[i].Ordered
			if entry := findTable(report, table); entry != nil {
				entry.Ordered, entry.Reason = methods[i].Ordered, methods[i].Reason
			}
		}
	})
	s.replayed.Set(replayed)
	return nil
}
