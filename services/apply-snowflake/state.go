package applysnowflake

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// statesPerStatement keeps a statement, with its bound values, far below Snowflake's limit of 1 MB for usual tables.
const statesPerStatement = 50

var errFenced = errors.New("another process has taken over this Snowflake target")

// bookkeeping names a pipeline's own objects. Snowflake locks whole tables, so pipelines share none.
type bookkeeping struct {
	position, tables tableName
	stage            string
}

func bookkeepingOf(pipeline string) bookkeeping {
	suffix := strings.ToUpper(pipeline)
	return bookkeeping{
		position: tableName{bookkeepingSchema, "POSITION_" + suffix},
		tables:   tableName{bookkeepingSchema, "TABLES_" + suffix},
		stage:    bookkeepingSchema + ".STAGE_" + suffix,
	}
}

func (b bookkeeping) files() string { return "@" + b.stage + "/files/" }
func (b bookkeeping) notes() string { return "@" + b.stage + "/notes/" }

// position is the one row of the position table.
type position struct {
	// epoch counts claims, and writer is the ID of the last claimant.
	epoch  int64
	writer string
	// batch is random for each commit, and empty before the first.
	batch      string
	lsn        event.LSN
	commitTime int64
	membership *pb.Membership
}

// State implements apply.Writer.
func (w *writer) State(ctx context.Context) (apply.State, error) {
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return apply.State{}, err
	}
	if _, exists, err := c.find(ctx, w.books.position); err != nil || !exists {
		return apply.State{}, err
	}
	// Notes come first: a running writer removes one only after it has stored a later position.
	notes, err := w.listNotes(ctx)
	if err != nil {
		return apply.State{}, err
	}
	stored, err := w.readPosition(ctx)
	if err != nil {
		return apply.State{}, err
	}
	tables, _, err := w.readTables(ctx, c)
	state, _ := notes.extend(stored, tables)
	return state, err
}

// Claim implements apply.Writer.
func (w *writer) Claim(ctx context.Context, membership *pb.Membership) (apply.State, error) {
	if err := w.createBookkeeping(ctx); err != nil {
		return apply.State{}, err
	}
	if err := w.abortPredecessors(ctx); err != nil {
		return apply.State{}, err
	}
	stored, tables, err := w.raiseEpoch(ctx, membership)
	if err != nil {
		return apply.State{}, err
	}
	w.epoch, w.batch = stored.epoch, stored.batch
	state, err := w.takeOverNotes(ctx, stored, tables)
	if err != nil {
		return apply.State{}, err
	}
	if err := w.session.exec(ctx, "REMOVE "+w.books.files()); err != nil {
		return apply.State{}, err
	}
	return state, w.removeOldSpools()
}

// createBookkeeping makes the position table last, so that it vouches for the rest.
func (w *writer) createBookkeeping(ctx context.Context) error {
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return err
	}
	if _, exists, err := c.find(ctx, w.books.position); err != nil || exists {
		return err
	}
	if err := c.ensureSchema(ctx, bookkeepingSchema); err != nil {
		return err
	}
	for _, statement := range []string{
		"CREATE STAGE IF NOT EXISTS " + w.books.stage,
		"CREATE TABLE IF NOT EXISTS " + w.books.tables.String() +
			" (source_schema VARCHAR COLLATE '', source_table VARCHAR COLLATE '', state VARCHAR, details VARCHAR)",
		"CREATE TABLE IF NOT EXISTS " + w.books.position.String() +
			" (pipeline VARCHAR, lsn VARCHAR, committed_at TIMESTAMP_TZ, commit_time NUMBER, version NUMBER," +
			" epoch NUMBER, writer VARCHAR, batch VARCHAR, membership VARCHAR)",
	} {
		if err := c.exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// transactionName is the same for all writers of this target, and for no other transaction in the account.
func (w *writer) transactionName() string {
	return fmt.Sprintf("TAILRACE_%016X", event.Hash([]byte(quoteName(w.database)+w.pipeline)))
}

// abortPredecessors ends the transaction of an earlier writer. If that was killed, its locks would last for minutes.
func (w *writer) abortPredecessors(ctx context.Context) error {
	open, err := w.session.query(ctx, "SHOW TRANSACTIONS")
	for _, t := range open {
		if err == nil && t["name"] == w.transactionName() {
			err = w.session.exec(ctx, fmt.Sprintf("SELECT SYSTEM$ABORT_TRANSACTION(%d)", t.number("id")))
		}
	}
	return err
}

func (w *writer) begin(ctx context.Context) error {
	// Had an earlier query opened a transaction, BEGIN would be ignored and the name lost.
	if err := w.session.exec(ctx, "ROLLBACK"); err != nil {
		return err
	}
	return w.session.exec(ctx, "BEGIN NAME "+w.transactionName())
}

// commitIf commits a transaction whose first statement made ours true of the position.
//
// A successor may abort the transaction at any moment, and Snowflake does not promise to tell us. The first check
// keeps the statements since then from committing alone, and the second finds a COMMIT that had nothing left to do.
func (w *writer) commitIf(ctx context.Context, ours func(position) bool) error {
	check := func() error {
		stored, err := w.readPosition(ctx)
		if err == nil && !ours(stored) {
			return errFenced
		}
		return err
	}
	if err := check(); err != nil {
		return err
	}
	if err := w.session.exec(ctx, "COMMIT"); err != nil {
		return err
	}
	return check()
}

func (w *writer) raiseEpoch(ctx context.Context, membership *pb.Membership) (stored position, tables []*pb.TableState, err error) {
	encoded, err := protojson.Marshal(membership)
	if err != nil {
		return stored, nil, err
	}
	if err := w.begin(ctx); err != nil {
		return stored, nil, err
	}
	// MERGE takes the table's lock even when it has no row, which INSERT would not.
	err = w.session.exec(ctx, fmt.Sprintf(`MERGE INTO %s t USING (SELECT ? AS pipeline, ? AS writer, ? AS membership) s ON t.pipeline = s.pipeline `+
		`WHEN MATCHED THEN UPDATE SET epoch = t.epoch + 1, writer = s.writer, membership = s.membership `+
		`WHEN NOT MATCHED THEN INSERT (pipeline, lsn, version, epoch, writer, membership) VALUES (s.pipeline, '0/0', %d, 1, s.writer, s.membership)`,
		w.books.position, apply.StateVersion), w.pipeline, w.id, string(encoded))
	if err != nil {
		return stored, nil, err
	}
	if stored, err = w.readPosition(ctx); err != nil {
		return stored, nil, err
	}
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return stored, nil, err
	}
	tables, dropped, err := w.readTables(ctx, c)
	if err != nil {
		return stored, nil, err
	}
	// A dropped table is made again before it is filled. After a crash between the two, it must not pass for filled.
	if err := w.forgetTables(ctx, dropped); err != nil {
		return stored, nil, err
	}
	return stored, tables, w.commitIf(ctx, func(p position) bool { return p.writer == w.id })
}

