package apply

import (
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// droppedFingerprint stands for the description of a table that the source has dropped.
const droppedFingerprint = 1

// catalog is a read of the source's tables, as the target sees them.
type catalog struct {
	tables []*event.Table
	*pb.CatalogSummary
}

// learn takes in a catalog that is newer than anything the target has, without acting on it.
func (s *tableSet) learn(c *catalog) {
	s.stamp, s.unfit = event.LSN(c.StampLsn), c.UnfitTableIds
	for _, e := range s.entries {
		e.latest = nil
	}
	for _, table := range c.tables {
		e := s.entries[table.Id]
		if e == nil {
			e = new(entry)
			s.entries[table.Id] = e
		}
		e.latest = table
		if was := e.state.GetTable().GetPolicy(); was.GetSparse() || was.GetHoldsTruncated() {
			e.latest = proto.CloneOf(table)
			e.latest.Policy.Sparse, e.latest.Policy.HoldsTruncated = was.Sparse, was.HoldsTruncated && table.Policy.KeepsTruncated
		}
	}
}

// reconcile acts on a catalog that is newer than anything the target has. It fails, having decided nothing,
// if a table's policy forbids what the source has done to it.
func (s *tableSet) reconcile(c *catalog) error {
	s.learn(c)
	exists := make(map[uint32]bool, len(c.ExistingTableIds))
	for _, id := range c.ExistingTableIds {
		exists[id] = true
	}
	entries, gone := s.sorted(), s.predecessors()
	// successors maps an entry that is no longer offered to the one that now has its name.
	successors := make(map[*entry]*entry)
	for _, e := range entries {
		if e.latest != nil && gone[event.NameOf(e.latest)] != nil {
			successors[gone[event.NameOf(e.latest)]] = e
		}
	}
	var refusals []error
	for _, e := range entries {
		switch successor := successors[e]; {
		case e.state == nil || e.latest == nil && e.state.Phase == retired:
		case e.latest != nil:
			refusals = append(refusals, s.permit(e.state, e.latest))
		case successor != nil && successor.state == nil:
			refusals = append(refusals, s.permit(e.state, successor.latest))
		case !exists[e.state.Table.Id]:
			refusals = append(refusals, s.permit(e.state, nil))
		}
	}
	if err := errors.Join(refusals...); err != nil {
		return err
	}

	for id, e := range s.entries {
		if e.latest == nil && e.state == nil {
			delete(s.entries, id)
		}
	}
	for _, e := range entries {
		if e.latest == nil && e.state != nil {
			s.dismiss(e, successors[e], exists[e.state.Table.Id])
		}
	}
	for _, e := range entries {
		if e.latest != nil && e.state != nil {
			s.relabel(e)
		}
	}
	for _, e := range entries {
		if e.latest != nil {
			s.plan(e)
		}
	}
	return nil
}

// permit applies a table's policies to its new description, which is nil if it has been dropped.
func (s *tableSet) permit(state *pb.TableState, now *event.Table) error {
	refusal := s.refuseChanges(state, now)
	if now != nil && s.policyOf(state.Table).Truncate == config.StopOnTruncate && schema.Compare(state.Table, now).PartitionsEmptied() &&
		state.GetAccepted().GetSchema() != schema.Fingerprint(now) {
		return errors.Join(errTruncated(state.Table), refusal)
	}
	return refusal
}

// refuseChanges is the part of permit that schema_changes decides.
func (s *tableSet) refuseChanges(state *pb.TableState, now *event.Table) error {
	policy, name := s.policyOf(state.Table), schema.SourceName(state.Table)
	changes, fingerprint := []schema.Change{{Kind: "drop table"}}, uint64(droppedFingerprint)
	if now != nil {
		if changes = schema.Compare(state.Table, now).Changes(); len(changes) == 0 {
			return nil
		}
		fingerprint = schema.Fingerprint(now)
	}
	if state.GetAccepted().GetSchema() == fingerprint {
		return nil
	}
	if policy.SchemaChanges == config.FollowChanges ||
		policy.SchemaChanges == config.AddColumnsOnly && !slices.ContainsFunc(changes, func(c schema.Change) bool { return !c.Addition }) {
		return nil
	}
	described := make([]string, len(changes))
	for i, change := range changes {
		described[i] = change.String()
	}
	return fault.New("table %s has changed in the source, and its schema_changes is %s: %s", name, policy.SchemaChanges, strings.Join(described, "; ")).
		WithFix("run tailrace accept %s", schema.CommandLineName(state.Table))
}

func errTruncated(table *event.Table) error {
	return fault.New("table %s has been truncated in the source, and its truncate is stop", schema.SourceName(table)).
		WithFix("run tailrace accept %[1]s to apply that, or tailrace accept --ignore %[1]s to keep the rows", schema.CommandLineName(table))
}

// dismiss deals with a table that the source no longer offers.
func (s *tableSet) dismiss(e, successor *entry, exists bool) {
	e.wanted = false
	switch _, scheduled := s.due[e]; {
	case successor != nil && successor.state != nil:
		s.setAside(e) // Another table is being renamed to its name.
	case successor != nil:
		// The successor's load takes the table over. Until then, the old one's last changes may come.
		delete(s.due, e)
		s.setPhase(e, loading)
	case exists:
		delete(s.due, e)
		e.live = false
		s.setPhase(e, retired)
	case !scheduled || e.dueLayout != 0:
		// The catalog is ahead of the stream, which may still hold the table's last changes.
		s.due[e], e.dueLayout = s.stamp, 0
	}
}

// relabel gives a table and its types their new names, and a policy that needs no load. Neither has to wait for the stream.
func (s *tableSet) relabel(e *entry) {
	was, now := e.state.Table, e.latest
	if was.Version == now.Version && was.Schema == now.Schema && proto.Equal(was.Policy, now.Policy) {
		return
	}
	to := schema.Compare(was, now).Relabelled()
	if to.Policy = now.Policy; schema.Compare(was, to).ReloadReason() != "" {
		to.Policy = was.Policy
	}
	if !proto.Equal(was, to) {
		s.alter(e, to)
		e.live = e.live && !replaced(to)
	}
}

// plan decides how an offered table gets from its description in the target to the source's.
func (s *tableSet) plan(e *entry) {
	if e.state != nil && !replaced(e.latest) && e.state.Table.Version != e.latest.Version {
		s.keepEmptiedPartitions(e)
	}
	if e.state.GetPhase() != streaming {
		s.want(e, "")
		return
	}
	was, now := e.state.Table, e.latest
	if replaced(was) && replaced(now) {
		if !s.refreshed[now.Id] {
			s.want(e, "")
		}
		return
	}
	if was.Version == now.Version && proto.Equal(was.Policy, now.Policy) {
		delete(s.due, e)
		return
	}
	diff := schema.Compare(was, now)
	_, scheduled := s.due[e]
	switch reason := diff.ReloadReason(); {
	case reason != "":
		s.want(e, reason)
	case was.Layout == now.Layout:
		delete(s.due, e)
		s.alter(e, now)
	case !scheduled || e.dueLayout != now.Layout:
		s.due[e], e.dueLayout = s.stamp, now.Layout
	}
}

// keepEmptiedPartitions has a table hold on to the rows of truncated partitions, if its policy or a person says so.
// Whatever else has happened to it may still call for a load, which then removes no rows.
func (s *tableSet) keepEmptiedPartitions(e *entry) {
	was, now, accepted := e.state.Table, e.latest, e.state.GetAccepted()
	diff := schema.Compare(was, now)
	if !diff.PartitionsEmptied() {
		return
	}
	ignored := s.policyOf(now).Truncate == config.IgnoreTruncate
	if accepted.GetSchema() == schema.Fingerprint(now) {
		ignored = accepted.IgnoreTruncate || ignored && accepted.SupersededBefore == 0
	}
	if !ignored || e.state.Phase != streaming && was.Policy.GetHoldsTruncated() {
		return
	}
	if diff.OnlyPartitionsEmptied() {
		kept := proto.CloneOf(was)
		kept.Storage.Partitions = now.Storage.Partitions
		s.alter(e, kept)
	}
	s.holdTruncated(e, true)
}

var ignoredTruncate = schema.Change{Kind: "ignore truncate"}

// decide records a person's decision about the tables that matches picks, and returns their names in the source.
func (s *tableSet) decide(c *catalog, kind pb.Decision_Kind, matches func(event.Name) bool) (names []string) {
	s.learn(c)
	successors := make(map[event.Name]*event.Table, len(c.tables))
	for _, table := range c.tables {
		successors[event.NameOf(table)] = table
	}
	for _, e := range s.sorted() {
		known := slices.DeleteFunc([]*event.Table{e.latest, e.state.GetTable()}, func(t *event.Table) bool { return t == nil })
		if !slices.ContainsFunc(known, func(t *event.Table) bool { return matches(schema.SourceName(t)) }) {
			continue
		}
		if e.latest != nil || kind != pb.Decision_KIND_RESYNC {
			names = append(names, schema.SourceName(known[0]).String())
		}
		if e.state == nil {
			continue
		}
		accepted := &pb.Acceptance{Schema: droppedFingerprint}
		var now *event.Table
		if successor := successors[event.NameOf(known[0])]; successor != nil && (successor.Id == known[0].Id || s.entries[successor.Id].state == nil) {
			now, accepted.Schema = successor, schema.Fingerprint(successor)
		}
		if kind == pb.Decision_KIND_RESYNC {
			accepted.SupersededBefore = c.HeadLsn
			s.holdTruncated(e, false)
		} else if kind == pb.Decision_KIND_IGNORE || s.refuseChanges(e.state, now) == nil {
			// Leave for a schema change is none for a truncate behind it, which nobody has been told of yet.
			accepted.TruncateBefore, accepted.IgnoreTruncate = c.HeadLsn, kind == pb.Decision_KIND_IGNORE
		}
		s.store(e, func(state *pb.TableState) { state.Accepted = accepted })
		if kind == pb.Decision_KIND_RESYNC && e.latest != nil {
			s.want(e, "")
		}
	}
	return names
}

// judgeOutdated sends the tables to be loaded whose OutdatedErrors the catalog has not put an end to.
func (s *tableSet) judgeOutdated(counts map[uint32]int) {
	for id, count := range counts {
		if e := s.entries[id]; e != nil && e.latest != nil && count >= outdatedPatience {
			s.want(e, "the stream has a value that its present definition does not allow")
			s.suspend(e)
		}
	}
}
