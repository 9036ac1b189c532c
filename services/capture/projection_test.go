package capture

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/event"
)

// Whatever a table looked like when a row was written, a column that is kept back now stays off the bus.
func TestMaskNeverLetsAWithheldColumnThrough(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		live, last := []int32{1, 2, 3}, int32(3)
		var history [][]int32
		for range rapid.IntRange(0, 6).Draw(t, "alterations") {
			history = append(history, slices.Clone(live))
			if len(live) > 1 && rapid.Bool().Draw(t, "drop") {
				i := rapid.IntRange(0, len(live)-1).Draw(t, "column")
				live = slices.Delete(live, i, i+1)
			} else {
				last++
				live = append(live, last)
			}
		}
		mask := columnMask{allows: rapid.Bool().Draw(t, "allows"), firstDropped: noneDropped}
		mask.listed = rapid.SliceOfN(rapid.Int32Range(1, last), 1, 2).Draw(t, "listed")
		for number := last; number > 0; number-- {
			if !slices.Contains(live, number) {
				mask.firstDropped = number
			}
		}
		for _, number := range live {
			mask.sent = append(mask.sent, sentColumn{number: number})
		}
		for _, numbers := range append(history, live) {
			kept := mask.keep(relation{columns: make([]event.LayoutColumn, len(numbers))}, nil)
			for position, number := range numbers {
				goes := kept == nil || slices.Contains(kept, position)
				if goes && mask.withholds(number) || !goes && !mask.withholds(number) && mask.firstDropped == noneDropped {
					t.Fatalf("of the columns %v, %+v keeps the positions %v", numbers, mask, kept)
				}
			}
		}
	})
}
