package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const (
	memoryGoal  = 512 // MiB
	latencyGoal = 25  // ms, at the 99th percentile
	emptyGoal   = 0.5 // seconds
	idleGoal    = 1   // percent of a core
	// linearSlack is how much faster than its workload a time may grow and still count as linear.
	linearSlack = 1.2
	// leastRateShare is the share of latencyRate below which a latency proves nothing.
	leastRateShare = 0.98
)

// series is every run of one side on one workload.
type series []measurement

func sorted[T any](runs []T, figure func(T) float64) []float64 {
	values := make([]float64, len(runs))
	for i, run := range runs {
		values[i] = figure(run)
	}
	slices.Sort(values)
	return values
}

func median[T any](runs []T, figure func(T) float64) float64 {
	values := sorted(runs, figure)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func seconds(m measurement) float64   { return m.elapsed.Seconds() }
func standin(m measurement) float64   { return m.standin.Seconds() }
func ownCPU(m measurement) float64    { return m.cpu.Seconds() }
func sourceCPU(m measurement) float64 { return m.sourceCPU.Seconds() }
func targetCPU(m measurement) float64 { return m.targetCPU.Seconds() }
func mebibytes(m measurement) float64 { return float64(m.peakRSS) / (1 << 20) }

// peak is the highest memory of all runs, in MiB.
func (s series) peak() float64 { return slices.Max(sorted(s, mebibytes)) }

func (s series) times() string {
	if len(s) == 0 {
		return "-"
	}
	all := sorted(s, seconds)
	text := fmt.Sprintf("%.2f", median(s, seconds))
	if len(s) > 1 {
		text += fmt.Sprintf(" (%.2f-%.2f)", all[0], all[len(all)-1])
	}
	if left := median(s, standin); left > 0 {
		text += fmt.Sprintf(", without the stand-in's %.2f", left)
	}
	return text
}

// cell is a figure's median, or a dash where it was not measured.
func (s series) cell(figure func(measurement) float64) string {
	if len(s) == 0 || median(s, figure) == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f", median(s, figure))
}

// report prints Markdown tables, a row at a time.
type report struct {
	out    io.Writer
	header string
}

// row starts a new table if the header is not that of the last row.
func (r *report) row(header string, cells ...string) {
	if header != r.header {
		r.header = header
		fmt.Fprintf(r.out, "\n| %s |\n|%s\n", header, strings.Repeat("---|", len(cells)))
	}
	fmt.Fprintf(r.out, "| %s |\n", strings.Join(cells, " | "))
}

func verdict(met bool) string {
	if met {
		return "yes"
	}
	return "NO"
}

// speed prints a contest. In results, a side that did not run is missing and one that failed is nil.
func (r *report) speed(workload string, c contest, results map[side]series) {
	subject, subjectRan := results[c.subject]
	peer, peerRan := results[c.peer]
	speed, met, memory := "-", "-", "-"
	switch {
	case subjectRan && subject == nil || peerRan && peer == nil:
		met = "FAILED"
	case subjectRan && peerRan:
		ratio := median(peer, seconds) / median(subject, seconds)
		speed, met = fmt.Sprintf("%.2fx", ratio), verdict(ratio >= c.goal)
	}
	if subject != nil {
		memory = fmt.Sprintf("%.0f, %s", subject.peak(), verdict(subject.peak() < memoryGoal))
	}
	r.row(fmt.Sprintf("Workload | Side | Seconds | Peer | Peer's seconds | Speed | Target | Met | Peak MiB, under %d | "+
		"Own CPU s | Source CPU s, peer's | Target CPU s, peer's", memoryGoal),
		workload, c.subject.name(), subject.times(), c.peer.name(), peer.times(), speed, fmt.Sprintf("%.1fx", c.goal), met, memory,
		subject.cell(ownCPU), subject.cell(sourceCPU)+", "+peer.cell(sourceCPU), subject.cell(targetCPU)+", "+peer.cell(targetCPU))
}

func (r *report) latency(way side, runs []latencies) {
	p99 := median(runs, func(l latencies) float64 { return l.p99 })
	rate := median(runs, func(l latencies) float64 { return l.rate })
	goal, met := "-", "-"
	if way != (builtin{}) {
		goal = fmt.Sprintf("p99 under %d ms at %d/s", latencyGoal, latencyRate)
		met = verdict(p99 < latencyGoal && rate >= leastRateShare*latencyRate)
	}
	r.row("Commit to visible | Transactions/s | p50 ms | p99 ms | Max ms | Resolution ms | Target | Met | Source CPU s, writers included",
		way.name(), fmt.Sprintf("%.0f", rate),
		fmt.Sprintf("%.1f", median(runs, func(l latencies) float64 { return l.p50 })),
		fmt.Sprintf("%.1f", p99),
		fmt.Sprintf("%.1f", slices.Max(sorted(runs, func(l latencies) float64 { return l.worst }))),
		fmt.Sprintf("%.1f", median(runs, func(l latencies) float64 { return l.resolution })),
		goal, met, fmt.Sprintf("%.2f", median(runs, func(l latencies) float64 { return l.sourceCPU })))
}

const idleHeader = "With nothing to do | Result | Target | Met"

func (r *report) emptyRun(runs series) {
	r.row(idleHeader, "`run --once`, seconds", runs.times(), fmt.Sprintf("under %.1f", emptyGoal), verdict(median(runs, seconds) < emptyGoal))
}

// idle takes the CPU time used during idleWindow.
func (r *report) idle(own, source time.Duration) {
	percent := func(used time.Duration) float64 { return 100 * used.Seconds() / idleWindow.Seconds() }
	r.row(idleHeader, "`run`, share of a core", fmt.Sprintf("%.1f%% (the source: %.1f%%)", percent(own), percent(source)),
		fmt.Sprintf("under %d%%", idleGoal), verdict(percent(own) < idleGoal))
}

func (r *report) growth(w workload, normal, large series) {
	ratio, limit := median(large, seconds)/median(normal, seconds), linearSlack*float64(w.scale)
	r.row(fmt.Sprintf("Workload | Seconds | At %d times the size | Ratio | Target | Met | Peak MiB | At that size | Target | Met | "+
		"Source CPU s at that size", w.scale),
		w.name, normal.times(), large.times(), fmt.Sprintf("%.1f", ratio), fmt.Sprintf("up to %.1f", limit), verdict(ratio <= limit),
		fmt.Sprintf("%.0f", normal.peak()), fmt.Sprintf("%.0f", large.peak()), fmt.Sprintf("under %d", memoryGoal),
		verdict(max(normal.peak(), large.peak()) < memoryGoal), large.cell(sourceCPU))
}
