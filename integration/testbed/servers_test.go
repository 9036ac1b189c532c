package testbed_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace/tailrace/integration/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestPostgresKeepsSettingsPasswordAndRowsAcrossStops(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	pg := testbed.NewPostgres(t, testbed.PostgresOptions{Password: `p'a\ss@/`, Settings: map[string]string{"wal_level": "replica"}})
	db := testbed.NewDB(t, pg)
	db.MustExec("CREATE TABLE kept AS SELECT 7 AS id")

	for _, mode := range []testbed.StopMode{testbed.Fast, testbed.Immediate} {
		testbed.Must(t, pg.Stop(ctx, mode))
		requireError(t, db.Exec(ctx, "SELECT"), "connection refused")
		testbed.Must(t, pg.Start(ctx))
		if got := testbed.MustValue[string](db, "SELECT id || current_setting('wal_level') FROM kept"); got != "7replica" {
			t.Errorf("got %q after a restart", got)
		}
	}
	_, err := pgx.Connect(ctx, db.URLAs("postgres", "wrong"))
	requireError(t, err, "password authentication failed")

	testbed.Must(t, pg.Close())
	if _, err := os.Stat(pg.DataDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the data folder is still there: %v", err)
	}
}

func TestPostgresReportsWhyItCannotStart(t *testing.T) {
	t.Parallel()
	_, err := testbed.StartPostgres(testbed.Context(t), testbed.PostgresOptions{Settings: map[string]string{"no_such_setting": "1"}})
	requireError(t, err, "no_such_setting")
}

func TestClientPrograms(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	source, target := testbed.NewSource(t), testbed.NewTarget(t)
	source.MustRunFile("cases", "key-citext", "setup.sql")
	source.MustRunFile("cases", "interleaved-transactions", "setup.sql")
	testbed.Must(t, source.CopySchemaTo(ctx, target.Database))

	script := filepath.Join(t.TempDir(), "script.sql")
	testbed.Must(t, os.WriteFile(script, []byte("SELECT 1 / count(*) FROM moves;\nINSERT INTO moves VALUES (99);\n"), 0o600))
	requireError(t, target.RunFile(ctx, script), "division by zero")
	testbed.Run(t, source.Pgbench("--no-vacuum", "--transactions=1", "--file", script))
	if got := testbed.MustColumn[int](source, "SELECT id FROM moves ORDER BY id"); !slices.Equal(got, []int{1, 2, 3, 99}) {
		t.Errorf("got %v after pgbench", got)
	}
}

func TestDropRemovesSlotsInUse(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	db := testbed.NewSource(t)
	db.MustExec("SELECT pg_create_logical_replication_slot('idle', 'pgoutput')")
	conn, err := db.Connect(ctx)
	testbed.Must(t, err)
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, "SELECT pg_create_logical_replication_slot('held', 'pgoutput', true)")
	testbed.Must(t, err)
	if got := db.MustSlots(); !slices.Equal(got, []string{"held", "idle"}) {
		t.Fatalf("got slots %v", got)
	}

	testbed.Must(t, db.Drop(ctx))
	if got := db.MustSlots(); len(got) > 0 {
		t.Errorf("slots %v are left", got)
	}
}

func TestNATSKeepsItsStoreUntilWiped(t *testing.T) {
	t.Parallel()
	server := testbed.NewNATS(t, testbed.NATSOptions{})
	ctx := testbed.Context(t)
	connect := func() jetstream.JetStream {
		conn, err := nats.Connect(server.URL(), nats.NoReconnect())
		testbed.Must(t, err)
		t.Cleanup(conn.Close)
		js, err := jetstream.New(conn)
		testbed.Must(t, err)
		return js
	}
	_, err := connect().CreateStream(ctx, jetstream.StreamConfig{Name: "kept"})
	testbed.Must(t, err)

	testbed.Must(t, server.Restart(ctx))
	server.Kill()
	testbed.Must(t, server.Start(ctx))
	_, err = connect().Stream(ctx, "kept")
	testbed.Must(t, err)

	testbed.Must(t, server.Wipe())
	testbed.Must(t, server.Start(ctx))
	if _, err := connect().Stream(ctx, "kept"); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Errorf("got %v after a wipe, want no stream", err)
	}
}
