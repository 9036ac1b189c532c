package integration_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// randomType is a column type with some of its values, which may be equal without being the same bytes.
type randomType struct {
	name   string
	values []string
	// keyable says that it has a B-tree order, and builtIn that it can travel in binary.
	keyable, builtIn bool
}

const randomPrelude = `CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('', 'NULL', 'a b', 'z');
CREATE TYPE pair AS (n numeric, t text); CREATE DOMAIN digits AS int[];
`

var randomTypes = []randomType{
	{"int", []string{"0", "1", "2", "3", "-1", "2147483647"}, true, true},
	{"bigint", []string{"0", "1", "2", "-9223372036854775808"}, true, true},
	{"text", []string{"", "a", "A", "a ", `\N`, "é\t\n\\", "NULL"}, true, true},
	{"bpchar", []string{"", "a", "a ", "b", "c  "}, true, true},
	{"numeric", []string{"0", "0.0", "1", "1.00", "NaN", "1e30"}, true, true},
	{"float8", []string{"0", "-0", "NaN", "Infinity", "0.30000000000000004", "5e-324"}, true, true},
	{"bytea", []string{"", `\x00`, `\x5c4e`, `\xff0a`}, true, true},
	{"timestamptz", []string{"infinity", "2020-02-03 04:05:06.789+01", "0044-03-15 BC", "epoch"}, true, true},
	{"interval", []string{"1 day", "24 hours", "1 mon", "30 days", "-1 day +1 sec", "0"}, true, true},
	{"jsonb", []string{"null", "1", "1.0", `{"a": []}`, `""`}, true, true},
	{"text[]", []string{"{}", "{NULL}", `{"NULL"}`, "[0:0]={a}", "{{a},{b}}"}, true, true},
	{"bool", []string{"t", "f"}, false, true},
	{"json", []string{"null", "{ }", "{}", `{"a":1,"a":2}`}, false, true},
	{"point", []string{"(0,0)", "(0,1e-9)", "(NaN,1)"}, false, true},
	{"box", []string{"(1,1),(0,0)", "(2,2),(1,1)"}, false, true},
	{"citext", []string{"a", "A", "b", "B", "c", ""}, true, false},
	{"mood", []string{"", "NULL", "a b", "z"}, true, false},
	{"pair", []string{"(,)", `(1,"")`, `(1.0,"")`, "(1,)", "(2,x)"}, true, false},
	{"digits", []string{"{}", "{1}", "{1,NULL}", "{2}"}, true, false},
}

// randomTable has the columns c0, c1 and so on, of which the first few are its key, and "big", which is stored out of line.
type randomTable struct {
	name     string
	types    []randomType
	keyWidth int
}

// randomScript writes SQL for psql. A statement that would break a key is dropped by its own subtransaction.
type randomScript struct {
	*rand.Rand
	builtInOnly bool
	tables      []randomTable
	sql         strings.Builder
}

func (s *randomScript) add(format string, args ...any) { fmt.Fprintf(&s.sql, format+";\n", args...) }

func (s *randomScript) try(format string, args ...any) {
	s.add("DO $$ BEGIN %s; EXCEPTION WHEN unique_violation THEN END $$", fmt.Sprintf(format, args...))
}

func pickOne[T any](s *randomScript, choices ...T) T { return choices[s.IntN(len(choices))] }

