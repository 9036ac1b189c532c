package apply

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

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

func searchTable(report *pb.TargetReport, table *event.Table) (int, bool) {
	return slices.BinarySearchFunc(report.Tables, event.NameOf(table), func(entry *pb.TableReport, name event.Name) int {
		return event.Name{Schema: entry.Schema, Table: entry.Name}.Compare(name)
	})
}

// findTable returns a table's entry in the report's sorted list, or nil.
func findTable(report *pb.TargetReport, table *event.Table) *pb.TableReport {
	if i, found := searchTable(report, table); found {
		return report.Tables[i]
	}
	return nil
}

// tableIn returns a table's entry, adding it in the given phase if need be.
func tableIn(report *pb.TargetReport, table *event.Table, phase pb.TablePhase) *pb.TableReport {
	i, found := searchTable(report, table)
	if !found {
		report.Tables = slices.Insert(report.Tables, i, &pb.TableReport{Schema: table.Schema, Name: table.Name, Phase: phase})
	}
	return report.Tables[i]
}

// describe copies a target's stored state into its report.
func describe(report *pb.TargetReport, state State) {
	report.StateKnown, report.Server, report.Membership = true, state.Server, state.Membership
	report.AppliedLsn, report.CommitTime, report.AwaitedLsn = uint64(state.Position), state.CommitTime, 0
	// A target that was wiped or restored no longer has what it acked.
	report.AckedLsn = min(report.AckedLsn, report.AppliedLsn)
	report.Tables, report.HoldLsn = nil, 0
	for _, table := range state.Tables {
		tableIn(report, table.Table, table.Phase)
	}
	for _, shadow := range state.Shadows {
		if report.HoldLsn == 0 || shadow.Since < report.HoldLsn {
			report.HoldLsn = shadow.Since
		}
	}
}

// showTables shows which tables there are, and which need a load. One stops needing it only by a commit.
func showTables(report *pb.TargetReport, tables *tableSet) {
	shown := make(map[*pb.TableReport]bool, len(tables.entries))
	for _, e := range tables.entries {
		if e.wanted {
			entry := tableIn(report, e.latest, loading)
			entry.Phase, entry.Stale, shown[entry] = loading, false, true
		} else if e.state != nil {
			entry := tableIn(report, e.state.Table, e.state.Phase)
			entry.Stale, shown[entry] = e.latest == nil && slices.Contains(tables.unfit, e.state.Table.Id), true
		}
	}
	report.Tables = slices.DeleteFunc(report.Tables, func(entry *pb.TableReport) bool { return !shown[entry] })
}

func (p *progress) loadBegan(loads []TableLoad) {
	p.report.Tell(func(report *pb.TargetReport) {
		report.Failure = nil
		for _, load := range loads {
			if entry := findTable(report, load.Table); entry != nil {
				entry.LoadedRows, entry.EstimatedRows = 0, load.Table.EstimatedRows
			}
		}
	})
}

func (p *progress) loadAdvanced(table *event.Table, rows uint64) {
	p.report.Update(func(report *pb.TargetReport) {
		if entry := findTable(report, table); entry != nil {
			entry.LoadedRows = rows
		}
		if now := time.Now(); now.Sub(p.toldAt) >= loadReportInterval {
			p.toldAt = now
			p.report.Repeat()
		}
	})
}

// committed records a commit.
func (p *progress) committed(done *commit) {
	p.report.Update(func(report *pb.TargetReport) {
		if done.urgent || report.Failure != nil {
			p.report.Repeat()
		}
		report.Failure = nil
		report.AppliedLsn, report.CommitTime = uint64(done.Position), done.CommitTime
		if !done.Lazy {
			report.AckedLsn, report.AckedSequence = report.AppliedLsn, max(report.AckedSequence, done.receipt.Sequence)
		}
		report.Changes += done.changes
		report.LoadedRows += done.loadedRows
		for _, table := range done.Tables {
			if entry := findTable(report, table.Table); entry != nil {
				entry.Phase = table.Phase
			}
		}
	})
}

// abridge keeps only so many tables of a report, those that are loading first.
func abridge(report *pb.TargetReport) *pb.TargetReport {
	const shown = 1000
	short := proto.CloneOf(report)
	slices.SortStableFunc(short.Tables, func(a, b *pb.TableReport) int { return int(a.Phase - b.Phase) })
	short.Tables = short.Tables[:min(len(short.Tables), shown)]
	return short
}
