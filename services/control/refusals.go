package control

import (
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Where continuity is broken the target may be the only good copy, so starting over is left to a person.
const startOver = "if this target's contents may be given up, drop its replicated tables and its schema tailrace " +
	"(and the slot, if it feeds no other target), and it is loaded again"

func errNotConfigured() error {
	return fault.New("control's configuration does not have this target").WithFix("start every service with the same configuration")
}

func errIsSource() error {
	return fault.New("it is the source database itself").WithFix("point it at another database")
}

func errSameDatabase(other string) error {
	return fault.New("it is the same database as target %q", other).WithFix("remove one of them")
}

func errSeatTaken(other, member string) error {
	return fault.New("target %q joined the pipeline under the same name, %q", other, member).
		WithFix("give a new target another name; a copy of a target's database must lose its replicated tables and its schema tailrace first")
}

func errOtherSource(stored, found *pb.SourceIdentity) error {
	return fault.New("it holds a copy of another source (system %d, database %d, timeline %d; this one is %d, %d, %d)",
		stored.GetSystemId(), stored.GetDatabaseOid(), stored.GetTimeline(), found.SystemId, found.DatabaseOid, found.Timeline).
		WithFix("check source.url; %s", startOver)
}

func errSourceRewound(position event.LSN) error {
	return fault.New("it is at %s, past the end of the source's WAL, so the source was restored to an earlier point", position).
		WithFix("%s", startOver)
}

func errOtherDeployment(slot string) error {
	return fault.New("it was fed by an earlier slot named %s, and has missed changes since", slot).WithFix("%s", startOver)
}

func errBehindSlot(position, confirmed event.LSN) error {
	return fault.New("it is at %s and the slot has moved on to %s, so it was restored from a backup or somebody advanced the slot", position, confirmed).
		WithFix("%s", startOver)
}

func errNoSponsor() error {
	return fault.New("it cannot join while all the pipeline's other targets are stopped").WithFix("get one of them running")
}

func errSlotGone(slot, target string) error {
	return fault.New("the slot %s is gone from the source, so target %q has missed changes", slot, target).
		WithFix("if the targets' contents may be given up, drop their replicated tables and their schema tailrace, and they are loaded again")
}

func errSlotLost(slot string) error {
	return fault.New("the source has removed WAL that the slot %s needs (see max_slot_wal_keep_size)", slot).
		WithFix("run SELECT pg_drop_replication_slot('%s'), then drop the targets' replicated tables and their schema tailrace, and they are loaded again", slot)
}

func errSlotUnproved(slot string) error {
	return fault.New("the slot %s exists in the source, but feeds none of these targets", slot).
		WithFix("include a target that it feeds, or give this pipeline another name with the key pipeline:; "+
			"if nothing uses the slot any more, run SELECT pg_drop_replication_slot('%s')", slot)
}
