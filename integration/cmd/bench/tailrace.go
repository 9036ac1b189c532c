package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/tailrace/tailrace/integration/testbed"
)

// tailrace is Tailrace with PostgreSQL targets. Unless its services are separate, `tailrace run --once`
// is timed from the start of the process to its end.
type tailrace struct {
	layout
	ordered, separate bool
}

func (s tailrace) name() string {
	switch {
	case s.ordered:
		return "Tailrace, ordered"
	case s.separate:
		return "Tailrace, separate services"
	}
	return "Tailrace" + s.suffix()
}

func (s tailrace) prepare(ctx context.Context, t *trial) error {
	if err := t.createTargets(ctx, s.targetCount(), ""); err != nil {
		return err
	}
	var config strings.Builder
	if s.separate {
		bus, err := testbed.StartNATS(ctx, testbed.NATSOptions{})
		if err != nil {
			return err
		}
		t.onClose(func(context.Context) error { return bus.Close() })
		fmt.Fprintf(&config, "bus:\n  url: %q\n", bus.URL())
	}
	// Tailrace creates tables, but not their types.
	enums, err := testbed.Value[string](ctx, t.source, `
		SELECT coalesce(string_agg(format('CREATE TYPE %s AS ENUM (%s)', enumtypid::regtype, labels), ';'), '')
		FROM (SELECT enumtypid, string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) AS labels FROM pg_enum GROUP BY 1) e`)
	if err != nil {
		return err
	}
	config.WriteString("targets:\n")
	for _, target := range t.targets {
		if err := target.Exec(ctx, enums); err != nil {
			return err
		}
		url, err := s.reach(t, target)
		if err != nil {
			return err
		}
		fmt.Fprintf(&config, "  %s:\n    postgres:\n      url: %q\n", target.Name, url)
		if s.ordered {
			config.WriteString("      apply: ordered\n")
		}
	}
	if err := t.preparePipeline(ctx, config.String()); err != nil || !t.loaded {
		return err
	}

	// A subscriber's tables have the source's secondary indexes, so these get them too.
	indexes, err := testbed.Value[string](ctx, t.source, `
		SELECT coalesce(string_agg(pg_get_indexdef(indexrelid), ';'), '') FROM pg_index JOIN pg_stat_user_indexes USING (indexrelid)
		WHERE NOT indisprimary AND NOT indisreplident`)
	for _, target := range t.targets {
		err = errors.Join(err, target.Exec(ctx, indexes), target.Exec(ctx, "VACUUM (ANALYZE)"))
	}
	return err
}

func (s tailrace) work(ctx context.Context, t *trial) (cost, error) {
	if !s.separate {
		return t.runOnce(ctx)
	}
	started := time.Now()
	var services []*testbed.Process
	// The fourth service, apply-snowflake, does not start without a Snowflake target.
	for _, name := range []string{"control", "capture", "apply-postgres"} {
		service, err := t.start("serve", name)
		if err != nil {
			return cost{}, err
		}
		services = append(services, service)
	}
	if err := t.wait(ctx, services...); err != nil {
		return cost{}, err
	}
	c := cost{elapsed: time.Since(started)}
	for _, service := range services {
		if err := errors.Join(service.Signal(syscall.SIGTERM), service.WaitForSuccess(ctx)); err != nil {
			return cost{}, err
		}
		c.add(service)
	}
	return c, nil
}

func (tailrace) follow(ctx context.Context, t *trial) (err error) {
	if t.running, err = t.start("run"); err != nil {
		return err
	}
	return t.wait(ctx, t.running)
}

func (tailrace) check(ctx context.Context, t *trial) error { return t.checkTargets(ctx) }

// preparePipeline writes the configuration, given its targets, and on a loaded stage does the first load.
func (t *trial) preparePipeline(ctx context.Context, targets string) error {
	port, err := testbed.FreePort()
	if err != nil {
		return err
	}
	config := fmt.Sprintf("pipeline: %s\nsource:\n  url: %q\ncontrol:\n  listen: 127.0.0.1:%d\n%s", t.id, t.source.URL(), port, targets)
	if err := os.WriteFile(filepath.Join(t.home, "tailrace.yaml"), []byte(config), 0o600); err != nil || !t.loaded {
		return err
	}
	if _, err := t.command("run", "--once").Run(ctx); err != nil {
		return fmt.Errorf("first load: %w", err)
	}
	return nil
}

func (t *trial) command(args ...string) testbed.Command {
	return testbed.Command{Path: t.binary, Args: args, Dir: t.home}
}

// start starts a tailrace process that is measured. It lasts no longer than the trial.
func (t *trial) start(args ...string) (*testbed.Process, error) {
	command := t.command(args...)
	command.Env = t.env
	process, err := command.Start()
	if err != nil {
		return nil, err
	}
	t.onClose(func(context.Context) error {
		if t.verbose {
			fmt.Fprintln(os.Stderr, process.Report())
		}
		process.Kill()
		return nil
	})
	return process, nil
}

// wait runs `tailrace wait`. If that fails, the error shows the output of the services.
func (t *trial) wait(ctx context.Context, services ...*testbed.Process) error {
	_, err := t.command("wait").Run(ctx)
	if err != nil {
		for _, service := range services {
			err = fmt.Errorf("%w\n%s", err, service.Report())
		}
	}
	return err
}

func (t *trial) runOnce(ctx context.Context) (cost, error) {
	started := time.Now()
	process, err := t.start("run", "--once", "--json")
	if err != nil {
		return cost{}, err
	}
	if _, err := process.Wait(ctx); err != nil {
		return cost{}, fmt.Errorf("%w\n%s", err, process.Report())
	}
	c := cost{elapsed: time.Since(started)}
	c.add(process)
	return c, process.WaitForSuccess(ctx)
}

// add counts the CPU time and memory of a process that has ended.
func (c *cost) add(process *testbed.Process) {
	state := process.State()
	c.cpu += state.UserTime() + state.SystemTime()
	c.peakRSS += peakRSS(state)
}
