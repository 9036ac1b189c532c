package capture

import (
	"testing"

	"pgregory.net/rapid"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestInterruptedLoadsCoverEveryPageOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var done []*pb.PageRange
		var pages uint32
		for attemptsLeft := 3; attemptsLeft >= 0; attemptsLeft-- {
			pages += rapid.Uint32Range(0, 40).Draw(t, "growth")
			size := rapid.Uint32Range(1, 10).Draw(t, "size")
			for _, r := range remainingRanges(mergeRanges(done), pages, size) {
				if max(r.End, r.Start)-r.Start > size || r.End == 0 && pages > r.Start+size {
					t.Fatalf("the range %v is longer than %d", r, size)
				}
				if attemptsLeft == 0 || rapid.Bool().Draw(t, "finished") {
					done = append(done, r)
				}
			}
		}
		for page := range pages + 100 {
			covering := 0
			for _, r := range done {
				if r.Start <= page && (r.End == 0 || page < r.End) {
					covering++
				}
			}
			if covering != 1 {
				t.Fatalf("page %d is in %d of %v", page, covering, done)
			}
		}
	})
}
