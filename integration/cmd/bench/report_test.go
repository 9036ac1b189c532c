package main

import (
	"strings"
	"testing"
	"time"
)

func TestTableShowsMediansAndRatios(t *testing.T) {
	run := func(elapsed, mib int64) measurement {
		return measurement{cost: cost{elapsed: time.Duration(elapsed) * time.Second, peakRSS: mib << 20}, sourceCPU: time.Second}
	}
	var out strings.Builder
	err := printTable(&out, [][]series{{
		{workload: "oltp", side: "builtin", runs: []measurement{run(20, 0), run(5, 0), run(6, 0)}},
		{workload: "oltp", side: "tailrace", runs: []measurement{run(3, 90), run(1, 120)}},
	}})
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(out.String(), "\n")
	for i, want := range []string{
		"oltp builtin 6.00 5.00-20.00 1.00x - - 1.00 -",
		"oltp tailrace 2.00 1.00-3.00 3.00x 120 - 1.00 -",
	} {
		if got := strings.Join(strings.Fields(lines[i+1]), " "); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
