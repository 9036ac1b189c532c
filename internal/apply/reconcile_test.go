package apply

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// changedPartitions returns a set with a table of one partition, and a catalog in which that table has changed.
func changedPartitions(changes config.SchemaChanges, change func(*pb.Storage)) (*tableSet, *catalog) {
	was := &event.Table{Id: 1, Schema: "public", Name: "t", Policy: new(pb.Policy), Storage: &pb.Storage{
		Partitions: map[uint32]uint32{2: 2}, Attachments: map[uint32]*pb.Storage_Attachment{2: {Name: "public.low"}},
	}}
	now := proto.CloneOf(was)
	now.Version++
	change(now.Storage)
	policy := func(*event.Table) config.Policy {
		return config.Policy{Truncate: config.StopOnTruncate, SchemaChanges: changes}
	}
	return newTableSet(Checkpoint{Position: 1, Tables: []*pb.TableState{{Table: was, Phase: streaming}}}, policy, nil),
		&catalog{[]*event.Table{now}, &pb.CatalogSummary{HeadLsn: 9}}
}

func attach(s *pb.Storage) {
	s.Partitions[3], s.Attachments[3] = 3, &pb.Storage_Attachment{Name: "public.high"}
}

func TestPoliciesGatePartitionChanges(t *testing.T) {
	for _, c := range []struct {
		policy  config.SchemaChanges
		change  func(*pb.Storage)
		refusal string
	}{
		{config.AddColumnsOnly, attach, ""},
		{config.StopOnChanges, attach, "add partition public.high"},
		{config.AddColumnsOnly, func(s *pb.Storage) { s.Partitions, s.Attachments = nil, nil }, "remove partition public.low"},
		{config.AddColumnsOnly, func(s *pb.Storage) { s.Attachments[2].Version++ }, "reattach partition public.low"},
		{config.FollowChanges, func(s *pb.Storage) { attach(s); s.Partitions[2]++ }, "truncated"},
		{config.FollowChanges, func(s *pb.Storage) { s.ColumnsVersion++; s.Partitions[2]++ }, "truncated"},
	} {
		tables, now := changedPartitions(c.policy, c.change)
		if err := tables.reconcile(now); (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s: got %v, want %q", c.policy, err, c.refusal)
		}
	}
}

func TestAcceptingASchemaChangeAcceptsNoTruncate(t *testing.T) {
	tables, now := changedPartitions(config.StopOnChanges, attach)
	for i, want := range []uint64{0, now.HeadLsn} {
		tables.decide(now, pb.Decision_KIND_ACCEPT, func(event.Name) bool { return true })
		if err := tables.reconcile(now); err != nil {
			t.Fatal(err)
		}
		if got := tables.entries[1].state.Accepted.TruncateBefore; got != want {
			t.Errorf("accept %d passes truncates before %d, want %d", i+1, got, want)
		}
	}
}
