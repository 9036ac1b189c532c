package control

import (
	"sort"
	"time"

	"github.com/tailrace/tailrace/internal/event"
)

const maxSamples = 4096

// walHistory remembers when the source's WAL ended where, to turn a position into an age.
type walHistory []walSample

type walSample struct {
	head event.LSN
	at   time.Time
}

func (h *walHistory) add(head event.LSN, at time.Time) {
	samples := *h
	if last := len(samples) - 1; last >= 0 && head <= samples[last].head {
		samples[last].at = at
		return
	}
	if len(samples) == maxSamples {
		// Thin out the older half, so that old ages get coarse and none is lost.
		thinned := samples[:0]
		for i, sample := range samples {
			if i%2 == 0 || i >= maxSamples/2 {
				thinned = append(thinned, sample)
			}
		}
		samples = thinned
	}
	samples = append(samples, walSample{head, at})
	*h = samples
}

// coveredUntil returns the last known time at which a position included all of the WAL, or the zero time.
func (h walHistory) coveredUntil(position event.LSN) time.Time {
	if i := sort.Search(len(h), func(i int) bool { return h[i].head > position }); i > 0 {
		return h[i-1].at
	}
	return time.Time{}
}
