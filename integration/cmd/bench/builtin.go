package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/integration/testbed"
)

// builtin is a subscription with binary = true for each target. A subscription has its database's name.
type builtin struct{ layout }

func (b builtin) name() string { return "built-in" + b.suffix() }

// prepare starts a backlog's targets as copies of the source, which is much quicker than a first load.
func (b builtin) prepare(ctx context.Context, t *trial) error {
	template, err := t.targetTemplate(ctx)
	if err != nil {
		return err
	}
	if err := t.createTargets(ctx, b.targetCount(), template); err != nil {
		return err
	}
	source, err := b.reach(t, t.source)
	if err != nil {
		return err
	}
	for _, target := range t.targets {
		err := target.Exec(ctx, fmt.Sprintf(
			"CREATE SUBSCRIPTION %s CONNECTION '%s' PUBLICATION bench WITH (binary = true, enabled = false, copy_data = %t)",
			target.Name, source, !t.loaded))
		if err != nil {
			return err
		}
		t.onClose(func(ctx context.Context) error { return target.Exec(ctx, "DROP SUBSCRIPTION "+target.Name) })
	}
	return nil
}

// work runs the clock from the start of the first apply worker, so any wait for the launcher is left out.
//
// A first load ends when every table's copy has committed (state f or later). The hand-over from the
// copying workers to the apply worker that follows is mostly sleep, and is not counted.
func (b builtin) work(ctx context.Context, t *trial) (cost, error) {
	finished := "SELECT bool_and(srsubstate IN ('f', 's', 'r')) FROM pg_subscription_rel"
	if t.loaded {
		finished = "SELECT EXISTS (SELECT FROM " + finishLine + ")"
	}
	if err := b.follow(ctx, t); err != nil {
		return cost{}, err
	}
	// The servers share this program's clock, and no other trial's subscription is enabled.
	started, err := testbed.Value[time.Time](ctx, t.targets[0],
		"SELECT min(backend_start) FROM pg_stat_subscription JOIN pg_stat_activity USING (pid)")
	if err != nil {
		return cost{}, err
	}
	for _, target := range t.targets {
		if err := await(ctx, target, finished); err != nil {
			return cost{}, err
		}
	}
	return cost{elapsed: time.Since(started)}, nil
}

func (builtin) follow(ctx context.Context, t *trial) error {
	for _, target := range t.targets {
		if err := target.Exec(ctx, "ALTER SUBSCRIPTION "+target.Name+" ENABLE"); err != nil {
			return err
		}
	}
	return await(ctx, t.targets[0], "SELECT count(pid) > 0 FROM pg_stat_subscription")
}

func (builtin) check(ctx context.Context, t *trial) error {
	for _, target := range t.targets {
		if err := await(ctx, target, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"); err != nil {
			return err
		}
	}
	return t.checkTargets(ctx)
}

// targetTemplate publishes the source's tables and copies them to the target cluster, once for all subscriptions.
// It returns the options of CREATE DATABASE that clone the copy.
func (s *stage) targetTemplate(ctx context.Context) (string, error) {
	const name = "workload"
	options := "TEMPLATE " + name
	switch {
	case s.version < 14:
		return "", errors.New("binary subscriptions need PostgreSQL 14 or later: set PG, as in `make bench PG=18`")
	case s.version >= 15:
		options += " STRATEGY file_copy" // the default copies through WAL
	}
	if s.template != nil {
		return options, nil
	}
	template, err := s.targetCluster.CreateDatabase(ctx, name, "")
	if err != nil {
		return "", err
	}
	s.template = template
	if err := s.source.Exec(ctx, "CREATE PUBLICATION bench FOR ALL TABLES"); err != nil {
		return "", err
	}
	if !s.loaded {
		return options, s.source.CopySchemaTo(ctx, template)
	}
	dump := filepath.Join(s.dir, "dump.sql")
	if _, err := s.source.PgDump("--no-publications", "--no-sync", "--file", dump).Run(ctx); err != nil {
		return "", err
	}
	if err := template.RunFile(ctx, dump); err != nil {
		return "", err
	}
	return options, template.Exec(ctx, "VACUUM (ANALYZE)")
}

var workerFailed = regexp.MustCompile(`logical replication .*worker" \(PID \d+\) exited with exit code 1`)

// await polls a target with one prepared statement until a condition holds. It gives up if
// workers keep failing, since the server would restart them for ever.
func await(ctx context.Context, target *testbed.Database, condition string) error {
	conn, err := target.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	logStart := len(target.Cluster.Log())
	for polls := 1; ; polls++ {
		rows, _ := conn.Query(ctx, condition)
		if done, err := pgx.CollectOneRow(rows, pgx.RowTo[bool]); done || err != nil {
			return err
		}
		if polls%200 == 0 {
			if log := target.Cluster.Log()[logStart:]; len(workerFailed.FindAllString(log, 3)) == 3 {
				return fmt.Errorf("the subscription keeps failing:\n%.2000s", log)
			}
		}
		time.Sleep(5 * time.Millisecond)
	}
}
