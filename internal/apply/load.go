package apply

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	loadQueue = 8 // frames
	// fruitlessLoadPause keeps a table that changes under every snapshot from causing a storm of them.
	fruitlessLoadPause = time.Second
)

// loaded is the outcome of a load: tables whose shadows are complete at a position.
type loaded struct {
	tables []TableLoad
	at     event.LSN
	rows   uint64
}

// catalog fetches a fresh read of the replicated tables, with its summary.
func (s *session) catalog(ctx context.Context) (tables []*event.Table, summary *pb.CatalogSummary, err error) {
	for packet, err := range s.Bus.Ask(ctx, bus.CatalogRequests, &pb.CatalogRequest{}) {
		if err != nil {
			return nil, nil, err
		}
		if table := packet.GetTable(); table != nil {
			tables = append(tables, table)
		}
		summary = packet.GetCatalog()
	}
	return tables, summary, nil
}

// load fills the shadows of the wanted tables, as far as the source still has them.
func (s *session) load(ctx context.Context, wanted []*event.Table, stored map[event.Name]*pb.TableState) (*loaded, error) {
	request := &pb.LoadRequest{Target: s.Name}
	for _, table := range wanted {
		request.TableIds = append(request.TableIds, table.Id)
	}
	started := time.Now()
	receiver := &loadReceiver{session: s, stored: stored, rows: make(map[uint32]uint64), offered: make(map[uint32]*event.Table)}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		for packet, err := range s.Bus.Ask(ctx, bus.LoadRequests, request) {
			if err == nil {
				err = receiver.take(ctx, group, packet)
			}
			if err != nil {
				return err
			}
		}
		if receiver.frames == nil {
			return errors.New("the load ended before it began")
		}
		close(receiver.frames)
		return nil
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	result := &loaded{tables: loadsOf(receiver.finished, stored), at: receiver.at}
	for _, table := range receiver.finished {
		result.rows += receiver.rows[table.Id]
	}
	s.log.Info("loaded", "tables", len(result.tables), "rows", result.rows, "position", result.at,
		"took", time.Since(started).Round(time.Millisecond))
	return result, nil
}

// reload is a load beside the stream.
func (s *session) reload(ctx context.Context, wanted []*event.Table, stored map[event.Name]*pb.TableState) (*loaded, error) {
	result, err := s.load(ctx, wanted, stored)
	if err == nil && len(result.tables) == 0 {
		err = retry.Sleep(ctx, fruitlessLoadPause)
	}
	return result, err
}

// loadReceiver follows the packets of one load.
type loadReceiver struct {
	*session
	stored map[event.Name]*pb.TableState

	tables, finished []*event.Table
	offered          map[uint32]*event.Table
	at               event.LSN
	frames           chan *event.Frame
	joiner           event.Joiner
	rows             map[uint32]uint64
}

func (r *loadReceiver) take(ctx context.Context, group *errgroup.Group, packet *pb.Packet) error {
	switch body := packet.Body.(type) {
	case *pb.Packet_Table:
		r.tables, r.offered[body.Table.Id] = append(r.tables, body.Table), body.Table
	case *pb.Packet_Snapshot:
		r.at, r.frames = event.LSN(body.Snapshot.Lsn), make(chan *event.Frame, loadQueue)
		load := &Load{Tables: loadsOf(r.tables, r.stored), Stamp: event.Stamp{Commit: r.at, Time: body.Snapshot.Time}, Frames: r.frames}
		r.log.Info("loading", "tables", len(r.tables), "position", r.at)
		r.progress.loadBegan(r.tables)
		group.Go(func() error {
			if err := r.writer.Check(ctx, load.Tables); err != nil {
				return err
			}
			return r.writer.Load(ctx, load)
		})
	case *pb.Packet_Rows:
		frame, err := r.joiner.Add(body.Rows)
		if err != nil || frame == nil {
			return err
		}
		table := r.offered[frame.TableId]
		if table == nil || r.frames == nil || len(frame.Operations) > 0 || frame.Width != len(table.Columns) {
			return fmt.Errorf("%w: a load has rows that fit none of its tables", bus.ErrUnreadable)
		}
		r.rows[table.Id] += uint64(frame.Count)
		r.progress.loadAdvanced(table, r.rows[table.Id])
		return send(ctx, r.frames, frame)
	case *pb.Packet_FinishedTable:
		if table := r.offered[body.FinishedTable]; table != nil {
			r.finished = append(r.finished, table)
		}
	}
	return nil
}
