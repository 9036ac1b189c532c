package capture

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// groupSize is the size at which a commit closes the group.
	groupSize = 1 << 20
	// segmentSize is the size at which a segment is sent even inside a transaction.
	segmentSize = 4 << 20
	// changeSize is counted for each change on top of its rows.
	changeSize = 16
)

// policy is what an assembler needs to know of the catalog. It may change at any time.
type policy interface {
	// hash identifies a read of the catalog that shows all DDL which was committed before a position.
	hash(after event.LSN) (uint64, error)
	project(r relation) (projection, error)
	allowsBinary(typeOID uint32) bool
}

// assembler turns pgoutput messages into the events of one epoch. It reads no clock, and does no I/O but through its policy.
type assembler struct {
	deployment string
	encoding   event.Encoding
	policy     policy
	// emit takes each finished segment, and keeps it.
	emit func([]bus.Addressed) error

	epoch, index, firstIndex uint64
	// closed is the end of the last group, and reached is the position up to which all transactions have been seen.
	closed, reached event.LSN
	commitTime      int64

	// describedAt is the segment's last transaction with a Relation message, which may be the only sign of DDL.
	describedAt event.LSN
	// described holds the last two relations described since the last change. A root's is followed by its partition's.
	described [2]uint32

	inTransaction bool
	// repeated says that the transaction was seen before.
	repeated  bool
	change    event.Change
	rows      rowReader
	projector projector

	tables  map[uint32]*tableStream
	touched []*tableStream
	events  []bus.Addressed
	size    int
}

type tableStream struct {
	event.Builder
	name  event.Name
	width int
	// identity lists the positions of the replica identity's columns.
	identity []int
	projection
	touched bool
}

func newAssembler(deployment string, from event.LSN, encoding event.Encoding, p policy, emit func([]bus.Addressed) error) *assembler {
	a := &assembler{
		deployment: deployment, encoding: encoding, policy: p, emit: emit,
		epoch: rand.Uint64(), firstIndex: 1, closed: from, reached: from,
		tables: make(map[uint32]*tableStream), rows: rowReader{valueTag: 't'},
	}
	if encoding == event.Binary {
		a.rows.valueTag = 'b'
	}
	return a
}

// message takes one pgoutput message, and keeps no reference to it.
func (a *assembler) message(data []byte) error {
	s := scanner{data: data}
	switch kind := s.byte(); kind {
	case 'B':
		if a.inTransaction {
			return errors.New("pgoutput began a transaction inside another")
		}
		a.change.Stamp = event.Stamp{Commit: s.lsn(), Time: s.time()}
		a.inTransaction, a.repeated, a.described = true, a.change.Commit < a.reached, [2]uint32{}
	case 'C':
		_, _ = s.byte(), s.lsn()
		if end := s.lsn(); s.err == nil {
			return a.commit(end)
		}
	case 'R':
		if r := s.relation(); s.err == nil {
			return a.describe(r)
		}
	case 'I', 'U', 'D':
		id := s.uint32()
		a.change.Operation = event.Operation(kind)
		if a.rows.read(&s, &a.change); s.err == nil {
			return a.add(id)
		}
	case 'T':
		return a.truncate(&s)
	case 'Y', 'O': // Types and origins say nothing that we use.
	default:
		s.fail(fmt.Errorf("pgoutput sent the unknown message %q", kind))
	}
	return s.err
}

func (a *assembler) describe(r relation) error {
	a.describedAt, a.described = a.change.Commit, [2]uint32{a.described[1], r.id}
	projected, err := a.policy.project(r)
	if err != nil {
		return err
	}
	columns := r.columns
	if projected.kept != nil {
		columns = make([]event.LayoutColumn, len(projected.kept))
		for i, position := range projected.kept {
			columns[i] = r.columns[position]
		}
	}
	if a.encoding == event.Binary && !projected.ignored &&
		slices.ContainsFunc(columns, func(c event.LayoutColumn) bool { return !a.policy.allowsBinary(c.Type) }) {
		return errNeedsText
	}
	table := a.tables[r.id]
	if table == nil {
		table = &tableStream{Builder: event.Builder{TableID: r.id, Encoding: a.encoding}}
		a.tables[r.id] = table
	}
	layout := event.Layout(r.fullIdentity, columns)
	if table.Layout != layout || table.name != r.name {
		a.cut(table)
	}
	table.Layout, table.Shape = layout, event.Shape(r.fullIdentity, columns)
	table.name, table.width, table.projection, table.identity = r.name, len(r.columns), projected, nil
	for position, column := range r.columns {
		if column.Identity {
			table.identity = append(table.identity, position)
		}
	}
	return nil
}

