package applysnowflake

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// rowsPerStatement keeps a statement, with its bound values, far below Snowflake's limit of 1 MB for usual tables.
const rowsPerStatement = 50

// readTables returns the stored states, apart from those whose tables are no longer in Snowflake.
// A table that one of the moves has taken away is not among those, since undoing the move brings it back.
func (w *writer) readTables(ctx context.Context, moves []move) (present []*pb.TableState, dropped []event.Name, err error) {
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return nil, nil, err
	}
	rows, err := w.session.query(ctx, "SELECT details FROM "+w.books.tables.String()+" ORDER BY source_schema, source_table")
	if err != nil {
		return nil, nil, err
	}
	moved := make(map[tableName]bool)
	for _, m := range moves {
		moved[m.From.table()] = true
	}
	for _, row := range rows {
		state := &pb.TableState{}
		if err := protojson.Unmarshal([]byte(row["details"]), state); err != nil {
			return nil, nil, damaged(w.books.tables, err)
		}
		name := event.NameOf(state.Table)
		switch exists, err := c.find(ctx, tableNameOf(name)); {
		case err != nil:
			return nil, nil, err
		case exists || moved[tableNameOf(name)]:
			present = append(present, state)
		default:
			dropped = append(dropped, name)
		}
	}
	w.remember(apply.Checkpoint{Forgotten: dropped, Tables: present})
	return present, dropped, nil
}

func (w *writer) remember(checkpoint apply.Checkpoint) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, name := range checkpoint.Forgotten {
		delete(w.sources, tableNameOf(name))
	}
	for _, state := range checkpoint.Tables {
		name := event.NameOf(state.Table)
		w.sources[tableNameOf(name)] = name
	}
}

func (w *writer) forgetTables(ctx context.Context, names []event.Name) error {
	for names := range slices.Chunk(names, rowsPerStatement) {
		var args []any
		where := joinEach(names, " OR ", func(_ int, name event.Name) string {
			args = append(args, name.Schema, name.Table)
			return "source_schema = ? AND source_table = ?"
		})
		if err := w.session.exec(ctx, "DELETE FROM "+w.books.tables.String()+" WHERE "+where, args...); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) storeTables(ctx context.Context, checkpoint apply.Checkpoint) error {
	names := slices.Clone(checkpoint.Forgotten)
	var rows [][]any
	for _, state := range checkpoint.Tables {
		details, err := protojson.Marshal(state)
		if err != nil {
			return err
		}
		names = append(names, event.NameOf(state.Table))
		rows = append(rows, []any{state.Table.Schema, state.Table.Name, event.PhaseName(state.Phase), string(details)})
	}
	if err := w.forgetTables(ctx, names); err != nil {
		return err
	}
	return w.insertRows(ctx, w.books.tables.String()+" (source_schema, source_table, state, details)", "?, ?, ?, ?", rows)
}

func (w *writer) storeLog(ctx context.Context, entries []apply.LogEntry) error {
	var rows [][]any
	for _, e := range entries {
		rows = append(rows, []any{w.pipeline, e.Position.String(), e.Table.Schema, e.Table.Table, e.Kind, e.Detail})
	}
	return w.insertRows(ctx, changeLog.String()+" (applied_at, pipeline, lsn, schema_name, table_name, change, detail)", "CURRENT_TIMESTAMP(), ?, ?, ?, ?, ?, ?", rows)
}

func (w *writer) insertRows(ctx context.Context, into, values string, rows [][]any) error {
	for rows := range slices.Chunk(rows, rowsPerStatement) {
		list := strings.Join(slices.Repeat([]string{"(" + values + ")"}, len(rows)), ", ")
		if err := w.session.exec(ctx, "INSERT INTO "+into+" VALUES "+list, slices.Concat(rows...)...); err != nil {
			return err
		}
	}
	return nil
}
