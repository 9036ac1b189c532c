package integration_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// onBothConnectionKinds runs a test on an ordinary and on a replication connection.
func onBothConnectionKinds(t *testing.T, url string, test func(*testing.T, *pgconn.PgConn)) {
	endpoint := postgres.Endpoint{Role: "source", URL: url}
	t.Run("ordinary", func(t *testing.T) {
		conn, err := endpoint.Connect(testbed.Context(t))
		testbed.Must(t, err)
		defer conn.Close(testbed.Context(t))
		test(t, conn.PgConn())
	})
	t.Run("replication", func(t *testing.T) {
		conn, err := endpoint.ConnectReplication(testbed.Context(t))
		testbed.Must(t, err)
		defer conn.Close(testbed.Context(t))
		test(t, conn)
	})
}

func requireQueryText(t *testing.T, conn *pgconn.PgConn, expression, want string) {
	t.Helper()
	results, err := conn.Exec(testbed.Context(t), "SELECT "+expression).ReadAll()
	testbed.Must(t, err)
	if got := string(results[0].Rows[0][0]); got != want {
		t.Errorf("%s: got %q, want %q", expression, got, want)
	}
}

func TestConnectPinsTheSession(t *testing.T) {
	t.Parallel()
	db := testbed.NewSource(t, "ENCODING 'LATIN1' LC_COLLATE 'C' LC_CTYPE 'C' TEMPLATE template0")
	const awkward = `it's "a" \.`
	db.MustExec(`CREATE TABLE orders (); CREATE TABLE "it's ""a"" \." ()`)
	major, err := db.Cluster.MajorVersion(testbed.Context(t))
	testbed.Must(t, err)

	timeouts := []string{"statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"}
	for name, since := range map[string]int{"idle_session_timeout": 14, "transaction_timeout": 17} {
		if major >= since {
			timeouts = append(timeouts, name)
		}
	}
	settings := []string{
		"DateStyle = 'German'", "IntervalStyle = sql_standard", "extra_float_digits = -5", "bytea_output = escape",
		"xmloption = document", "array_nulls = off", "standard_conforming_strings = off", "quote_all_identifiers = on",
		"default_transaction_isolation = serializable", "jit = on",
	}
	for _, name := range timeouts {
		settings = append(settings, name+" = '1h'")
	}
	alter := "; ALTER DATABASE " + postgres.QuoteIdentifier(db.Name) + " SET "
	db.MustExec(alter + strings.Join(settings, alter))

	url := fmt.Sprintf("host=127.0.0.1 port=%d user=postgres dbname=%s timezone=Asia/Tokyo options='-c search_path=public'",
		db.Cluster.Port, db.Name)
	onBothConnectionKinds(t, url, func(t *testing.T, conn *pgconn.PgConn) {
		for expression, want := range map[string]string{
			"'01/02/2024 03:04+01'::timestamptz":       "2024-01-02 02:04:00+00",
			"'1 year 2 days'::interval":                "1 year 2 days",
			"1 / 1024::float8 + 1000000":               "1000000.0009765625",
			`'\x01'::bytea`:                            `\x01`,
			"1234.5::money":                            "$1,234.50",
			"('{NULL}'::text[])[1] IS NULL":            "t",
			"'text'::xml":                              "text",
			"chr(233)":                                 "é",
			"'public.orders'::regclass":                "public.orders",
			"current_setting('row_security')":          "off",
			"current_setting('jit')":                   "off",
			"current_setting('transaction_isolation')": "read committed",
			postgres.QuoteLiteral(awkward):             awkward,
			"count(*) FROM " + postgres.QuoteIdentifier("public", awkward): "0",
		} {
			requireQueryText(t, conn, expression, want)
		}
		for _, name := range timeouts {
			requireQueryText(t, conn, "current_setting('"+name+"')", "0")
		}
		if got := postgres.MajorVersion(conn); got != major {
			t.Errorf("major version %d, want %d", got, major)
		}
	})
}

func TestConnectPassesSQLASCIIBytesThrough(t *testing.T) {
	t.Parallel()
	db := testbed.NewSource(t, "ENCODING 'SQL_ASCII' LC_COLLATE 'C' LC_CTYPE 'C' TEMPLATE template0")
	onBothConnectionKinds(t, db.URL(), func(t *testing.T, conn *pgconn.PgConn) {
		requireQueryText(t, conn, `E'\xe9'`, "\xe9")
	})

	conn, err := postgres.Endpoint{URL: db.URL()}.Connect(testbed.Context(t))
	testbed.Must(t, err)
	defer conn.Close(testbed.Context(t))
	_, err = conn.Exec(testbed.Context(t), "CREATE TABLE public.t (a text)")
	testbed.Must(t, err)
	_, err = conn.Exec(testbed.Context(t), "INSERT INTO public.t VALUES ($1)", "\xe9")
	testbed.Must(t, err)
	requireQueryText(t, conn.PgConn(), "a FROM public.t", "\xe9")
}

