// Command demo replicates a live shop between two throw-away PostgreSQL clusters, and at the end
// shows that the copy is exact. Run it with `make demo`.
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/integration/testbed"
)

//go:embed shop.sql
var shopSQL string

const (
	ordersPerSecond = 200
	reportEvery     = 3 * time.Second
)

func main() {
	duration := flag.Duration("duration", 0, "how long to stream after the first load (default: until Ctrl-C)")
	flag.Parse()
	if flag.NArg() > 0 || *duration < 0 {
		flag.Usage()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the demo at once
	err := run(ctx, *duration)
	testbed.Shutdown()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
	fmt.Println("Both clusters and all their files are removed.")
}

// demo is a seeded source, an empty target and the means to run tailrace between them.
type demo struct {
	source, target *testbed.Database
	binary, dir    string
}

func run(ctx context.Context, duration time.Duration) error {
	fmt.Println("Starting two PostgreSQL clusters and stocking the shop...")
	d, err := setUp(ctx)
	if err != nil {
		return unlessStopped(ctx, err)
	}
	fmt.Printf("\nLook around, or change something, from another terminal:\n  source: %[1]s %[2]s\n  target: %[1]s %[3]s\n\n",
		d.source.Psql().Path, d.source.URL(), d.target.URL())
	fmt.Printf("$ tailrace run --source %s --target %s --yes\n", d.source.URL(), d.target.URL())

	command := d.tailrace("run", "--yes")
	command.Attached = true
	tailrace, err := command.Start()
	if err != nil {
		return err
	}

	// Ctrl-C ends the trading. Only tailrace's own end cuts short what follows.
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	go func() {
		<-tailrace.Done()
		cancel()
	}()
	err = d.show(ctx, running, duration)
	if tailrace.Exited() {
		return fmt.Errorf("tailrace ended early: %s", tailrace.State())
	}
	if err != nil {
		return err
	}
	if err := tailrace.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return tailrace.WaitForSuccess(context.WithoutCancel(ctx))
}

func setUp(ctx context.Context) (*demo, error) {
	var (
		d   demo
		err error
	)
	if d.binary, err = testbed.TailraceBinary(); err != nil {
		return nil, err
	}
	if d.dir, err = testbed.TempDir("demo"); err != nil {
		return nil, err
	}
	for _, db := range []**testbed.Database{&d.source, &d.target} {
		cluster, err := testbed.StartPostgres(ctx, testbed.PostgresOptions{})
		if err != nil {
			return nil, err
		}
		if *db, err = cluster.CreateDatabase(ctx, "shop", ""); err != nil {
			return nil, err
		}
	}
	return &d, d.source.Exec(ctx, shopSQL)
}

func (d *demo) tailrace(args ...string) testbed.Command {
	pipeline := []string{"--source", d.source.URL(), "--target", d.target.URL()}
	return testbed.Command{Path: d.binary, Args: slices.Concat(args, pipeline), Dir: d.dir}
}

// show trades until the user stops it or the duration has passed, and then checks the copy.
func (d *demo) show(user, running context.Context, duration time.Duration) error {
	trading, stop := context.WithCancel(running)
	defer stop()
	defer context.AfterFunc(user, stop)()

	group, trading := errgroup.WithContext(trading)
	group.Go(func() error { return d.trade(trading) })
	group.Go(func() error {
		defer stop()
		return unlessStopped(trading, d.report(trading, duration))
	})
	if err := errors.Join(group.Wait(), running.Err()); err != nil {
		return err
	}

	fmt.Println("\nThe shop is closed. Waiting for the last changes with `tailrace wait`...")
	if err := d.awaitLoad(running); err != nil {
		return err
	}
	if _, err := d.tailrace("wait", "--timeout", "2m").Run(running); err != nil {
		return err
	}
	if err := testbed.Compare(running, d.source, d.target); err != nil {
		return err
	}
	rows, err := testbed.Value[int64](running, d.target,
		"SELECT (SELECT count(*) FROM customers) + (SELECT count(*) FROM products) + (SELECT count(*) FROM orders)")
	if err == nil {
		fmt.Printf("The target equals the source: every column of all %d rows was compared.\n", rows)
	}
	return err
}

// trade places orders until ctx ends. It finishes the last one, so that none commits after it returns.
func (d *demo) trade(ctx context.Context) error {
	whole := context.WithoutCancel(ctx)
	conn, err := d.source.Connect(whole)
	if err != nil {
		return err
	}
	defer conn.Close(whole)
	for tick := time.Tick(time.Second / ordersPerSecond); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		if _, err := conn.Exec(whole, "SELECT trade()"); err != nil {
			return fmt.Errorf("placing an order: %w", err)
		}
	}
}

// awaitLoad returns once tailrace has put rows in the target, and so is there for `tailrace wait` to ask.
func (d *demo) awaitLoad(ctx context.Context) error {
	return testbed.Poll(ctx, func() error {
		_, err := testbed.Value[int64](ctx, d.target, "SELECT id FROM orders LIMIT 1")
		return err
	})
}

// report prints a line now and then. It keeps quiet during the first load, whose progress bars own the terminal.
func (d *demo) report(ctx context.Context, duration time.Duration) error {
	if err := d.awaitLoad(ctx); err != nil {
		return err
	}
	if _, err := d.tailrace("wait", "--timeout", "10m").Run(ctx); err != nil {
		return err
	}
	fmt.Printf("\nLoaded. The shop takes %d orders a second. Press Ctrl-C to stop and compare.\n", ordersPerSecond)

	var end <-chan time.Time
	if duration > 0 {
		end = time.After(duration)
	}
	for tick := time.Tick(reportEvery); ; {
		if err := d.printLine(ctx); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-end:
			return nil
		case <-tick:
		}
	}
}

func (d *demo) printLine(ctx context.Context) error {
	lag, err := d.lag(ctx)
	if err != nil {
		return err
	}
	var (
		counts [2]int64
		group  errgroup.Group
	)
	for i, db := range []*testbed.Database{d.source, d.target} {
		group.Go(func() (err error) {
			counts[i], err = testbed.Value[int64](ctx, db, "SELECT count(*) FROM orders")
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	fmt.Printf("%s  orders in source %d, in target %d, lag %s\n",
		time.Now().Format(time.TimeOnly), counts[0], counts[1], lag.Round(100*time.Microsecond))
	return nil
}

// lag places an order and times it from its commit in the source to its arrival in the target.
func (d *demo) lag(ctx context.Context) (time.Duration, error) {
	target, err := d.target.Connect(ctx)
	if err != nil {
		return 0, err
	}
	defer target.Close(ctx)
	id, err := testbed.Value[int64](context.WithoutCancel(ctx), d.source,
		"INSERT INTO orders (customer_id, product_id, quantity, status) VALUES (1, 1, 1, 'express') RETURNING id")
	if err != nil {
		return 0, err
	}
	for committed := time.Now(); ; time.Sleep(time.Millisecond) {
		var arrived bool
		if err := target.QueryRow(ctx, "SELECT EXISTS (SELECT FROM orders WHERE id = $1)", id).Scan(&arrived); err != nil || arrived {
			return time.Since(committed), err
		}
	}
}

// unlessStopped drops an error that only says that ctx was cancelled.
func unlessStopped(ctx context.Context, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil
	}
	return err
}
