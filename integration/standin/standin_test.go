package standin_test

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/snowflakedb/gosnowflake/v2"

	"github.com/tailrace/tailrace/integration/standin"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T) *standin.Server {
	t.Helper()
	server := must(standin.Start(t.TempDir()))
	t.Cleanup(func() {
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	})
	return server
}

// client is one session.
type client struct {
	t    *testing.T
	conn *sql.Conn
}

func connect(t *testing.T, server *standin.Server, options ...string) client {
	t.Helper()
	db := must(server.Open(options...))
	conn := must(db.Conn(t.Context()))
	t.Cleanup(func() { _ = errors.Join(conn.Close(), db.Close()) })
	return client{t, conn}
}

func errorNumber(err error) string {
	if e, ok := errors.AsType[*gosnowflake.SnowflakeError](err); ok {
		return fmt.Sprintf("error %d (%s)", e.Number, e.Message)
	}
	return fmt.Sprint(err)
}

// ask gives a statement's rows as "a,b;c,d", or its error.
func (c client) ask(ctx context.Context, statement string, args ...any) string {
	rows, err := c.conn.QueryContext(ctx, statement, args...)
	if err != nil {
		return errorNumber(err)
	}
	defer rows.Close()
	var lines []string
	for rows.Next() {
		cells := make([]any, len(must(rows.Columns())))
		for i := range cells {
			cells[i] = new(sql.NullString)
		}
		if err := rows.Scan(cells...); err != nil {
			return err.Error()
		}
		texts := make([]string, len(cells))
		for i, cell := range cells {
			texts[i] = "NULL"
			if value, _ := cell.(*sql.NullString); value.Valid {
				texts[i] = value.String
			}
		}
		lines = append(lines, strings.Join(texts, ","))
	}
	if err := rows.Err(); err != nil {
		return errorNumber(err)
	}
	return strings.Join(lines, ";")
}

// run runs one statement a line. A line must succeed, unless it ends in "=> error N";
// "=> rows" gives the expected result.
func (c client) run(script string) {
	c.t.Helper()
	for line := range strings.Lines(strings.TrimSpace(script)) {
		statement, want, checked := strings.Cut(line, "=>")
		got, want := c.ask(c.t.Context(), statement), strings.TrimSpace(want)
		failed := strings.HasPrefix(got, "error ")
		if failed && !strings.HasPrefix(got, want+" (") || !failed && checked && got != want {
			c.t.Fatalf("%s\n got: %s\nwant: %s", strings.TrimSpace(statement), got, want)
		}
	}
}