func (w *writer) readPosition(ctx context.Context) (position, error) {
	row, err := w.session.first(ctx, "SELECT * FROM "+w.books.position.String())
	if err != nil || len(row) == 0 {
		return position{}, err
	}
	if row.number("version") > apply.StateVersion {
		return position{}, fault.New("a newer Tailrace has written %s", w.books.position).WithFix("upgrade Tailrace")
	}
	p := position{
		epoch: row.number("epoch"), writer: row["writer"], batch: row["batch"],
		commitTime: row.number("commit_time"), membership: &pb.Membership{},
	}
	if err := errors.Join(p.lsn.Scan(row["lsn"]), protojson.Unmarshal([]byte(row["membership"]), p.membership)); err != nil {
		return position{}, damaged(w.books.position, err)
	}
	return p, nil
}

func damaged(name tableName, err error) error {
	return fault.New("cannot read %s: %w", name, err).WithFix("restore it from Time Travel; only Tailrace may write to it")
}

// storePosition is the fence: it changes no row once another writer has raised the epoch.
func (w *writer) storePosition(ctx context.Context, checkpoint apply.Checkpoint, batch string) error {
	committedAt := "NULL"
	if checkpoint.CommitTime != 0 {
		committedAt = timeLiteral(time.UnixMicro(checkpoint.CommitTime))
	}
	changed, err := w.session.change(ctx, fmt.Sprintf(
		"UPDATE %s SET lsn = ?, committed_at = %s, commit_time = ?, batch = ? WHERE epoch = ? AND writer = ?", w.books.position, committedAt),
		checkpoint.Position.String(), checkpoint.CommitTime, batch, w.epoch, w.id)
	if err == nil && changed != 1 {
		return errFenced
	}
	return err
}

// readTables returns the stored states, apart from those whose tables are no longer in Snowflake.
func (w *writer) readTables(ctx context.Context, c *catalog) (present, dropped []*pb.TableState, err error) {
	rows, err := w.session.query(ctx, "SELECT details FROM "+w.books.tables.String()+" ORDER BY source_schema, source_table")
	if err != nil {
		return nil, nil, err
	}
	for _, row := range rows {
		state := &pb.TableState{}
		if err := protojson.Unmarshal([]byte(row["details"]), state); err != nil {
			return nil, nil, damaged(w.books.tables, err)
		}
		switch _, exists, err := c.find(ctx, tableNameOf(event.NameOf(state.Table))); {
		case err != nil:
			return nil, nil, err
		case exists:
			present = append(present, state)
		default:
			dropped = append(dropped, state)
		}
	}
	w.remember(present)
	return present, dropped, nil
}

func (w *writer) remember(states []*pb.TableState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, state := range states {
		name := event.NameOf(state.Table)
		w.sources[tableNameOf(name)] = name
	}
}

func (w *writer) forgetTables(ctx context.Context, states []*pb.TableState) error {
	for states := range slices.Chunk(states, statesPerStatement) {
		var args []any
		where := joinEach(states, " OR ", func(_ int, state *pb.TableState) string {
			args = append(args, state.Table.Schema, state.Table.Name)
			return "source_schema = ? AND source_table = ?"
		})
		if err := w.session.exec(ctx, "DELETE FROM "+w.books.tables.String()+" WHERE "+where, args...); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) storeTables(ctx context.Context, states []*pb.TableState) error {
	if err := w.forgetTables(ctx, states); err != nil {
		return err
	}
	for states := range slices.Chunk(states, statesPerStatement) {
		var args []any
		for _, state := range states {
			details, err := protojson.Marshal(state)
			if err != nil {
				return err
			}
			phase := strings.ToLower(strings.TrimPrefix(state.Phase.String(), "TABLE_PHASE_"))
			args = append(args, state.Table.Schema, state.Table.Name, phase, string(details))
		}
		values := joinEach(states, ", ", func(int, *pb.TableState) string { return "(?, ?, ?, ?)" })
		if err := w.session.exec(ctx, "INSERT INTO "+w.books.tables.String()+" (source_schema, source_table, state, details) VALUES "+values, args...); err != nil {
			return err
		}
	}
	return nil
}
