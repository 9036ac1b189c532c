package apply

import (
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// loadReportInterval is quick enough for a progress bar.
const loadReportInterval = 150 * time.Millisecond

// progress keeps the tables and counts in a target's report up to date.
type progress struct {
	report *bus.Reporter[*pb.TargetReport]
	// toldAt is used only while the report is being updated.
	toldAt time.Time
}

// tableIn returns a table's entry in the report's sorted list, adding it if need be.
func tableIn(report *pb.TargetReport, table *event.Table) *pb.TableReport {
	i, found := slices.BinarySearchFunc(report.Tables, event.NameOf(table), func(entry *pb.TableReport, name event.Name) int {
		return event.Name{Schema: entry.Schema, Table: entry.Name}.Compare(name)
	})
	if !found {
		report.Tables = slices.Insert(report.Tables, i, &pb.TableReport{Schema: table.Schema, Name: table.Name})
	}
	return report.Tables[i]
}

// describe copies a target's stored state into its report.
func describe(report *pb.TargetReport, state State) {
	report.StateKnown, report.Server, report.Membership = true, state.Server, state.Membership
	report.AppliedLsn, report.CommitTime, report.AwaitedLsn = uint64(state.Position), state.CommitTime, 0
	// A target that was wiped or restored no longer has what it acked.
	report.AckedLsn = min(report.AckedLsn, report.AppliedLsn)
	report.Tables = nil
	for _, table := range state.Tables {
		tableIn(report, table.Table).Phase = table.Phase
	}
}

// showWanted shows which tables need a load. One stops needing it only by a commit, or by leaving the source.
func showWanted(report *pb.TargetReport, tables *tableSet) {
	report.Tables = slices.DeleteFunc(report.Tables, func(entry *pb.TableReport) bool {
		name := event.Name{Schema: entry.Schema, Table: entry.Name}
		return tables.stored[name] == nil && tables.wanted[name] == nil
	})
	for _, table := range tables.wanted {
		tableIn(report, table).Phase = loading
	}
}

func (p *progress) loadBegan(tables []*event.Table) {
	p.report.Tell(func(report *pb.TargetReport) {
		report.Failure = nil
		for _, table := range tables {
			entry := tableIn(report, table)
			entry.Phase, entry.LoadedRows, entry.EstimatedRows = loading, 0, table.EstimatedRows
		}
	})
}

func (p *progress) loadAdvanced(table *event.Table, rows uint64) {
	p.report.Update(func(report *pb.TargetReport) {
		tableIn(report, table).LoadedRows = rows
		if now := time.Now(); now.Sub(p.toldAt) >= loadReportInterval {
			p.toldAt = now
			p.report.Repeat()
		}
	})
}

// committed records a job that is durable in the target.
func (p *progress) committed(done *commit) {
	p.report.Update(func(report *pb.TargetReport) {
		if done.urgent || report.Failure != nil {
			p.report.Repeat()
		}
		report.Failure = nil
		report.AppliedLsn, report.AckedLsn, report.CommitTime = uint64(done.Position), uint64(done.Position), done.CommitTime
		report.AckedSequence = max(report.AckedSequence, done.receipt.Sequence)
		report.Changes += done.changes
		report.LoadedRows += done.loadedRows
		for _, table := range done.Tables {
			tableIn(report, table.Table).Phase = table.Phase
		}
	})
}
