package applypostgres

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// A regclass follows its table through a dump and restore, and tells it from another of the same name.
const bookkeepingSQL = `
CREATE TABLE tailrace.position (
  pipeline     text PRIMARY KEY,
  lsn          pg_lsn NOT NULL DEFAULT '0/0',
  committed_at timestamptz,
  applied_at   timestamptz,
  format       int NOT NULL,
  epoch        bigint NOT NULL,
  membership   jsonb NOT NULL
);
CREATE TABLE tailrace.tables (
  pipeline    text,
  schema_name text,
  table_name  text,
  state       text NOT NULL,
  relation    regclass,
  description jsonb NOT NULL,
  PRIMARY KEY (pipeline, schema_name, table_name)
);
CREATE TABLE tailrace.schema_changes (
  id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  pipeline    text NOT NULL,
  schema_name text NOT NULL,
  table_name  text NOT NULL,
  change      text NOT NULL,
  detail      text NOT NULL,
  lsn         pg_lsn NOT NULL,
  applied_at  timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE tailrace.loads (
  shadow     regclass,
  first_page bigint,
  end_page   bigint NOT NULL,
  pipeline   text NOT NULL,
  table_id   bigint NOT NULL,
  version    bigint NOT NULL,
  since      pg_lsn NOT NULL,
  PRIMARY KEY (shadow, first_page)
)`

// lockKey is the advisory lock that marks the connections of the pipeline's writer.
func (w *writer) lockKey() int64 { return int64(event.Hash([]byte("tailrace apply "+w.pipeline)) >> 1) }

func (w *writer) State(ctx context.Context) (apply.State, error) {
	state, err := w.readState(ctx)
	if postgres.HasCode(err, codeForbidden) {
		return state, fault.New("reading the bookkeeping: %w", err).
			WithFix("connect as the role that owns the schema tailrace in the target, or grant this one its rights")
	}
	return state, postgres.Classify(err)
}

func (w *writer) readState(ctx context.Context) (state apply.State, err error) {
	var exists bool
	err = w.conn.QueryRow(ctx, `SELECT to_regclass('tailrace.position') IS NOT NULL, `+postgres.ServerSQL).Scan(&exists, &state.Server)
	if err != nil || !exists {
		return state, err
	}
	var format int
	var membership []byte
	var committedAt *time.Time
	err = w.conn.QueryRow(ctx, `SELECT format, membership::text, lsn::text, committed_at FROM tailrace.position WHERE pipeline = $1`, w.pipeline).
		Scan(&format, &membership, &state.Position, &committedAt)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return state, nil
	case err != nil:
		return state, err
	case format > apply.StateVersion:
		return state, fault.New("its bookkeeping has format %d, and this Tailrace reads up to %d", format, apply.StateVersion).WithFix("upgrade Tailrace")
	case committedAt != nil:
		state.CommitTime = committedAt.UnixMicro()
	}
	state.Membership = new(pb.Membership)
	if err := protojson.Unmarshal(membership, state.Membership); err != nil {
		return state, fmt.Errorf("reading tailrace.position: %w", err)
	}

	rows, _ := w.conn.Query(ctx, `SELECT description::text FROM tailrace.tables
		WHERE pipeline = $1 AND relation = to_regclass(format('%I.%I', schema_name, table_name))`, w.pipeline)
	var description []byte
	_, err = pgx.ForEachRow(rows, []any{&description}, func() error {
		state.Tables = append(state.Tables, new(pb.TableState))
		return protojson.Unmarshal(description, state.Tables[len(state.Tables)-1])
	})
	if err != nil {
		return state, fmt.Errorf("reading tailrace.tables: %w", err)
	}
	state.Shadows, err = w.readShadows(ctx)
	return state, err
}

func (w *writer) readShadows(ctx context.Context) ([]*pb.Shadow, error) {
	// Each run of pages that touch comes as its first page and its end.
	rows, _ := w.conn.Query(ctx, `
		SELECT table_id, min(version), min(since) - '0/0',
		       array_agg(first_page ORDER BY first_page) FILTER (WHERE starts), array_agg(end_page ORDER BY first_page) FILTER (WHERE ends)
		FROM (SELECT *, first_page IS DISTINCT FROM lag(end_page) OVER w AS starts, end_page IS DISTINCT FROM lead(first_page) OVER w AS ends
		      FROM tailrace.loads WHERE pipeline = $1 AND EXISTS (SELECT FROM pg_class WHERE oid = shadow)
		      WINDOW w AS (PARTITION BY shadow ORDER BY first_page)) AS ranges
		GROUP BY table_id ORDER BY table_id`, w.pipeline)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (*pb.Shadow, error) {
		s := new(pb.Shadow)
		var version int64
		var starts, ends []uint32
		err := row.Scan(&s.TableId, &version, &s.Since, &starts, &ends)
		s.Version = uint64(version)
		for i, start := range starts {
			s.Ranges = append(s.Ranges, &pb.PageRange{Start: start, End: ends[i]})
		}
		return s, err
	})
}

func (w *writer) Claim(ctx context.Context, membership *pb.Membership) (apply.State, error) {
	if _, err := w.conn.Exec(ctx, sessionSQL); err != nil {
		return apply.State{}, postgres.Classify(err)
	}
	err := pgx.BeginFunc(ctx, w.conn, func(tx pgx.Tx) error { return w.claim(ctx, tx, membership) })
	if postgres.HasCode(err, codeForbidden) {
		return apply.State{}, fault.New("creating the bookkeeping: %w", err).
			WithFix("grant the target's role CREATE on the database, or make it the owner of a schema named tailrace")
	}
	if err != nil {
		return apply.State{}, fmt.Errorf("claiming the target: %w", postgres.Classify(err))
	}
	state, err := w.State(ctx)
	if err != nil {
		return state, err
	}
	w.position = state.Position
	for _, stored := range state.Tables {
		w.described[stored.Table.Id] = stored.Table
	}
	resumable := make(map[string]bool)
	for _, s := range state.Shadows {
		resumable[w.shadowName(&event.Table{Id: s.TableId})] = true
	}
	found, err := w.findShadows(ctx, w.conn)
	if err == nil {
		err = w.dropShadows(ctx, w.conn, found, resumable)
	}
	return state, postgres.Classify(err)
}

