package testbed

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5"
)

// PostgresOptions says how a cluster differs from the default: wal_level=logical, ample slots,
// senders and connections, no fsync, and no passwords.
type PostgresOptions struct {
	// Settings override any server setting.
	Settings map[string]string
	// Password is the superuser's. If it is set, every login needs a password.
	Password string
	// Durable leaves fsync and all else that bears on speed at PostgreSQL's defaults.
	Durable bool
	// Target takes the programs from TAILRACE_TARGET_PG_BIN, if that is set.
	Target bool
}

func (o PostgresOptions) settings(port int) map[string]string {
	settings := map[string]string{
		"listen_addresses":        "127.0.0.1",
		"port":                    strconv.Itoa(port),
		"unix_socket_directories": "",
		"wal_level":               "logical",
		"max_replication_slots":   "100",
		"max_wal_senders":         "100",
		"max_connections":         "300",
		"password_encryption":     "scram-sha-256",
		"log_line_prefix":         "%m [%p] %d ",
	}
	if !o.Durable {
		settings["fsync"] = "off"
		settings["full_page_writes"] = "off"
		settings["jit"] = "off"
	}
	maps.Copy(settings, o.Settings)
	return settings
}

// StopMode is a way to stop a cluster.
type StopMode syscall.Signal

const (
	// Fast ends all sessions and writes a checkpoint.
	Fast = StopMode(syscall.SIGINT)
	// Immediate is a crash: the next start recovers from WAL.
	Immediate = StopMode(syscall.SIGQUIT)
)

// Postgres is a cluster on a loopback port. Start, Stop and Close must not overlap other calls.
type Postgres struct {
	Port    int
	DataDir string

	installation *installation
	password     string
	process      *Process
}

// StartPostgres creates a cluster and starts it. The programs are those that scripts/postgres
// finds or fetches; TAILRACE_PG_BIN names their folder outright.
func StartPostgres(ctx context.Context, options PostgresOptions) (*Postgres, error) {
	find := findInstallation
	if options.Target {
		find = findTargetInstallation
	}
	in, err := find()
	if err != nil {
		return nil, err
	}
	pg := &Postgres{installation: in, password: options.Password}
	if pg.Port, err = FreePort(); err != nil {
		return nil, err
	}
	if pg.DataDir, err = in.newDataDir(); err != nil {
		return nil, err
	}
	err = pg.configure(ctx, options)
	if err == nil {
		err = pg.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, pg.Close())
	}
	return pg, nil
}

// configure writes files, not command-line options, so that ALTER SYSTEM can override a setting.
func (pg *Postgres) configure(ctx context.Context, options PostgresOptions) error {
	file := filepath.Join(pg.DataDir, "postgresql.conf")
	conf, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	escape := strings.NewReplacer(`'`, `''`, `\`, `\\`)
	for name, value := range options.settings(pg.Port) {
		conf = fmt.Appendf(conf, "%s = '%s'\n", name, escape.Replace(value))
	}
	if err := os.WriteFile(file, conf, 0o600); err != nil || pg.password == "" {
		return err
	}

	single := pg.installation.serverCommand("postgres", "--single", "-D", pg.DataDir, "-c", "exit_on_error=on", "postgres")
	single.Stdin = strings.NewReader(fmt.Sprintf("ALTER ROLE %s PASSWORD E'%s'\n", superuser, escape.Replace(pg.password)))
	if _, err := single.Run(ctx); err != nil {
		return err
	}
	const rules = "host all all 127.0.0.1/32 scram-sha-256\nhost replication all 127.0.0.1/32 scram-sha-256\n"
	return os.WriteFile(filepath.Join(pg.DataDir, "pg_hba.conf"), []byte(rules), 0o600)
}

// Start starts a stopped cluster on its port, and waits until it accepts connections.
func (pg *Postgres) Start(ctx context.Context) error {
	if pg.process != nil && !pg.process.Exited() {
		return errors.New("the cluster is already running")
	}
	process, err := pg.installation.serverCommand("postgres", "-D", pg.DataDir).Start()
	if err != nil {
		return err
	}
	pg.process = process
	return process.waitUntil(ctx, "accept connections", func() bool {
		// The lock file holds the server's PID on its first line and its state on the eighth.
		lock, _ := os.ReadFile(filepath.Join(pg.DataDir, "postmaster.pid"))
		lines := strings.Split(string(lock), "\n")
		return len(lines) >= 8 && lines[0] == strconv.Itoa(process.PID()) && strings.TrimSpace(lines[7]) == "ready"
	})
}

// Stop stops the cluster, if it runs, and waits until it has gone.
func (pg *Postgres) Stop(ctx context.Context, mode StopMode) error {
	if pg.process == nil {
		return nil
	}
	if err := pg.process.Signal(syscall.Signal(mode)); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	_, err := pg.process.Wait(ctx)
	return err
}

// Close stops the cluster and removes its files.
func (pg *Postgres) Close() error {
	return errors.Join(pg.Stop(context.Background(), Immediate), os.RemoveAll(pg.DataDir))
}

// PID returns the postmaster's process ID.
func (pg *Postgres) PID() int { return pg.process.PID() }

// Log returns the server's log since its last start.
func (pg *Postgres) Log() string { return pg.process.Stderr() }

// Database names a database of the cluster, which need not exist.
func (pg *Postgres) Database(name string) *Database { return &Database{Cluster: pg, Name: name} }

// Admin returns the maintenance database.
func (pg *Postgres) Admin() *Database { return pg.Database("postgres") }

// CreateDatabase creates a database. The options are SQL, such as "TEMPLATE shop", or empty.
func (pg *Postgres) CreateDatabase(ctx context.Context, name, options string) (*Database, error) {
	if err := pg.Admin().Exec(ctx, "CREATE DATABASE "+pgx.Identifier{name}.Sanitize()+" "+options); err != nil {
		return nil, err
	}
	return pg.Database(name), nil
}

// MajorVersion returns the server's major version, such as 17.
func (pg *Postgres) MajorVersion(ctx context.Context) (int, error) {
	return Value[int](ctx, pg.Admin(), "SELECT current_setting('server_version_num')::int / 10000")
}
