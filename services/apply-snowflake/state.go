package applysnowflake

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

var errFenced = errors.New("another process has taken over this Snowflake target")

// changeLog is shared by all pipelines, since inserts wait for no lock.
var changeLog = tableName{bookkeepingSchema, "SCHEMA_CHANGES"}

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

func (b bookkeeping) files() string   { return "@" + b.stage + "/files/" }
func (b bookkeeping) shadows() string { return "@" + b.stage + "/shadows/" }
func (b bookkeeping) notes() string   { return "@" + b.stage + "/notes/" }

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
	// moves are those that may have begun, and that no commit has kept.
	moves []move
}

// State implements apply.Writer.
func (w *writer) State(ctx context.Context) (apply.State, error) {
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return apply.State{}, err
	}
	if exists, err := c.find(ctx, w.books.position); err != nil || !exists {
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
	tables, _, err := w.readTables(ctx, stored.moves)
	if err != nil {
		return apply.State{}, err
	}
	shadows, _, err := w.listShadows(ctx)
	state, _ := notes.extend(stored, tables)
	state.Shadows = describeShadows(shadows)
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
	stored, err := w.raiseEpoch(ctx, membership)
	if err != nil {
		return apply.State{}, err
	}
	w.epoch, w.batch = stored.epoch, stored.batch
	if err := w.undo(ctx, stored.moves); err != nil {
		return apply.State{}, err
	}
	tables, err := w.claimTables(ctx)
	if err != nil {
		return apply.State{}, err
	}
	shadows, useless, err := w.listShadows(ctx)
	if err != nil {
		return apply.State{}, err
	}
	state, err := w.takeOverNotes(ctx, stored, tables)
	if err != nil {
		return apply.State{}, err
	}
	w.shadows, state.Shadows = shadows, describeShadows(shadows)
	for _, folder := range append(useless, w.books.files()) {
		if err := w.session.exec(ctx, "REMOVE "+folder); err != nil {
			return apply.State{}, err
		}
	}
	return state, w.removeOldSpools()
}

// claimTables returns the stored states, and forgets those of dropped tables. Such a table is made again before it
// is filled, and after a crash between the two it must not pass for filled.
func (w *writer) claimTables(ctx context.Context) ([]*pb.TableState, error) {
	tables, dropped, err := w.readTables(ctx, nil)
	if err != nil || len(dropped) == 0 {
		return tables, err
	}
	if err := w.beginWith(ctx, "moves_begun = 0"); err != nil {
		return nil, err
	}
	if err := w.forgetTables(ctx, dropped); err != nil {
		return nil, err
	}
	return tables, w.commitIf(ctx, func(stored position) bool { return stored.writer == w.id })
}

// createBookkeeping makes the position table last, so that it vouches for the rest.
func (w *writer) createBookkeeping(ctx context.Context) error {
	c, err := w.session.catalog(ctx, w.database)
	if err != nil {
		return err
	}
	if exists, err := c.find(ctx, w.books.position); err != nil || exists {
		return err
	}
	if err := c.ensureSchema(ctx, bookkeepingSchema); err != nil {
		return err
	}
	for _, statement := range []string{
		"CREATE STAGE IF NOT EXISTS " + w.books.stage,
		"CREATE TABLE IF NOT EXISTS " + w.books.tables.String() +
			" (source_schema VARCHAR COLLATE '', source_table VARCHAR COLLATE '', state VARCHAR, details VARCHAR)",
		"CREATE TABLE IF NOT EXISTS " + changeLog.String() +
			" (pipeline VARCHAR, applied_at TIMESTAMP_TZ, lsn VARCHAR, schema_name VARCHAR, table_name VARCHAR, change VARCHAR, detail VARCHAR)",
		"CREATE TABLE IF NOT EXISTS " + w.books.position.String() +
			" (pipeline VARCHAR, lsn VARCHAR, committed_at TIMESTAMP_TZ, commit_time NUMBER, version NUMBER," +
			" epoch NUMBER, writer VARCHAR, batch VARCHAR, membership VARCHAR, moves VARCHAR, moves_begun NUMBER)",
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

func (w *writer) raiseEpoch(ctx context.Context, membership *pb.Membership) (stored position, err error) {
	encoded, err := protojson.Marshal(membership)
	if err != nil {
		return stored, err
	}
	if err := w.begin(ctx); err != nil {
		return stored, err
	}
	// MERGE takes the table's lock even when it has no row, which INSERT would not.
	err = w.session.exec(ctx, fmt.Sprintf(`MERGE INTO %s t USING (SELECT ? AS pipeline, ? AS writer, ? AS membership) s ON t.pipeline = s.pipeline `+
		`WHEN MATCHED THEN UPDATE SET epoch = t.epoch + 1, writer = s.writer, membership = s.membership `+
		`WHEN NOT MATCHED THEN INSERT (pipeline, lsn, version, epoch, writer, membership) VALUES (s.pipeline, '0/0', %d, 1, s.writer, s.membership)`,
		w.books.position, apply.StateVersion), w.pipeline, w.id, string(encoded))
	if err != nil {
		return stored, err
	}
	if stored, err = w.readPosition(ctx); err != nil {
		return stored, err
	}
	return stored, w.commitIf(ctx, func(p position) bool { return p.writer == w.id })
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
	if begun := row.number("moves_begun"); begun > 0 {
		if err := json.Unmarshal([]byte(row["moves"]), &p.moves); err != nil {
			return position{}, damaged(w.books.position, err)
		}
		p.moves = p.moves[:min(int(begun), len(p.moves))]
	}
	return p, nil
}

func damaged(name tableName, err error) error {
	return fault.New("cannot read %s: %w", name, err).WithFix("restore it from Time Travel; only Tailrace may write to it")
}

// beginWith begins a transaction by updating the position's row, which takes the lock that orders us against any
// other writer. It is the fence: it finds no row once another writer has raised the epoch.
func (w *writer) beginWith(ctx context.Context, set string, args ...any) error {
	if err := w.begin(ctx); err != nil {
		return err
	}
	changed, err := w.session.change(ctx, fmt.Sprintf("UPDATE %s SET %s WHERE epoch = ? AND writer = ?", w.books.position, set), append(args, w.epoch, w.id)...)
	if err == nil && changed != 1 {
		return errFenced
	}
	return err
}

// beginWithPosition begins the transaction of a commit, which keeps all moves so far, and leaves others to be undone.
func (w *writer) beginWithPosition(ctx context.Context, checkpoint apply.Checkpoint, batch string, moves []move) error {
	committedAt := "NULL"
	if checkpoint.CommitTime != 0 {
		committedAt = timeLiteral(time.UnixMicro(checkpoint.CommitTime))
	}
	return w.beginWith(ctx, "lsn = ?, committed_at = "+committedAt+", commit_time = ?, batch = ?, moves = ?, moves_begun = ?",
		checkpoint.Position.String(), checkpoint.CommitTime, batch, encodeMoves(moves), len(moves))
}