func (s *randomScript) createTable(identity string) {
	t := randomTable{name: fmt.Sprint("t", len(s.tables), "_", identity), keyWidth: 1 + s.IntN(3)}
	if identity == "keyless" {
		t.keyWidth = 0
	}
	var columns, key []string
	for i := range t.keyWidth + 1 + s.IntN(3) {
		inKey := i < t.keyWidth
		t.types = append(t.types, pickOne(s, slices.DeleteFunc(slices.Clone(randomTypes), func(c randomType) bool {
			return inKey && !c.keyable || s.builtInOnly && !c.builtIn
		})...))
		if columns = append(columns, fmt.Sprintf("c%d %s", i, t.types[i].name)); inKey {
			columns[i], key = columns[i]+" NOT NULL", append(key, fmt.Sprint("c", i))
		}
	}
	columns = append(columns, "big text", "seat int")
	s.Shuffle(len(columns), func(i, j int) { columns[i], columns[j] = columns[j], columns[i] })
	s.add("CREATE TABLE %s (%s); ALTER TABLE %[1]s ALTER big SET STORAGE EXTERNAL", t.name, strings.Join(columns, ", "))
	s.add("%s", strings.NewReplacer("$t", t.name, "$key", strings.Join(key, ", ")).Replace(randomIdentities[identity]))
	if t.keyWidth > 0 && s.IntN(2) == 0 {
		s.add("CREATE UNIQUE INDEX ON %s (seat)", t.name)
	}
	s.tables = append(s.tables, t)
	for range 6 {
		s.insert(t)
	}
}

var randomIdentities = map[string]string{
	"primary":    "ALTER TABLE $t ADD PRIMARY KEY ($key)",
	"index":      "CREATE UNIQUE INDEX $t_key ON $t ($key); ALTER TABLE $t REPLICA IDENTITY USING INDEX $t_key",
	"full":       "ALTER TABLE $t ADD PRIMARY KEY ($key), REPLICA IDENTITY FULL",
	"deferrable": "ALTER TABLE $t ADD PRIMARY KEY ($key) DEFERRABLE, REPLICA IDENTITY FULL",
	"keyless":    "ALTER TABLE $t REPLICA IDENTITY FULL",
}

// values returns every column of a table with a value for it. The last two are big and seat.
func (s *randomScript) values(t randomTable) (columns, values []string) {
	for i, c := range t.types {
		value := "'" + pickOne(s, c.values...) + "'"
		if i >= t.keyWidth && s.IntN(5) == 0 {
			value = "NULL"
		}
		columns, values = append(columns, fmt.Sprint("c", i)), append(values, value+"::"+c.name)
	}
	big := pickOne(s, "NULL", "'small'", "repeat('x', 2500)", fmt.Sprintf("repeat('%d', 2500)", s.IntN(100)))
	return append(columns, "big", "seat"), append(values, big, pickOne(s, "NULL::int", strconv.Itoa(s.IntN(12))))
}

func (s *randomScript) insert(t randomTable) {
	columns, values := s.values(t)
	row := "(" + strings.Join(values, ", ") + ")"
	if t.keyWidth == 0 {
		row += strings.Repeat(", "+row, s.IntN(3))
	}
	s.try("INSERT INTO %s (%s) VALUES %s", t.name, strings.Join(columns, ", "), row)
}

// someRows is a condition that depends on the table's contents alone, so that a seed repeats exactly.
func (s *randomScript) someRows(t randomTable, limit int) string {
	return fmt.Sprintf("ctid = ANY (ARRAY(SELECT ctid FROM %s AS r ORDER BY md5(r::text || '%d') LIMIT %d))", t.name, s.Uint32(), limit)
}

// swap has two rows trade the values of some columns: in one statement if the table allows it, or else by way of spare values.
func (s *randomScript) swap(t randomTable, columns, spare []string) {
	list := strings.Join(columns, ", ")
	if strings.HasSuffix(t.name, "deferrable") || t.keyWidth == 0 {
		s.try("WITH two AS (SELECT ctid AS place, * FROM %s WHERE %s) UPDATE %[1]s AS r SET (%[3]s) = ROW(two.%s) FROM two WHERE r.ctid IN (SELECT place FROM two) AND r.ctid <> two.place",
			t.name, s.someRows(t, 2), list, strings.Join(columns, ", two."))
		return
	}
	s.try(`DECLARE a record; b record; parked tid; BEGIN
		SELECT ctid AS place, * INTO a FROM %[1]s WHERE %[2]s; SELECT ctid AS place, * INTO b FROM %[1]s WHERE %[3]s AND ctid <> a.place;
		IF FOUND THEN UPDATE %[1]s SET (%[4]s) = ROW(%[5]s) WHERE ctid = a.place RETURNING ctid INTO parked;
		UPDATE %[1]s SET (%[4]s) = ROW(a.%[6]s) WHERE ctid = b.place; UPDATE %[1]s SET (%[4]s) = ROW(b.%[7]s) WHERE ctid = parked; END IF; END`,
		t.name, s.someRows(t, 1), s.someRows(t, 1), list, strings.Join(spare, ", "), strings.Join(columns, ", a."), strings.Join(columns, ", b."))
}

