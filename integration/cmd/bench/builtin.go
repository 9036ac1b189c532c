package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/integration/testbed"
)

// builtin is a subscription with binary = true.
type builtin struct{}

// finishLine is a published table that takes one row after the backlog. Transactions are applied
// in commit order, so that row's arrival marks the end.
const finishLine = "CREATE TABLE bench_finish_line (crossed bool PRIMARY KEY)"

func (builtin) name() string { return "builtin" }

func (builtin) prepare(ctx context.Context, t *trial) error {
	version, err := t.source.Cluster.MajorVersion(ctx)
	if err != nil {
		return err
	}
	if version < 14 {
		return errors.New("binary subscriptions need PostgreSQL 14 or later: set PG, as in `make bench PG=18`")
	}
	if err := t.source.CopySchemaTo(ctx, t.target); err != nil {
		return err
	}
	if err := t.source.Exec(ctx, "CREATE PUBLICATION bench FOR ALL TABLES"); err != nil {
		return err
	}
	return t.target.Exec(ctx, fmt.Sprintf(
		"CREATE SUBSCRIPTION bench CONNECTION '%s' PUBLICATION bench WITH (binary = true, enabled = false)", t.source.URL()))
}

// load ends when every table's copy has committed (state f or later). The hand-over from the
// copying workers to the apply worker that follows is mostly sleep, and is not counted.
func (b builtin) load(ctx context.Context, t *trial) (cost, error) {
	c, err := b.timeUntil(ctx, t, "SELECT bool_and(srsubstate IN ('f', 's', 'r')) FROM pg_subscription_rel")
	if err != nil {
		return cost{}, err
	}
	if err := b.await(ctx, t, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"); err != nil {
		return cost{}, err
	}
	if err := b.addFinishLine(ctx, t); err != nil {
		return cost{}, err
	}
	return c, b.disable(ctx, t)
}

// addFinishLine comes after the first load, which would otherwise have one more table to copy.
func (builtin) addFinishLine(ctx context.Context, t *trial) error {
	return errors.Join(
		t.source.Exec(ctx, finishLine),
		t.target.Exec(ctx, finishLine),
		t.target.Exec(ctx, "ALTER SUBSCRIPTION bench REFRESH PUBLICATION WITH (copy_data = false)"))
}

func (b builtin) catchUp(ctx context.Context, t *trial) (cost, error) {
	if err := t.source.Exec(ctx, "INSERT INTO bench_finish_line VALUES (true)"); err != nil {
		return cost{}, err
	}
	c, err := b.timeUntil(ctx, t, "SELECT EXISTS (SELECT FROM bench_finish_line)")
	if err != nil {
		return cost{}, err
	}
	return c, b.disable(ctx, t)
}

func (builtin) release(ctx context.Context, t *trial) error {
	return t.target.Exec(ctx, "DROP SUBSCRIPTION bench")
}

// timeUntil enables the subscription and waits for a condition. The clock runs from the start of
// the apply worker, so any wait for the launcher is left out.
func (b builtin) timeUntil(ctx context.Context, t *trial, condition string) (cost, error) {
	if err := t.target.Exec(ctx, "ALTER SUBSCRIPTION bench ENABLE"); err != nil {
		return cost{}, err
	}
	if err := b.await(ctx, t, "SELECT count(pid) > 0 FROM pg_stat_subscription"); err != nil {
		return cost{}, err
	}
	// The servers share this program's clock.
	started, err := testbed.Value[time.Time](ctx, t.target,
		"SELECT min(backend_start) FROM pg_stat_subscription JOIN pg_stat_activity USING (pid)")
	if err != nil {
		return cost{}, err
	}
	err = b.await(ctx, t, condition)
	return cost{elapsed: time.Since(started)}, err
}

func (b builtin) disable(ctx context.Context, t *trial) error {
	if err := t.target.Exec(ctx, "ALTER SUBSCRIPTION bench DISABLE"); err != nil {
		return err
	}
	return errors.Join(
		b.await(ctx, t, "SELECT count(pid) = 0 FROM pg_stat_subscription"),
		testbed.Poll(ctx, func() error {
			active, err := testbed.Value[bool](ctx, t.source, "SELECT bool_or(active) FROM pg_replication_slots")
			if active {
				return errors.New("the subscription's slot is still in use")
			}
			return err
		}))
}

var workerFailed = regexp.MustCompile(`logical replication .*worker" \(PID \d+\) exited with exit code 1`)

// await polls the target with one prepared statement until a condition holds. It gives up if
// workers keep failing, since the server would restart them for ever.
func (builtin) await(ctx context.Context, t *trial, condition string) error {
	conn, err := t.target.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	logStart := len(t.target.Cluster.Log())
	for polls := 1; ; polls++ {
		rows, _ := conn.Query(ctx, condition)
		if done, err := pgx.CollectOneRow(rows, pgx.RowTo[bool]); done || err != nil {
			return err
		}
		if polls%200 == 0 {
			if log := t.target.Cluster.Log()[logStart:]; len(workerFailed.FindAllString(log, 3)) == 3 {
				return fmt.Errorf("the subscription keeps failing:\n%.2000s", log)
			}
		}
		time.Sleep(5 * time.Millisecond)
	}
}
