package integration_test

import (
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
	forEachCase(t, func(t *testing.T, c replicationCase, source *testbed.DB) {
		server := newSnowflake(t)
		once := testbed.Tailrace(t, "run", "--once", "--source", source.URL(), "--target", server.URL())
		if want, stops := snowflakeStops[c.name]; stops {
			process := testbed.Start(t, once)
			if process.MustExit(1); !strings.Contains(process.Stderr(), want) {
				t.Errorf("the message lacks %q", want)
			}
			return
		}
		testbed.Run(t, once)
		requireSnowflakeEqual(t, source, server)
		source.MustRunFile("cases", c.name, "changes.sql")
		testbed.Run(t, once)
		requireSnowflakeEqual(t, source, server)
	})
}
