package config

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
)

const sourceURL = "postgres://app:hunter2@localhost:5432/shop"

func mustLoadURLs(t *testing.T, source string, targets ...string) *Config {
	t.Helper()
	config, err := Load(Flags{Source: source, Targets: targets})
	if err != nil {
		t.Fatal(err)
	}
	return config
}

// The names are spelled out because running pipelines depend on them.
func TestURLs(t *testing.T) {
	const replica, dsn = "host=localhost port=5433 dbname=copy", "u:p@org-account/analytics?warehouse=w"
	want := []Target{
		{Name: "analytics-2b666a10", CreateTables: true, Snowflake: &Snowflake{DSN: dsn, Freshness: 10 * time.Minute}},
		{Name: "copy-cae6248b", CreateTables: true, Postgres: &Postgres{replica, Collapsed, false}},
	}
	requireEqual(t, mustLoadURLs(t, sourceURL, replica, snowflakeScheme+dsn).Targets, want)
	requireEqual(t, mustLoadURLs(t, sourceURL, snowflakeScheme+dsn, replica).Targets, want)
	requireEqual(t, mustLoadURLs(t, sourceURL, replica).Targets, want[1:])
}

func TestTargetNamesFollowTheDatabase(t *testing.T) {
	long := strings.Repeat("x", 60)
	seen := map[string]string{}
	for _, spellings := range [][]string{
		{"postgres://a:one@localhost:5432/copy", "postgresql://b:two@127.0.0.1:5432/copy?sslmode=disable", "host=LOCALHOST port=5432 user=copy dbname=''"},
		{"postgres://localhost:5433/copy"},
		{"postgres://127.0.0.2:5432/copy"},
		{"postgres://localhost:5432/Copy"},
		{"postgres://localhost:5432/%E6%97%A5.*"},
		{"postgres://localhost:5432/" + long + "1"},
		{"postgres://localhost:5432/" + long + "2"},
		{"snowflake://a:o@n?e@account/copy", "snowflake://b@Account.snowflakecomputing.com:443?database=COPY&token=t", "snowflake://c@account/copy/public"},
		{"snowflake://a@account/other"},
		{"snowflake://a@127.0.0.1:8080/copy?account=account"},
	} {
		name := mustLoadURLs(t, sourceURL, spellings[0]).Targets[0].Name
		if other, taken := seen[name]; taken || !targetName.MatchString(name) {
			t.Errorf("%s is named %q, which is invalid or the name of %q", spellings[0], name, other)
		}
		seen[name] = spellings[0]
		for _, spelling := range spellings[1:] {
			requireEqual(t, mustLoadURLs(t, sourceURL, spelling).Targets[0].Name, name)
		}
	}
}

func TestPipelineAndSlotNames(t *testing.T) {
	validSlot := regexp.MustCompile(`^tailrace_[a-z0-9_]{1,54}$`)
	long := strings.Repeat("x", 62)
	seen := map[string]bool{}
	for _, database := range []string{"my_shop", "my-shop", "My_Shop", "my.shop", "日本", "中国", long + "1", long + "2", long + "A"} {
		config := mustLoadURLs(t, "host=localhost dbname="+database, sourceURL)
		if slot := config.Slot(); seen[slot] || !validSlot.MatchString(slot) || !pipelineName.MatchString(config.Pipeline) {
			t.Errorf("database %q gives pipeline %q and slot %q", database, config.Pipeline, slot)
		}
		seen[config.Slot()] = true
		requireEqual(t, config.Source.Publication, config.Slot())
	}
	requireEqual(t, derivePipeline("my_shop"), "my_shop")
	requireEqual(t, derivePipeline("my-shop"), "my_shop_d703f44c")
}

func TestDefaultFile(t *testing.T) {
	t.Chdir(t.TempDir())
	_, err := Load(Flags{})
	requireFault(t, err, "there is no tailrace.yaml here")

	if err := os.WriteFile(defaultFile, []byte(minimal+"pipeline: from_file"), 0o600); err != nil {
		t.Fatal(err)
	}
	config, err := Load(Flags{})
	if err != nil {
		t.Fatal(err)
	}
	requireEqual(t, config.Pipeline, "from_file")
	requireEqual(t, mustLoadURLs(t, sourceURL, "host=localhost dbname=copy").Pipeline, "shop")
}

func TestBadFlags(t *testing.T) {
	const target = "postgres://app:hunter2@localhost:5432/copy"
	for want, flags := range map[string]Flags{
		"cannot be combined":                      {File: "a.yaml", Targets: []string{target}},
		"cannot read the configuration":           {File: "absent.yaml"},
		"takes a file, not a URL":                 {File: sourceURL},
		"--target needs a --source":               {Targets: []string{target}},
		"--source needs a --target":               {Source: sourceURL},
		"--source: the connection URL is malform": {Source: "mysql://u:hunter2@localhost/db?a=b", Targets: []string{target}},
		"--target: the connection URL is empty":   {Source: sourceURL, Targets: []string{""}},
		"the same database as the source":         {Source: sourceURL, Targets: []string{sourceURL}},
		"2 is the same database as --target numb": {Source: sourceURL, Targets: []string{target, target + "?sslmode=disable"}},
		"names no database":                       {Source: sourceURL, Targets: []string{"snowflake://u:hunter2@account"}},
		"the Snowflake URL is malformed":          {Source: sourceURL, Targets: []string{"snowflake://u:1/hunter2@account?database=d"}},
		"percent-encode":                          {Source: sourceURL, Targets: []string{"snowflake://u@account/d?token=hunter2/x"}},
	} {
		_, err := Load(flags)
		requireFault(t, err, want)
	}
}
