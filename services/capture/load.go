package capture

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const maxReaders = 4

// tableLoad is the plan and progress of one table, shared by its parts.
type tableLoad struct {
	*sourceTable
	pages uint32
	// resumed is set if the target's shadow is kept.
	resumed   *resumption
	partsLeft atomic.Int64
	// changed says that DDL has made the snapshot useless for this table.
	changed atomic.Bool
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
	tables, err := s.findTables(ctx, first, taken, group.request.TableIds)
	if err != nil {
		return fmt.Errorf("planning a load: %w", postgres.Classify(err))
	}
	var parts []loadPart
	if !group.request.WithoutRows {
		if err := s.resume(ctx, tables, group.request.Shadows, taken.position); err != nil {
			return err
		}
		for _, table := range tables {
			parts = append(parts, table.parts(s.source.version)...)
		}
	}
	lanes := min(max(runtime.GOMAXPROCS(0), 2), maxReaders, len(parts))
	for _, packet := range opening(tables, taken, lanes) {
		if err := group.send(ctx, packet); err != nil {
			return err
		}
	}

	readers, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for lane := range lanes {
		readers.Go(func() (err error) {
			conn := first
			if lane > 0 {
				if conn, err = s.source.endpoint.Connect(ctx); err != nil {
					return err
				}
				defer postgres.Close(conn)
			}
			for i := next.Add(1) - 1; i < int64(len(parts)); i = next.Add(1) - 1 {
				if err := parts[i].read(ctx, conn.PgConn(), taken, group, uint32(lane)); err != nil {
					return explainReading(parts[i].table.sourceTable, err)
				}
			}
			return nil
		})
	}
	return readers.Wait()
}

func explainReading(table *sourceTable, err error) error {
	switch err = fmt.Errorf("reading table %s: %w", table.quoted(), postgres.Classify(err)); {
	case postgres.HasCode(err, codeForbidden):
		return fault.New("%w", err).WithFix("grant the source's role SELECT on it, and BYPASSRLS if it has row-level security")
	case postgres.HasCode(err, codeUntranslatable):
		return fault.New("%w", err).WithFix("correct that value in the source, or list its column under exclude_columns:")
	}
	return err
}

// opening returns all that a load says before its rows.
func opening(tables []*tableLoad, taken *snapshot, lanes int) []*pb.Packet {
	described := &pb.Snapshot{Lsn: uint64(taken.position), Time: taken.taken.UnixMicro(), Lanes: uint32(lanes)}
	var before, after []*pb.Packet
	for _, table := range tables {
		before = append(before, &pb.Packet{Body: &pb.Packet_Table{Table: table.Table}})
		if table.resumed != nil {
			described.ResumedTableIds = append(described.ResumedTableIds, table.Id)
			if len(table.resumed.keys) > 0 {
				for _, piece := range event.Split(table.resumed.keyFrame(table.Id)) {
					after = append(after, &pb.Packet{Body: &pb.Packet_Forget{Forget: piece}})
				}
			}
		}
		if table.partsLeft.Load() == 0 {
			after = append(after, &pb.Packet{Body: &pb.Packet_FinishedTable{FinishedTable: table.Id}})
		}
	}
	return slices.Concat(before, []*pb.Packet{{Body: &pb.Packet_Snapshot{Snapshot: described}}}, after)
}

// findTables returns those of the tables that the snapshot has and that are published in it.
func (s *session) findTables(ctx context.Context, conn *pgx.Conn, taken *snapshot, ids []uint32) (tables []*tableLoad, err error) {
	size := "greatest(pg_relation_size(id), (SELECT max(pg_relation_size(relid)) FROM pg_partition_tree(id)))"
	if s.source.version < 12 {
		size = "pg_relation_size(id)"
	}
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: taken.beginSQL()}, func(tx pgx.Tx) error {
		c, err := readCatalog(ctx, tx, s.source.rules())
		if err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, "SELECT id, coalesce("+size+", 0) / current_setting('block_size')::int FROM unnest($1::oid[]) AS id", ids)
		var id, pages uint32
		_, err = pgx.ForEachRow(rows, []any{&id, &pages}, func() error {
			if table := c.byID[id]; table != nil && (table.Unpublished || c.publishes(table, s.settings.Source.ManagePublication)) {
				tables = append(tables, &tableLoad{sourceTable: table, pages: pages})
			}
			return nil
		})
		return err
	})
	return tables, err
}
