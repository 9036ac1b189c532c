package main

import (
	"strings"
	"testing"
	"time"
)

func TestSpeedRowShowsMediansAndVerdicts(t *testing.T) {
	run := func(elapsed, mib int64) measurement {
		return measurement{cost: cost{elapsed: time.Duration(elapsed) * time.Second, peakRSS: mib << 20}, sourceCPU: time.Second}
	}
	peer := series{run(20, 0), run(5, 0), run(6, 0)}
	for want, results := range map[string]map[side]series{
		"| 2.00 (1.00-3.00) | built-in | 6.00 (5.00-20.00) | 3.00x | 2.0x | yes | 120, yes | - | 1.00, 1.00 | -, - |": {
			builtin{}: peer, tailrace{}: {run(3, 90), run(1, 120)},
		},
		"| 1.50x | 2.0x | NO | 512, NO |":  {builtin{}: peer, tailrace{}: {run(4, 512)}},
		"| - | 2.0x | FAILED | - |":        {builtin{}: peer, tailrace{}: nil},
		"| built-in | - | - | 2.0x | - | ": {tailrace{}: {run(4, 100)}},
	} {
		var out strings.Builder
		(&report{out: &out}).speed("oltp", contest{tailrace{}, builtin{}, 2}, results)
		if !strings.Contains(out.String(), want) {
			t.Errorf("got %s\nwant %s", out.String(), want)
		}
	}
}
