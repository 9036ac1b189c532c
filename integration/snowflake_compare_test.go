package integration_test

import (
	"context"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/integration/standin"
	"github.com/tailrace/tailrace/integration/testbed"
)

// This file judges Snowflake targets, so it shares no code with the writer.

// newSnowflake starts a stand-in for this test alone.
func newSnowflake(t *testing.T) *standin.Server {
	t.Helper()
	server, err := standin.Start(t.TempDir())
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, server.Close()) })
	return server
}

// requireSnowflakeEqual fails the test unless compareSnowflake finds the target equal to the source now.
func requireSnowflakeEqual(t *testing.T, source *testbed.DB, server *standin.Server) {
	t.Helper()
	testbed.Must(t, compareSnowflake(testbed.Context(t), source, server))
}

// compareSnowflake checks that each user table of the source is in Snowflake with the same multiset of rows.
// Values in native types are compared by value, and all others with what PostgreSQL prints.
func compareSnowflake(ctx context.Context, source *testbed.DB, server *standin.Server) error {
	pg, err := source.Connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(ctx)
	sf, err := server.Open()
	if err != nil {
		return err
	}
	defer sf.Close()
	if _, err := pg.Exec(ctx, `SET DateStyle = ISO; SET IntervalStyle = postgres; SET TimeZone = UTC; SET extra_float_digits = 3;
		SET bytea_output = hex; SET lc_monetary = 'C'; SET search_path = pg_catalog; SET quote_all_identifiers = off; SET client_encoding = UTF8`); err != nil {
		return err
	}
	rows, _ := pg.Query(ctx, `
		SELECT n.nspname, c.relname, c.relkind = 'p',
			ARRAY(SELECT attname::text FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
				AND coalesce(to_jsonb(a) ->> 'attgenerated', '') = '' ORDER BY attnum)
		FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'`)
	tables, err := pgx.CollectRows(rows, pgx.RowToStructByPos[comparedTable])
	if err != nil || len(tables) == 0 {
		return errors.Join(err, errors.New("found no table to compare"))
	}
	for _, table := range tables {
		if err := table.compare(ctx, pg, sf); err != nil {
			return fmt.Errorf("table %s.%s: %w", table.Schema, table.Name, err)
		}
	}
	return nil
}

type comparedTable struct {
	Schema, Name string
	Partitioned  bool
	Columns      []string
}

func inSnowflake(name string) string {
	if strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_$") == "" && strings.IndexAny(name, "0123456789$") != 0 {
		name = strings.ToUpper(name)
	}
	return pgx.Identifier{name}.Sanitize()
}

// epochMicroseconds takes the minutes apart, because before PostgreSQL 14 extract returns a float.
const epochMicroseconds = "(extract(epoch FROM date_trunc('minute', %[1]s))::int8 * 1000000 + extract(microseconds FROM %[1]s)::int8)::text"

// comparedAs gives, for each Snowflake type, the PostgreSQL expression for the text that snowflakeText gives.
var comparedAs = map[string]string{
	"TEXT":          "format('%%s', %s)",
	"FIXED":         "%s::text",
	"VARIANT":       "%s::text",
	"BOOLEAN":       "%s::text",
	"REAL":          "%s::float8::text",
	"BINARY":        "encode(%s, 'hex')",
	"DATE":          "((%s - date '1970-01-01') * 86400000000)::text",
	"TIME":          "(extract(epoch FROM %s) * 1000000)::int8::text",
	"TIMESTAMP_NTZ": epochMicroseconds,
	"TIMESTAMP_TZ":  epochMicroseconds,
}

func snowflakeText(kind string, value any) string {
	switch value := value.(type) {
	case []byte:
		return hex.EncodeToString(value)
	case time.Time:
		if kind == "TIME" {
			return strconv.FormatInt(value.Sub(time.Time{}).Microseconds(), 10)
		}
		return strconv.FormatInt(value.UnixMicro(), 10)
	}
	return fmt.Sprint(value)
}

