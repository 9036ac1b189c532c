package apply

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/bus"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/retry"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	laneQueue = 8 // frames
	maxLanes  = 64
	// fruitlessLoadPause keeps a table that changes under every snapshot from causing a storm of them.
	fruitlessLoadPause = time.Second
)

// loaded is the outcome of a load: tables whose shadows are complete at a position.
type loaded struct {
	tables   []TableLoad
	snapshot event.Stamp
	rows     map[uint32]uint64
}

// sourceTables fetches a fresh read of the replicated tables. A probe only waits until capture answers.
func (s *session) sourceTables(ctx context.Context, rules []*pb.TableRule, probe bool) (*catalog, error) {
	c := new(catalog)
	for packet, err := range s.Bus.Ask(ctx, bus.CatalogRequests, &pb.CatalogRequest{Rules: rules, Probe: probe}) {
		if err != nil {
			return nil, err
		}
		if table := packet.GetTable(); table != nil {
			c.tables = append(c.tables, table)
		}
		c.CatalogSummary = packet.GetCatalog()
	}
	if c.CatalogSummary == nil {
		return nil, fmt.Errorf("%w: a catalog lacks its summary", bus.ErrUnreadable)
	}
	return c, nil
}

// catalog fetches a fresh read of the target's tables.
func (s *session) catalog(ctx context.Context, tables *tableSet) (*catalog, error) {
	c, err := s.sourceTables(ctx, tables.rules(), false)
	if err == nil {
		c.tables, err = s.View(c.tables, tables.descriptions())
	}
	return c, err
}

// loadRequest asks for tables, resuming the shadows that an earlier session left.
func (s *session) loadRequest(loads []TableLoad) *pb.LoadRequest {
	request := &pb.LoadRequest{Target: s.Name, Shadows: s.shadows}
	for _, load := range loads {
		request.TableIds = append(request.TableIds, load.Table.Id)
	}
	s.shadows = nil
	return request
}

// load fills the shadows of the wanted tables, as far as the source still has them.
func (s *session) load(ctx context.Context, wanted []TableLoad, request *pb.LoadRequest) (*loaded, error) {
	started := time.Now()
	r := &loadReceiver{
		session: s, sparse: request.WithoutRows, previous: make(map[uint32]*event.Table), offered: make(map[uint32]int),
		loaded: loaded{rows: make(map[uint32]uint64)},
	}
	for _, load := range wanted {
		r.previous[load.Table.Id] = load.Previous
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		for packet, err := range s.Bus.Ask(ctx, bus.LoadRequests, request) {
			if err == nil {
				err = r.take(ctx, group, packet)
			}
			if err != nil {
				return err
			}
		}
		if r.snapshot.Commit == 0 {
			return errors.New("the load ended before it began")
		}
		r.start(ctx, group)
		for _, lane := range r.lanes {
			close(lane)
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var rows uint64
	for _, load := range r.tables {
		rows += r.rows[load.Table.Id]
	}
	s.log.Info("loaded", "tables", len(r.tables), "rows", rows, "position", r.snapshot.Commit, "took", time.Since(started).Round(time.Millisecond))
	return &r.loaded, nil
}

// reload is a load beside the stream.
func (s *session) reload(ctx context.Context, wanted []TableLoad, request *pb.LoadRequest) (*loaded, error) {
	if len(wanted) == 0 {
		return new(loaded), s.writer.Load(ctx, new(Load)) // There are only shadows to drop.
	}
	result, err := s.load(ctx, wanted, request)
	if err == nil && len(result.tables) == 0 {
		err = retry.Sleep(ctx, fruitlessLoadPause)
	}
	return result, err
}

// loadReceiver follows the packets of one load.
type loadReceiver struct {
	*session
	loaded
	sparse   bool
	previous map[uint32]*event.Table

	// load is complete, and the writer's, once started is set. offered finds a table in it.
	load    Load
	offered map[uint32]int
	started bool
	lanes   []chan LoadStep
	joiner  event.Joiner
}

var errStrayRows = fmt.Errorf("%w: a load has rows that fit none of its tables", bus.ErrUnreadable)

func (r *loadReceiver) take(ctx context.Context, group *errgroup.Group, packet *pb.Packet) error {
	switch body := packet.Body.(type) {
	case *pb.Packet_Table:
		table := r.adopt(body.Table, r.previous[body.Table.Id])
		table.Policy.Sparse = r.sparse
		r.offered[table.Id] = len(r.load.Tables)
		r.load.Tables = append(r.load.Tables, TableLoad{Table: table, Previous: r.previous[table.Id], Overwrite: r.mayOverwrite(schema.SourceName(table))})
	case *pb.Packet_Snapshot:
		r.begin(body.Snapshot)
	case *pb.Packet_Forget:
		frame, err := r.joiner.Add(body.Forget)
		if err != nil || frame == nil {
			return err
		}
		if i, offered := r.offered[frame.TableId]; !offered || r.started || frame.Width != len(r.load.Tables[i].Table.Key) {
			return errStrayRows
		}
		r.load.Forget = append(r.load.Forget, frame)
	case *pb.Packet_Step:
		r.start(ctx, group)
		return r.step(ctx, body.Step)
	case *pb.Packet_FinishedTable:
		if i, offered := r.offered[body.FinishedTable]; offered {
			r.tables = append(r.tables, r.load.Tables[i])
		}
	}
	return nil
}

func (r *loadReceiver) begin(snapshot *pb.Snapshot) {
	r.snapshot = event.Stamp{Commit: event.LSN(snapshot.Lsn), Time: snapshot.Time}
	r.load.Stamp = r.snapshot
	for range min(snapshot.Lanes, maxLanes) {
		lane := make(chan LoadStep, laneQueue)
		r.lanes, r.load.Lanes = append(r.lanes, lane), append(r.load.Lanes, lane)
	}
	for i, load := range r.load.Tables {
		r.load.Tables[i].Resume = slices.Contains(snapshot.ResumedTableIds, load.Table.Id)
	}
	r.log.Info("loading", "tables", len(r.load.Tables), "resumed", len(snapshot.ResumedTableIds), "position", r.snapshot.Commit)
	r.progress.loadBegan(r.load.Tables)
}

func (r *loadReceiver) start(ctx context.Context, group *errgroup.Group) {
	if r.started {
		return
	}
	r.started = true
	group.Go(func() error {
		if err := r.writer.Check(ctx, r.load.Tables); err != nil {
			return err
		}
		return r.writer.Load(ctx, &r.load)
	})
}

func (r *loadReceiver) step(ctx context.Context, wire *pb.LoadStep) (err error) {
	step := LoadStep{TableID: wire.CompletesTable, Range: wire.Range}
	if wire.Rows != nil {
		if step.Rows, err = r.joiner.Add(wire.Rows); err != nil || step.Rows == nil {
			return err
		}
		step.TableID = step.Rows.TableId
	}
	i, offered := r.offered[step.TableID]
	if !offered || int(wire.Lane) >= len(r.lanes) {
		return errStrayRows
	}
	if table := r.load.Tables[i].Table; step.Rows != nil {
		if len(step.Rows.Operations) > 0 || step.Rows.Width != len(table.Columns) {
			return errStrayRows
		}
		r.rows[table.Id] += uint64(step.Rows.Count)
		r.progress.loadAdvanced(table, r.rows[table.Id])
	}
	return send(ctx, r.lanes[wire.Lane], step)
}
