package integration_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// snowflakeAlteration is a transaction with alterations, from the tables a and b, each of (k, x, y) with one row.
type snowflakeAlteration struct {
	// write returns the checkpoint's tables.
	write func(r *snowflakeRig, w apply.Writer, a, b *event.Table) ([]*event.Table, error)
	check func(r *snowflakeRig)
}

var snowflakeAlterations = map[string]snowflakeAlteration{
	"tables and columns trade names": {
		func(r *snowflakeRig, w apply.Writer, a, b *event.Table) ([]*event.Table, error) {
			newB := changed(a, func(t *event.Table) { t.Name, t.Columns[1].Name, t.Columns[2].Name = "b", "y", "x" })
			newA := changed(b, func(t *event.Table) { t.Name = "a" })
			return []*event.Table{newA, newB}, errors.Join(
				r.write(w, a, textChange("", "2,old x,old y")),
				r.alter(w, apply.Alteration{From: a, To: newB}, apply.Alteration{From: b, To: newA}),
				r.write(w, newB, textChange("1,NULL,NULL", "1,new y,UNCHANGED")))
		},
		func(r *snowflakeRig) {
			r.expect("SELECT k, x, y FROM a", "1,bx,by")
			r.expect("SELECT k, x, y FROM b", "1,ay,new y", "2,old y,old x")
			r.expectNames("", "A", "B")
			r.expectNames("b", "K", "X", "Y")
		},
	},
	"columns are dropped, added and converted": {
		func(r *snowflakeRig, w apply.Writer, a, b *event.Table) ([]*event.Table, error) {
			added := changed(a, func(t *event.Table) {
				t.Columns[2] = &pb.Column{Name: "y", Number: 4, ValueTypeOid: pgtype.Int4OID, InitialValue: new("7")}
			})
			converted := changed(added, func(t *event.Table) {
				t.Columns[2].ValueTypeOid, t.Columns[2].ValueTypeModifier = pgtype.NumericOID, -1
			})
			return []*event.Table{converted, b}, errors.Join(
				r.write(w, a, textChange("", "2,x,dropped")),
				r.alter(w, apply.Alteration{From: a, To: added, At: 0xab}),
				r.write(w, added, textChange("", "3,x,NULL"), textChange("", "4,x,-8")),
				r.alter(w, apply.Alteration{From: added, To: converted, At: 0xab}),
				r.write(w, converted, textChange("", "5,x,NaN")))
		},
		func(r *snowflakeRig) {
			r.expect("SELECT k, y, _tailrace_dropped_y_ab FROM a", "1,7,ay", "2,7,dropped", "3,NULL,NULL", "4,-8,NULL", "5,NaN,NULL")
			r.expectNames("a", "K", "X", "Y", "_TAILRACE_DROPPED_Y_AB")
		},
	},
	"tables are dropped and recreated": {
		func(r *snowflakeRig, w apply.Writer, a, b *event.Table) ([]*event.Table, error) {
			recreated := changed(b, func(t *event.Table) { t.Id, t.Columns = 1, t.Columns[:2] })
			activation, err := r.fill(w, apply.TableLoad{Table: recreated, Previous: b}, event.Text, textRow("9,new"))
			return []*event.Table{recreated}, errors.Join(err,
				r.write(w, a, textChange("", "2,last,row")), r.write(w, b, textChange("", "2,last,row")),
				r.alter(w, apply.Alteration{From: a, At: r.at}, activation))
		},
		func(r *snowflakeRig) {
			r.expect("SELECT k, x, y FROM _tailrace_dropped_a_64", "1,ax,ay", "2,last,row")
			r.expect("SELECT k, x, y FROM _tailrace_dropped_b_64", "1,bx,by", "2,last,row")
			r.expect("SELECT k, x FROM b", "9,new")
			r.expectNames("", "B", "_TAILRACE_DROPPED_A_64", "_TAILRACE_DROPPED_B_64")
			r.expectNames("b", "K", "X")
		},
	},
	"a new table takes the name of one that moves": {
		func(r *snowflakeRig, w apply.Writer, a, b *event.Table) ([]*event.Table, error) {
			moved, successor := changed(a, func(t *event.Table) { t.Schema = "old" }), changed(a, func(t *event.Table) { t.Id = 1 })
			activation, err := r.fill(w, apply.TableLoad{Table: successor}, event.Text, textRow("9,x,y"))
			return []*event.Table{moved, successor, b}, errors.Join(err, r.alter(w, apply.Alteration{From: a, To: moved}), r.alter(w, activation))
		},
		func(r *snowflakeRig) {
			r.expect("SELECT k, x, y FROM old.a", "1,ax,ay")
			r.expect("SELECT k, x, y FROM a", "9,x,y")
		},
	},
}

