package integration_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	applysnowflake "github.com/tailrace/tailrace/services/apply-snowflake"
)

// modelTable is a table of (k, a, b) that changes at random. Few values make keys collide and rows repeat.
type modelTable struct {
	table  *event.Table
	random *rand.Rand
	rows   [][]string
}

func (m *modelTable) value() string { return []string{"x", "", "NULL"}[m.random.IntN(3)] }

func (m *modelTable) key() string {
	for {
		if len(m.table.Key) == 0 {
			return "k"
		}
		key := numbered("k", m.random.IntN(len(m.rows)+2))
		if !slices.ContainsFunc(m.rows, func(row []string) bool { return row[0] == key }) {
			return key
		}
	}
}

func (m *modelTable) change() event.Change {
	dice := m.random.IntN(100)
	if dice == 0 {
		m.rows = nil
		return event.Change{Operation: event.Truncate}
	}
	if dice < 35 || len(m.rows) == 0 {
		row := []string{m.key(), m.value(), m.value()}
		m.rows = append(m.rows, row)
		return textChange("", strings.Join(row, ","))
	}
	i := m.random.IntN(len(m.rows))
	row := m.rows[i]
	before := strings.Join(row, ",")
	if dice < 55 {
		m.rows = slices.Delete(m.rows, i, i+1)
		return textChange(before, "")
	}
	if dice < 80 {
		row[0] = m.key()
	}
	sent := []string{row[0], "UNCHANGED", "UNCHANGED"}
	for c := 1; c < len(row); c++ {
		if len(m.table.Key) == 0 || m.random.IntN(2) == 0 {
			row[c] = m.value()
			sent[c] = row[c]
		}
	}
	return textChange(before, strings.Join(sent, ","))
}

func (m *modelTable) lines() (lines []string) {
	for _, row := range m.rows {
		lines = append(lines, strings.Join(row, ","))
	}
	return lines
}

func TestSnowflakeFollowsRandomChanges(t *testing.T) {
	t.Parallel()
	r, random := newSnowflakeRig(t), rand.New(rand.NewPCG(1, 2))
	w, _ := r.claim()
	models := []*modelTable{
		{table: textTable("keyed", []uint32{0}, "k", "a", "b"), random: random, rows: [][]string{{"k0", "x", "x"}, {"k1", "x", ""}}},
		{table: textTable("keyless", nil, "k", "a", "b"), random: random, rows: [][]string{{"k", "x", "x"}, {"k", "x", "x"}}},
	}
	for _, m := range models {
		testbed.Must(t, r.load(w, apply.TableLoad{Table: m.table}, event.Text, textRow(m.lines()[0]), textRow(m.lines()[1])))
	}
	for position := range event.LSN(15) {
		for range 1 + random.IntN(3) {
			for _, m := range models {
				changes := make([]event.Change, 1+random.IntN(20))
				for i := range changes {
					changes[i] = m.change()
				}
				testbed.Must(t, r.write(w, m.table, changes...))
			}
		}
		testbed.Must(t, r.commit(w, 200+position))
		for _, m := range models {
			r.expect("SELECT k, a, b FROM "+m.table.Name, m.lines()...)
		}
	}
	r.expectNoLeftovers()
}

func TestSnowflakeTellsKeylessCopiesApart(t *testing.T) {
	t.Parallel()
	r, table := newSnowflakeRig(t), textTable("t", nil, "v")
	w, _ := r.claim()
	testbed.Must(t, r.load(w, apply.TableLoad{Table: table}, event.Text, textRow("a"), textRow("a")))
	// The inserted row has the position and sequence of the first loaded one.
	testbed.Must(t, r.write(w, table, textChange("", "b")))
	testbed.Must(t, r.write(w, table, textChange("a", "")))
	testbed.Must(t, r.commit(w, 200))
	r.expect("SELECT v, _tailrace_operation, _tailrace_position, _tailrace_sequence, _tailrace_committed_at FROM t",
		"a,load,100,1,1970-01-01T00:00:00.000001Z", "b,insert,100,0,1970-01-01T00:00:00.000002Z")
	r.expect("SELECT COUNT(_tailrace_run_id) FROM t WHERE _tailrace_loaded_at >= _tailrace_run_started_at", "2")
}

// loadedSnowflake returns a writer whose table t holds the rows a,1 and b,2 at position 100.
func loadedSnowflake(t *testing.T) (*snowflakeRig, apply.Writer, *event.Table) {
	t.Helper()
	r, table := newSnowflakeRig(t), textTable("t", []uint32{0}, "k", "v")
	w, _ := r.claim()
	testbed.Must(t, r.load(w, apply.TableLoad{Table: table}, event.Text, textRow("a,1"), textRow("b,2")))
	return r, w, table
}

