package testbed

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// Patience bounds each wait in a test. Only a failing test spends it.
const Patience = 3 * time.Minute

// Main runs a package's tests and clears up before it exits. Call it from TestMain.
func Main(m *testing.M) {
	code := m.Run()
	Shutdown()
	os.Exit(code)
}

// Must fails the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Context returns a context that ends after [Patience]. It also works in cleanup functions.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Eventually waits until check returns nil, and fails the test with its last error after [Patience].
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	Must(t, Poll(Context(t), check))
}

// Testdata returns the absolute path of something in integration/testdata.
func Testdata(t testing.TB, elements ...string) string {
	t.Helper()
	path, err := TestdataPath(elements...)
	Must(t, err)
	return path
}

// NewPostgres starts a cluster for this test alone: one to stop, or with settings of its own.
func NewPostgres(t testing.TB, options PostgresOptions) *Postgres {
	t.Helper()
	pg, err := StartPostgres(Context(t), options)
	Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("PostgreSQL on port %d:\n%s", pg.Port, tail(pg.Log()))
		}
		Must(t, pg.Close())
	})
	return pg
}

// NewNATS starts a NATS server for this test alone.
func NewNATS(t testing.TB, options NATSOptions) *NATS {
	t.Helper()
	_, err := natsBinary() // a cold build may outlast Patience
	Must(t, err)
	n, err := StartNATS(Context(t), options)
	Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("NATS on port %d:\n%s", n.Port, tail(n.Log()))
		}
		Must(t, n.Close())
	})
	return n
}

// DB is a test's own database.
type DB struct {
	*Database
	t testing.TB
}

var sharedSource, sharedTarget = sharedCluster(PostgresOptions{}), sharedCluster(PostgresOptions{Target: true})

func sharedCluster(options PostgresOptions) func() (*Postgres, error) {
	return sync.OnceValues(func() (*Postgres, error) { return StartPostgres(context.Background(), options) })
}

// NewSource creates a database in the source cluster that the package's tests share. Any options
// are those of CREATE DATABASE. The database and its slots are dropped when the test ends.
//
// Creating a slot waits for every open write transaction of a cluster, so a test that keeps one
// open for long takes a cluster of its own.
func NewSource(t testing.TB, options ...string) *DB {
	t.Helper()
	return newSharedDB(t, sharedSource, options)
}

// NewTarget is [NewSource] for the shared target cluster.
func NewTarget(t testing.TB, options ...string) *DB {
	t.Helper()
	return newSharedDB(t, sharedTarget, options)
}

func newSharedDB(t testing.TB, cluster func() (*Postgres, error), options []string) *DB {
	t.Helper()
	pg, err := cluster()
	Must(t, err)
	db := NewDB(t, pg, options...)
	t.Cleanup(func() {
		if t.Failed() {
			ownLines := regexp.MustCompile(`(?m)^.*\] `+db.Name+` .*\n(\t.*\n)*`).FindAllString(pg.Log(), -1)
			t.Logf("PostgreSQL's log for %s:\n%s", db.Name, tail(strings.Join(ownLines, "")))
		}
		Must(t, db.Drop(Context(t)))
	})
	return db
}

var (
	databaseCount atomic.Int64
	notInNames    = regexp.MustCompile(`[^a-z0-9]+`)
)

// NewDB creates a uniquely named database, which lasts as long as the cluster.
func NewDB(t testing.TB, pg *Postgres, options ...string) *DB {
	t.Helper()
	name := fmt.Sprintf("%.30s_%d", notInNames.ReplaceAllString(strings.ToLower(t.Name()), "_"), databaseCount.Add(1))
	db, err := pg.CreateDatabase(Context(t), name, strings.Join(options, " "))
	Must(t, err)
	return &DB{Database: db, t: t}
}

// MustExec is [Database.Exec].
func (db *DB) MustExec(sql string, args ...any) {
	db.t.Helper()
	Must(db.t, db.Exec(Context(db.t), sql, args...))
}

// MustRunFile is [Database.RunFile] for a file in integration/testdata.
func (db *DB) MustRunFile(elements ...string) {
	db.t.Helper()
	Must(db.t, db.RunFile(Context(db.t), Testdata(db.t, elements...)))
}

// MustSlots is [Database.Slots].
func (db *DB) MustSlots() []string {
	db.t.Helper()
	slots, err := db.Slots(Context(db.t))
	Must(db.t, err)
	return slots
}

// MustValue is [Value].
func MustValue[T any](db *DB, sql string, args ...any) T {
	db.t.Helper()
	value, err := Value[T](Context(db.t), db.Database, sql, args...)
	Must(db.t, err)
	return value
}

// MustColumn is [Column].
func MustColumn[T any](db *DB, sql string, args ...any) []T {
	db.t.Helper()
	values, err := Column[T](Context(db.t), db.Database, sql, args...)
	Must(db.t, err)
	return values
}

// RequireEqual fails the test unless [Compare] finds the target equal to the source now.
func RequireEqual(t testing.TB, source, target *DB, tables ...string) {
	t.Helper()
	Must(t, Compare(Context(t), source.Database, target.Database, tables...))
}

// EventuallyEqual waits until [Compare] finds the target equal to the source.
func EventuallyEqual(t testing.TB, source, target *DB, tables ...string) {
	t.Helper()
	ctx := Context(t)
	Must(t, Poll(ctx, func() error { return Compare(ctx, source.Database, target.Database, tables...) }))
}

// TestProcess is a test's own process.
type TestProcess struct {
	*Process
	t testing.TB
}

// Tailrace returns a command that runs the tailrace binary in a new, empty working directory.
func Tailrace(t testing.TB, args ...string) Command {
	t.Helper()
	binary, err := TailraceBinary()
	Must(t, err)
	dir, err := TempDir("work")
	Must(t, err)
	t.Cleanup(func() { Must(t, os.RemoveAll(dir)) })
	return Command{Path: binary, Args: args, Dir: dir}
}

// Start starts a command. When the test ends the process is killed, a race report in its output
// fails the test, and a failed test shows the output.
func Start(t testing.TB, command Command) *TestProcess {
	t.Helper()
	p, err := command.Start()
	Must(t, err)
	t.Cleanup(func() {
		p.Kill()
		if race := p.RaceReport(); race != "" {
			t.Errorf("%s has a data race:\n%s", p.name(), race)
		}
		if t.Failed() {
			t.Log(p.Report())
		}
	})
	return &TestProcess{Process: p, t: t}
}

// Run runs a command to its end, and fails the test unless it exits with status 0.
func Run(t testing.TB, command Command) *TestProcess {
	t.Helper()
	p := Start(t, command)
	p.MustExit(0)
	return p
}

// MustExit waits for the process to end, and fails the test unless it has this exit code.
func (p *TestProcess) MustExit(want int) {
	p.t.Helper()
	code, err := p.Wait(Context(p.t))
	Must(p.t, err)
	if code != want {
		p.t.Fatalf("%s ended with %s, want exit status %d", p.name(), p.State(), want)
	}
}

// MustLog is [Process.WaitForLog].
func (p *TestProcess) MustLog(text string) {
	p.t.Helper()
	Must(p.t, p.WaitForLog(Context(p.t), text))
}

// MustStop sends SIGTERM, and fails the test unless the process then exits with status 0.
func (p *TestProcess) MustStop() {
	p.t.Helper()
	Must(p.t, p.Signal(syscall.SIGTERM))
	p.MustExit(0)
}
