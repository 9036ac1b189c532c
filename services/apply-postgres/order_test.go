package applypostgres

import (
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fold"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func TestRowsAreSortedByTheirWholeKey(t *testing.T) {
	table := &event.Table{Columns: []*pb.Column{{ValueTypeOid: pgtype.Int4OID}, {ValueTypeOid: pgtype.TextOID}}, Key: []uint32{1, 0}}
	var want []sortedRow
	for _, key := range [][2]string{{"7", "a"}, {"9", "long shared start"}, {"10", "long shared start"}, {"1", "long shared start, then more"}, {"1", "z"}} {
		want = append(want, sortedRow{Row: &fold.Row{After: event.AppendRow(nil, event.Value{Data: []byte(key[0])}, event.Value{Data: []byte(key[1])})}})
	}
	got := slices.Clone(want)
	slices.Reverse(got)
	(&keyOrder{table: table, encoding: event.Text}).sort(got)
	for i := range want {
		if got[i].Row != want[i].Row {
			t.Errorf("row %d is %q, want %q", i, got[i].After, want[i].After)
		}
	}
}