func TestConnectCancelsTheStatementOnTheServer(t *testing.T) {
	t.Parallel()
	db := testbed.NewSource(t)
	onBothConnectionKinds(t, db.URL(), func(t *testing.T, conn *pgconn.PgConn) {
		awaitSleepers := func(want int) {
			testbed.Eventually(t, func() error {
				const sql = "SELECT count(*) FROM pg_stat_activity WHERE pid = $1 AND wait_event = 'PgSleep'"
				if got := testbed.MustValue[int](db, sql, conn.PID()); got != want {
					return fmt.Errorf("%d statements sleep, want %d", got, want)
				}
				return nil
			})
		}
		ctx, cancel := context.WithCancel(testbed.Context(t))
		defer cancel()
		result := conn.Exec(ctx, "SELECT pg_sleep(3600)")
		awaitSleepers(1)
		cancel()
		if err := result.Close(); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want the context's error", err)
		}
		awaitSleepers(0)
	})
}

func TestConnectKeepsAStreamThroughAnInterruptedWait(t *testing.T) {
	t.Parallel()
	db, ctx := testbed.NewSource(t), testbed.Context(t)
	db.MustExec("CREATE TABLE t (); CREATE PUBLICATION p FOR TABLE t")
	conn, err := postgres.Endpoint{URL: db.URL()}.ConnectReplication(ctx)
	testbed.Must(t, err)
	defer conn.Close(ctx)
	testbed.Must(t, conn.Exec(ctx, "CREATE_REPLICATION_SLOT interrupted_wait TEMPORARY LOGICAL pgoutput").Close())
	conn.Frontend().SendQuery(&pgproto3.Query{
		String: "START_REPLICATION SLOT interrupted_wait LOGICAL 0/0 (proto_version '1', publication_names 'p')",
	})
	testbed.Must(t, conn.Frontend().Flush())

	for !pgconn.Timeout(err) {
		testbed.Must(t, err)
		brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		_, err = conn.ReceiveMessage(brief)
		cancel()
	}
	db.MustExec("INSERT INTO t DEFAULT VALUES")
	for {
		message, err := conn.ReceiveMessage(ctx)
		testbed.Must(t, err)
		if failure, ok := message.(*pgproto3.ErrorResponse); ok {
			t.Fatal(failure.Message)
		}
		if data, ok := message.(*pgproto3.CopyData); ok && data.Data[0] == 'w' {
			return
		}
	}
}

func TestConnectionLossIsTransient(t *testing.T) {
	t.Parallel()
	onBothConnectionKinds(t, testbed.NewSource(t).URL(), func(t *testing.T, conn *pgconn.PgConn) {
		for _, sql := range []string{"SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"} {
			if err := postgres.Classify(conn.Exec(testbed.Context(t), sql).Close()); !fault.IsTransient(err) {
				t.Errorf("%s: got %v, want a transient error", sql, err)
			}
		}
	})
}

