package capture

import (
	"flag"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
)

// Pass -rapid.seed to explore other cases.
func init() { _ = flag.Set("rapid.seed", "1") }

func TestChunksRereadNoMoreThanTheBacklogWarrants(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mebibytes := func(name string, most uint64) event.LSN {
			return event.LSN(rapid.Uint64Range(0, most).Draw(t, name) << 20)
		}
		restart := event.LSN(1 << 24)
		start := restart + mebibytes("reread", 3000)
		head := start + mebibytes("backlog", 10_000)
		stop := rapid.SampledFrom([]event.LSN{never, head, start + (head-start)/2}).Draw(t, "stop")
		goal := min(head, stop)
		if !worthChunks(restart, start, goal) {
			return
		}
		// A long transaction pins the restart position.
		pinned := rapid.Bool().Draw(t, "pinned")
		position, decoded := start, event.LSN(0)
		for {
			end, more := nextChunk(restart, position, head, stop)
			if !more {
				break
			}
			if end <= position || end > goal || stop > head && end > head-headMargin {
				t.Fatalf("a chunk from %s to %s, with the head at %s and the stop at %s", position, end, head, stop)
			}
			if position, decoded = end, decoded+end-restart; !pinned {
				restart += event.LSN(rapid.Uint64Range(0, uint64(position-restart)).Draw(t, "freed"))
			}
		}
		if position == start || decoded > 4*(goal-start) {
			t.Fatalf("decoded %d bytes to advance %d of %d", decoded, position-start, goal-start)
		}
		if worthChunks(restart, position, goal) {
			t.Fatalf("chunks ended at %s, where the feed would choose them again", position)
		}
	})
}

func TestWorthChunks(t *testing.T) {
	const position = event.LSN(1 << 40)
	for _, c := range []struct {
		restart, goal event.LSN
		want          bool
	}{
		{position, position + backlogThreshold, true},
		{position + 1, position + backlogThreshold, true},
		{position, position + backlogThreshold - 1, false},
		{position, position - 1, false},
		{position - 3*backlogThreshold, position + backlogThreshold, false},
		{position - maxReread - 1, never, false},
	} {
		if got := worthChunks(c.restart, position, c.goal); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
