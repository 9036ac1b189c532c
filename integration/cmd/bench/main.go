// Command bench times Tailrace beside PostgreSQL's built-in replication. Run it with `make bench`;
// docs/development.md says what is timed.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

type options struct {
	sections, workloads, sides []string
	runs, scale, scaleRuns     int
	timeout                    time.Duration
	binary                     string
	env                        []string
	verbose                    bool
}

func main() {
	o := options{sides: []string{"builtin", "tailrace"}}
	listFlag(&o.sections, "sections", "from "+strings.Join(sectionNames, ", ")+" (default: all, or core,more with --workloads)")
	listFlag(&o.workloads, "workloads", "of folders of integration/testdata/workloads (default: each section's own)")
	listFlag(&o.sides, "sides", "from builtin, tailrace (default: both)")
	flag.IntVar(&o.runs, "runs", 3, "runs of each side on each workload")
	flag.IntVar(&o.scale, "scale", 10, "how many `times` larger the scale section makes a workload")
	flag.IntVar(&o.scaleRuns, "scale-runs", 1, "runs at that size")
	flag.DurationVar(&o.timeout, "timeout", 5*time.Minute, "give up on a run after this `duration`")
	flag.StringVar(&o.binary, "binary", "", "`path` of the tailrace binary (default: built from this checkout)")
	flag.BoolVar(&o.verbose, "v", false, "show the output of each timed tailrace process")
	flag.Func("env", "`NAME=value` for the timed tailrace process; may be repeated", func(pair string) error {
		if !strings.Contains(pair, "=") {
			return errors.New("want NAME=value")
		}
		o.env = append(o.env, pair)
		return nil
	})
	flag.Parse()
	if flag.NArg() > 0 {
		exit(2, fmt.Errorf("unexpected argument %q; see --help", flag.Arg(0)))
	}
	p, err := newPlan(o)
	if err != nil {
		exit(2, err)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = p.run(ctx)
	stop()
	if err != nil {
		exit(1, err)
	}
	testbed.Shutdown()
}

func exit(code int, err error) {
	testbed.Shutdown()
	fmt.Fprintln(os.Stderr, "bench:", err)
	os.Exit(code)
}

func listFlag(list *[]string, name, usage string) {
	flag.Func(name, "comma-separated `list` "+usage, func(value string) error {
		*list = strings.Split(value, ",")
		return nil
	})
}
