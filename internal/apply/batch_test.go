package apply

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestOrderedBatchRestoresSourceOrderAcrossTables(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		from, batch := drawPosition(t, walEnd), NewBatch(true)
		builders := make([]event.Builder, 3)
		cut := func(id int) {
			if builders[id].Empty() {
				return
			}
			wire := builders[id].Take()
			wire.Encoding = event.Text
			frame, err := event.DecodeFrame(wire)
			if err != nil {
				t.Fatal(err)
			}
			batch.Add(&event.Table{Id: uint32(id)}, frame, event.After(from))
		}
		tableOf := make(map[event.Stamp]int)
		for _, stamp := range stampsBetween(walStart, walEnd) {
			tableOf[stamp] = rapid.IntRange(0, len(builders)-1).Draw(t, "table")
			if builders[tableOf[stamp]].Add(&event.Change{Stamp: stamp, Operation: event.Truncate}); rapid.Bool().Draw(t, "cut") {
				cut(tableOf[stamp])
			}
		}
		for id := range builders {
			cut(id)
		}
		var got []event.Stamp
		for table, change := range InOrder(batch.Tables) {
			if got = append(got, change.Stamp); int(table.Id) != tableOf[change.Stamp] {
				t.Fatalf("%v went to table %d", change.Stamp, table.Id)
			}
		}
		if want := stampsBetween(from, walEnd); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestBatchStopsShortOfCopyingALargeValueForEveryUpdate(t *testing.T) {
	table := &event.Table{Key: []uint32{0}, Columns: []*pb.Column{{Identity: true}, {}}}
	key, builder := event.Value{Data: []byte("1")}, event.Builder{Encoding: event.Text}
	builder.Add(&event.Change{Operation: event.Insert, New: event.AppendRow(nil, key, event.Value{Data: make([]byte, 1<<20)})})
	const updates = 5000
	for i := range uint64(updates) {
		builder.Add(&event.Change{Stamp: event.Stamp{Ordinal: i + 1}, Operation: event.Update, New: event.AppendRow(nil, key, event.Value{Kind: event.Unchanged})})
	}
	frame, err := event.DecodeFrame(builder.Take())
	if err != nil {
		t.Fatal(err)
	}
	first, second := NewBatch(false), NewBatch(false)
	rest := first.Add(table, frame, event.After(0))
	if rest == nil || first.size > 2*batchSize {
		t.Fatalf("one batch of %d bytes took %d changes", first.size, first.changes)
	}
	if second.Add(table, frame, *rest) != nil || first.changes+second.changes != updates+1 {
		t.Fatalf("the batches have %d and %d changes", first.changes, second.changes)
	}
}
