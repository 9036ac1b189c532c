package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/big"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/snowflakedb/gosnowflake/v2"

	"github.com/tailrace/tailrace/integration/testbed"
)

// snowflake is `tailrace run --once` into the stand-in, timed until the last file is staged.
type snowflake struct{ tailrace }

func (snowflake) name() string { return "Tailrace, Snowflake" }

func (snowflake) prepare(ctx context.Context, t *trial) (err error) {
	if t.warehouse, err = startWarehouse(ctx, t); err != nil {
		return err
	}
	return t.preparePipeline(ctx, fmt.Sprintf("targets:\n  warehouse:\n    snowflake:\n      url: %q\n", t.warehouse.timedURL))
}

func (snowflake) work(ctx context.Context, t *trial) (cost, error) {
	started := time.Now()
	c, err := t.runOnce(ctx)
	if err != nil {
		return cost{}, err
	}
	staged, busy := t.warehouse.staging(started)
	if staged.IsZero() {
		return cost{}, errors.New("no file was staged")
	}
	c.elapsed, c.standin = staged.Sub(started)-busy, busy
	return c, nil
}

// check compares totals of every table: its rows, each column's values that are not NULL, the sum of each
// exact number, and how often each text column holds its greatest value.
func (snowflake) check(ctx context.Context, t *trial) error {
	// Without these the driver probes cloud metadata addresses, loads a native library and logs.
	err := errors.Join(os.Setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true"), os.Setenv("SF_DISABLE_MINICORE", "true"),
		gosnowflake.GetLogger().SetLogLevel("off"))
	if err != nil {
		return err
	}
	target, err := sql.Open("snowflake", strings.TrimPrefix(t.warehouse.url, "snowflake://"))
	if err != nil {
		return err
	}
	defer target.Close()
	source, err := t.source.Connect(ctx)
	if err != nil {
		return err
	}
	defer source.Close(ctx)
	// The workloads' names need no quotes, so the same text means the same in both systems.
	tables, err := testbed.Column[string](ctx, t.source, "SELECT schemaname || '.' || relname FROM pg_stat_user_tables")
	for _, table := range tables {
		err = errors.Join(err, compareTotals(ctx, source, target, table))
	}
	return err
}

func compareTotals(ctx context.Context, source *pgx.Conn, target *sql.DB, table string) error {
	rows, _ := source.Query(ctx,
		"SELECT attname::text, atttypid::regtype::text FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0", table)
	columns, err := pgx.CollectRows(rows, pgx.RowToStructByPos[struct{ Name, Type string }])
	if err != nil {
		return err
	}
	totals := []string{"COUNT(*)"}
	for _, column := range columns {
		totals = append(totals, "COUNT("+column.Name+")")
		switch column.Type {
		case "smallint", "integer", "bigint", "numeric":
			totals = append(totals, "COALESCE(SUM("+column.Name+"), 0)")
		case "text":
			var greatest string
			err := source.QueryRow(ctx, fmt.Sprintf("SELECT quote_literal(coalesce(max(%s), '')) FROM %s", column.Name, table)).Scan(&greatest)
			if err != nil {
				return err
			}
			totals = append(totals, fmt.Sprintf("COUNT(CASE WHEN %s = %s THEN 1 END)", column.Name, greatest))
		}
	}

	var want []string
	list := strings.Join(totals, ", ")
	if err := source.QueryRow(ctx, "SELECT ARRAY["+list+"]::text[] FROM "+table).Scan(&want); err != nil {
		return err
	}
	got := make([]any, len(totals))
	for i := range got {
		got[i] = new(string)
	}
	if err := target.QueryRowContext(ctx, "SELECT "+list+" FROM "+table).Scan(got...); err != nil {
		return fmt.Errorf("reading %s in the stand-in: %w", table, err)
	}
	for i, total := range totals {
		text := *got[i].(*string)
		inSource, _ := new(big.Rat).SetString(want[i])
		if inTarget, ok := new(big.Rat).SetString(text); !ok || inSource == nil || inSource.Cmp(inTarget) != 0 {
			err = errors.Join(err, fmt.Errorf("%w: %s of %s is %s, not %s", testbed.ErrDiffers, total, table, text, want[i]))
		}
	}
	return err
}