func TestConnectFailuresNameCauseAndFix(t *testing.T) {
	t.Parallel()
	const password = "hunter2"
	ctx := testbed.Context(t)
	pg := testbed.NewPostgres(t, testbed.PostgresOptions{Password: password, Settings: map[string]string{"max_wal_senders": "1"}})
	testbed.Must(t, pg.Admin().Exec(ctx, `
		CREATE ROLE app LOGIN PASSWORD 'hunter2';
		CREATE ROLE limited LOGIN PASSWORD 'hunter2' CONNECTION LIMIT 0;
		REVOKE CONNECT ON DATABASE template1 FROM PUBLIC`))
	rules := "host all ghost 127.0.0.1/32 trust\nhost all postgres,app,limited 127.0.0.1/32 md5\n"
	testbed.Must(t, pg.Stop(ctx, testbed.Fast))
	testbed.Must(t, os.WriteFile(filepath.Join(pg.DataDir, "pg_hba.conf"), []byte(rules), 0o600))
	testbed.Must(t, pg.Start(ctx))

	closedPort, err := testbed.FreePort()
	testbed.Must(t, err)
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer silent.Close()

	requireFailure := func(settings, cause, fix string) {
		t.Helper()
		url := fmt.Sprintf("host=127.0.0.1 port=%d user=app password=%s dbname=postgres passfile=none %s", pg.Port, password, settings)
		_, err := postgres.Endpoint{Role: "source", URL: url}.ConnectReplication(ctx)
		gotCause, gotFix, _ := strings.Cut(fmt.Sprint(err), "\n  fix: ")
		if !strings.HasPrefix(gotCause, "cannot connect to source (host ") || !strings.Contains(gotCause, cause) ||
			!strings.Contains(gotFix, fix) || strings.ContainsAny(gotCause+gotFix, "\n\t") ||
			strings.Contains(gotCause+gotFix, password) || fault.IsTransient(err) {
			t.Errorf("%s: got %q, want %q with the fix %q", settings, err, cause, fix)
		}
	}
	requireFailure("password=hunter22", "password authentication failed", "the password is right")
	requireFailure("password=''", "none was given", "PGPASSWORD")
	requireFailure("user=ghost", `role "ghost" does not exist`, `CREATE ROLE "ghost"`)
	requireFailure("user=stranger", "no pg_hba.conf entry", `host "postgres" "stranger"`)
	requireFailure("", "lacks the REPLICATION right", `ALTER ROLE "app" REPLICATION`)
	requireFailure("user=postgres dbname=absent", "the database does not exist", `CREATE DATABASE "absent"`)
	requireFailure("user=postgres colour=red", `"colour"`, "that parameter")
	requireFailure("sslmode=require", "does not offer TLS", "sslmode=disable")
	requireFailure(fmt.Sprint("port=", closedPort), "refused", "PostgreSQL is running")
	requireFailure("host=/no/such/folder", "no socket", "unix_socket_directories")
	requireFailure(fmt.Sprint("connect_timeout=1 port=", silent.Addr().(*net.TCPAddr).Port), "did not answer", "connect_timeout")

	for url, fix := range map[string]string{
		pg.Database("template1").URLAs("app", password): `GRANT CONNECT ON DATABASE "template1" TO "app"`,
		pg.Admin().URLAs("limited", password):           "CONNECTION LIMIT",
	} {
		if _, err := (postgres.Endpoint{Role: "source", URL: url}).Connect(ctx); !strings.Contains(fmt.Sprint(err), fix) {
			t.Errorf("got %q, want the fix %q", err, fix)
		}
	}

	testbed.Eventually(t, func() error {
		sender, err := postgres.Endpoint{URL: pg.Admin().URL()}.ConnectReplication(ctx)
		if err == nil {
			t.Cleanup(func() { sender.Close(testbed.Context(t)) })
		}
		return err
	})
	requireFailure("user=postgres", "max_wal_senders", "raise max_wal_senders")
}

func TestConnectExplainsCertificateFailures(t *testing.T) {
	t.Parallel()
	ctx := testbed.Context(t)
	pg := testbed.NewPostgres(t, testbed.PostgresOptions{})

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testbed.Must(t, err)
	template := &x509.Certificate{DNSNames: []string{"db.invalid"}, NotAfter: time.Now().Add(time.Hour)}
	template.Subject.CommonName = "db.invalid"
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	testbed.Must(t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	testbed.Must(t, err)
	for name, block := range map[string]*pem.Block{
		"server.crt": {Type: "CERTIFICATE", Bytes: certificate},
		"server.key": {Type: "PRIVATE KEY", Bytes: keyBytes},
	} {
		// The server takes a key only if it is private, and its own or root's: it writes this one itself.
		path := filepath.Join(pg.DataDir, name)
		testbed.Must(t, pg.Admin().Exec(ctx, "COPY (SELECT) TO "+postgres.QuoteLiteral(path)))
		testbed.Must(t, os.Chmod(path, 0o600))
		testbed.Must(t, os.WriteFile(path, pem.EncodeToMemory(block), 0o600))
	}
	testbed.Must(t, pg.Admin().Exec(ctx, "ALTER SYSTEM SET ssl = on"))
	testbed.Must(t, pg.Stop(ctx, testbed.Fast))
	testbed.Must(t, pg.Start(ctx))

	// hostaddr makes the connection go to loopback with no name looked up.
	url := fmt.Sprintf("hostaddr=127.0.0.1 port=%d user=postgres dbname=postgres ", pg.Port)
	trusted := fmt.Sprintf(" sslrootcert='%s'", filepath.Join(pg.DataDir, "server.crt"))
	for settings, want := range map[string]string{
		"host=db.invalid":              "signed by an unknown authority",
		"host=other.invalid" + trusted: "is for another host",
	} {
		if _, err := (postgres.Endpoint{URL: url + settings}).Connect(ctx); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %q, want %q", settings, err, want)
		}
	}
	onBothConnectionKinds(t, url+"host=db.invalid"+trusted, func(t *testing.T, conn *pgconn.PgConn) {
		requireQueryText(t, conn, "ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", "t")
	})
}
