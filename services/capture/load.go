package capture

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	// rangePages is the length of the ranges into which a table is split: 64 MiB at the usual page size.
	rangePages = 8192
	maxReaders = 4
)

// tableLoad is the progress of one table, shared by its ranges.
type tableLoad struct {
	*sourceTable
	rangesLeft atomic.Int64
	// changed says that DDL has made the snapshot useless for this table.
	changed atomic.Bool
}

// pageRange is part of a table. The last range of a table has no end.
type pageRange struct {
	table     *tableLoad
	condition string
}

// load reads the group's tables at one position, in parallel ranges.
func (s *session) load(ctx context.Context, group *loadGroup) error {
	// A table must be published before the snapshot is taken, or changes between the two would be missed.
	if _, err := s.refreshCatalog(); err != nil {
		return err
	}
	taken, err := s.takeSnapshot(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(taken.conn)
	first, err := s.source.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(first)
	tables, ranges, err := s.planLoad(ctx, first, taken, group.tableIDs)
	if err != nil {
		return err
	}
	for _, table := range tables {
		if err := group.send(ctx, &pb.Packet{Body: &pb.Packet_Table{Table: table}}); err != nil {
			return err
		}
	}
	err = group.send(ctx, &pb.Packet{Body: &pb.Packet_Snapshot{Snapshot: &pb.Snapshot{Lsn: uint64(taken.position), Time: taken.taken.UnixMicro()}}})
	if err != nil {
		return err
	}

	readers, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for reader := range min(max(runtime.GOMAXPROCS(0), 2), maxReaders, len(ranges)) {
		readers.Go(func() (err error) {
			conn := first
			if reader > 0 {
				if conn, err = s.source.endpoint.Connect(ctx); err != nil {
					return err
				}
				defer postgres.Close(conn)
			}
			for i := next.Add(1) - 1; i < int64(len(ranges)); i = next.Add(1) - 1 {
				if err := ranges[i].read(ctx, conn.PgConn(), taken, group); err != nil {
					return fmt.Errorf("reading table %s: %w", ranges[i].table.quoted(), postgres.Classify(err))
				}
			}
			return nil
		})
	}
	return readers.Wait()
}

// planLoad returns those of the tables that the snapshot has and that are published in it, and their ranges.
func (s *session) planLoad(ctx context.Context, conn *pgx.Conn, taken *snapshot, ids []uint32) (tables []*event.Table, ranges []pageRange, err error) {
	var c *catalog
	pages := make(map[uint32]int64)
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: taken.beginSQL()}, func(tx pgx.Tx) error {
		// Before PostgreSQL 14, each range would scan the whole table.
		if c, err = readCatalog(ctx, tx, s.source.rules()); err != nil || s.source.version < 14 {
			return err
		}
		rows, _ := tx.Query(ctx, `
			SELECT id, coalesce(greatest(pg_relation_size(id), (SELECT max(pg_relation_size(relid)) FROM pg_partition_tree(id))), 0)
			           / current_setting('block_size')::int
			FROM unnest($1::oid[]) AS id`, ids)
		var id uint32
		var count int64
		_, err := pgx.ForEachRow(rows, []any{&id, &count}, func() error {
			pages[id] = count
			return nil
		})
		return err
	})
	if err != nil {
		return nil, nil, fmt.Errorf("planning a load: %w", postgres.Classify(err))
	}
	for _, id := range ids {
		if _, published := c.published[id]; c.byID[id] == nil || !published {
			continue
		}
		table := &tableLoad{sourceTable: c.byID[id]}
		conditions := splitPages(pages[id])
		table.rangesLeft.Store(int64(len(conditions)))
		tables = append(tables, table.Table)
		for _, condition := range conditions {
			ranges = append(ranges, pageRange{table, condition})
		}
	}
	return tables, ranges, nil
}

// splitPages returns conditions that together cover a table of any size, in even ranges if it has so many pages.
func splitPages(pages int64) []string {
	count := max(1, (pages+rangePages-1)/rangePages)
	conditions := make([]string, count)
	for i := range count {
		bounds := []string{"true"}
		if i > 0 {
			bounds = append(bounds, fmt.Sprintf("ctid >= '(%d,0)'", pages*i/count))
		}
		if i < count-1 {
			bounds = append(bounds, fmt.Sprintf("ctid < '(%d,0)'", pages*(i+1)/count))
		}
		conditions[i] = strings.Join(bounds, " AND ")
	}
	return conditions
}

// read sends a range's rows. It has a transaction of its own, so that it locks the table no longer than it must.
func (r pageRange) read(ctx context.Context, conn *pgconn.PgConn, taken *snapshot, group *loadGroup) error {
	table := r.table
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
		rows := newCopyReader(table.Table, func(frame *pb.Frame) error {
			var packets []*pb.Packet
			for _, piece := range event.Split(frame) {
				packets = append(packets, &pb.Packet{Body: &pb.Packet_Rows{Rows: piece}})
			}
			return group.send(ctx, packets...)
		})
		if _, err := conn.CopyTo(ctx, rows, fmt.Sprintf("COPY (%s WHERE %s) TO STDOUT (FORMAT %s)", query, r.condition, rows.format())); err != nil {
			return err
		}
		if err := rows.flush(); err != nil {
			return err
		}
	} else {
		table.changed.Store(true)
	}
	if err := conn.Exec(ctx, "ROLLBACK").Close(); err != nil {
		return err
	}
	if table.rangesLeft.Add(-1) > 0 || table.changed.Load() {
		return nil
	}
	return group.send(ctx, &pb.Packet{Body: &pb.Packet_FinishedTable{FinishedTable: table.Id}})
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
