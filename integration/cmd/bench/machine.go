package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// cpuSoFar returns the CPU time used by a running process and its children, living or ended.
// It is zero where there is no /proc.
func cpuSoFar(process int) time.Duration {
	const tick = 10 * time.Millisecond // USER_HZ, which Linux fixes at 100
	pid := strconv.Itoa(process)
	for {
		_, own, reaped := readStat(pid)
		ticks := own + reaped
		entries, _ := os.ReadDir("/proc")
		for _, entry := range entries {
			if parent, own, reaped := readStat(entry.Name()); parent == pid {
				ticks += own + reaped
			}
		}
		// A child that was reaped meanwhile may have been missed.
		if _, _, reapedNow := readStat(pid); reapedNow == reaped {
			return time.Duration(ticks) * tick
		}
	}
}

// readStat returns a process's parent, and the CPU ticks of itself and of its reaped children.
func readStat(pid string) (parent string, own, reaped int64) {
	stat, _ := os.ReadFile("/proc/" + pid + "/stat")
	// After the name in brackets come the fields of proc(5) from the third on.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 15 {
		return "", 0, 0
	}
	field := func(number int) int64 {
		value, _ := strconv.ParseInt(fields[number-3], 10, 64)
		return value
	}
	return fields[1], field(14) + field(15), field(16) + field(17)
}

// peakRSS returns the most memory, in bytes, that an ended process had resident. Linux reports no less than
// this program's own peak, which must therefore stay small.
func peakRSS(state *os.ProcessState) int64 {
	peak := state.SysUsage().(*syscall.Rusage).Maxrss
	if runtime.GOOS == "darwin" {
		return peak
	}
	return peak << 10
}

func hardware() string {
	description := fmt.Sprintf("%s/%s, %d cores", runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	if model := findInFile("/proc/cpuinfo", `model name\s*: (.*)`); model != "" {
		description += " of " + model
	}
	if kib, err := strconv.ParseFloat(findInFile("/proc/meminfo", `MemTotal:\s*(\d+)`), 64); err == nil {
		description += fmt.Sprintf(", %.0f GiB", kib/(1<<20))
	}
	return description
}

func findInFile(path, pattern string) string {
	text, _ := os.ReadFile(path)
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return ""
}

// sleepUntil is precise to about 0.1 ms, where Go's timers may be a millisecond late.
func sleepUntil(due time.Time) {
	for left := time.Until(due); left > 0; left = time.Until(due) {
		timeout := unix.NsecToTimeval(int64(left))
		_, _ = unix.Select(0, nil, nil, nil, &timeout) // a signal only ends it early
	}
}
