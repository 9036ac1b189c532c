package testbed_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

const comparedTables = `
CREATE TABLE notes (id int, body text, price numeric, ratio float8, at timestamptz, raw bytea);
INSERT INTO notes SELECT g, 'note ' || g, 1.5, 0.1, '2024-03-04 05:06:07+00', '\x00ff' FROM generate_series(1, 3000) g;
INSERT INTO notes (id) VALUES (0);
CREATE TABLE "odd ""name""" (line text, hash text);
INSERT INTO "odd ""name""" VALUES ('a,b', 'c');
CREATE TABLE parent (id int);
CREATE TABLE child () INHERITS (parent);
INSERT INTO child VALUES (1);
CREATE TABLE logs (id int) PARTITION BY RANGE (id);
CREATE TABLE logs_low PARTITION OF logs FOR VALUES FROM (0) TO (10);
INSERT INTO logs VALUES (1), (2);`

func TestCompare(t *testing.T) {
	t.Parallel()
	source := testbed.NewSource(t)
	source.MustExec(comparedTables)
	for _, setting := range []string{"DateStyle = 'SQL, DMY'", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape", "extra_float_digits = -3"} {
		source.MustExec("ALTER DATABASE " + source.Name + " SET " + setting)
	}
	target := testbed.NewTarget(t)
	// PostgreSQL 11 and later versions agree on only 15 digits of a float.
	nearestFloat := "0.10000000000000002"
	if strings.HasPrefix(testbed.MustValue[string](source, "SHOW server_version"), "11") {
		nearestFloat = "0.100000000000001"
	}

	for _, test := range []struct{ name, change, want string }{
		{"same rows in another order", "UPDATE notes SET id = id WHERE id % 2 = 0", ""},
		{"partitions as one table", "DROP TABLE logs; CREATE TABLE logs AS SELECT generate_series(1, 2) id", ""},
		{"inheritance as plain tables", "ALTER TABLE child NO INHERIT parent", ""},
		{"changed row", "UPDATE notes SET body = 'edited' WHERE id = 7", "edited"},
		{"missing row", "DELETE FROM notes WHERE id = 7", `1 in source, 0 in target: ("2024-03-04 05:06:07+00","note 7",7,`},
		{"extra row", "INSERT INTO notes (id) VALUES (-1)", "0 in source, 1 in target: (,,-1,,,)"},
		{"doubled row", "INSERT INTO notes (id) VALUES (0)", "1 in source, 2 in target: (,,0,,,)"},
		{"tripled row", "INSERT INTO notes (id) VALUES (0), (0)", "1 in source, 3 in target"},
		{"empty text for NULL", "UPDATE notes SET body = '' WHERE id = 0", `(,"",0,,,)`},
		{"numeric scale", "UPDATE notes SET price = 1.50 WHERE id = 7", "1.50"},
		{"last bit of a float", "UPDATE notes SET ratio = " + nearestFloat + " WHERE id = 7", nearestFloat[:16]},
		{"text across columns", `UPDATE "odd ""name""" SET hash = 'c,a', line = 'b'`, `"odd ""name""": rows differ`},
		{"row moved to the parent", "DELETE FROM child; INSERT INTO parent VALUES (1)", `"parent": rows differ`},
		{"row missing in a partition", "DELETE FROM logs_low WHERE id = 2", `"logs": rows differ (source has 2, target 1)`},
		{"column type", "ALTER TABLE notes ALTER id TYPE bigint", `"id" bigint`},
		{"column name", "ALTER TABLE notes RENAME id TO ie", `"ie" integer`},
		{"extra column", "ALTER TABLE notes ADD more int", `"more" integer`},
		{"missing table", "DROP TABLE notes", `"notes": missing from the target`},
	} {
		t.Run(test.name, func(t *testing.T) {
			ctx := testbed.Context(t)
			testbed.Must(t, target.Exec(ctx, "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"+comparedTables+test.change))
			err := testbed.Compare(ctx, source.Database, target.Database)
			if test.want == "" {
				testbed.Must(t, err)
			} else if !errors.Is(err, testbed.ErrDiffers) || !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v, want a difference that shows %s", err, test.want)
			}
		})
	}
}

func TestCompareChosenTables(t *testing.T) {
	t.Parallel()
	source, target := testbed.NewSource(t), testbed.NewTarget(t)
	requireError(t, testbed.Compare(t.Context(), source.Database, target.Database), "no tables")

	source.MustExec("CREATE TABLE copied (id int); CREATE TABLE left_out (id int)")
	target.MustExec("CREATE TABLE copied (id int)")
	testbed.RequireEqual(t, source, target, "public.copied")
	requireError(t, testbed.Compare(t.Context(), source.Database, target.Database, "public.copied", "public.typo"), "no table public.typo")
}

func TestCompareEncodings(t *testing.T) {
	t.Parallel()
	withText := func(encoding, literal string) *testbed.DB {
		db := testbed.NewSource(t, "TEMPLATE template0 ENCODING", encoding)
		db.MustExec("CREATE TABLE words AS SELECT " + literal + "::text AS word")
		return db
	}
	testbed.RequireEqual(t, withText("'LATIN1'", `E'ol\xe9'`), withText("'UTF8'", `E'ol\xc3\xa9'`))
	err := testbed.Compare(t.Context(), withText("'SQL_ASCII'", `E'ol\xe9'`).Database, withText("'SQL_ASCII'", `E'ol\xe8'`).Database)
	requireError(t, err, "rows differ")
}

func requireError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error that says %q", err, text)
	}
}