var rules = map[string]string{
	"duplicate merge sources": `
		CREATE TABLE t (k INT, v INT)
		CREATE TABLE s (k INT, v INT)
		INSERT INTO s VALUES (1, 1), (1, 2)
		MERGE INTO t USING s ON t.k = s.k WHEN NOT MATCHED THEN INSERT VALUES (s.k, s.v) => 2
		MERGE INTO t USING s ON t.k = s.k WHEN MATCHED THEN UPDATE SET v = s.v => error 100090
		MERGE INTO t USING s ON t.k = s.k WHEN MATCHED AND s.v = 1 THEN DELETE WHEN MATCHED THEN UPDATE SET v = 0 => error 100090
		MERGE INTO t USING s ON t.k = s.k WHEN MATCHED AND s.v = 2 THEN UPDATE SET t.v = 7 => 2
		SELECT v FROM t => 7;7
		MERGE INTO t USING s ON t.k = s.k WHEN MATCHED THEN DELETE => 2
		SELECT COUNT(*) FROM t => 0`,
	"merge shapes": `
		CREATE TABLE t (k INT)
		MERGE INTO t USING t s ON t.k = s.k WHEN MATCHED THEN DELETE WHEN MATCHED AND s.k = 1 THEN DELETE => error 1003
		MERGE INTO t USING t s ON t.k = s.k WHEN NOT MATCHED BY SOURCE THEN DELETE => error 1003
		MERGE INTO t USING t s ON t.k = s.k WHEN NOT MATCHED THEN INSERT VALUES (t.k) => error 904`,
	"ddl commits": `
		CREATE TABLE t (k INT)
		BEGIN
		INSERT INTO t VALUES (1)
		CREATE TEMPORARY TABLE u (k INT)
		ROLLBACK
		SELECT k FROM t => 1
		SELECT COUNT(*) FROM u => 0`,
	"truncate rolls back": `
		CREATE TABLE t (k INT)
		INSERT INTO t VALUES (1)
		BEGIN
		TRUNCATE TABLE t
		SELECT COUNT(*) FROM t => 0
		ROLLBACK
		SELECT k FROM t => 1`,
	"failure leaves the transaction open": `
		COMMIT
		ROLLBACK
		CREATE TABLE t (k INT)
		BEGIN
		INSERT INTO t VALUES (1)
		BEGIN
		INSERT INTO t VALUES ('x') => error 100038
		COMMIT
		SELECT k FROM t => 1`,
	"constraints": `
		CREATE TABLE t (k INT, v VARCHAR(2), b BINARY(1), n NUMBER(3,1), PRIMARY KEY (k))
		INSERT INTO t (k, v, n) VALUES (1, 'éé', 0.25), (1, '', NULL) => 2
		SELECT v, n FROM t ORDER BY n => éé,0.3;,NULL
		INSERT INTO t (v) VALUES ('a') => error 100072
		INSERT INTO t (k, v) VALUES (2, 'abc') => error 100078
		UPDATE t SET v = v || 'x' => error 100078
		UPDATE t SET b = TO_BINARY('0102') => error 100078
		UPDATE t SET n = 100 => error 100038
		UPDATE t SET n = 'NaN' => error 100038
		SELECT REPEAT('x', 16777217)::VARCHAR => error 100078
		SELECT LENGTH(REPEAT('x', 16777217)::VARCHAR(134217728)) => 16777217
		CREATE TABLE u (n NUMBER(39,0)) => error 1003
		CREATE TABLE u (n NUMBER(38,38)) => error 1003`,
	"names": `
		CREATE TABLE t (a INT, "a" INT, "b""c" INT)
		CREATE TABLE "t" (z INT)
		INSERT INTO "T" VALUES (1, 2, 3)
		SELECT a, "A", "a", "b""c" FROM t => 1,1,2,3
		SELECT a FROM "t" => error 904
		SELECT * FROM "tt" => error 2003
		CREATE TABLE u (a INT, "A" INT) => error 2025
		CREATE TABLE order (a INT) => error 1003
		CREATE TEMPORARY TABLE analytics.public.t (other INT)
		SELECT a FROM t => error 904
		DROP TABLE t
		SELECT a FROM t => 1`,
	"values": `
		SELECT 0.1234567890123::FLOAT, 'NaN'::FLOAT = 'NaN'::FLOAT, '-inf'::FLOAT => 0.1234567890123,true,-inf
		SELECT 'a\tb' = 'a\x09b', 'it\'s', 'it''s', 'a\\b', '\z', $$a\b$$ => true,it's,it's,a\b,z,a\b
		SELECT NULL = NULL, EQUAL_NULL(NULL, NULL) => NULL,true
		SELECT 99999999999999999999999999999999999999, 0.5::NUMBER(2,2), -2 * 1.5 + 1 => 99999999999999999999999999999999999999,0.50,-2.0
		SELECT '1969-12-31 23:59:59.25'::TIMESTAMP_NTZ, '2020-01-01 01:00:00+01'::TIMESTAMP_TZ => 1969-12-31T23:59:59.25Z,2020-01-01T00:00:00Z
		SELECT '0001-01-02'::DATE, '01:02:03.5'::TIME => 0001-01-02T00:00:00Z,0001-01-01T01:02:03.5Z
		SELECT '2020-01-01 00:00:00.123456'::TIMESTAMP::VARCHAR => 2020-01-01 00:00:00.123
		SELECT TO_VARCHAR('2020-01-01 00:00:00.123456'::TIMESTAMP, 'HH24:MI:SS.FF6') => 00:00:00.123456
		SELECT TO_NUMBER('ff', 'XXX'), '2020-01-01 01:00:00.5 +01:00'::TIMESTAMP_TZ => 255,2020-01-01T00:00:00.5Z
		SELECT 'infinity'::TIMESTAMP => error 100038
		SELECT '24:00:00'::TIME => error 100038
		SELECT 5::TIMESTAMP => error 2023`,
	"negative zero": `
		CREATE TABLE t (f FLOAT)
		INSERT INTO t VALUES (0)
		UPDATE t SET f = '-0' WHERE f = 0
		SELECT f FROM t => -0`,
	"variant": `
		CREATE TABLE t (v VARIANT)
		INSERT INTO t SELECT '{}' => error 2023
		INSERT INTO t VALUES (PARSE_JSON('{}')) => error 1003
		SELECT PARSE_JSON('{"b":1,"a":2,"b":3}') => error 100069
		SELECT PARSE_JSON('{"b":1,"a":[1.50],"b":3}', 'd') => {"a":[1.5],"b":3}
		SELECT PARSE_JSON(''), PARSE_JSON('null'), PARSE_JSON('{"a":"x"}'):a::VARCHAR => NULL,null,x
		SELECT PARSE_JSON('123456789012345678901234567890123456789') => 1.2345678901234568e+38`,
	"alter": `
		CREATE TABLE t (v VARCHAR(2), n NUMBER(5,1))
		CREATE TABLE u (k INT)
		CREATE TEMPORARY TABLE w (k INT)
		ALTER TABLE t ALTER COLUMN v SET DATA TYPE VARCHAR(3)
		ALTER TABLE t ALTER COLUMN v SET DATA TYPE VARCHAR(2) => error 40050
		ALTER TABLE t ALTER COLUMN n SET DATA TYPE NUMBER(5,2) => error 40050
		ALTER TABLE t ALTER COLUMN n SET DATA TYPE VARCHAR => error 40050
		ALTER TABLE t ADD COLUMN x DATE
		INSERT INTO t (v) VALUES ('abc')
		ALTER TABLE t SWAP WITH w => error 2
		ALTER TABLE t SWAP WITH u
		ALTER TABLE u DROP COLUMN n
		SELECT * FROM u => abc,NULL`,
	"queries": `
		CREATE TABLE t (k INT, g VARCHAR)
		INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, NULL)
		SELECT g, COUNT(*), SUM(k) AS total FROM t GROUP BY g ORDER BY g DESC => NULL,1,3;a,2,3
		SELECT k FROM t QUALIFY ROW_NUMBER() OVER (PARTITION BY g ORDER BY k DESC) = 1 ORDER BY 1 => 2;3
		SELECT a.k FROM t a LEFT JOIN (SELECT k + 1 AS k FROM t) b ON a.k = b.k WHERE b.k IS NULL => 1
		SELECT k FROM t WHERE k IN (1) UNION ALL SELECT MAX(k) FROM t ORDER BY k DESC LIMIT 1 => 3
		SELECT k FROM t, t u => error 2028`,
	"foreign dialects": `
		CREATE TABLE t (k INT)
		SELECT * FROM read_parquet('x') => error 2003
		SELECT strlen('x') => error 2140
		SELECT rowid FROM t => error 904
		SELECT 1::HUGEINT => error 2
		INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING => error 1003
		DELETE FROM t RETURNING k => error 1003
		SELECT 1; SELECT 2 => error 1003`,
}