// Each attempt gets one statement further than the last, and the Claim after it fails at each statement in turn.
func TestSnowflakeAltersDespiteAFailureAtEachStatement(t *testing.T) {
	t.Parallel()
	for name, test := range snowflakeAlterations {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, a, b := newSnowflakeRig(t), textTable("a", []uint32{0}, "k", "x", "y"), textTable("b", []uint32{0}, "k", "x", "y")
			var state apply.State
			w, _ := r.claim()
			r.mustLoad(w, nil, a, "1,ax,ay")
			r.mustLoad(w, nil, b, "1,bx,by")
			observer := r.connect()
			var tables []*event.Table
			for failAt := int64(1); ; failAt++ {
				var err error
				tables, err = test.write(r, w, a, b)
				testbed.Must(t, err)
				r.failFrom(failAt)
				_ = w.Commit(t.Context(), apply.Checkpoint{
					Position: 200, Forgotten: []event.Name{event.NameOf(a), event.NameOf(b)}, Tables: streamingStates(tables...),
					Log: []apply.LogEntry{{Table: event.NameOf(a), Position: 0xab, Change: schema.Change{Kind: "some", Detail: "it's"}}},
				})
				r.server.Intercept(nil)
				seen, err := observer.State(t.Context())
				testbed.Must(t, err)

				interrupted := r.connect()
				r.failFrom(failAt)
				_, _ = interrupted.Claim(t.Context(), &pb.Membership{})
				r.server.Intercept(nil)
				interrupted.Close()
				if w, state = r.claim(); state.Position != 100 {
					break
				}
				if len(seen.Tables) != 2 || len(state.Tables) != 2 {
					t.Fatalf("statement %d: State has %d tables, and Claim %d", failAt, len(seen.Tables), len(state.Tables))
				}
				// The stream may go on under the old descriptions.
				r.expect("SELECT k, x, y FROM a UNION ALL SELECT k, x, y FROM b", "1,ax,ay", "1,bx,by")
				r.expectNames("", "A", "B")
				r.expectNames("a", "K", "X", "Y")
				r.expectNames("b", "K", "X", "Y")
			}
			test.check(r)
			if len(state.Tables) != len(tables) {
				t.Errorf("states: %v", state.Tables)
			}
			r.expect("SELECT pipeline, lsn, schema_name, table_name, change, detail FROM tailrace.schema_changes", "shop,0/AB,public,a,some,it's")
			testbed.Must(t, w.Load(t.Context(), new(apply.Load)))
			r.expectNoLeftovers()
		})
	}
}

func TestSnowflakeRunsNoDDLForAnAlterationThatChangesNothing(t *testing.T) {
	t.Parallel()
	r, w, table := loadedSnowflake(t)
	start, next := len(r.server.Statements()), changed(table, func(t *event.Table) { t.Version, t.Storage = 2, &pb.Storage{FileNode: 2} })
	testbed.Must(t, r.alter(w, apply.Alteration{From: table, To: next}))
	testbed.Must(t, w.Commit(t.Context(), apply.Checkpoint{Position: 200, Tables: streamingStates(next)}))
	for _, s := range r.server.Statements()[start:] {
		if verb, _, _ := strings.Cut(s.SQL, " "); slices.Contains([]string{"SHOW", "ALTER", "CREATE", "DROP"}, verb) {
			t.Errorf("ran %s", s.SQL)
		}
	}
}

