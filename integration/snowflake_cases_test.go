package integration_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// snowflakeStops lists the cases that hold a value which Snowflake cannot, with part of the message.
var snowflakeStops = map[string]string{
	"date-infinity-and-bc":     "table public.vals, column d, key (id=1): the value is infinite",
	"encoding-sql-ascii":       "table public.legacy, column t, key (id=2): the value is not valid UTF-8",
	"numeric-nan-and-infinity": "table public.vals, column fixed, key (id=1): the value is NaN",
}

func TestSnowflakeCases(t *testing.T) {
	t.Parallel()
	dir := testbed.Testdata(t, "cases")
	cases, err := os.ReadDir(dir)
	testbed.Must(t, err)
	for _, c := range cases {
		t.Run(c.Name(), func(t *testing.T) {
			t.Parallel()
			options, err := os.ReadFile(filepath.Join(dir, c.Name(), "createdb.txt"))
			if !errors.Is(err, fs.ErrNotExist) {
				testbed.Must(t, err)
			}
			source, server := testbed.NewSource(t, string(options)), newSnowflake(t)
			source.MustRunFile("cases", c.Name(), "setup.sql")
			once := testbed.Tailrace(t, "run", "--once", "--source", source.URL(), "--target", server.URL())
			if want, stops := snowflakeStops[c.Name()]; stops {
				process := testbed.Start(t, once)
				if process.MustExit(1); !strings.Contains(process.Stderr(), want) {
					t.Errorf("the message lacks %q", want)
				}
				return
			}
			testbed.Run(t, once)
			requireSnowflakeEqual(t, source, server)
			source.MustRunFile("cases", c.Name(), "changes.sql")
			testbed.Run(t, once)
			requireSnowflakeEqual(t, source, server)
		})
	}
}
