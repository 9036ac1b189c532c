package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// tailrace is `tailrace run --once`, timed from the start of the process to its end.
type tailrace struct {
	binary  string
	apply   string
	env     []string
	verbose bool
}

func newTailrace(o options) (*tailrace, error) {
	s := &tailrace{apply: o.apply, env: o.env, verbose: o.verbose}
	var err error
	if o.binary == "" {
		s.binary, err = testbed.TailraceBinary()
		return s, err
	}
	if s.binary, err = filepath.Abs(o.binary); err == nil {
		_, err = exec.LookPath(s.binary)
	}
	return s, err
}

func (s *tailrace) name() string {
	if s.apply != "" {
		return "tailrace " + s.apply
	}
	return "tailrace"
}

func (s *tailrace) prepare(_ context.Context, t *trial) error {
	config := fmt.Sprintf("source:\n  url: %q\ntargets:\n  replica:\n    postgres:\n      url: %q\n", t.source.URL(), t.target.URL())
	if s.apply != "" {
		config += "      apply: " + s.apply + "\n"
	}
	return os.WriteFile(filepath.Join(t.dir, "tailrace.yaml"), []byte(config), 0o600)
}

func (s *tailrace) load(ctx context.Context, t *trial) (cost, error) { return s.runOnce(ctx, t) }

func (s *tailrace) catchUp(ctx context.Context, t *trial) (cost, error) { return s.runOnce(ctx, t) }

func (*tailrace) release(context.Context, *trial) error { return nil }

func (s *tailrace) runOnce(ctx context.Context, t *trial) (cost, error) {
	command := testbed.Command{Path: s.binary, Args: []string{"run", "--once", "--json"}, Dir: t.dir}
	if t.timed {
		command.Env = s.env
	}
	started := time.Now()
	process, err := command.Start()
	if err != nil {
		return cost{}, err
	}
	defer process.Kill()
	if err := process.WaitForSuccess(ctx); err != nil {
		return cost{}, err
	}
	elapsed := time.Since(started)
	if t.timed && s.verbose {
		fmt.Fprintln(os.Stderr, process.Report())
	}
	state := process.State()
	return cost{elapsed: elapsed, cpu: state.UserTime() + state.SystemTime(), peakRSS: peakRSS(state)}, nil
}