func TestSnowflakeSurvivesAFailureAtEachStatement(t *testing.T) {
	t.Parallel()
	r, w, table := loadedSnowflake(t)
	rows, position := []string{"a,1", "b,2"}, event.LSN(100)
	for failAt, done := int64(1), false; !done; failAt++ {
		next := slices.Concat([]string{numbered("a,v", int(failAt))}, rows[1:], []string{numbered("n", int(failAt)) + ",0"})
		testbed.Must(t, r.write(w, table, textChange(rows[0], next[0]), textChange("", next[len(next)-1])))

		r.failFrom(failAt)
		err := r.commit(w, position+1)
		r.server.Intercept(nil)
		if done = err == nil; !done && !fault.IsTransient(err) {
			t.Fatalf("statement %d: not transient: %v", failAt, err)
		}

		var state apply.State
		if w, state = r.claim(); state.Position == position+1 {
			rows, position = next, state.Position
		} else if done || state.Position != position {
			t.Fatalf("statement %d: position %d after %d", failAt, state.Position, position)
		}
		r.expect("SELECT k, v FROM t", rows...)
		r.expectNoLeftovers()
	}
}

func TestSnowflakeFencesAnEarlierWriter(t *testing.T) {
	t.Parallel()
	r, _, table := loadedSnowflake(t)
	// A successor claims the target just before the earlier writer sends the statement.
	for _, statement := range []string{"BEGIN", "MERGE", `COPY INTO "PUBLIC"`, "SELECT * FROM", "COMMIT"} {
		earlier, _ := r.claim()
		r.spool = t.TempDir()
		testbed.Must(t, r.write(earlier, table, textChange("a,1", "a,9"), textChange("", "c,3")))
		reached, resume, result := make(chan struct{}), make(chan struct{}), make(chan error)
		r.server.Intercept(func(sql string) error {
			if strings.HasPrefix(sql, statement) {
				r.server.Intercept(nil)
				close(reached)
				<-resume
			}
			return nil
		})
		go func() { result <- r.commit(earlier, 200) }()
		<-reached
		r.claim()
		close(resume)
		if err := <-result; err == nil {
			t.Fatalf("replaced before %s, yet the commit succeeded", statement)
		}
		earlier.Close()
		r.expect("SELECT k, v FROM t", "a,1", "b,2")
		r.expect("SELECT lsn FROM tailrace.position_shop", "0/64")
	}

	earlier, _ := r.claim()
	r.claim()
	r.expectError(r.commit(earlier, 300), "taken over")
	if _, state := r.claim(); state.Position != 100 {
		t.Errorf("a replaced writer moved the position to %d", state.Position)
	}
}

func TestSnowflakeNeedsAWarehouseOnlyToCommitRows(t *testing.T) {
	t.Parallel()
	r, w, table := loadedSnowflake(t)
	start := len(r.server.Statements())
	testbed.Must(t, r.commit(w, 500))
	testbed.Must(t, r.write(w, table, textChange("", "z,1"), textChange("z,1", "")))
	testbed.Must(t, r.commit(w, 900))
	testbed.Must(t, r.write(w, table, textChange("a,1", "")))
	for _, s := range r.server.Statements()[start:] {
		if s.Warehouse {
			t.Errorf("needed a warehouse: %s", s.SQL)
		}
	}

	seen, err := r.connect().State(t.Context())
	testbed.Must(t, err)
	_, claimed := r.claim()
	for _, state := range []apply.State{seen, claimed} {
		if state.Position != 900 || state.CommitTime != 900 || len(state.Tables) != 1 || state.Membership.GetMember() != "warehouse" {
			t.Errorf("state after idle commits: %+v", state)
		}
	}

	// A note counts only for the commit that it extends, as after a restore from Time Travel.
	r.query("UPDATE tailrace.position_shop SET batch = 'AAAAAAAAAAAAAAAAAAAAAAAAAA'")
	if w, claimed = r.claim(); claimed.Position != 100 {
		t.Errorf("a note of another commit gave position %d", claimed.Position)
	}

	start = len(r.server.Statements())
	testbed.Must(t, r.commit(w, 950))
	testbed.Must(t, r.write(w, table, textChange("", "c,3")))
	testbed.Must(t, r.commit(w, 1000))
	for _, s := range r.server.Statements()[start:] {
		if strings.Contains(s.SQL, "MERGE") || strings.Contains(s.SQL, "WORK_") {
			t.Errorf("a pure insert ran %s", s.SQL)
		}
	}
	if notes := r.query("LIST @tailrace.stage_shop/notes/idle"); len(notes) > 0 {
		t.Errorf("notes outlived their commit: %q", notes)
	}
	for _, s := range r.server.Statements() {
		if strings.Contains(s.SQL, "telemetry") {
			t.Error("the driver sent telemetry")
		}
	}
}