func TestRules(t *testing.T) {
	t.Parallel()
	server := start(t)
	for name, script := range rules {
		t.Run(name, func(t *testing.T) {
			connect(t, server).run("DROP SCHEMA public\nCREATE SCHEMA public\n" + strings.TrimSpace(script))
		})
	}
}

func TestSessionParameters(t *testing.T) {
	t.Parallel()
	server := start(t)
	connect(t, server, "TRANSACTION_ABORT_ON_ERROR=true").run(`
		CREATE TABLE t (k INT)
		BEGIN
		INSERT INTO t VALUES (1)
		SELECT nothing => error 904
		SELECT 1 => error 670
		COMMIT
		SELECT COUNT(*) FROM t => 0`)
	connect(t, server, "AUTOCOMMIT=false").run(`
		INSERT INTO t VALUES (1)
		ROLLBACK
		SELECT COUNT(*) FROM t => 0`)
	connect(t, server, "QUOTED_IDENTIFIERS_IGNORE_CASE=true").run(`SELECT COUNT("k") FROM "t" => 0`)
	connect(t, server, "TIMEZONE=Asia%2FTokyo").run(`SELECT '2020-01-01 09:00'::TIMESTAMP::TIMESTAMP_TZ => 2020-01-01T00:00:00Z`)
	connect(t, server, "role=READER").run("SELECT COUNT(*) FROM t => 0\nDELETE FROM t => error 3001")
	connect(t, server, "warehouse=").run("SHOW TABLES IN SCHEMA public => ANALYTICS,PUBLIC,T,TABLE,\nSELECT * FROM t => error 606")
}

