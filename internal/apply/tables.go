package apply

import (
	"maps"
	"slices"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	loading   = pb.TablePhase_TABLE_PHASE_LOADING
	streaming = pb.TablePhase_TABLE_PHASE_STREAMING
	retired   = pb.TablePhase_TABLE_PHASE_RETIRED
)

// tableSet decides which tables take changes and which must be loaded.
type tableSet struct {
	// stored holds the tables that the target has. Its states are replaced, never modified.
	stored map[event.Name]*pb.TableState
	// changed holds the states that the next checkpoint must store.
	changed map[event.Name]*pb.TableState
	// live holds the tables that take changes.
	live map[uint32]*pb.TableState
	// wanted holds the tables that need a load.
	wanted map[event.Name]*event.Table
}

func newTableSet(states []*pb.TableState) *tableSet {
	s := &tableSet{
		stored:  make(map[event.Name]*pb.TableState),
		changed: make(map[event.Name]*pb.TableState),
		live:    make(map[uint32]*pb.TableState),
		wanted:  make(map[event.Name]*event.Table),
	}
	for _, state := range states {
		s.stored[event.NameOf(state.Table)] = state
		if state.Phase == streaming {
			s.live[state.Table.Id] = state
		}
	}
	return s
}

// reconcile compares the target's tables with a read of the catalog that is newer than all of them.
func (s *tableSet) reconcile(catalog []*event.Table) {
	clear(s.wanted)
	offered := make(map[event.Name]bool, len(catalog))
	for _, table := range catalog {
		name := event.NameOf(table)
		offered[name] = true
		if state := s.stored[name]; state.GetPhase() != streaming || needsReload(state.Table, table) {
			s.wanted[name] = table
			s.stop(name, loading)
			delete(s.live, table.Id)
		}
	}
	for name := range s.stored {
		if !offered[name] {
			// It stays live: the catalog is ahead of the stream, which may still hold the table's last changes.
			s.setPhase(name, retired)
		}
	}
}

// needsReload reports whether the source may have changed a table's rows in ways that the stream does not carry.
func needsReload(have, now *event.Table) bool {
	was, is := have.GetStorage(), now.GetStorage()
	sameColumn := func(a, b *pb.Column) bool {
		return a.Name == b.Name && a.Number == b.Number && a.Type == b.Type && a.Expression == b.Expression &&
			(b.NotNull || !a.NotNull)
	}
	// TRUNCATE and VACUUM FULL bring a new file but leave the columns alone; ALTER COLUMN TYPE does both.
	rewritten := was.GetFileNode() != is.GetFileNode() && was.GetColumnsVersion() != is.GetColumnsVersion()
	return have.Id != now.Id || have.Layout != now.Layout || rewritten ||
		was.GetPartitions() != is.GetPartitions() || was.GetPublicationEntry() != is.GetPublicationEntry() ||
		!slices.Equal(have.Key, now.Key) ||
		!slices.EqualFunc(have.Columns, now.Columns, sameColumn) ||
		!slices.EqualFunc(have.GeneratedColumns, now.GeneratedColumns, sameColumn)
}

// route returns the table that takes a frame's changes after from, and the position after which it does.
// It returns nil for a table that takes none. A frame that does not fit its table sends the table to be loaded.
func (s *tableSet) route(frame *event.Frame, from event.LSN) (*event.Table, event.LSN) {
	state := s.live[frame.TableId]
	if state == nil {
		return nil, 0
	}
	table := state.Table
	from = max(from, event.LSN(state.LoadedAt))
	if frame.Layout == table.Layout && (frame.Width < 0 || frame.Width == len(table.Columns)) &&
		(frame.Encoding == event.Text || event.SupportsBinary(table)) {
		return table, from
	}
	if cursor := frame.Changes(from); cursor.Next() {
		s.wanted[event.NameOf(table)] = table
		s.stop(event.NameOf(table), loading)
	}
	return nil, 0
}

// activate lets a table that was loaded at a position take the changes after it.
func (s *tableSet) activate(table *event.Table, at event.LSN) {
	name := event.NameOf(table)
	state := &pb.TableState{Table: table, Phase: streaming, LoadedAt: uint64(at)}
	s.stored[name], s.changed[name], s.live[table.Id] = state, state, state
	delete(s.wanted, name)
}

func (s *tableSet) stop(name event.Name, phase pb.TablePhase) {
	if state := s.stored[name]; state != nil {
		if live := s.live[state.Table.Id]; live != nil && event.NameOf(live.Table) == name {
			delete(s.live, state.Table.Id)
		}
		s.setPhase(name, phase)
	}
}

func (s *tableSet) setPhase(name event.Name, phase pb.TablePhase) {
	if state := s.stored[name]; state.Phase != phase {
		state = &pb.TableState{Table: state.Table, Phase: phase, LoadedAt: state.LoadedAt}
		s.stored[name], s.changed[name] = state, state
	}
}

// loadsOf pairs each table with what the target has under its name.
func loadsOf(tables []*event.Table, stored map[event.Name]*pb.TableState) []TableLoad {
	loads := make([]TableLoad, len(tables))
	for i, table := range tables {
		loads[i] = TableLoad{Table: table, Previous: stored[event.NameOf(table)].GetTable()}
	}
	return loads
}

// wantedTables returns the tables that need a load, sorted by name.
func (s *tableSet) wantedTables() []*event.Table {
	return slices.SortedFunc(maps.Values(s.wanted), func(a, b *event.Table) int {
		return event.NameOf(a).Compare(event.NameOf(b))
	})
}