func (w *writer) claim(ctx context.Context, tx pgx.Tx, membership *pb.Membership) error {
	// A predecessor may be stuck in a transaction, holding locks. Without the right to end it, the epoch still fences it.
	_, err := tx.Exec(ctx, `
		SELECT pg_terminate_backend(pid) FROM (
		  SELECT a.pid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
		  WHERE l.locktype = 'advisory' AND l.classid::int8 << 32 | l.objid::int8 = $1
		    AND a.datname = current_database() AND a.usename = current_user AND a.pid <> pg_backend_pid() OFFSET 0) AS predecessors`, w.lockKey())
	if err != nil {
		return err
	}
	// Pipelines that share a target may be started together.
	if _, err := tx.Exec(ctx, `SELECT pg_advisory_lock_shared($1), pg_advisory_xact_lock(hashtext('tailrace'), 0)`, w.lockKey()); err != nil {
		return err
	}
	var hasSchema, hasTables bool
	err = tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tailrace'),
		EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tailrace' AND tablename = 'position')`).Scan(&hasSchema, &hasTables)
	if err == nil && !hasSchema {
		_, err = tx.Exec(ctx, "CREATE SCHEMA tailrace")
	}
	if err == nil && !hasTables {
		_, err = tx.Exec(ctx, bookkeepingSQL)
	}
	if err != nil {
		return err
	}
	stored, err := protojson.Marshal(membership)
	if err != nil {
		return err
	}
	return tx.QueryRow(ctx, `
		INSERT INTO tailrace.position AS p (pipeline, format, epoch, membership) VALUES ($1, $2, 1, $3::text::jsonb)
		ON CONFLICT (pipeline) DO UPDATE SET epoch = p.epoch + 1, membership = excluded.membership
		RETURNING epoch`, w.pipeline, apply.StateVersion, string(stored)).Scan(&w.epoch)
}

// storePositionSQL fails, by making the epoch NULL, unless the bookkeeping is as this writer left it.
// So the COMMIT can follow it without a round trip.
const storePositionSQL = `
INSERT INTO tailrace.position (pipeline, format, membership, epoch, lsn, committed_at, applied_at)
VALUES ($1, 0, 'null', (SELECT epoch FROM tailrace.position WHERE pipeline = $1 AND epoch = $2::int8 AND lsn = $3::pg_lsn FOR UPDATE),
        $4::pg_lsn, nullif($5, '')::timestamptz, clock_timestamp())
ON CONFLICT (pipeline) DO UPDATE SET lsn = excluded.lsn, committed_at = excluded.committed_at, applied_at = excluded.applied_at`

const storeTableSQL = `
INSERT INTO tailrace.tables (pipeline, schema_name, table_name, state, relation, description)
VALUES ($1, $2, $3, $4, to_regclass(format('%I.%I', $2, $3)), $5::jsonb)
ON CONFLICT (pipeline, schema_name, table_name) DO UPDATE
SET state = excluded.state, description = excluded.description,
    relation = CASE WHEN excluded.state = 'streaming' THEN excluded.relation ELSE tables.relation END`

const logChangeSQL = `INSERT INTO tailrace.schema_changes (pipeline, schema_name, table_name, change, detail, lsn) VALUES ($1, $2, $3, $4, $5, $6::pg_lsn)`

func (w *writer) Commit(ctx context.Context, checkpoint apply.Checkpoint) error {
	descriptions := make([]string, len(checkpoint.Tables))
	for i, state := range checkpoint.Tables {
		description, err := protojson.Marshal(state)
		if err != nil {
			return err
		}
		descriptions[i] = string(description)
	}
	var committedAt string
	if checkpoint.CommitTime != 0 {
		committedAt = time.UnixMicro(checkpoint.CommitTime).UTC().Format(time.RFC3339Nano)
	}

	p := w.startPipeline(ctx)
	for _, name := range checkpoint.Forgotten {
		p.sendText("DELETE FROM tailrace.tables WHERE (pipeline, schema_name, table_name) = ($1, $2, $3)", w.pipeline, name.Schema, name.Table)
	}
	for _, entry := range checkpoint.Log {
		p.sendText(logChangeSQL, w.pipeline, entry.Table.Schema, entry.Table.Table, entry.Kind, entry.Detail, entry.Position.String())
	}
	for i, state := range checkpoint.Tables {
		p.sendText(storeTableSQL, w.pipeline, state.Table.Schema, state.Table.Name, event.PhaseName(state.Phase), descriptions[i])
	}
	p.sendText(storePositionSQL, w.pipeline, strconv.FormatInt(w.epoch, 10), w.position.String(), checkpoint.Position.String(), committedAt)
	if checkpoint.Lazy {
		p.sendText("SET LOCAL synchronous_commit = off")
	}
	p.sendText("COMMIT")
	err := p.finish()
	if postgres.HasCode(err, codeNotNull) {
		return errFenced
	}
	if err != nil {
		return fmt.Errorf("committing: %w", err)
	}
	w.position, w.inTransaction = checkpoint.Position, false
	return nil
}
