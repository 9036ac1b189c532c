package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

// hidden stands for a secret. No error may hold it.
const hidden = "hunter2"

const (
	sourceSection  = "source:\n  url: postgres://app:hunter2@localhost:5432/shop\n"
	targetsSection = "targets:\n  replica:\n    postgres:\n      url: postgres://app:hunter2@localhost:5432/copy\n"
	minimal        = sourceSection + targetsSection // six lines
)

// load writes the configuration and the files beside it to a new folder, and loads it.
func load(t *testing.T, content string, beside map[string]string) (*Config, error) {
	t.Helper()
	directory := t.TempDir()
	write := func(name, content string) {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write(defaultFile, content)
	for name, content := range beside {
		write(name, content)
	}
	return Load(Flags{File: filepath.Join(directory, defaultFile)})
}

func mustLoad(t *testing.T, content string, beside map[string]string) *Config {
	t.Helper()
	config, err := load(t, content, beside)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func requireEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got  %+v\nwant %+v", got, want)
	}
}

func requireFault(t *testing.T, err error, want string) {
	t.Helper()
	switch {
	case err == nil:
		t.Fatalf("no error, want %q", want)
	case !strings.Contains(err.Error(), want):
		t.Fatalf("got %q, want %q in it", err, want)
	case strings.Count(err.Error(), "\n") != 1 || !strings.Contains(err.Error(), "\n  fix: "):
		t.Fatalf("got %q, want a line of cause and a line of fix", err)
	case strings.Contains(err.Error(), hidden):
		t.Fatalf("%q shows a secret", err)
	}
}

func TestDefaults(t *testing.T) {
	requireEqual(t, mustLoad(t, minimal, nil), &Config{
		Pipeline: "shop",
		Source: Source{
			URL: "postgres://app:hunter2@localhost:5432/shop", Publication: "tailrace_shop",
			ManagePublication: true, InitialLoad: true, WALWarning: 1 << 30, WALCritical: 10 << 30,
		},
		Targets: []Target{{Name: "replica", CreateTables: true, Postgres: &Postgres{"postgres://app:hunter2@localhost:5432/copy", Collapsed, false}}},
		Bus:     Bus{Replicas: 1, MaxBytes: 8 << 30},
		Control: Control{Listen: "127.0.0.1:7470", ListenIsDefault: true},
	})
}

func TestEveryKey(t *testing.T) {
	t.Setenv("TEST_TOKEN", "a: b #c ${NOT_EXPANDED}")
	t.Setenv("TEST_PORT", "8443")
	config := mustLoad(t, `
pipeline: sales  # ${UNSET_IN_A_COMMENT}
source:
  url_file: source.txt
  publication: My Publication
  manage_publication: No
  initial_load: true
  wal_warning: 1GB
  wal_critical: 2 GiB
on_gap: Stop
tables:
  - sales.*
  - {name: orders, deletes: hard}
exclude: [sales.cache_*]
defaults: {mode: mirror, deletes: hard, truncate: apply, schema_changes: follow}
targets:
  warehouse:
    snowflake: &account
      account: org-account
      user: TAILRACE
      auth: {type: Key_Pair, private_key_file: key.p8, passphrase: ${TEST_TOKEN}}
      role: LOADER
      warehouse: WH
      database: ANALYTICS
      freshness: 0
    detach_at: never
  second:
    snowflake:
      <<: *account
      database: OTHER
      host: 127.0.0.1
      port: ${TEST_PORT}
      protocol: HTTP
      auth: {type: pat, token_file: token.txt}
      freshness: 1h 30m
  dsn:
    snowflake: {url: "snowflake://u:p@account/db"}
  Replica:
    postgres: {url: "host=localhost dbname=copy password=a$b$${c}", apply: ORDERED, triggers: skip}
    create_tables: true
    shards: 1
bus: {url: "nats://127.0.0.1:4222, tls://127.0.0.1:4223", credentials_file: token.txt, replicas: 3, max_bytes: 1MiB}
control: {listen: ":80", token: 00_12}
auth: {}
queries: {}
`, map[string]string{"source.txt": "\uFEFFpostgres://localhost/shop\r\n", "key.p8": "A\r\nB\r\n", "token.txt": "t0ken\n"})

	tokenFile := config.Bus.CredentialsFile
	if !filepath.IsAbs(tokenFile) || filepath.Base(tokenFile) != "token.txt" {
		t.Fatalf("credentials file %q", tokenFile)
	}
	requireEqual(t, config.Slot(), "tailrace_sales")
	requireEqual(t, config.Source, Source{"postgres://localhost/shop", "My Publication", false, true, 1e9, 2 << 30})
	requireEqual(t, config.Bus, Bus{"nats://127.0.0.1:4222, tls://127.0.0.1:4223", tokenFile, 3, 1 << 20})
	requireEqual(t, config.Control, Control{Listen: ":80", Token: "00_12"})
	requireEqual(t, config.Tables, selection(t, []string{"sales.*", "orders"}, []string{"sales.cache_*"}))
	requireEqual(t, config.Targets, []Target{
		{Name: "Replica", CreateTables: true, Postgres: &Postgres{"host=localhost dbname=copy password=a$b${c}", Ordered, false}},
		{Name: "dsn", CreateTables: true, Snowflake: &Snowflake{DSN: "u:p@account/db", Freshness: 10 * time.Minute}},
		{Name: "second", CreateTables: true, Snowflake: &Snowflake{
			Account: "org-account", User: "TAILRACE", Role: "LOADER", Warehouse: "WH", Database: "OTHER",
			Host: "127.0.0.1", Protocol: "http", Port: 8443, Freshness: 90 * time.Minute,
			Auth: Auth{Type: PAT, Token: "t0ken", TokenFile: tokenFile},
		}},
		{Name: "warehouse", CreateTables: true, Snowflake: &Snowflake{
			Account: "org-account", User: "TAILRACE", Role: "LOADER", Warehouse: "WH", Database: "ANALYTICS",
			Auth: Auth{Type: KeyPair, PrivateKey: "A\nB", Passphrase: "a: b #c ${NOT_EXPANDED}"},
		}},
	})
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(minimal)
	if err != nil {
		t.Fatal(err)
	}
	want := mustLoad(t, minimal, nil)
	for name, content := range map[string]string{
		"byte-order mark":    "\uFEFF" + minimal,
		"CRLF":               strings.ReplaceAll(minimal, "\n", "\r\n"),
		"UTF-16":             utf16,
		"Latin-1 comment":    "# caf\xe9\n" + minimal,
		"document markers":   "%YAML 1.2\n---\n" + minimal + "...\n",
		"comment before it":  "# shop\n---\n" + minimal + "---\n",
		"tabs around values": strings.NewReplacer(": ", ":\t", "shop\n", "shop\t# a\tb\n", "copy\n", "copy\t\n").Replace(minimal),
		"no last newline":    strings.TrimSpace(minimal),
		"empty sections":     minimal + "bus:\ncontrol:\nexclude:\n",
		"block scalar":       strings.Replace(minimal, "url: ", "url: |\n    ", 1),
	} {
		t.Run(name, func(t *testing.T) { requireEqual(t, mustLoad(t, content, nil), want) })
	}
}