// appendCompared adds a value to a row's text, spelling equal floats and equal JSON alike.
func appendCompared(row []byte, kind, text string) []byte {
	switch kind {
	case "REAL":
		if f, err := strconv.ParseFloat(text, 64); err == nil && !math.IsNaN(f) {
			text = strconv.FormatFloat(f, 'x', -1, 64)
		}
	case "VARIANT":
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.UseNumber()
		var document any
		if decoder.Decode(&document) == nil {
			text = fmt.Sprintf("%#v", withExactNumbers(document))
		}
	}
	return append(append(strconv.AppendInt(append(row, ' '), int64(len(text)), 10), ':'), text...)
}

func withExactNumbers(document any) any {
	switch document := document.(type) {
	case json.Number:
		exact, _ := new(big.Rat).SetString(string(document))
		return [1]string{exact.String()}
	case []any:
		for i, element := range document {
			document[i] = withExactNumbers(element)
		}
	case map[string]any:
		for key, element := range document {
			document[key] = withExactNumbers(element)
		}
	}
	return document
}

func (c comparedTable) compare(ctx context.Context, pg *pgx.Conn, sf *sql.DB) error {
	surplus, kinds, err := c.readSnowflake(ctx, sf)
	if err != nil {
		return err
	}
	expressions := make([]string, len(kinds))
	for i, kind := range kinds {
		name := pgx.Identifier{c.Columns[i]}.Sanitize()
		expressions[i] = fmt.Sprintf("CASE WHEN num_nulls(%s) = 0 THEN %s END", name, fmt.Sprintf(comparedAs[kind], name))
	}
	from := " FROM ONLY "
	if c.Partitioned {
		from = " FROM "
	}
	rows, _ := pg.Query(ctx, "SELECT "+strings.Join(expressions, ", ")+from+pgx.Identifier{c.Schema, c.Name}.Sanitize())
	defer rows.Close()
	var row []byte
	for rows.Next() {
		row = row[:0]
		for i, value := range rows.RawValues() {
			if value == nil {
				row = append(row, " NULL"...)
			} else {
				row = appendCompared(row, kinds[i], string(value))
			}
		}
		surplus[string(row)]--
	}
	var differences []string
	for row, count := range surplus {
		if count != 0 {
			differences = append(differences, fmt.Sprintf("%+d in Snowflake: %.300q", count, row))
		}
	}
	if rows.Err() != nil || len(differences) == 0 {
		return rows.Err()
	}
	slices.Sort(differences)
	return fmt.Errorf("%w in %d rows:\n%s", testbed.ErrDiffers, len(differences), strings.Join(differences[:min(10, len(differences))], "\n"))
}

// readSnowflake counts the copies of each row, and returns the types of the source's columns.
func (c comparedTable) readSnowflake(ctx context.Context, sf *sql.DB) (copies map[string]int, kinds []string, err error) {
	var names []string
	for _, name := range c.Columns {
		names = append(names, inSnowflake(name))
	}
	rows, err := sf.QueryContext(ctx, fmt.Sprintf("SELECT %s FROM %s.%s", strings.Join(append(names, "1"), ", "), inSnowflake(c.Schema), inSnowflake(c.Name)))
	if err != nil {
		return nil, nil, err
	}
	defer rows.Close()
	types, err := rows.ColumnTypes()
	if err != nil {
		return nil, nil, err
	}
	values, destinations := make([]any, len(types)), make([]any, len(types))
	for i, t := range types {
		kinds, destinations[i] = append(kinds, t.DatabaseTypeName()), &values[i]
	}
	kinds, copies = kinds[:len(names)], make(map[string]int)
	var row []byte
	for rows.Next() {
		if err := rows.Scan(destinations...); err != nil {
			return nil, nil, err
		}
		row = row[:0]
		for i, kind := range kinds {
			if values[i] == nil {
				row = append(row, " NULL"...)
			} else {
				row = appendCompared(row, kind, snowflakeText(kind, values[i]))
			}
		}
		copies[string(row)]++
	}
	return copies, kinds, rows.Err()
}