func TestLoginRefusals(t *testing.T) {
	t.Parallel()
	server := start(t)
	otherKey := must(x509.MarshalPKCS8PrivateKey(must(rsa.GenerateKey(rand.Reader, 2048))))
	for option, want := range map[string]string{
		"privateKey=" + url.QueryEscape(base64.URLEncoding.EncodeToString(otherKey)): "error 390144",
		"account=OTHER":   "error 390144",
		"role=OTHER":      "error 390189",
		"warehouse=OTHER": "error 390201",
		"NO_SUCH_THING=1": "error 1008",
	} {
		db := must(server.Open(option))
		if got := errorNumber(errors.Join(db.PingContext(t.Context()), db.Close())); !strings.HasPrefix(got, want) {
			t.Errorf("%.20s: got %s, want %s", option, got, want)
		}
	}
}

func TestLocks(t *testing.T) {
	t.Parallel()
	server := start(t)
	first, second, impatient := connect(t, server), connect(t, server), connect(t, server, "LOCK_TIMEOUT=0")
	first.run(`
		CREATE TABLE t (k INT)
		CREATE TABLE u (k INT)
		INSERT INTO t VALUES (1)
		BEGIN
		UPDATE t SET k = 2`)
	impatient.run("SELECT k FROM t => 1\nDELETE FROM t => error 625\nINSERT INTO t VALUES (9)")
	second.run("BEGIN NAME second\nINSERT INTO u VALUES (1)")

	waited := make(chan string)
	go func() { waited <- second.ask(t.Context(), "UPDATE t SET k = 3 WHERE k = 2") }()
	select {
	case got := <-waited:
		t.Fatalf("the update did not wait: %s", got)
	case <-time.After(100 * time.Millisecond):
	}
	first.run("COMMIT")
	if got := <-waited; got != "1" {
		t.Fatalf("the update should see the commit that it waited for: %s", got)
	}

	// The second session now falls silent, as if its client had been killed.
	impatient.run("DELETE FROM t => error 625")
	open := strings.Split(first.ask(t.Context(), "SHOW TRANSACTIONS"), ",")
	if open[3] != "SECOND" {
		t.Fatalf("open transactions: %v", open)
	}
	impatient.run("SELECT SYSTEM$ABORT_TRANSACTION(" + open[0] + ")\nDELETE FROM t WHERE k = 2 => 1")
	second.run("COMMIT\nSELECT COUNT(*) FROM u => 0")
}

func TestRepeatedRequestRunsOnce(t *testing.T) {
	t.Parallel()
	c := connect(t, start(t))
	c.run("CREATE TABLE t (v VARCHAR)")
	ctx := gosnowflake.WithRequestID(t.Context(), gosnowflake.NewUUID())
	for range 2 {
		if got := c.ask(ctx, "INSERT INTO t VALUES (?)", `a\'b`); got != "1" {
			t.Fatal(got)
		}
	}
	c.run(`SELECT v FROM t => a\'b`)
}

