package testbed

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Database is one database of a cluster. Each call opens a superuser connection of its own, so
// calls may overlap, a restart does no harm, and no idle session is left in the way.
type Database struct {
	Cluster *Postgres
	Name    string
}

// URL returns the superuser's connection string.
func (db *Database) URL() string { return db.URLAs(superuser, db.Cluster.password) }

// URLAs returns a connection string for a role. The password may be empty.
func (db *Database) URLAs(role, password string) string {
	address := url.URL{Scheme: "postgres", User: url.User(role), Host: loopback(db.Cluster.Port), Path: "/" + db.Name}
	if password != "" {
		address.User = url.UserPassword(role, password)
	}
	return address.String()
}

// Connect opens a connection, which the caller closes.
func (db *Database) Connect(ctx context.Context) (*pgx.Conn, error) {
	config, err := pgx.ParseConfig(db.URL() + "?sslmode=disable")
	if err != nil {
		return nil, err
	}
	config.RuntimeParams = map[string]string{"application_name": "testbed"}
	return pgx.ConnectConfig(ctx, config)
}

// Exec runs SQL. Without arguments it may hold several statements, which form one transaction.
func (db *Database) Exec(ctx context.Context, sql string, args ...any) error {
	conn, err := db.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql, args...)
	return db.explain(sql, err)
}

// Value returns the result of a query that gives exactly one row of one column.
func Value[T any](ctx context.Context, db *Database, sql string, args ...any) (T, error) {
	values, err := Column[T](ctx, db, sql, args...)
	if err == nil && len(values) != 1 {
		err = db.explain(sql, fmt.Errorf("got %d rows, want 1", len(values)))
	}
	if err != nil {
		var zero T
		return zero, err
	}
	return values[0], nil
}

// Column returns the result of a query that gives one column.
func Column[T any](ctx context.Context, db *Database, sql string, args ...any) ([]T, error) {
	conn, err := db.Connect(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	rows, _ := conn.Query(ctx, sql, args...)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	return values, db.explain(sql, err)
}

func (db *Database) explain(sql string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("in database %s: %.200s: %w", db.Name, strings.TrimSpace(sql), err)
}

// Psql returns a psql command for the database that stops at the first error.
func (db *Database) Psql(args ...string) Command {
	return db.client("psql", append([]string{"--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"}, args...))
}

// Pgbench returns a pgbench command for the database.
func (db *Database) Pgbench(args ...string) Command { return db.client("pgbench", args) }

// PgDump returns a pg_dump command for the database.
func (db *Database) PgDump(args ...string) Command { return db.client("pg_dump", args) }

func (db *Database) client(program string, args []string) Command {
	return Command{
		Path: filepath.Join(db.Cluster.installation.bin, program),
		Args: append(slices.Clip(args), db.URL()),
	}
}

// RunFile runs a SQL file through psql.
func (db *Database) RunFile(ctx context.Context, path string) error {
	_, err := db.Psql("--file", path).Run(ctx)
	return err
}

// CopySchemaTo creates the database's tables, types and so on in another, without rows or publications.
func (db *Database) CopySchemaTo(ctx context.Context, target *Database) error {
	schema, err := db.PgDump("--schema-only", "--no-publications", "--no-subscriptions").Run(ctx)
	if err != nil {
		return err
	}
	restore := target.Psql()
	restore.Stdin = strings.NewReader(schema)
	_, err = restore.Run(ctx)
	return err
}

// Slots returns the names of the database's replication slots.
func (db *Database) Slots(ctx context.Context) ([]string, error) {
	return Column[string](ctx, db.Cluster.Admin(),
		"SELECT slot_name::text FROM pg_replication_slots WHERE database = $1 ORDER BY 1", db.Name)
}

// Drop ends the database's sessions and drops it with its replication slots, if it exists.
func (db *Database) Drop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	admin := db.Cluster.Admin()
	if _, err := db.Slots(ctx); err != nil {
		return err // no use in retrying on a cluster that is down
	}
	// DROP DATABASE takes idle slots with it, but a slot stays active until its session has gone.
	return Poll(ctx, func() error {
		return errors.Join(
			admin.Exec(ctx, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", db.Name),
			admin.Exec(ctx, "DROP DATABASE IF EXISTS "+pgx.Identifier{db.Name}.Sanitize()))
	})
}

// Poll calls check, ever less often, until it returns nil. If ctx ends first, the error holds the
// last complaint that check made in time.
func Poll(ctx context.Context, check func() error) error {
	var last error
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up (%w): %w", ctx.Err(), last)
		case <-time.After(pause):
		}
	}
}
