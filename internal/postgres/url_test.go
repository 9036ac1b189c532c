package postgres

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// isolate hides the developer's own libpq settings.
func isolate(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "PG") {
			t.Setenv(name, "")
			os.Unsetenv(name)
		}
	}
}

// attempts says how the driver would try each host, without dialing.
func attempts(t *testing.T, connString string) string {
	t.Helper()
	config, err := parse(connString)
	if err != nil {
		t.Fatal(err)
	}
	var ways []string
	first := &pgconn.FallbackConfig{Host: config.Host, TLSConfig: config.TLSConfig}
	for _, attempt := range slices.Insert(config.Fallbacks, 0, first) {
		switch {
		case attempt.TLSConfig == nil:
			ways = append(ways, "plain")
		case attempt.TLSConfig.InsecureSkipVerify:
			ways = append(ways, "unverified")
		default:
			ways = append(ways, "verify "+attempt.TLSConfig.ServerName)
		}
	}
	return strings.Join(ways, ", ")
}

func TestTLSIsVerifiedUnlessLocalOrChosen(t *testing.T) {
	isolate(t)
	services := filepath.Join(os.Getenv("HOME"), ".pg_service.conf")
	content := "[chosen]\nhost=db.invalid\nsslmode=prefer\n[silent]\nhost=db.invalid\n"
	if err := os.WriteFile(services, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	const verified, preferred = "verify db.invalid", "unverified, plain"
	for connString, want := range map[string]string{
		"postgres://db.invalid/d":                          verified,
		"postgres://192.0.2.1/d":                           "verify 192.0.2.1",
		"postgres://localhost.invalid/d":                   "verify localhost.invalid",
		"postgres://localhost/d?host=db.invalid":           verified,
		"postgres://u:?sslmode=x@db.invalid/d":             verified,
		"postgres://db.invalid/d?sslmode=":                 verified,
		"host=db.invalid password='a\\' sslmode=disable'":  verified,
		"host=db.invalid password=a\\ sslmode=disable":     verified,
		"host=localhost hostaddr=192.0.2.1":                "verify localhost",
		"service=silent":                                   verified,
		"postgres://db.invalid,localhost/d":                verified + ", " + preferred,
		"postgres://localhost/d":                           preferred,
		"postgres://127.0.0.9/d":                           preferred,
		"postgres://[::1]/d":                               preferred,
		"host=/run/postgresql":                             "plain",
		"postgres://db.invalid/d?a=b&sslmode=prefer":       preferred,
		"host = db.invalid password='' sslmode = 'prefer'": preferred,
		"service=chosen":                                   preferred,
		"postgres://db.invalid/d?sslmode=require":          "unverified",
		"postgres://db.invalid/d?sslmode=disable":          "plain",
	} {
		if got := attempts(t, connString); got != want {
			t.Errorf("%s: got %s, want %s", connString, got, want)
		}
	}
	t.Setenv("PGSSLMODE", "prefer")
	if got := attempts(t, "postgres://db.invalid/d"); got != preferred {
		t.Errorf("with PGSSLMODE: got %s", got)
	}
}

func TestBadURLsKeepThePassword(t *testing.T) {
	isolate(t)
	for connString, want := range map[string]string{
		"postgres://u:p@hunter2@localhost/d":                     "percent-encode",
		"postgres://u:p@hunter2/x@localhost/d":                   "percent-encode",
		"postgres://u:hunter2/x@localhost/d":                     "percent-encode",
		"postgres://u:12/hunter2@localhost/d":                    "percent-encode",
		"postgres://u:12/hunter2?a=b@localhost/d":                "percent-encode",
		"postgres://u:hunter2%zz@localhost/d":                    "percent-encode",
		"postgres://u:hunter2/d":                                 "malformed",
		"postgresql+psycopg2://u:hunter2@localhost/d?sslmode=no": "malformed",
		"host=localhost password=a hunter2 dbname=d":             "password='PASSWORD'",
		"host=localhost password='hunter2":                       "malformed",
		"postgres://u:hunter2@localhost/d?sslmode=on":            "sslmode is invalid",
		"host=localhost password = hunter2 sslrootcert=absent":   "unable to read CA file",
		"host=localhost\u00A0password=hunter2":                   "no-break space",
		"host=localhost gssencmode=require":                      "GSSAPI",
		"host=localhost hostaddr=name":                           "hostaddr",
		" ":                                                      "empty",
	} {
		_, err := Locate(connString)
		if text := fmt.Sprint(err); !strings.Contains(text, want) || !strings.Contains(text, "fix: ") || strings.Contains(text, "hunter2") {
			t.Errorf("%s: got %q, want %q, a fix and no password", connString, text, want)
		}
	}
}

func TestLocate(t *testing.T) {
	isolate(t)
	for connString, want := range map[string]Location{
		"postgres://u:p%40ss#?@localhost:6543/a%40b\n": {"localhost", 6543, "a@b"},
		"postgres://localhost/?user=me@server":         {"localhost", 5432, "me@server"},
		"host=/tmp dbname='my shop' password=a@b":      {"/tmp", 5432, "my shop"},
	} {
		if got, err := Locate(connString); err != nil || got != want {
			t.Errorf("%s: got %v, %v", connString, got, err)
		}
	}
}

func TestURLOverridesDefaults(t *testing.T) {
	isolate(t)
	for _, c := range []struct {
		query, parameters string
		timeout           time.Duration
	}{
		{"", "map[application_name:tailrace]", 10 * time.Second},
		{"application_name=mine&connect_timeout=3", "map[application_name:mine]", 3 * time.Second},
		{"keepalives=1&keepalives_idle=5&gssencmode=disable&replication=true", "map[application_name:tailrace]", 10 * time.Second},
	} {
		config, err := Endpoint{URL: "postgres://localhost/d?" + c.query, Application: "tailrace"}.config(false)
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(config.RuntimeParams); got != c.parameters || config.ConnectTimeout != c.timeout {
			t.Errorf("%q: got %s and %s", c.query, got, config.ConnectTimeout)
		}
	}
}
