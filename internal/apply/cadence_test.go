package apply

import (
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/event"
)

func TestCadence(t *testing.T) {
	const committed, position, freshness, atOnce = 100, 200, time.Minute, time.Duration(0)
	start := time.Unix(1000, 0)
	for name, c := range map[string]struct {
		// gathered has a size for each second after the last commit.
		gathered []int
		flush    event.LSN
		eager    bool
		want     time.Duration
	}{
		"idle":                          {want: idleInterval},
		"the first change starts it":    {gathered: []int{1, 1, 1}, want: time.Second + freshness},
		"too much gathered":             {gathered: []int{maxGathered - 1, 1}, want: atOnce},
		"flush reached":                 {gathered: []int{1}, flush: position, want: atOnce},
		"flush reached with no changes": {flush: committed + 1, want: atOnce},
		"flush still ahead":             {gathered: []int{1}, flush: position + 1, want: time.Second + freshness},
		"flush already committed":       {flush: committed, want: idleInterval},
		"eager":                         {eager: true, want: atOnce},
	} {
		pace := cadence{freshness: freshness, eager: true}
		pace.gather(maxGathered, start)
		pace.commit(committed, false, start)
		pace.eager = pace.eager || c.eager
		for i, size := range c.gathered {
			pace.gather(size, start.Add(time.Duration(i+1)*time.Second))
		}
		if got := max(atOnce, pace.due(position, c.flush).Sub(start)); got != c.want {
			t.Errorf("%s: due after %s, want %s", name, got, c.want)
		}
	}
}
