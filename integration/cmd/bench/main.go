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
	"slices"
	"strings"
	"syscall"

	"github.com/tailrace/tailrace/integration/testbed"
)

type options struct {
	workloads, sides []string
	runs             int
	apply, binary    string
	env              []string
	verbose          bool
}

func main() {
	var o options
	workloads := flag.String("workloads", "oltp,insert,churn,snapshot", "comma-separated folders of integration/testdata/workloads")
	sides := flag.String("sides", "builtin,tailrace", "comma-separated replicators; ratios are to the first")
	flag.IntVar(&o.runs, "runs", 3, "runs of each side on each workload")
	flag.StringVar(&o.apply, "apply", "", "Tailrace's `mode` of applying: collapsed or ordered (default: its own)")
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
	o.workloads, o.sides = strings.Split(*workloads, ","), strings.Split(*sides, ",")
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

// plan is all that one invocation measures.
type plan struct {
	workloads []workload
	sides     []side
	runs      int
}

func newPlan(o options) (*plan, error) {
	if o.runs < 1 {
		return nil, errors.New("--runs must be at least 1")
	}
	if !slices.Contains([]string{"", "collapsed", "ordered"}, o.apply) {
		return nil, fmt.Errorf("--apply is %q; use collapsed or ordered", o.apply)
	}
	p := &plan{runs: o.runs}
	for _, name := range o.workloads {
		w, err := findWorkload(name)
		if err != nil {
			return nil, err
		}
		p.workloads = append(p.workloads, w)
	}
	for _, name := range o.sides {
		switch name {
		case "builtin":
			p.sides = append(p.sides, builtin{})
		case "tailrace":
			s, err := newTailrace(o)
			if err != nil {
				return nil, err
			}
			p.sides = append(p.sides, s)
		default:
			return nil, fmt.Errorf("--sides names %q; use builtin, tailrace or both", name)
		}
	}
	return p, nil
}

func (p *plan) run(ctx context.Context) error {
	b, err := startBench(ctx)
	if err != nil {
		return err
	}
	version, err := testbed.Value[string](ctx, b.source.Admin(), "SHOW server_version")
	if err != nil {
		return err
	}

	// What was measured is printed even if a later workload fails.
	var results [][]series
	for _, w := range p.workloads {
		var result []series
		if result, err = p.runWorkload(ctx, b, w); err != nil {
			break
		}
		results = append(results, result)
	}
	if len(results) > 0 {
		fmt.Printf("\nPostgreSQL %s; %s; medians of %d runs\n\n", version, hardware(), p.runs)
		err = errors.Join(err, printTable(os.Stdout, results))
	}
	return err
}

func (p *plan) runWorkload(ctx context.Context, b *bench, w workload) ([]series, error) {
	fmt.Fprintf(os.Stderr, "%s: preparing\n", w.name)
	if err := b.makeTemplate(ctx, w); err != nil {
		return nil, fmt.Errorf("%s: %w", w.name, err)
	}
	result := make([]series, len(p.sides))
	for run := range p.runs {
		for i, s := range p.sides {
			m, err := b.measure(ctx, w, s)
			if err != nil {
				return nil, fmt.Errorf("%s, %s, run %d: %w", w.name, s.name(), run+1, err)
			}
			fmt.Fprintf(os.Stderr, "%s: run %d, %s: %.2f s, target checked\n", w.name, run+1, s.name(), m.elapsed.Seconds())
			result[i] = series{workload: w.name, side: s.name(), runs: append(result[i].runs, m)}
		}
	}
	return result, nil
}
