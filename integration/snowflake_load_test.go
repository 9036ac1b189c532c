package integration_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// whole is the steps for some rows, which make the given pages.
func (r *snowflakeRig) whole(table *event.Table, pages *pb.PageRange, rows ...string) []apply.LoadStep {
	return []apply.LoadStep{{TableID: table.Id, Rows: r.frame(table, event.Text, textRows(rows...)...)}, {TableID: table.Id, Range: pages}}
}

func TestSnowflakeLoadsManyTablesInLanes(t *testing.T) {
	t.Parallel()
	r, load := newSnowflakeRig(t), &apply.Load{Stamp: event.Stamp{Commit: 100}}
	var activations []apply.Alteration
	var first, second []apply.LoadStep
	for i := range 12 {
		table := textTable(numbered("t", i), nil, "v")
		load.Tables, activations = append(load.Tables, apply.TableLoad{Table: table}), append(activations, apply.Alteration{To: table, Activate: &load.Stamp})
		first = append(first, r.whole(table, &pb.PageRange{End: 1}, "a"+table.Name)...)
		second = append(second, r.whole(table, &pb.PageRange{Start: 1}, "b"+table.Name)...)
	}
	load.Lanes = append(load.Lanes, closedLane(first...), closedLane(second...))
	w, _ := r.claim()
	testbed.Must(t, w.Load(t.Context(), load))
	// The shadows that are activated later must outlast the first commit.
	for i, some := range [][]apply.Alteration{activations[:6], activations[6:]} {
		testbed.Must(t, r.alter(w, some...))
		testbed.Must(t, r.commit(w, event.LSN(100+i)))
	}
	for _, load := range load.Tables {
		name := load.Table.Name
		r.expect("SELECT v FROM "+name, "a"+name, "b"+name)
		r.expect("SELECT _tailrace_sequence FROM "+name, "0", "1")
	}
	r.expectNoLeftovers()
}

func TestSnowflakeResumesALoad(t *testing.T) {
	t.Parallel()
	// One policy has the shadow copied straight into the table, and the other by way of the work table.
	for name, policy := range map[string]*pb.Policy{"hard": nil, "soft": {Deletes: pb.Deletes_DELETES_SOFT}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, table, other := newSnowflakeRig(t), textTable("t", []uint32{0}, "k", "v"), textTable("other", nil, "v")
			table.Policy, table.Version = policy, 7
			w, _ := r.claim()
			r.mustLoad(w, nil, table, "a,0")

			// interrupt breaks a load off in the middle of a whole, once the stage has so many files.
			interrupt := func(load *apply.Load, files int, steps ...[]apply.LoadStep) apply.State {
				ctx, cancel := context.WithCancel(t.Context())
				lane, done := make(chan apply.LoadStep, 100), make(chan error)
				for _, step := range append(steps, r.whole(table, nil, "unfinished,0")[:1]) {
					for _, step := range step {
						lane <- step
					}
				}
				load.Lanes = append(load.Lanes, lane)
				go func() { done <- w.Load(ctx, load) }()
				for len(r.query("LIST @tailrace.stage_shop/shadows/")) < files {
					continue
				}
				if cancel(); !errors.Is(<-done, context.Canceled) {
					t.Fatal("the load did not break off")
				}
				w.Close()
				var state apply.State
				w, state = r.claim()
				return state
			}
			describe := func(state apply.State) (text string) {
				for _, shadow := range state.Shadows {
					if shadow.TableId == table.Id {
						text = fmt.Sprint(shadow.Version, shadow.Since)
						for _, pages := range shadow.Ranges {
							text += fmt.Sprintf(" %d-%d", pages.Start, pages.End)
						}
					}
				}
				return fmt.Sprint(len(state.Shadows), ": ", text)
			}
			resume := func(at event.LSN, forgotten ...string) *apply.Load {
				return &apply.Load{
					Tables: []apply.TableLoad{{Table: table, Previous: table, Resume: true}}, Stamp: event.Stamp{Commit: at},
					Forget: []*event.Frame{r.frame(table, event.Text, textRows(forgotten...)...)},
				}
			}

			state := interrupt(&apply.Load{Tables: []apply.TableLoad{{Table: table}, {Table: other}}, Stamp: event.Stamp{Commit: 200}}, 2,
				r.whole(other, &pb.PageRange{}, "x"), r.whole(table, &pb.PageRange{End: 10}, "a,1", "b,1", "c,1"))
			if got := describe(state); got != "2: 7 200 0-10" {
				t.Fatal(got)
			}
			state = interrupt(resume(300, "b"), 3, r.whole(table, nil, "b,2"), r.whole(table, &pb.PageRange{Start: 10, End: 20}, "d,2", "e,2"))
			if got := describe(state); got != "1: 7 200 0-10 10-20" {
				t.Fatal(got)
			}
			load := resume(400, "b", "c", "d", "\xff")
			load.Lanes = append(load.Lanes, closedLane(r.whole(table, nil, "b,3")...), closedLane(r.whole(table, &pb.PageRange{Start: 20}, "d,3")...))
			testbed.Must(t, w.Load(t.Context(), load))
			testbed.Must(t, r.alter(w, apply.Alteration{From: table, To: table, Activate: &load.Stamp}))
			testbed.Must(t, r.commit(w, 400))
			r.expect("SELECT k, v, _tailrace_position FROM t", "a,1,400", "b,3,400", "d,3,400", "e,2,400")
			r.expect("SELECT COUNT(DISTINCT _tailrace_sequence) FROM t", "4")
			r.expectNoLeftovers()
		})
	}
}

