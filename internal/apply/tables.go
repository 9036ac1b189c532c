package apply

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	loading   = pb.TablePhase_TABLE_PHASE_LOADING
	streaming = pb.TablePhase_TABLE_PHASE_STREAMING
	retired   = pb.TablePhase_TABLE_PHASE_RETIRED
)

// tableSet decides which tables take changes, which must be loaded, and how their definitions follow the source's.
// It does no I/O: what it decides collects in its outbox.
type tableSet struct {
	policyOf func(*event.Table) config.Policy
	entries  map[uint32]*entry
	// refreshed holds the tables in replace mode that this process has loaded.
	refreshed map[uint32]bool
	// due holds the entries whose definition changes when the stream reaches a position.
	due map[*entry]event.LSN
	// stamp is that of the last catalog, and position is where the stream stands.
	stamp, position event.LSN
	// unfit are the tables that the last catalog would offer if they could be replicated.
	unfit []uint32
	// started says that the first load is over.
	started bool
	outbox
}

// outbox is what has been decided and not yet handed to the writer.
type outbox struct {
	alterations []Alteration
	// changed, forgotten and log go into the next checkpoint.
	changed   map[event.Name]*pb.TableState
	forgotten []event.Name
	log       []LogEntry
	// reloads says why tables have been sent to be loaded again.
	reloads map[event.Name]string
}

// entry is one of the source's tables.
type entry struct {
	// state is nil until the target has the table. It is replaced, never modified.
	state *pb.TableState
	// latest is the table in the last catalog, or nil if that does not offer it.
	latest *event.Table
	// live says that the table takes changes. If it has ceased to, it has all that come before liveUntil.
	live      bool
	liveUntil event.Stamp
	wanted    bool
	// dueLayout is the layout that is due, or zero if the table is due to be set aside.
	dueLayout uint64
	// stepped says that the target's columns have changed since the current load began.
	stepped bool
	// The truncate in the transaction passed has been accepted, and is to be left out if ignored is set.
	passed  event.LSN
	ignored bool
}

func newTableSet(state Checkpoint, policyOf func(*event.Table) config.Policy, refreshed map[uint32]bool) *tableSet {
	s := &tableSet{
		policyOf: policyOf, refreshed: maps.Clone(refreshed), position: state.Position, started: state.Position != 0,
		entries: make(map[uint32]*entry), due: make(map[*entry]event.LSN),
		outbox: outbox{changed: make(map[event.Name]*pb.TableState), reloads: make(map[event.Name]string)},
	}
	for _, stored := range state.Tables {
		live := stored.Phase == streaming || stored.Phase == loading && event.Irreplaceable(stored.Table)
		s.entries[stored.Table.Id] = &entry{state: stored, live: live && !replaced(stored.Table)}
	}
	return s
}

func replaced(t *event.Table) bool { return t.GetPolicy().GetMode() == pb.Mode_MODE_REPLACE }

// sorted returns the entries in a stable order.
func (s *tableSet) sorted() []*entry {
	entries := make([]*entry, 0, len(s.entries))
	for _, id := range slices.Sorted(maps.Keys(s.entries)) {
		entries = append(entries, s.entries[id])
	}
	return entries
}

// store replaces an entry's state with a changed copy.
func (s *tableSet) store(e *entry, change func(*pb.TableState)) {
	next := &pb.TableState{Table: e.state.GetTable(), Phase: e.state.GetPhase(), LoadedAt: e.state.GetLoadedAt(), Accepted: proto.CloneOf(e.state.GetAccepted())}
	change(next)
	if e.state != nil && event.NameOf(e.state.Table) != event.NameOf(next.Table) {
		s.forget(e.state)
	}
	e.state, s.changed[event.NameOf(next.Table)] = next, next
}

func (s *tableSet) forget(state *pb.TableState) {
	name := event.NameOf(state.Table)
	if s.changed[name] == state {
		delete(s.changed, name)
	}
	s.forgotten = append(s.forgotten, name)
}

func (s *tableSet) setPhase(e *entry, phase pb.TablePhase) {
	if e.state != nil && e.state.Phase != phase {
		s.store(e, func(state *pb.TableState) { state.Phase = phase })
	}
}

// alter has the target's table take a new description without a load.
func (s *tableSet) alter(e *entry, to *event.Table) {
	from := e.state.Table
	s.alterations = append(s.alterations, Alteration{From: from, To: to, At: s.position})
	s.record(to, schema.Compare(from, to).Changes()...)
	e.stepped = e.stepped || from.Layout != to.Layout
	s.store(e, func(state *pb.TableState) { state.Table = to })
}

// setAside has the target keep a table that the source has dropped, under another name.
func (s *tableSet) setAside(e *entry) {
	table := e.state.Table
	s.alterations = append(s.alterations, Alteration{From: table, At: s.position})
	s.record(table, schema.Change{Kind: "drop table", Detail: schema.SourceName(table).String()})
	s.forget(e.state)
	delete(s.entries, table.Id)
	delete(s.due, e)
}

func (s *tableSet) record(table *event.Table, changes ...schema.Change) {
	for _, change := range changes {
		s.log = append(s.log, LogEntry{Table: event.NameOf(table), Position: s.position, Change: change})
	}
}

// want sends a table to be loaded. It goes on taking changes, while they can be matched with its columns, if the
// load would not bring them back: those to rows that it retains, or to columns that have since been dropped.
func (s *tableSet) want(e *entry, reason string) {
	if !e.wanted && reason != "" {
		s.reloads[event.NameOf(e.latest)] = reason
	}
	e.wanted = true
	delete(s.due, e)
	if e.live {
		was := e.state.Table
		diff := schema.Compare(was, e.latest)
		matters := event.Irreplaceable(was) || was.GetPolicy().GetKeepsTruncated() || len(diff.Dropped) > 0
		if !matters || !diff.Followable() && (was.Layout == e.latest.Layout || diff.Respelt()) {
			s.suspend(e)
		}
	}
	s.setPhase(e, loading)
}