func TestSnowflakeKeepsOtherColumnsThroughAReload(t *testing.T) {
	t.Parallel()
	r := newSnowflakeRig(t)
	w, _ := r.claim()
	for name, key := range map[string][]uint32{"s": {0}, "t": nil} {
		table := textTable(name, key, "k", "dropped", "withheld")
		r.mustLoad(w, nil, table, "a,1,2", "b,3,4")
		narrow := changed(table, func(t *event.Table) { t.Columns, t.Withheld = t.Columns[:1], []int32{3} })
		r.mustLoad(w, table, narrow, "a", "c")
		r.expect("SELECT k, _tailrace_dropped_dropped_64, withheld FROM "+name, "a,1,2", "c,NULL,NULL")
	}
}

func TestSnowflakeChangesTypes(t *testing.T) {
	t.Parallel()
	r, table := newSnowflakeRig(t), textTable("t", []uint32{0}, "k", "n", "at", "v")
	retyped := func(oids ...uint32) *event.Table {
		return changed(table, func(t *event.Table) {
			for i, oid := range oids {
				t.Columns[i+1].ValueTypeOid = oid
			}
		})
	}
	w, _ := r.claim()
	first, second := retyped(pgtype.Int4OID, pgtype.TimestampOID), retyped(pgtype.Int8OID, pgtype.TimestamptzOID)
	r.mustLoad(w, nil, first, "a,1,2020-01-02 03:04:05.678901,one")
	testbed.Must(t, errors.Join(r.alter(w, apply.Alteration{From: first, To: second}), r.write(w, second, textChange("", "b,9000000000000,NULL,two")), r.commit(w, 200)))
	r.expect(`SELECT k, n, "AT" FROM t`, "a,1,2020-01-02T03:04:05.678901Z", "b,9000000000000,NULL")
	r.expectNames("t", "K", "N", "AT", "V")

	// Without a load, nothing could fill the column.
	third := retyped(pgtype.Int8OID, pgtype.TimestamptzOID, pgtype.Int4OID)
	testbed.Must(t, r.alter(w, apply.Alteration{From: second, To: third}))
	r.expectError(r.commit(w, 300), "cannot convert column v", "tailrace resync public.t")
	w, _ = r.claim()
	r.mustLoad(w, second, third, "a,1,NULL,1")
	r.expect("SELECT k, v, _tailrace_dropped_v_64 FROM t", "a,1,one")
}

func TestSnowflakeChangesKeysAndPolicies(t *testing.T) {
	t.Parallel()
	r, w, hard := loadedSnowflake(t)
	soft := changed(hard, func(t *event.Table) { t.Policy = &pb.Policy{Deletes: pb.Deletes_DELETES_SOFT} })
	testbed.Must(t, errors.Join(r.write(w, hard, textChange("", "c,3")), r.alter(w, apply.Alteration{From: hard, To: soft}),
		r.write(w, soft, textChange("a,1", ""), textChange("c,3", ""), textChange("", "d,3")), r.commit(w, 200)))
	r.expect("SELECT k, v, _tailrace_deleted FROM t", "a,1,true", "b,2,false", "c,3,true", "d,3,false")

	r.at = 0x200
	rekeyed := changed(soft, func(t *event.Table) { t.Key = []uint32{1} })
	r.mustLoad(w, soft, rekeyed, "b,2", "d,3")
	r.expect("SELECT k, v, _tailrace_deleted FROM t", "a,1,true", "b,2,false", "d,3,false")
	r.expect("SELECT k FROM _tailrace_dropped_t_200", "a", "b", "c", "d")

	r.at = 0x300
	log := changed(rekeyed, func(t *event.Table) { t.Policy = &pb.Policy{Mode: pb.Mode_MODE_APPEND} })
	r.mustLoad(w, rekeyed, log, "b,2")
	r.expect("SELECT k, v, _tailrace_operation, _tailrace_sequence FROM t", "b,2,load,0")
	r.expect("SELECT k, _tailrace_deleted FROM _tailrace_dropped_t_300", "a,true", "b,false", "d,false")
	r.expectNames("t", "K", "V")
}
