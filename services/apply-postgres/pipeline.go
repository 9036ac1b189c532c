package applypostgres

import (
	"context"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	// flushSize is how much is sent at a time, so that the server works while the rest is encoded.
	flushSize = 32 << 10
	// maxPrepared bounds the memory that plans take in the server.
	maxPrepared = 2000
	// anyCount is the expectation of a statement whose row count says nothing.
	anyCount = -1
)

// statementCache names the statements that the connection has prepared.
type statementCache map[string]string

// statement is SQL with the types of its parameters, all of which are sent in binary.
type statement struct {
	sql   string
	types []uint32
	// elementTypes is set if the parameters are arrays.
	elementTypes []uint32
}

// expectation is one reply that the server owes.
type expectation struct {
	table *event.Table
	rows  int
}

// pipeline sends statements within the writer's transaction, without waiting for each to finish.
type pipeline struct {
	w         *writer
	wire      *pgconn.Pipeline
	expected  []expectation
	unflushed int
	err       error
}

// startPipeline begins a transaction if none is open. The caller must call finish.
func (w *writer) startPipeline(ctx context.Context) *pipeline {
	p := &pipeline{w: w, wire: w.conn.PgConn().StartPipeline(ctx)}
	if w.statements == nil || len(w.statements) > maxPrepared {
		p.sendOnce(nil, `DO $$ DECLARE s text; BEGIN
			FOR s IN SELECT name FROM pg_prepared_statements WHERE name LIKE 'tailrace%' LOOP EXECUTE format('DEALLOCATE %I', s); END LOOP; END $$`)
		w.statements = make(statementCache)
	}
	if !w.inTransaction {
		w.inTransaction = true
		p.sendText("BEGIN")
		if w.triggers != triggersOff {
			p.sendText("SET CONSTRAINTS ALL DEFERRED")
		}
	}
	return p
}

// send queues a statement that must affect so many rows of a table. It does not keep params.
func (p *pipeline) send(s *statement, params [][]byte, expected expectation) {
	name, prepared := p.w.statements[s.sql]
	if !prepared {
		name = "tailrace_" + strconv.Itoa(len(p.w.statements))
		p.w.statements[s.sql] = name
		p.wire.SendPrepare(name, s.sql, s.types)
		p.expected = append(p.expected, expectation{table: expected.table, rows: anyCount})
	}
	p.wire.SendQueryPrepared(name, params, postgres.BinaryParameters, nil)
	p.expected = append(p.expected, expected)
	for _, param := range params {
		p.unflushed += len(param) + 8
	}
	if p.unflushed >= flushSize && p.err == nil {
		p.err, p.unflushed = p.wire.Flush(), 0
	}
}

// sendOnce queues a statement that is not worth preparing.
func (p *pipeline) sendOnce(table *event.Table, sql string) {
	p.wire.SendQueryParams(sql, nil, nil, nil, nil)
	p.expected = append(p.expected, expectation{table, anyCount})
}

func (p *pipeline) sendText(sql string, args ...string) {
	params := make([][]byte, len(args))
	for i, arg := range args {
		params[i] = append([]byte{}, arg...)
	}
	p.send(&statement{sql: sql, types: slices.Repeat([]uint32{pgtype.TextOID}, len(args))}, params, expectation{rows: anyCount})
}

// finish waits for all statements, and checks that each found the rows that it was meant for.
func (p *pipeline) finish() error {
	if p.err == nil {
		p.err = p.wire.Sync()
	}
	for i := 0; i < len(p.expected) && p.err == nil; i++ {
		p.err = p.check(p.expected[i])
	}
	if err := p.wire.Close(); p.err == nil {
		p.err = err
	}
	return postgres.Classify(p.err)
}

func (p *pipeline) check(expected expectation) error {
	result, err := p.wire.GetResults()
	var tag pgconn.CommandTag
	if reader, ok := result.(*pgconn.ResultReader); ok && err == nil {
		tag, err = reader.Close()
	}
	switch {
	case err != nil && expected.table != nil:
		return writeError(expected.table, err)
	case err != nil:
		return err
	case expected.rows != anyCount && tag.RowsAffected() != int64(expected.rows):
		return fault.New("table %s has %d of the %d rows that the source changed, so something else has written to it, or row-level security hides them",
			event.NameOf(expected.table), tag.RowsAffected(), expected.rows).WithFix("%s", resyncFix(expected.table))
	}
	return nil
}

// expect returns what a statement for so many rows of the table must find.
func (t *targetTable) expect(rows int) expectation {
	if t.cascades || event.Lenient(t.Table) {
		rows = anyCount
	}
	return expectation{t.Table, rows}
}

// freePlanner lifts, or restores, the session's preference for index loops and plans that are made once.
func (p *pipeline) freePlanner(free bool) {
	const sql = `SELECT set_config('plan_cache_mode', $2, true), set_config('enable_seqscan', $1, true), set_config('enable_hashjoin', $1, true)`
	if free {
		p.sendText(sql, "on", "force_custom_plan")
	} else {
		p.sendText(sql, "off", "force_generic_plan")
	}
}

// withFreePlanner frees the planner, if needed, for the statements that send queues.
func (p *pipeline) withFreePlanner(needed bool, send func()) {
	if needed {
		p.freePlanner(true)
		defer p.freePlanner(false)
	}
	send()
}
