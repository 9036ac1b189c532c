package integration_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// policyModel is what a target should hold of a modelTable, had each change been applied by itself.
type policyModel struct {
	modelTable
	// gone holds the rows that the source has lost, and whose keys have not returned.
	gone []string
}

// note takes in what the source has done since it had the given rows.
func (m *policyModel) note(before []string, updated bool) {
	keyOf := func(line string) string { return strings.Split(line, ",")[0] }
	now := m.lines()
	if len(m.table.Key) > 0 {
		m.gone = slices.DeleteFunc(append(m.gone, before...), func(old string) bool {
			return slices.ContainsFunc(now, func(line string) bool { return keyOf(line) == keyOf(old) })
		})
		return
	}
	for _, old := range before {
		if i := slices.Index(now, old); i >= 0 {
			now = slices.Delete(now, i, i+1)
		} else if !updated {
			m.gone = append(m.gone, old)
		}
	}
}

func (m *policyModel) check(r *snowflakeRig) {
	r.t.Helper()
	from := " FROM " + m.table.Name
	switch {
	case event.Appends(m.table) && len(m.table.Key) > 0:
		r.expect("SELECT k, a, b"+from+" QUALIFY ROW_NUMBER() OVER (PARTITION BY k ORDER BY _tailrace_position DESC, _tailrace_sequence DESC) = 1"+
			" AND _tailrace_operation <> 'delete'", m.lines()...)
	case event.Appends(m.table):
		r.expect("SELECT k, a, b"+from+" WHERE _tailrace_operation IN ('load', 'insert')",
			append(m.lines(), r.query("SELECT k, a, b"+from+" WHERE _tailrace_operation = 'delete'")...)...)
	case event.MarksDeletes(m.table):
		r.expect("SELECT k, a, b"+from+" WHERE NOT _tailrace_deleted", m.lines()...)
		r.expect("SELECT k, a, b"+from+" WHERE _tailrace_deleted", m.gone...)
	case event.SkipsDeletes(m.table):
		r.expect("SELECT k, a, b"+from, append(m.lines(), m.gone...)...)
	default:
		r.expect("SELECT k, a, b"+from, m.lines()...)
	}
}

func TestSnowflakeFollowsRandomChangesUnderEachPolicy(t *testing.T) {
	t.Parallel()
	for name, policy := range map[string]*pb.Policy{
		"lenient": {KeepsTruncated: true}, "soft": {Deletes: pb.Deletes_DELETES_SOFT},
		"skip": {Deletes: pb.Deletes_DELETES_SKIP}, "append": {Mode: pb.Mode_MODE_APPEND},
	} {
		for _, key := range [][]uint32{{0}, nil} {
			t.Run(fmt.Sprint(name, len(key)), func(t *testing.T) {
				t.Parallel()
				r, random := newSnowflakeRig(t), rand.New(rand.NewPCG(3, 4))
				m := &policyModel{modelTable: modelTable{table: textTable("t", key, "k", "a", "b"), random: random}}
				m.table.Policy = policy
				w, _ := r.claim()
				r.mustLoad(w, nil, m.table)
				next := func() event.Change {
					before, change := m.lines(), event.Change{Operation: event.Truncate}
					if random.IntN(40) == 0 {
						m.rows = nil
					} else {
						change = m.change()
					}
					m.note(before, change.Operation == event.Update)
					return change
				}
				for round := range 15 {
					r.at += 10
					if round%4 == 3 {
						// The target misses some changes, and a load makes up for them.
						before, gone := m.lines(), slices.Clone(m.gone)
						for range 6 {
							next()
						}
						if m.gone = gone; event.SkipsDeletes(m.table) && len(key) == 0 {
							before, m.gone = append(before, gone...), nil
						}
						m.note(before, false)
						r.mustLoad(w, m.table, m.table, m.lines()...)
						m.check(r)
					}
					for range 1 + random.IntN(3) {
						changes := make([]event.Change, 1+random.IntN(20))
						for i := range changes {
							changes[i] = next()
						}
						testbed.Must(t, r.write(w, m.table, changes...))
					}
					testbed.Must(t, r.commit(w, r.at+1))
					m.check(r)
				}
				r.expectNoLeftovers()
			})
		}
	}
}

func TestSnowflakeReloadsBehindLaterChanges(t *testing.T) {
	t.Parallel()
	r, log, soft := newSnowflakeRig(t), textTable("log", []uint32{0}, "k", "v"), textTable("soft", nil, "v")
	log.Policy, soft.Policy = &pb.Policy{Mode: pb.Mode_MODE_APPEND}, &pb.Policy{Deletes: pb.Deletes_DELETES_SOFT}
	w, _ := r.claim()
	r.mustLoad(w, nil, log, "same,1", "differs,1", "gone,1")
	r.mustLoad(w, nil, soft, "old")
	r.at, r.ordinal = 300, 0
	later := []event.Change{textChange("old", ""), textChange("", "new")}
	testbed.Must(t, errors.Join(r.write(w, log, textChange("same,NULL", "moved,UNCHANGED")), r.write(w, soft, later...), r.commit(w, 301)))

	r.at = 200
	r.mustLoad(w, log, log, "same,1", "differs,2", "added,2")
	r.expect("SELECT _tailrace_position, _tailrace_sequence, _tailrace_operation, k, v FROM log WHERE _tailrace_position > 100",
		"200,0,load,differs,2", "200,0,load,added,2", "200,0,delete,gone,NULL", "300,1,delete,same,NULL", "300,2,insert,moved,1")

	// A mirror goes back to the snapshot, and gets the later changes again.
	r.mustLoad(w, soft, soft, "old")
	r.at = 300
	testbed.Must(t, errors.Join(r.write(w, soft, later...), r.commit(w, 301)))
	r.expect("SELECT v, _tailrace_deleted FROM soft", "old,true", "new,false")
}

func TestSnowflakeFollowsAKeyThatNothingEnforces(t *testing.T) {
	t.Parallel()
	r := newSnowflakeRig(t)
	for name, policy := range map[string]*pb.Policy{"exact": nil, "lenient": {KeepsTruncated: true}} {
		w, _ := r.claim()
		table := textTable(name, []uint32{0}, "k", "v")
		table.KeyUnenforced, table.Policy, table.Columns[1].Identity = true, policy, true
		r.mustLoad(w, nil, table, "a,1", "b,2", "c,3")
		// The keys are traded in two batches, between which both rows have the same.
		testbed.Must(t, errors.Join(r.write(w, table, textChange("a,1", "b,1")), r.write(w, table, textChange("b,2", "a,2"), textChange("c,3", "")), r.commit(w, 200)))
		r.expect("SELECT k, v FROM "+name, "a,2", "b,1")
		r.expectError(r.write(w, table, textChange("", "NULL,3")), "NULL in column k", "fix:")
		r.expectError(r.load(w, apply.TableLoad{Table: table, Previous: table}, event.Text, textRow("NULL,3")), "NULL in column k")
	}
}