func TestSnowflakeTakesOverTablesOnlyWithLeave(t *testing.T) {
	t.Parallel()
	r := newSnowflakeRig(t)
	w, _ := r.claim()
	for _, name := range []string{"replaced", "sparse", "late"} {
		r.query("CREATE TABLE " + name + " (v VARCHAR(134217728))")
	}
	r.query("INSERT INTO replaced VALUES ('theirs')")
	r.query("INSERT INTO sparse VALUES ('theirs'), ('theirs')")

	load := apply.TableLoad{Table: textTable("replaced", nil, "v")}
	if err := w.Check(t.Context(), []apply.TableLoad{load}); !errors.Is(err, apply.ErrForeignRows) {
		t.Fatal(err)
	}
	load.Overwrite = true
	testbed.Must(t, r.load(w, load, event.Text, textRow("ours")))
	r.expect("SELECT v FROM replaced", "ours")

	sparse := textTable("sparse", nil, "v")
	sparse.Policy = &pb.Policy{Sparse: true, Deletes: pb.Deletes_DELETES_SOFT}
	r.mustLoad(w, nil, sparse)
	testbed.Must(t, r.write(w, sparse, textChange("theirs", "ours"), textChange("unseen", "seen")))
	testbed.Must(t, r.commit(w, 200))
	r.expect("SELECT v, _tailrace_deleted FROM sparse", "theirs,false", "ours,false", "seen,false")

	activation, err := r.fill(w, apply.TableLoad{Table: textTable("late", nil, "v")}, event.Text, textRow("ours"))
	testbed.Must(t, errors.Join(err, r.alter(w, activation)))
	r.query("INSERT INTO late VALUES ('theirs')")
	if err := r.commit(w, 300); !errors.Is(err, apply.ErrForeignRows) {
		t.Fatal(err)
	}
	r.expect("SELECT v FROM late", "theirs")
}

func TestSnowflakePreparesTables(t *testing.T) {
	t.Parallel()
	r, table := newSnowflakeRig(t), textTable("t", []uint32{0}, "k")
	r.noCreate, table.Schema = true, "shop"
	w := r.connect()
	for _, dryRun := range []bool{true, false} {
		r.expectError(w.Check(t.Context(), []apply.TableLoad{{Table: table}}), "create_tables is false", "tailrace prepare")
		statements, err := w.Prepare(t.Context(), []*event.Table{table}, dryRun)
		if err != nil || len(statements) != 2 || !strings.HasPrefix(statements[1], `CREATE TABLE "SHOP"."T"`) {
			t.Fatal(statements, err)
		}
	}
	if statements, err := w.Prepare(t.Context(), []*event.Table{table}, false); err != nil || len(statements) > 0 {
		t.Fatal(statements, err)
	}
	w, _ = r.claim()
	r.mustLoad(w, nil, table, "a")
	r.expect("SELECT k FROM shop.t", "a")
}