func TestSnowflakeRemovesIdleNotesInBulk(t *testing.T) {
	t.Parallel()
	r, w, _ := loadedSnowflake(t)
	start, removes := len(r.server.Statements()), 0
	for position := range event.LSN(50) {
		testbed.Must(t, r.commit(w, 200+position))
	}
	for _, s := range r.server.Statements()[start:] {
		if strings.HasPrefix(s.SQL, "REMOVE") {
			removes++
		}
	}
	if notes := r.query("LIST @tailrace.stage_shop/notes/idle"); removes != 2 || len(notes) != 2 {
		t.Errorf("%d removes have left %q", removes, notes)
	}
	for range 2 {
		if _, state := r.claim(); state.Position != 249 {
			t.Errorf("position %d", state.Position)
		}
	}
}

func TestSnowflakeStopsWhenRowsAreMissing(t *testing.T) {
	t.Parallel()
	r, w, table := loadedSnowflake(t)
	r.query("DELETE FROM t WHERE k = 'a'")
	testbed.Must(t, r.write(w, table, textChange("a,1", "a,2"), textChange("b,2", "")))
	r.expectError(r.commit(w, 200), "public.t", "something else has changed", "fix:")
	w.Close()
	r.expect("SELECT k FROM t", "b")
	r.expectNoLeftovers()

	// The remedy has the table loaded again, even if a crash leaves it made but empty.
	r.query("DROP TABLE t")
	w, state := r.claim()
	r.server.Intercept(func(sql string) error { return map[bool]error{true: errors.New("injected")}[sql == "COMMIT"] })
	r.expectError(r.load(w, apply.TableLoad{Table: table}, event.Text, textRow("a,2")), "injected")
	r.server.Intercept(nil)
	w, after := r.claim()
	if len(state.Tables)+len(after.Tables) > 0 {
		t.Fatalf("a dropped table passes for filled: %v, %v", state.Tables, after.Tables)
	}
	testbed.Must(t, r.load(w, apply.TableLoad{Table: table}, event.Text, textRow("a,2")))
	r.expect("SELECT k, v FROM t", "a,2")
}

func TestSnowflakeReloadsWithOtherColumns(t *testing.T) {
	t.Parallel()
	r, w, old := loadedSnowflake(t)
	r.query("ALTER TABLE t ADD COLUMN theirs DATE")
	table := textTable("t", []uint32{0}, "k", "w")
	table.Columns[0].ValueTypeOid, table.Columns[1].Number = pgtype.Int4OID, 3
	testbed.Must(t, r.write(w, old, textChange("a,1", "")))
	testbed.Must(t, r.load(w, apply.TableLoad{Table: table, Previous: old}, event.Text, textRow("7,x")))
	testbed.Must(t, r.write(w, table, textChange("7,x", "8,UNCHANGED")))
	testbed.Must(t, r.commit(w, 200))
	r.expect("SELECT k + 1, w, theirs FROM t", "9,x,NULL")
	r.expectNames("t", "K", "W", "THEIRS", "_TAILRACE_DROPPED_K_64", "_TAILRACE_DROPPED_V_64")
	// No old row can be found by the new key, so all are kept in another table.
	r.expect("SELECT _tailrace_dropped_k_64, _tailrace_dropped_v_64 FROM _tailrace_dropped_t_64", "a,1", "b,2")
}

func TestSnowflakeRefusesTablesThatAreNotItsOwn(t *testing.T) {
	t.Parallel()
	r, w, table := loadedSnowflake(t)
	r.query("CREATE TABLE filled (k VARCHAR(134217728))")
	r.query("INSERT INTO filled VALUES ('theirs')")
	r.query("CREATE TABLE narrow (k VARCHAR(1))")
	reserved := textTable("x", nil, "k")
	reserved.Schema = "TAILRACE"
	for want, tables := range map[string][]*event.Table{
		"did not write":                {textTable("filled", nil, "k")},
		"is VARCHAR(1)":                {textTable("narrow", nil, "k")},
		"public.t and public.T":        {textTable("T", nil, "k")},
		"public.U and public.u":        {textTable("U", nil, "k"), textTable("u", nil, "k")},
		`column "id" and column "ID"`:  {textTable("x", nil, "id", "ID")},
		"named _TAILRACE_POSITION":     {textTable("x", nil, "_tailrace_position")},
		"the reserved schema TAILRACE": {reserved},
	} {
		var loads []apply.TableLoad
		for _, table := range tables {
			loads = append(loads, apply.TableLoad{Table: table})
		}
		r.expectError(w.Check(t.Context(), loads), want, "fix:")
	}

	r.query("DELETE FROM t")
	other, err := applysnowflake.Connect(t.Context(), "other", r.settings(r.target()), r.spool)
	testbed.Must(t, err)
	defer other.Close()
	r.expectError(other.Check(t.Context(), []apply.TableLoad{{Table: table}}), `belongs to pipeline "shop"`)
}