func (a *assembler) truncate(s *scanner) error {
	a.change = event.Change{Stamp: a.change.Stamp, Operation: event.Truncate}
	a.described = [2]uint32{}
	n, _ := s.uint32(), s.byte()
	for ; n > 0; n-- {
		id := s.uint32()
		if s.err != nil {
			break
		}
		if err := a.add(id); err != nil {
			return err
		}
	}
	return s.err
}

// add adds a.change to a table.
func (a *assembler) add(id uint32) error {
	table := a.tables[id]
	if table == nil || !a.inTransaction {
		return fmt.Errorf("pgoutput sent a change to table %d without describing it, or outside a transaction", id)
	}
	if a.change.Old != nil && a.change.Old.Len() != table.width || a.change.New != nil && a.change.New.Len() != table.width {
		return fmt.Errorf("pgoutput sent a row that does not fit its description of %s", table.name)
	}
	described := a.described
	if a.described = [2]uint32{}; a.repeated || table.ignored {
		return nil
	}
	if described[0] == id && described[1] != id {
		a.cut(table)
		table.PartitionID = described[1]
	}
	switch {
	case a.change.Partial && a.projector.lacksAny(a.change.New, table.identity):
		// Releases before 2022 do not send a TOASTed key that an update left alone. A row without values fits no
		// table, and so has this one loaded again.
		a.cut(table)
		a.projector.apply(&a.change, []int{})
		table.Add(&a.change)
		a.cut(table)
	case table.kept != nil:
		a.projector.apply(&a.change, table.kept)
		fallthrough
	default:
		table.Add(&a.change)
	}
	a.change.Ordinal++
	a.commitTime = a.change.Time
	if !table.touched {
		table.touched, a.touched = true, append(a.touched, table)
	}
	if table.Full() || table.PartitionID != 0 {
		a.cut(table)
	}
	if a.size += len(a.change.Old) + len(a.change.New) + changeSize; a.size >= segmentSize {
		return a.mark(&pb.Marker{Open: true})
	}
	return nil
}

func (a *assembler) commit(end event.LSN) error {
	a.inTransaction = false
	a.advance(end)
	// A group that has had open segments closes at once, since its targets hold a transaction open.
	if a.size >= groupSize || a.index-uint64(len(a.events)) >= a.firstIndex {
		return a.closeGroup()
	}
	return nil
}

// advance records that every transaction up to a position has been seen, unless one is being read.
func (a *assembler) advance(to event.LSN) {
	if !a.inTransaction {
		a.reached = max(a.reached, to)
	}
}

// holdsChanges reports whether whole transactions are waiting for their group to close.
func (a *assembler) holdsChanges() bool { return !a.inTransaction && a.size > 0 }

// closeGroup ends the group at the position reached, even if it is empty. Inside a transaction it does nothing.
func (a *assembler) closeGroup() error {
	if a.inTransaction {
		return nil
	}
	err := a.mark(&pb.Marker{ToLsn: uint64(a.reached), CommitTime: a.commitTime})
	a.closed, a.firstIndex, a.commitTime = a.reached, a.index+1, 0
	return err
}

func (a *assembler) mark(marker *pb.Marker) error {
	for _, table := range a.touched {
		a.cut(table)
		table.touched = false
	}
	marker.Deployment, marker.FromLsn, marker.FirstIndex = a.deployment, uint64(a.closed), a.firstIndex
	var err error
	if marker.Catalog, err = a.policy.hash(a.describedAt); err != nil {
		return err
	}
	a.describedAt = 0
	a.append(&pb.Event{Body: &pb.Event_Marker{Marker: marker}}, event.Name{})
	events := a.events
	a.events, a.touched, a.size = nil, a.touched[:0], 0
	return a.emit(events)
}

func (a *assembler) cut(table *tableStream) {
	if table.Empty() {
		return
	}
	for _, piece := range event.Split(table.Take()) {
		a.append(&pb.Event{Body: &pb.Event_Frame{Frame: piece}}, table.name)
	}
}

func (a *assembler) append(e *pb.Event, table event.Name) {
	a.index++
	e.Epoch, e.Index = a.epoch, a.index
	a.events = append(a.events, bus.Addressed{Event: e, Table: table})
}