func (s *randomScript) statement() {
	t := pickOne(s, s.tables...)
	columns, values := s.values(t)
	switch roll := s.IntN(100); {
	case roll < 30:
		s.insert(t)
	case roll < 65:
		i := s.IntN(len(columns))
		s.try("UPDATE %s SET %s = %s WHERE %s", t.name, columns[i], values[i], s.someRows(t, pickOne(s, 1, 1, 3, 100)))
	case roll < 80:
		s.swap(t, columns[:max(1, t.keyWidth)], values[:max(1, t.keyWidth)])
	case roll < 88:
		s.swap(t, []string{"seat"}, []string{"-1"})
	case roll < 99:
		s.add("DELETE FROM %s WHERE %s", t.name, s.someRows(t, 1+s.IntN(2)))
	default:
		s.add("TRUNCATE %s", t.name)
	}
}

func (s *randomScript) transaction() {
	s.add("BEGIN; SAVEPOINT s")
	for range 1 + s.IntN(12) {
		if s.statement(); s.IntN(6) == 0 {
			s.add("%s", pickOne(s, "SAVEPOINT s", "SAVEPOINT s", "ROLLBACK TO s"))
		}
	}
	s.add("%s", pickOne(s, "COMMIT", "COMMIT", "COMMIT", "COMMIT", "ROLLBACK"))
}

func (s *randomScript) runIn(t *testing.T, db *testbed.DB) {
	t.Helper()
	psql := db.Psql()
	psql.Stdin = strings.NewReader(s.sql.String())
	testbed.Run(t, psql)
	s.sql.Reset()
}

// TestRandomSchemasAndTransactions takes other seeds from TAILRACE_SEEDS, separated by spaces.
func TestRandomSchemasAndTransactions(t *testing.T) {
	t.Parallel()
	for text := range strings.FieldsSeq(cmp.Or(os.Getenv("TAILRACE_SEEDS"), "1")) {
		seed, err := strconv.ParseUint(text, 10, 64)
		testbed.Must(t, err)
		// One type that is not built in makes the whole stream text.
		for stream, types := range []string{"built-in types", "all types"} {
			t.Run("seed "+text+" with "+types, func(t *testing.T) {
				t.Parallel()
				replicateRandomly(t, &randomScript{Rand: rand.New(rand.NewPCG(seed, uint64(stream))), builtInOnly: stream == 0})
			})
		}
	}
}

func replicateRandomly(t *testing.T, s *randomScript) {
	source := testbed.NewSource(t)
	s.add("%s", randomPrelude)
	for range 2 {
		for _, identity := range []string{"primary", "primary", "index", "full", "deferrable", "keyless"} {
			s.createTable(identity)
		}
	}
	s.runIn(t, source)
	p, _ := inBothApplyModes(t, source, "")
	// These have the secondary unique indexes too.
	for _, mode := range []string{"collapsed", "ordered"} {
		replica := newReplica(t)
		testbed.Must(t, source.CopySchemaTo(testbed.Context(t), replica.Database))
		replica.options["apply"], p.targets[mode+"-dumped"] = mode, replica
	}
	p.once()
	p.requireEqual()

	// A backlog is folded as one batch, and live changes as many small ones.
	var process *testbed.TestProcess
	for _, transactions := range []int{150, 10, 50} {
		for range transactions {
			s.transaction()
		}
		if s.runIn(t, source); process == nil {
			process = p.start("run")
		}
		p.wait()
		p.requireEqual()
	}
	process.MustStop()
}
