package integration_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// encodedByPostgres returns a query's rows as PostgreSQL encodes them, as those of a table keyed by its first column.
func encodedByPostgres(t *testing.T, source *testbed.DB, name, query string, encoding event.Encoding) (*event.Table, []event.Row) {
	t.Helper()
	ctx := testbed.Context(t)
	conn, err := source.Connect(ctx)
	testbed.Must(t, err)
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, "SET TimeZone = UTC; SET DateStyle = ISO; SET extra_float_digits = 3")
	testbed.Must(t, err)
	format := int16(pgtype.TextFormatCode)
	if encoding == event.Binary {
		format = pgtype.BinaryFormatCode
	}
	reader := conn.PgConn().ExecParams(ctx, query, nil, nil, nil, []int16{format})
	table := &event.Table{Id: 1, Schema: "public", Name: name, Key: []uint32{0}}
	for _, field := range reader.FieldDescriptions() {
		table.Columns = append(table.Columns, &pb.Column{Name: field.Name, Number: int32(len(table.Columns) + 1), ValueTypeOid: field.DataTypeOID, ValueTypeModifier: field.TypeModifier})
	}
	var rows []event.Row
	for reader.NextRow() {
		row := event.AppendCount(nil, len(table.Columns))
		for _, data := range reader.Values() {
			value := event.Value{Data: data}
			if data == nil {
				value.Kind = event.Null
			}
			row = event.AppendValue(row, value)
		}
		rows = append(rows, row)
	}
	_, err = reader.Close()
	testbed.Must(t, err)
	return table, rows
}

// snowflakeValues lists, for each type, what it becomes, its awkward values, and an expression for random ones.
var snowflakeValues = []struct{ postgres, snowflake, awkward, random string }{
	{"bool", "BOOLEAN", "t|f", "random() < 0.5"},
	{"int2", "FIXED", "-32768|32767|0", "random() * 999"},
	{"int4", "FIXED", "-2147483648|2147483647", "random() * -1e9"},
	{"int8", "FIXED", "-9223372036854775808|9223372036854775807", "random() * 1e18"},
	{"float4", "REAL", "0.1|-0|NaN|Infinity|-Infinity|1e-45|3.4028235e38", "random() * 10 ^ (g % 60 - 30)"},
	{"float8", "REAL", "0.30000000000000004|-0|NaN|Infinity|-Infinity|5e-324|1.7976931348623157e308", "random() * 10 ^ (g % 600 - 300)"},
	{"numeric", "TEXT", "0|0.000|1.00|-1e-20|1e40|10000|9999.9999|NaN|Infinity|-Infinity", "round((random() - 0.5)::numeric * 10.0 ^ (g % 41 - 20), g % 23)"},
	{"numeric(12,2)", "FIXED", "0|-0.01|9999999999.99", "random() * 1e6"},
	{"numeric(38,0)", "FIXED", strings.Repeat("9", 38) + "|-" + strings.Repeat("9", 38), "random() * 1e37"},
	{"numeric(38,37)", "FIXED", "9." + strings.Repeat("9", 37) + "|1e-37", "random()"},
	{"numeric(38,38)", "TEXT", "1e-38|NaN", "random() / 2"},
	{"numeric(39,0)", "TEXT", strings.Repeat("9", 39), "random() * 1e38"},
	{"numeric(3,-2)", "FIXED", "99900|-100", "random() * 9e4"},
	{"numeric(2,5)", "FIXED", "0.00099", "random() / 2000"},
	{"text", "TEXT", "|\\N|NULL|  a  |é😀\u2028|'\"\\\n\t", "md5(g::text)"},
	{"char(3)", "TEXT", "|a", "g % 100"},
	{"bytea", "BINARY", `|\x00|\xff00c3|41`, "sha256(int4send(g))"},
	{"uuid", "TEXT", "00000000-0000-0000-0000-000000000000", "md5(g::text)"},
	{"date", "DATE", "0001-01-01|1582-10-10|1969-12-31|9999-12-31", "date '0001-01-01' + (random() * 3652058)::int"},
	{"time", "TIME", "00:00|23:59:59.999999|01:02:03.4", "random() * interval '23 hours'"},
	{"timestamp", "TIMESTAMP_NTZ", "0001-01-01|1969-12-31 23:59:59.999999|9999-12-31 23:59:59.999999", "timestamp '1900-01-01' + random() * interval '200 years'"},
	{"timestamptz", "TIMESTAMP_TZ", "0001-01-01 00:00+00|2020-03-08 02:30:00.01-08|9999-12-31 23:59:59.999999+00", "now() - random() * interval '2000 years'"},
	{"json", "TEXT", `{ "z":1, "z":2 }|1E+400|null`, "to_json(random())"},
	{"jsonb", "VARIANT", `null|""|"1e999\"<"|[1.500, 98765432109876543210987]|{"a": 1.2345678901234567e-30, "b": 1e300}`, "jsonb_build_object('k', random())"},
}

