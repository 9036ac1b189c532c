// Package integration_test runs the tailrace binary against real PostgreSQL and NATS servers and the Snowflake stand-in.
package integration_test

import (
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