// holdTruncated records that a table keeps rows through a truncate, or no longer does.
func (s *tableSet) holdTruncated(e *entry, holds bool) {
	marked := func(t *event.Table) *event.Table {
		if t == nil || t.Policy.GetHoldsTruncated() == holds {
			return t
		}
		t = proto.CloneOf(t)
		t.Policy.HoldsTruncated = holds
		return t
	}
	if holds {
		s.record(e.state.Table, ignoredTruncate)
	}
	if e.latest = marked(e.latest); marked(e.state.Table) != e.state.Table {
		s.alter(e, marked(e.state.Table))
	}
}

// suspend has a table take no more changes until it is loaded.
func (s *tableSet) suspend(e *entry) {
	if e.live {
		e.live, e.liveUntil = false, event.Stamp{Commit: s.position}
	}
}

// advance moves to a position between transactions, and makes the changes of definition that have become due.
func (s *tableSet) advance(position event.LSN) {
	s.position = position
	var ripe []*entry
	for e, at := range s.due {
		if at <= position {
			ripe = append(ripe, e)
		}
	}
	slices.SortFunc(ripe, func(a, b *entry) int { return event.NameOf(a.state.Table).Compare(event.NameOf(b.state.Table)) })
	for _, e := range ripe {
		if delete(s.due, e); e.latest == nil {
			s.setAside(e)
		} else {
			s.alter(e, e.latest)
		}
	}
}

// awaited returns the position at which the last change of definition is due, or zero.
func (s *tableSet) awaited() (position event.LSN) {
	for _, at := range s.due {
		position = max(position, at)
	}
	return position
}

// predecessors returns the entries that the source no longer offers, by the names that they hold in the target.
func (s *tableSet) predecessors() map[event.Name]*entry {
	gone := make(map[event.Name]*entry)
	for _, e := range s.entries {
		if e.latest == nil && e.state != nil {
			gone[event.NameOf(e.state.Table)] = e
		}
	}
	return gone
}

// loads returns the tables that need a load, sorted by name.
func (s *tableSet) loads() []TableLoad {
	var loads []TableLoad
	var gone map[event.Name]*entry
	for _, e := range s.entries {
		if !e.wanted {
			continue
		}
		if gone == nil {
			gone = s.predecessors()
		}
		load := TableLoad{Table: e.latest, Previous: e.state.GetTable()}
		if predecessor := gone[event.NameOf(e.latest)]; e.state == nil && predecessor != nil {
			load.Previous = predecessor.state.Table
		}
		loads = append(loads, load)
	}
	slices.SortFunc(loads, func(a, b TableLoad) int { return event.NameOf(a.Table).Compare(event.NameOf(b.Table)) })
	return loads
}

// activate moves loaded tables in, unless a newer catalog has made that pointless. For each that it does,
// it returns the stamp from which the table needs the changes that have gone by.
func (s *tableSet) activate(loads []TableLoad, snapshot event.Stamp) map[uint32]event.Stamp {
	missed, gone := make(map[uint32]event.Stamp), s.predecessors()
	for _, load := range loads {
		table := load.Table
		e := s.entries[table.Id]
		if e == nil || !e.wanted || event.NameOf(e.latest) != event.NameOf(table) || e.stepped && e.state.Table.Layout != table.Layout {
			continue
		}
		from := e.state.GetTable()
		if from.GetPolicy().GetHoldsTruncated() && table.Policy.KeepsTruncated {
			table = proto.CloneOf(table)
			table.Policy.HoldsTruncated = true
		}
		if predecessor := gone[event.NameOf(table)]; from == nil && predecessor != nil {
			from = predecessor.state.Table
			delete(s.entries, from.Id)
		}
		s.alterations = append(s.alterations, Alteration{From: from, To: table, At: s.position, Activate: &snapshot, Overwrite: load.Overwrite})
		if from != nil {
			s.record(table, schema.Compare(from, table).Changes()...)
		} else if s.started {
			s.record(table, schema.Change{Kind: "add table", Detail: schema.SourceName(table).String()})
		}

		// A load takes a mirror back to its snapshot, but a log keeps what it has.
		switch start := (event.Stamp{Commit: snapshot.Commit}); {
		case replaced(table):
			s.refreshed[table.Id] = !table.Policy.Sparse
		case !event.Appends(table) || !e.live && e.liveUntil.Before(start):
			missed[table.Id] = start
		case !e.live:
			missed[table.Id] = e.liveUntil
		}
		e.live, e.wanted = !replaced(table), false
		s.store(e, func(state *pb.TableState) {
			state.Table, state.Phase, state.LoadedAt = table, streaming, uint64(snapshot.Commit)
		})
	}
	s.started = true
	return missed
}

// rules returns what the target remembers of what the configuration's options for tables meant.
func (s *tableSet) rules() (rules []*pb.TableRule) {
	for _, e := range s.entries {
		if rule := e.state.GetTable().GetRule(); rule != nil {
			rules = append(rules, rule)
		}
	}
	return rules
}

// descriptions returns the tables that the target has, by their ID.
func (s *tableSet) descriptions() map[uint32]*event.Table {
	tables := make(map[uint32]*event.Table, len(s.entries))
	for id, e := range s.entries {
		tables[id] = e.state.GetTable()
	}
	return tables
}
