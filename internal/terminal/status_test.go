package terminal

import (
	"strings"
	"testing"
	"unicode"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestStatusShowsControlCharactersInsteadOfSendingThem(t *testing.T) {
	const name = "é\x1b[2J\u009b\r\t\nend"
	got := FormatStatus(&pb.StatusResponse{
		Source:  &pb.SourceStatus{LeftOut: []string{name}},
		Targets: []*pb.TargetStatus{{Name: "a", Error: name, Tables: []*pb.TableStatus{{Schema: "public", Name: name}}}},
	})
	if strings.ContainsFunc(got, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) ||
		!strings.Contains(got, `public.é\x1b[2J\u009b\r\t\nend`) {
		t.Errorf("got %q", got)
	}
}
