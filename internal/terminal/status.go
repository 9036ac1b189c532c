package terminal

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// FormatStatus lays out a status for reading.
func FormatStatus(status *pb.StatusResponse) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = strings.ReplaceAll(Printable(cmp.Or(cell, "-")), "\n", `\n`)
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	endTable := func() {
		_ = table.Flush() // It writes to memory.
		text.WriteString("\n")
	}

	source, state := status.Source, "not running"
	if status.Running {
		state = "running"
	}
	row("pipeline", status.Pipeline+", "+state)
	row("source", source.Address+" at "+cmp.Or(source.Position, "an unknown position"))
	slot := source.Slot + ": " + source.SlotHealth
	if source.ConfirmedPosition != "" {
		slot += ", confirmed " + source.ConfirmedPosition + ", holding " + humanize.IBytes(source.WalHeldBytes) + " of WAL"
	}
	row("slot", slot)
	endTable()

	row("TARGET", "STATE", "POSITION", "LAG")
	for _, target := range status.Targets {
		row(target.Name, target.State, target.Position, formatLag(target))
	}
	endTable()

	row("TARGET", "TABLE", "STATE")
	for _, target := range status.Targets {
		for _, t := range target.Tables {
			state := t.State
			if t.State == "loading" && t.LoadedRows > 0 {
				state += fmt.Sprintf(", %s of about %s rows", humanize.Comma(int64(t.LoadedRows)), humanize.Comma(int64(t.EstimatedRows)))
			}
			if t.ApplyReason != "" {
				state += ", " + t.Apply + ": " + t.ApplyReason
			}
			row(target.Name, t.Schema+"."+t.Name, state)
		}
	}
	endTable()

	note := func(about, message string) {
		if message != "" {
			text.WriteString(about + ": " + Printable(message) + "\n")
		}
	}
	note("pipeline", status.Error)
	note("source", source.Error)
	for _, reason := range source.LeftOut {
		note("left out", reason)
	}
	for _, target := range status.Targets {
		note(target.Name, target.Error)
	}
	return strings.TrimRight(text.String(), "\n") + "\n"
}

func formatLag(target *pb.TargetStatus) string {
	switch {
	case target.Position == "":
		return ""
	case target.Lag == nil:
		return humanize.IBytes(target.LagBytes)
	case target.LagBytes == 0 && target.Lag.AsDuration() == 0:
		return "none"
	default:
		return target.Lag.AsDuration().Round(100*time.Millisecond).String() + ", " + humanize.IBytes(target.LagBytes)
	}
}
