package capture

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// rangePages is the length of the ranges into which a table is split: 16 MiB at the usual page size.
	// It is also the most of a range's work that an interruption wastes.
	rangePages = 2048
	// maxFullScans bounds the ranges of a table before PostgreSQL 14, where each one scans all of it.
	maxFullScans = 4
)

// loadPart is a range of a table's pages, or if that is nil, the rows of a resumed table that have to be read again.
type loadPart struct {
	table *tableLoad
	pages *pb.PageRange
}

func (t *tableLoad) parts(version int) (parts []loadPart) {
	var done []*pb.PageRange
	if t.resumed != nil {
		if done = t.resumed.done; len(t.resumed.keys) > 0 {
			parts = append(parts, loadPart{table: t})
		}
	}
	size := uint32(rangePages)
	if version < 14 {
		size = max(size, t.pages/maxFullScans+1)
	}
	for _, pages := range remainingRanges(done, t.pages, size) {
		parts = append(parts, loadPart{t, pages})
	}
	t.partsLeft.Store(int64(len(parts)))
	return parts
}

// mergeRanges sorts ranges and joins those that touch.
func mergeRanges(ranges []*pb.PageRange) (merged []*pb.PageRange) {
	for _, r := range slices.SortedFunc(slices.Values(ranges), func(a, b *pb.PageRange) int { return cmp.Compare(a.Start, b.Start) }) {
		if last := len(merged) - 1; last >= 0 && merged[last].End == r.Start {
			merged[last].End = r.End
		} else {
			merged = append(merged, &pb.PageRange{Start: r.Start, End: r.End})
		}
	}
	return merged
}

// remainingRanges returns ranges of at most size pages that, with the merged ranges done, cover a table of any
// length exactly once. pages is its present length.
func remainingRanges(done []*pb.PageRange, pages, size uint32) (ranges []*pb.PageRange) {
	start := uint32(0)
	for _, next := range done {
		for ; start < next.Start; start += min(size, next.Start-start) {
			ranges = append(ranges, &pb.PageRange{Start: start, End: start + min(size, next.Start-start)})
		}
		if start = next.End; next.End == 0 {
			return ranges
		}
	}
	for ; pages > start && pages-start > size; start += size {
		ranges = append(ranges, &pb.PageRange{Start: start, End: start + size})
	}
	return append(ranges, &pb.PageRange{Start: start})
}

func rangeCondition(ranges ...*pb.PageRange) string {
	conditions := make([]string, len(ranges))
	for i, r := range ranges {
		conditions[i] = "true"
		if r.Start > 0 {
			conditions[i] += fmt.Sprintf(" AND ctid >= '(%d,0)'", r.Start)
		}
		if r.End > 0 {
			conditions[i] += fmt.Sprintf(" AND ctid < '(%d,0)'", r.End)
		}
	}
	return "(" + strings.Join(conditions, " OR ") + ")"
}

// read sends a part's rows. It has a transaction of its own, so that it locks the table no longer than it must.
func (p loadPart) read(ctx context.Context, conn *pgconn.PgConn, taken *snapshot, group *loadGroup, lane uint32) error {
	table := p.table
	names := make([]string, len(table.Columns))
	for i, column := range table.Columns {
		names[i] = postgres.QuoteIdentifier(column.Name)
	}
	query := "SELECT " + strings.Join(names, ", ") + " FROM " + table.only()
	unchanged, err := table.lock(ctx, conn, taken, query)
	if err != nil {
		return err
	}
	if unchanged {
		step := func(step *pb.LoadStep) *pb.Packet { return &pb.Packet{Body: &pb.Packet_Step{Step: step}} }
		rows := newCopyReader(table.Table, func(frame *pb.Frame) error {
			var packets []*pb.Packet
			for _, piece := range event.Split(frame) {
				packets = append(packets, step(&pb.LoadStep{Lane: lane, Rows: piece}))
			}
			return group.send(ctx, packets...)
		})
		if err := p.copyRows(ctx, conn, query+" WHERE "+table.where(), rows); err != nil {
			return err
		}
		if err := group.send(ctx, step(&pb.LoadStep{Lane: lane, CompletesTable: table.Id, Range: p.pages})); err != nil {
			return err
		}
	} else {
		table.changed.Store(true)
	}
	if err := conn.Exec(ctx, "ROLLBACK").Close(); err != nil {
		return err
	}
	if table.partsLeft.Add(-1) > 0 || table.changed.Load() {
		return nil
	}
	return group.send(ctx, &pb.Packet{Body: &pb.Packet_FinishedTable{FinishedTable: table.Id}})
}

func (p loadPart) copyRows(ctx context.Context, conn *pgconn.PgConn, query string, rows *copyReader) error {
	if p.pages != nil {
		if _, err := conn.CopyTo(ctx, rows, fmt.Sprintf("COPY (%s AND %s) TO STDOUT (FORMAT %s)", query, rangeCondition(p.pages), rows.format())); err != nil {
			return err
		}
		return rows.flush()
	}
	frame, err := event.DecodeFrame(p.table.resumed.keyFrame(p.table.Id))
	if err != nil {
		return err
	}
	keys := postgres.NewKeySet(p.table.Table, frame)
	query += " AND " + rangeCondition(p.table.resumed.done...) + " AND EXISTS (SELECT FROM " + keys.SQL + " WHERE " +
		keys.Match(p.table.quoted(), event.KeyNames(p.table.Table), p.table.equals) + ")"
	return rows.readResult(keys.Query(ctx, conn, query, rows.formatCode()))
}

// lock begins a transaction in the snapshot, locks the table, and reports whether it is still what the snapshot
// says. Names and files are looked up in the present, and a table that was rewritten since would read as empty.
func (t *tableLoad) lock(ctx context.Context, conn *pgconn.PgConn, taken *snapshot, query string) (unchanged bool, err error) {
	leaves := fmt.Sprintf("(SELECT %d::oid AS relid) AS leaves", t.Id)
	if t.partitioned {
		leaves = fmt.Sprintf("pg_partition_tree(%d) WHERE isleaf", t.Id)
	}
	results := conn.Exec(ctx, fmt.Sprintf(`%s; %s LIMIT 0;
		SELECT coalesce(string_agg(relid::oid || ':' || pg_relation_filenode(relid), ',' ORDER BY relid::oid), '') FROM %s`,
		taken.beginSQL(), query, leaves))
	const columnsResult, filesResult = 2, 3
	unchanged = true
	for i := 0; results.NextResult(); i++ {
		result := results.ResultReader()
		for j, field := range result.FieldDescriptions() {
			if i == columnsResult && (field.TableOID != t.Id || int32(field.TableAttributeNumber) != t.Columns[j].Number) {
				unchanged = false
			}
		}
		if i == filesResult && result.NextRow() && string(result.Values()[0]) != t.files {
			unchanged = false
		}
		_, _ = result.Close() // The error comes again below.
	}
	err = results.Close()
	if postgres.HasCode(err, codeUndefinedTable, codeUndefinedColumn, codeUndefinedSchema) {
		return false, nil
	}
	return unchanged, err
}