func TestSnowflakeKeepsValuesOfBothEncodings(t *testing.T) {
	t.Parallel()
	source, r := testbed.NewSource(t), newSnowflakeRig(t)
	var columns []string
	version := majorVersion(source)
	values := slices.Clone(snowflakeValues)
	for i := range values {
		v := &values[i]
		// Older servers have no scale outside the precision, and no infinite numeric.
		if (v.postgres == "numeric(3,-2)" || v.postgres == "numeric(2,5)") && version < 15 {
			v.postgres = "numeric(10,5)"
		} else if v.postgres == "numeric" && version < 14 {
			v.awkward = strings.TrimSuffix(v.awkward, "|Infinity|-Infinity")
		}
		awkward := "'" + strings.ReplaceAll(v.awkward, "'", "''") + "'"
		columns = append(columns, fmt.Sprintf("(CASE WHEN g <= 20 THEN (regexp_split_to_array(%s, '\\|'))[g]::%s ELSE (%s)::%[2]s END)::%[2]s AS c%[4]d",
			awkward, v.postgres, v.random, i))
	}
	source.MustExec("SELECT setseed(0); CREATE TABLE vals AS SELECT g, " + strings.Join(columns, ", ") + " FROM generate_series(1, 1500) g")

	w, _ := r.claim()
	var previous *event.Table
	for _, encoding := range []event.Encoding{event.Text, event.Binary} {
		table, rows := encodedByPostgres(t, source, "vals", "TABLE vals", encoding)
		testbed.Must(t, r.load(w, apply.TableLoad{Table: table, Previous: previous}, encoding, rows...))
		requireSnowflakeEqual(t, source, r.server)
		previous = table
	}
	described := r.query("SHOW COLUMNS IN TABLE vals")
	for i, v := range values {
		if !slices.ContainsFunc(described, func(line string) bool {
			return strings.Contains(line, numbered(",C", i)+",") && strings.Contains(line, `"type":"`+v.snowflake+`"`)
		}) {
			t.Errorf("%s did not become %s", v.postgres, v.snowflake)
		}
	}
	for _, s := range r.server.Statements() {
		if strings.HasPrefix(s.SQL, "ALTER") {
			t.Errorf("a reload of the same columns ran %s", s.SQL)
		}
	}

	// The comparison must be able to fail.
	source.MustExec("UPDATE vals SET c5 = 0 WHERE g = 2")
	r.expectError(compareSnowflake(t.Context(), source, r.server), testbed.ErrDiffers.Error())
}

func TestSnowflakeStopsAtAValueThatDoesNotFit(t *testing.T) {
	t.Parallel()
	source, r := testbed.NewSource(t), newSnowflakeRig(t)
	w, _ := r.claim()
	for value, want := range map[string]string{
		"'NaN'::numeric(8,2)":                    "NaN",
		"'24:00'::time":                          "24:00:00",
		"'infinity'::date":                       "infinite",
		"'-infinity'::date":                      "infinite",
		"'0001-12-31 BC'::date":                  "years 1 to 9999",
		"'10000-01-01'::date":                    "years 1 to 9999",
		"'-infinity'::timestamp":                 "infinite",
		"'infinity'::timestamptz":                "infinite",
		"'10000-01-01'::timestamp":               "years 1 to 9999",
		"'0001-01-01 00:00+00:01'::timestamptz":  "years 1 to 9999",
		"'[1e400]'::jsonb":                       "would round",
		"jsonb_build_array('\"', 10.0 ^ 40 + 1)": "would round",
		"to_jsonb(0.1 + 1e-38)":                  "would round",
	} {
		for _, encoding := range []event.Encoding{event.Text, event.Binary} {
			table, rows := encodedByPostgres(t, source, "vals", "SELECT 42 AS id, "+value+" AS v", encoding)
			r.expectError(r.load(w, apply.TableLoad{Table: table}, encoding, rows...), "table public.vals, column v, key (id=42)", want, "fix:")
		}
	}
	r.expectError(r.write(w, textTable("t", []uint32{0}, "k", "v"), textChange("", "a,\xff")), "column v, key (k=a)", "UTF-8")
}
