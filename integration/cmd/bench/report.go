package main

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
)

// series is every run of one side on one workload.
type series struct {
	workload, side string
	runs           []measurement
}

func (s series) sorted(figure func(measurement) float64) []float64 {
	values := make([]float64, len(s.runs))
	for i, run := range s.runs {
		values[i] = figure(run)
	}
	slices.Sort(values)
	return values
}

func (s series) median(figure func(measurement) float64) float64 {
	values := s.sorted(figure)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func seconds(m measurement) float64 { return m.elapsed.Seconds() }

// printTable prints a row for each series. Speed is relative to a workload's first side, and
// memory is the highest of all runs.
func printTable(out io.Writer, results [][]series) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "workload\tside\tseconds\trange\tspeed\tpeak RSS MiB\town CPU s\tsource CPU s\ttarget CPU s")
	for _, sides := range results {
		for _, s := range sides {
			times := s.sorted(seconds)
			memory := slices.Max(s.sorted(func(m measurement) float64 { return float64(m.peakRSS) / (1 << 20) }))
			fmt.Fprintf(table, "%s\t%s\t%.2f\t%.2f-%.2f\t%.2fx\t%s\t%s\t%s\t%s\n",
				s.workload, s.side, s.median(seconds), times[0], times[len(times)-1],
				sides[0].median(seconds)/s.median(seconds),
				orDash("%.0f", memory),
				orDash("%.2f", s.median(func(m measurement) float64 { return m.cpu.Seconds() })),
				orDash("%.2f", s.median(func(m measurement) float64 { return m.sourceCPU.Seconds() })),
				orDash("%.2f", s.median(func(m measurement) float64 { return m.targetCPU.Seconds() })))
		}
	}
	return table.Flush()
}

func orDash(format string, value float64) string {
	if value == 0 {
		return "-"
	}
	return fmt.Sprintf(format, value)
}
