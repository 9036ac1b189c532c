package terminal

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestBarsSumUpLoadsAndMakeRoomForLogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tables := []*pb.TableStatus{
			{State: "loading", LoadedRows: 500, EstimatedRows: 7500},
			{State: "loading", LoadedRows: 2500, EstimatedRows: 10},
			{State: "streaming", LoadedRows: 99, EstimatedRows: 99},
		}
		status := &pb.StatusResponse{Targets: []*pb.TargetStatus{
			{Name: "replica", Tables: tables}, {Name: "failed", Tables: tables, Error: "down"}, {Name: "done", Tables: tables[2:]},
		}}
		var stderr Stderr
		var screen strings.Builder
		ctx, cancel := context.WithTimeout(t.Context(), 10*barInterval)
		defer cancel()
		time.AfterFunc(5*barInterval, func() { _, _ = stderr.Write([]byte("a log line\n")) })
		stderr.drawBars(ctx, func() *pb.StatusResponse { return status }, &screen)

		got := screen.String()
		if !regexp.MustCompile(`a log line\nloading replica +\[=+>-+\] +30 ?% +3,000 of about 10,000 rows\n`).MatchString(got) ||
			strings.Contains(got, "failed") || strings.Contains(got, "done") {
			t.Errorf("got %q", got)
		}
		if stderr.bars != nil {
			t.Error("logs still go to the bars, which have ended")
		}
	})
}
