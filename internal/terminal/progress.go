package terminal

import (
	"context"
	"io"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	barInterval = 150 * time.Millisecond
	logInterval = 5 * time.Second
	barWidth    = 40
)

// loadProgress sums up the tables that one target is loading.
type loadProgress struct {
	tables, rows, estimate int64
}

func progressOf(target *pb.TargetStatus) (p loadProgress) {
	for _, table := range target.Tables {
		if table.State == "loading" && target.Error == "" {
			p.tables++
			p.rows += int64(table.LoadedRows)
			p.estimate += int64(max(table.EstimatedRows, table.LoadedRows))
		}
	}
	return p
}

// ShowLoads shows the progress of loads until ctx ends: a bar for each target on a terminal, and log lines elsewhere.
func (s *Stderr) ShowLoads(ctx context.Context, status func() *pb.StatusResponse, log *slog.Logger) {
	if isTerminal(os.Stderr) {
		s.drawBars(ctx, status, os.Stderr)
		return
	}
	for retry.Sleep(ctx, logInterval) == nil {
		for _, target := range status().Targets {
			if p := progressOf(target); p.rows > 0 {
				log.Info("load progress", "target", target.Name, "tables", p.tables, "rows", p.rows, "of_about", p.estimate)
			}
		}
	}
}

type loadBar struct {
	*mpb.Bar
	label atomic.Pointer[string]
}

func (s *Stderr) drawBars(ctx context.Context, status func() *pb.StatusResponse, terminal io.Writer) {
	var screen *mpb.Progress
	bars := make(map[string]*loadBar)
	for running := true; running; {
		running = retry.Sleep(ctx, barInterval) == nil
		for _, target := range status().Targets {
			p, bar := progressOf(target), bars[target.Name]
			switch {
			case running && p.rows > 0:
				if screen == nil {
					screen = mpb.New(mpb.WithOutput(terminal), mpb.WithAutoRefresh(), mpb.WithRefreshRate(barInterval))
					s.divert(screen)
				}
				if bar == nil {
					bar = newLoadBar(screen, target.Name)
					bars[target.Name] = bar
				}
				bar.show(p)
			case bar != nil:
				bar.Abort(true) // The log says how the load ended.
				delete(bars, target.Name)
			}
		}
		if screen != nil && len(bars) == 0 {
			s.divert(nil)
			screen.Wait()
			screen = nil
		}
	}
}

func newLoadBar(screen *mpb.Progress, target string) *loadBar {
	bar := new(loadBar)
	bar.label.Store(new(string))
	bar.Bar = screen.AddBar(0, mpb.BarWidth(barWidth),
		mpb.PrependDecorators(decor.Name("loading "+target, decor.WCSyncSpaceR)),
		mpb.AppendDecorators(decor.Percentage(decor.WC{W: 5}), decor.Any(func(decor.Statistics) string { return *bar.label.Load() })))
	return bar
}

func (b *loadBar) show(p loadProgress) {
	label := "  " + humanize.Comma(p.rows) + " of about " + humanize.Comma(p.estimate) + " rows"
	b.label.Store(&label)
	b.SetTotal(p.estimate, false)
	b.SetCurrent(p.rows)
}
