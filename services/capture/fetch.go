package capture

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// fetcher keeps a connection for reading single rows, from the first time that one is needed.
type fetcher struct {
	mu   sync.Mutex
	idle *pgx.Conn
}

// swap leaves a connection, or none, and returns the one that was there.
func (f *fetcher) swap(conn *pgx.Conn) *pgx.Conn {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.idle, conn = conn, f.idle
	return conn
}

func (f *fetcher) keep(conn *pgx.Conn) {
	if other := f.swap(conn); other != nil {
		postgres.Close(other)
	}
}

func (f *fetcher) close() { f.keep(nil) }

func (s *session) serveFetch(ctx context.Context, request *pb.FetchRequest, sender *bus.Sender) error {
	err := s.fetch(ctx, s.catalog.Load(), request, sender)
	if postgres.HasCode(err, codeUndefinedTable, codeUndefinedColumn, codeUndefinedSchema) {
		var c *catalog
		if c, err = s.refreshCatalog(); err == nil {
			err = fault.Transient(s.fetch(ctx, c, request, sender))
		}
	}
	return postgres.Classify(err)
}

func (s *session) fetch(ctx context.Context, c *catalog, request *pb.FetchRequest, sender *bus.Sender) error {
	keys, err := event.DecodeFrame(request.GetKeys())
	if err != nil {
		return err
	}
	// The target's description may be older than the catalog. Only the catalog's text goes into the query.
	wanted, table := request.GetTable(), c.byID[request.GetTable().GetId()]
	sameColumn := func(a, b *pb.Column) bool {
		return a.Number == b.Number && (keys.Encoding == event.Text || a.ValueTypeOid == b.ValueTypeOid)
	}
	if table == nil || keys.Width != len(table.Key) ||
		!slices.EqualFunc(wanted.Key, table.Key, func(a, b uint32) bool {
			return int(a) < len(wanted.Columns) && sameColumn(wanted.Columns[a], table.Columns[b])
		}) {
		return nil // The table is gone, or about to be loaded again.
	}
	outputs := []string{"tailrace_keys.place"}
	for _, column := range wanted.Columns {
		output := "NULL"
		if i := slices.IndexFunc(table.Columns, func(now *pb.Column) bool { return sameColumn(column, now) }); i >= 0 {
			output = "t." + postgres.QuoteIdentifier(table.Columns[i].Name)
		}
		outputs = append(outputs, output)
	}

	conn := s.fetcher.swap(nil)
	if conn == nil || conn.IsClosed() {
		if conn, err = s.source.endpoint.Connect(ctx); err != nil {
			return err
		}
	}
	defer s.fetcher.keep(conn)
	rows := newCopyReader(table.Table, func(frame *pb.Frame) error {
		for _, piece := range event.Split(frame) {
			if err := sender.Send(ctx, &pb.Packet{Body: &pb.Packet_Rows{Rows: piece}}); err != nil {
				return err
			}
		}
		return nil
	})
	rows.encoding = keys.Encoding
	set := postgres.NewKeySet(table.Table, keys)
	query := fmt.Sprintf("SELECT %s FROM %s, LATERAL (SELECT * FROM %s WHERE %s AND %s LIMIT 1) AS t ORDER BY 1",
		strings.Join(outputs, ", "), set.SQL, table.only(), set.Match(table.quoted(), event.KeyNames(table.Table), table.equals), table.where())
	formats := append([]int16{pgtype.BinaryFormatCode}, slices.Repeat([]int16{rows.formatCode()}, len(wanted.Columns))...)
	return rows.readResult(set.Query(ctx, conn.PgConn(), query, formats...))
}
