package integration_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/standin"
	"github.com/tailrace/tailrace/integration/testbed"
)

// warehouseTarget is a Snowflake stand-in of a test's own.
type warehouseTarget struct {
	*standin.Server
	t       *testing.T
	options settings
}

func newWarehouse(t *testing.T) *warehouseTarget {
	t.Helper()
	server, err := standin.Start(t.TempDir())
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, server.Close()) })
	return &warehouseTarget{Server: server, t: t, options: settings{"url": server.URL()}}
}

func (w *warehouseTarget) settings() settings { return settings{"snowflake": w.options} }

// printedAs gives, for the types of the workloads, SQL that prints a column alike in PostgreSQL and in Snowflake.
var printedAs = map[string][2]string{
	"timestamptz": {`to_char(%s AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')`, `TO_VARCHAR(%s, 'YYYY-MM-DD HH24:MI:SS.FF6')`},
	"timestamp":   {`to_char(%s, 'YYYY-MM-DD HH24:MI:SS.US')`, `TO_VARCHAR(%s, 'YYYY-MM-DD HH24:MI:SS.FF6')`},
	"bpchar":      {`textin(bpcharout(%s))`, `%s`},
	"":            {`%s::text`, `TO_VARCHAR(%s)`},
}

// compare has each side hash every row of each table of the schema public, and compares the counts and sums.
func (w *warehouseTarget) compare(source *testbed.DB) error {
	db, err := w.Open()
	if err != nil {
		return err
	}
	defer db.Close()
	tables := testbed.MustColumn[string](source, "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'")
	if len(tables) == 0 {
		return fmt.Errorf("database %s has no tables to compare", source.Name)
	}
	for _, table := range tables {
		var printed [2][]string
		for _, column := range testbed.MustColumn[[]string](source, `SELECT ARRAY[attname::text, typname::text]
			FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped`, table) {
			forms, special := printedAs[column[1]]
			if !special {
				forms = printedAs[""]
			}
			for side, name := range []string{`"` + column[0] + `"`, `"` + strings.ToUpper(column[0]) + `"`} {
				printed[side] = append(printed[side], "COALESCE("+fmt.Sprintf(forms[side], name)+", '(null)')")
			}
		}
		row := func(side int) string { return "SUBSTR(MD5(" + strings.Join(printed[side], " || '|' || ") + "), 1, 12)" }
		want := testbed.MustValue[string](source, `SELECT count(*) || ' rows, sum ' || coalesce(sum(('x' || `+row(0)+`)::bit(48)::int8), 0) FROM `+table)
		var count, sum string
		err := db.QueryRowContext(testbed.Context(w.t),
			`SELECT COUNT(*), COALESCE(SUM(TO_NUMBER(`+row(1)+`, 'XXXXXXXXXXXX')), 0) FROM PUBLIC."`+strings.ToUpper(table)+`"`).Scan(&count, &sum)
		if err != nil {
			return fmt.Errorf("table %s: %w", table, err)
		}
		if got := count + " rows, sum " + sum; got != want {
			return fmt.Errorf("table %s has %s in Snowflake and %s in the source", table, got, want)
		}
	}
	return nil
}