func TestDefaultThresholdGivesWay(t *testing.T) {
	for _, setting := range []string{"wal_critical: 1MiB", "wal_warning: 1TiB"} {
		source := mustLoad(t, sourceSection+"  "+setting+"\n"+targetsSection, nil).Source
		requireEqual(t, source.WALWarning, source.WALCritical)
	}
}

func TestBadFiles(t *testing.T) {
	t.Setenv("TEST_EMPTY", "")
	inSource := func(lines string) string { return sourceSection + "  " + lines + "\n" + targetsSection }
	snowflake := func(settings string) string { return minimal + "  w:\n    snowflake: {" + settings + "}\n" }
	const account = "account: a, user: u, database: d, "

	for name, c := range map[string]struct{ content, want string }{
		"empty":               {"", "has no settings"},
		"only comments":       {"# nothing\n", "has no settings"},
		"binary":              {"a\x00b\x00", "not UTF-8"},
		"Latin-1 value":       {minimal + "control: {token: hunter2\xe9}", ":7: control.token is not UTF-8"},
		"only a URL":          {"postgres://u:hunter2@localhost/db", ":1: the file must hold keys"},
		"two documents":       {minimal + "---\n" + minimal, ":8: a second YAML document"},
		"tab":                 {"source:\n\turl: hunter2\n", ":2: this line is indented with a tab"},
		"tab in a value":      {minimal + "control:\n  token: a\thunter2\n", ":8: this value has a tab"},
		"no-break space":      {minimal + "pipeline:\u00A0shop\n", ":7: this line has a no-break space"},
		"Markdown fence":      {"```yaml\n" + minimal + "```\n", ":1: this line is a Markdown fence"},
		"open quote":          {minimal + "control:\n  token: \"hunter2\n", ":8: invalid YAML"},
		"alias":               {minimal + "control:\n  token: *hunter2\n", ":8: YAML reads a leading *"},
		"tag":                 {minimal + "control:\n  token: !hunter2\n", ":8: YAML reads a leading !"},
		"half-quoted table":   {minimal + "tables:\n  - \"Sales\".orders\n", "in single quotes"},
		"duplicate":           {minimal + sourceSection, ":7: duplicate key, first given on line 1"},
		"line after CRLF":     {strings.ReplaceAll("# a\n\n# b\n"+minimal+"buss: {}\n", "\n", "\r\n"), ":10: unknown key"},
		"near miss":           {inSource("publicaton: p"), ":3: unknown key \"publicaton\" in source\n  fix: did you mean \"publication\"?"},
		"key in capitals":     {minimal + "Bus: {}", `did you mean "bus"?`},
		"far miss":            {minimal + "colour: red", `:7: unknown key "colour" at the top level`},
		"secret as a key":     {minimal + "control: {token: a,hunter2}", ":7: unknown key in control"},
		"no source":           {targetsSection, "needs the key source"},
		"no source URL":       {"source:\n" + targetsSection, ":1: source needs the key url"},
		"no targets":          {sourceSection, "needs the key targets"},
		"targets as a list":   {sourceSection + "targets: [hunter2]", ":3: targets must hold"},
		"source as a URL":     {"source: postgres://u:hunter2@localhost/db\n", ":1: source must hold keys"},
		"malformed URL":       {"source:\n  url: postgres://u:p@hunter2@localhost/db\n", ":2: source.url: the connection URL is malformed"},
		"unset variable":      {minimal + "control:\n  token: hunter2${TEST_UNSET}", ":8: the environment variable TEST_UNSET is not set"},
		"empty variable":      {minimal + "control:\n  token: ${TEST_EMPTY}", ":8: control.token is empty"},
		"variable default":    {minimal + "control:\n  token: ${A:-hunter2}", ":8: control.token has a ${"},
		"both forms":          {inSource("url_file: tailrace.yaml"), ":3: url and url_file are both set"},
		"secret as a path":    {minimal + "control: {token_file: hunter2}", ":7: cannot read the file that control.token_file names: no such file"},
		"pipeline name":       {minimal + "pipeline: My-Shop", ":7: pipeline has an invalid value"},
		"target name":         {minimal + "  a.b: {}", ":7: this is not a valid target name"},
		"no kind":             {minimal + "  b: {}", ":7: targets.b needs exactly one of"},
		"enum":                {minimal + "      apply: hunter2", "use collapsed or ordered"},
		"decimal comma":       {inSource("wal_warning: 1,5 GB"), "without commas"},
		"thresholds":          {inSource("wal_warning: 2GB\n  wal_critical: 1GB"), ":3: wal_warning is above"},
		"small bus":           {minimal + "bus: {max_bytes: 1MB}", "at least 1.0 MiB"},
		"embedded replicas":   {minimal + "bus: {replicas: 3}", "the embedded bus has one replica"},
		"bus password":        {minimal + "bus: {url: 'nats://u:1/hunter2@localhost'}", ":7: bus.url is not a NATS URL"},
		"open without token":  {minimal + "control:\n  listen: 0.0.0.0:7470", ":8: control.listen is open"},
		"every address":       {minimal + "control:\n  listen: ':7470'", ":8: control.listen is open"},
		"port only":           {minimal + "control: {listen: 7470}", "a host and a port"},
		"no tables":           {minimal + "tables:\n#  - orders\n", ":7: tables is empty"},
		"table without name":  {minimal + "tables:\n  - deletes: hard", ":8: tables needs the key name"},
		"tables on one line":  {minimal + "exclude: a, b", ":7: exclude: this is not a table name"},
		"target is source":    {minimal + "  b: {postgres: {url: 'host=127.0.0.1 port=5432 dbname=shop'}}", `target "b" is the same database as the source`},
		"same targets":        {minimal + "  b: {postgres: {url: 'host=localhost port=5432 dbname=copy'}}", `same database as target "replica"`},
		"URL and account":     {snowflake("url: 'u:hunter2@a/d', role: r"), "role cannot be combined with url"},
		"no auth":             {snowflake(account + "role: r"), "needs the key auth"},
		"no auth type":        {snowflake(account + "auth: {token: hunter2}"), "needs the key type"},
		"no key":              {snowflake(account + "auth: {type: key_pair}"), "needs the key private_key"},
		"unused credential":   {snowflake(account + "auth: {private_key: k, token: hunter2}"), "token has no use with type key_pair"},
		"unencrypted":         {snowflake(account + "auth: {private_key: k}, protocol: http"), "unencrypted"},
		"freshness, unitless": {snowflake("freshness: 10"), "a duration such as"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := load(t, c.content, nil)
			requireFault(t, err, c.want)
		})
	}
}

func TestUnsupportedSettingsAreRefused(t *testing.T) {
	refused := func(content string) {
		t.Helper()
		_, err := load(t, content, nil)
		requireFault(t, err, "not supported by this version")
		requireFault(t, err, defaultFile+":7: ")
	}
	for _, line := range []string{
		"on_gap: reload", "schedule: '* * * * *'", "auth: {a: {}}", "queries: {a: {}}", "tables: [{name: t, column_types: {a: b}}]",
		"    shards: 2", "    detach_at: 1GB", "  w: {snowflake: {auth: {ref: a}}}",
	} {
		refused(minimal + line)
	}
}

// FuzzFile checks that any file gives settings or an error with a fix.
func FuzzFile(f *testing.F) {
	for _, seed := range []string{minimal, "a: &a [*a]", "? a\n: b", "<<: 1", "a: !!str", "tables: [{name: '\"a\".*'}]", "a: &b\n- \n"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		if _, err := fromFile(defaultFile, content); err != nil && !strings.Contains(err.Error(), "\n  fix: ") {
			t.Fatalf("%q has no fix", err)
		}
	})
}
