package apply

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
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
			batch.Add(&event.Table{Id: uint32(id)}, frame, from)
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
		for table, change := range batch.InOrder() {
			if got = append(got, change.Stamp); int(table.Id) != tableOf[change.Stamp] {
				t.Fatalf("%v went to table %d", change.Stamp, table.Id)
			}
		}
		if want := stampsBetween(from, walEnd); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
