package bus

import (
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestDecodeLeavesRowsInPlaceAndTheRestWhole(t *testing.T) {
	frame := &pb.Frame{TableId: 1, Operations: []byte("I"), CommitLsnDeltas: []uint64{2}, Ordinals: []uint64{3}, Rows: []byte("rows"), Shape: 4}
	for _, sent := range []proto.Message{
		&pb.Event{Epoch: 1, Index: 2, Body: &pb.Event_Frame{Frame: frame}},
		&pb.Event{Body: &pb.Event_Frame{Frame: &pb.Frame{TableId: 1}}},
		&pb.Event{Body: &pb.Event_Marker{Marker: &pb.Marker{ToLsn: 5}}},
		&pb.Packet{Body: &pb.Packet_Step{Step: &pb.LoadStep{Lane: 1, Rows: frame, CompletesTable: 2}}},
	} {
		msg, err := encode("subject", sent, nil)
		if err != nil {
			t.Fatal(err)
		}
		received := sent.ProtoReflect().New().Interface()
		if err := decode(msg.Header, msg.Data, received); err != nil || !proto.Equal(sent, received) {
			t.Errorf("sent %v, received %v, %v", sent, received, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	msg, _ := encode("subject", &pb.Event{Body: &pb.Event_Frame{Frame: &pb.Frame{Ordinals: []uint64{1}, Rows: []byte("rows")}}}, nil)
	f.Add(msg.Data)
	f.Fuzz(func(t *testing.T, data []byte) {
		if decode(msg.Header, data, new(pb.Event)) == nil != (proto.Unmarshal(data, new(pb.Event)) == nil) {
			t.Errorf("decode and the library disagree about %x", data)
		}
	})
}