func TestStagesAndCopy(t *testing.T) {
	t.Parallel()
	type row struct {
		K    int64     `parquet:"k"`
		Text string    `parquet:"text,plain"`
		Raw  []byte    `parquet:"raw,plain"`
		At   time.Time `parquet:"at,timestamp(microsecond)"`
	}
	type deltaRow struct {
		Text string `parquet:"text,delta"`
	}
	dir := t.TempDir()
	if err := errors.Join(
		parquet.WriteFile(filepath.Join(dir, "a.parquet"), []row{{1, `\N`, []byte("41"), time.UnixMicro(1)}}),
		parquet.WriteFile(filepath.Join(dir, "delta.parquet"), []deltaRow{{"x"}}),
		os.WriteFile(filepath.Join(dir, "note"), []byte("x"), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	server := start(t)
	c := connect(t, server)
	c.run(strings.NewReplacer("DIR", dir, "FORMAT(", "FILE_FORMAT = (TYPE = PARQUET ").Replace(`
		CREATE TABLE t (k INT, v VARCHAR, b BINARY, at TIMESTAMP_TZ)
		CREATE STAGE files
		PUT 'file://DIR/a.parquet' @~/in/ AUTO_COMPRESS = FALSE
		PUT 'file://DIR/*.parquet' @files/in AUTO_COMPRESS = FALSE
		PUT 'file://DIR/note' @~/inner/
		PUT 'file://DIR/note' @~/in/ SPEED = 9 => error 1008
		COPY INTO t (k, v) FROM (SELECT $1:k::INT, $1:"TEXT"::VARCHAR FROM @~/in/) FORMAT() => in/a.parquet,LOADED,1,1,1,0
		COPY INTO t (k) FROM (SELECT $1:k::INT FROM @~/in/) FORMAT() => Copy executed with 0 files processed.
		COPY INTO t (v, b) FROM (SELECT $1:text::VARCHAR, $1:raw::BINARY FROM @~/in/) FORMAT() FORCE = TRUE
		SELECT k, v, b FROM t ORDER BY k => 1,NULL,NULL;NULL,\N,A
		TRUNCATE t
		COPY INTO t (at) FROM (SELECT $1:at::TIMESTAMP_TZ FROM @~/in/) FORMAT() => error 2
		COPY INTO t (b, at) FROM (SELECT $1:raw::BINARY, $1:at::TIMESTAMP_TZ FROM @~/in/) FORMAT(USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE)
		SELECT b, at FROM t => 41,1970-01-01T00:00:00.000001Z
		COPY INTO t (k) FROM (SELECT $1:k::INT FROM @~/in/) FILES = ('b.parquet') FORMAT() => error 100112
		COPY INTO t (k) FROM (SELECT $1:k::INT FROM @~/in/ WHERE TRUE) FORMAT() => error 1003
		COPY INTO t (k) FROM (SELECT COALESCE($1:k::INT, 0) FROM @~/in/) FORMAT() => error 2140
		COPY INTO t (k) FROM (SELECT $1:k::INT FROM @~/in/) FORMAT() ON_ERROR = CONTINUE => error 1008
		COPY INTO t (k) FROM (SELECT $1:k::INT FROM @~/in/) => error 2
		COPY INTO t (v) FROM (SELECT $1:text::VARCHAR FROM @files/in/delta) FORMAT() => error 2
		COPY INTO t (v) FROM (SELECT $1:text::VARCHAR FROM @files/in/delta) FORMAT(USE_VECTORIZED_SCANNER = TRUE) PURGE = TRUE
		REMOVE @files => files/in/a.parquet,removed
		REMOVE @~/IN =>
		REMOVE @~/in => in/a.parquet,removed;inner/note.gz,removed
		LIST @~ =>`))
	for _, s := range server.Statements() {
		verb := strings.Fields(s.SQL)[0]
		if want := slices.Contains([]string{"COPY", "SELECT", "TRUNCATE"}, verb); s.Err == nil && s.Warehouse != want {
			t.Errorf("needed a warehouse: %t, for %s", s.Warehouse, s.SQL)
		}
	}
	if server.Busy() <= 0 {
		t.Error("no time was counted")
	}
}

func TestDataKeyAndPortLast(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	server := must(standin.Start(dir))
	old := connect(t, server)
	old.run("CREATE TABLE t (k INT)\nINSERT INTO t VALUES (1)\nBEGIN\nINSERT INTO t VALUES (2)")
	if err := server.Restart(); err != nil {
		t.Fatal(err)
	}
	old.run("COMMIT => error 390111")
	target := server.URL()
	if err := server.Close(); err != nil {
		t.Fatal(err)
	}
	server = must(standin.Start(dir))
	t.Cleanup(func() { _ = server.Close() })
	if server.URL() != target {
		t.Error("the target changed")
	}
	connect(t, server).run("SELECT k FROM t => 1")
}
