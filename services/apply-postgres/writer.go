// Package applypostgres is all that touches a PostgreSQL target.
package applypostgres

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const oldestVersion = 13

// SQLSTATEs that the writer acts on.
const (
	codeInvalidText    = "22P02"
	codeUntranslatable = "22P05"
	codeUnsupported    = "0A000"
	codeNotNull        = "23502"
	codeUnique         = "23505"
	codeExclusion      = "23P01"
	codeUndefinedTable = "42P01"
	codeForbidden      = "42501"
	codeDuplicateName  = "42P07"
)

// compressionSQL has large values compressed with lz4, where the server has it and nobody has chosen a method.
// The default method takes longer than all the rest of writing them.
const compressionSQL = `
SELECT set_config(name, 'lz4', false) FROM pg_settings WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals);`

// sessionSQL makes every commit durable, and every keyed statement a loop over the key's index: statements are
// planned once, perhaps while their table is still empty.
const sessionSQL = compressionSQL + `
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
SET row_security = on; SET plan_cache_mode = force_generic_plan;
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off`

// triggerMode says what becomes of the target's triggers, rules and foreign keys.
type triggerMode int

const (
	// triggersOff is how built-in replication applies.
	triggersOff triggerMode = iota
	triggersFire
	// triggersStuck means that they should be off, but the role may not turn them off.
	triggersStuck
)

type writer struct {
	endpoint     postgres.Endpoint
	pipeline     string
	ordered      bool
	createTables bool
	triggers     triggerMode
	conn         *pgx.Conn

	// epoch and position are what the target's bookkeeping must still say for a commit to go through.
	epoch         int64
	position      event.LSN
	inTransaction bool

	// described holds the last description of each table that the target has, and tables how to write some of them.
	described  map[uint32]*event.Table
	tables     map[*event.Table]*targetTable
	statements statementCache
	// handedOver says that rows have been seen to pass unique values to one another.
	handedOver    bool
	ownSearchPath bool
	// lookups is the connection of Holds.
	lookups *pgx.Conn

	// shadows is shared with Load.
	mu      sync.Mutex
	shadows map[uint32]*shadow
}

// Connect opens a session with a PostgreSQL target.
func Connect(ctx context.Context, pipeline string, target config.Target) (apply.Writer, error) {
	w := &writer{
		endpoint: postgres.Endpoint{Role: fmt.Sprintf("target %q", target.Name), URL: target.Postgres.URL, Application: "tailrace apply " + pipeline},
		pipeline: pipeline, ordered: target.Postgres.Apply == config.Ordered, createTables: target.CreateTables,
		statements: make(statementCache), described: make(map[uint32]*event.Table), tables: make(map[*event.Table]*targetTable),
	}
	var err error
	if w.conn, err = w.endpoint.Connect(ctx); err != nil {
		return nil, err
	}
	if version := postgres.MajorVersion(w.conn.PgConn()); version < oldestVersion {
		w.Close()
		return nil, fault.New("target %q runs PostgreSQL %d", target.Name, version).WithFix("upgrade it to %d or later", oldestVersion)
	}
	if target.Postgres.FireTriggers {
		w.triggers = triggersFire
	} else if _, err = w.conn.Exec(ctx, "SET session_replication_role = replica"); postgres.HasCode(err, codeForbidden) {
		w.triggers, err = triggersStuck, nil
	}
	if err != nil {
		w.Close()
		return nil, postgres.Classify(err)
	}
	return w, nil
}

func (w *writer) Close() {
	postgres.Close(w.conn)
	if w.lookups != nil {
		postgres.Close(w.lookups)
	}
}

func (w *writer) Write(ctx context.Context, batch *apply.Batch) error {
	if len(batch.Alterations) > 0 {
		if err := w.alter(ctx, batch.Alterations); err != nil {
			return postgres.Classify(err)
		}
	}
	if len(batch.Tables) == 0 {
		return nil
	}
	tables := make([]*event.Table, len(batch.Tables))
	for i, changes := range batch.Tables {
		tables[i] = changes.Table
	}
	if err := w.learnTables(ctx, tables); err != nil {
		return err
	}
	// A trigger may read any table, so all of them keep their order.
	write := w.writeCollapsed
	if w.ordered || slices.ContainsFunc(tables, func(t *event.Table) bool { return w.tables[t].method.Ordered }) {
		write = w.writeOrdered
	}
	err := write(ctx, batch)
	if postgres.HasCode(err, codeUntranslatable) {
		return explainUntranslatable(err, batch.Encoding, func(yield func(*event.Table, event.Row) bool) {
			for table, change := range apply.InOrder(batch.Tables) {
				if change.New != nil && !yield(table, change.New) {
					return
				}
			}
		})
	}
	return err
}

func (w *writer) Methods(ctx context.Context, tables []*event.Table) ([]apply.Method, error) {
	if err := w.learnTables(ctx, tables); err != nil {
		return nil, err
	}
	methods := make([]apply.Method, len(tables))
	for i, table := range tables {
		if methods[i] = w.tables[table].method; w.ordered {
			methods[i] = apply.Method{Ordered: true}
		}
	}
	return methods, nil
}

// learnTables looks up the target's side of the tables that this session does not know yet.
func (w *writer) learnTables(ctx context.Context, tables []*event.Table) error {
	unknown := slices.DeleteFunc(slices.Clone(tables), func(t *event.Table) bool { return w.tables[t] != nil })
	if len(unknown) == 0 {
		return nil
	}
	shapes, err := readShapes(ctx, w.conn, unknown)
	if err != nil {
		return err
	}
	for i, table := range unknown {
		if shapes[i] == nil {
			return fault.Transient(fmt.Errorf("table %s has been dropped from the target", event.NameOf(table)))
		}
		if w.tables[table], err = fit(table, shapes[i], w.triggers); err != nil {
			return err
		}
		// Trigger functions and policies were written for the role's own search path.
		if (w.tables[table].reactive || shapes[i].Policied) && !w.ownSearchPath {
			w.ownSearchPath = true
			if err := w.exec(ctx, "SELECT set_config('search_path', 'pg_catalog, ' || reset_val, false) FROM pg_settings WHERE name = 'search_path'"); err != nil {
				return postgres.Classify(err)
			}
		}
	}
	return nil
}

// Holds reads what is committed. It does not wait for the writer's own locks, which may outlast it.
func (w *writer) Holds(ctx context.Context, table *event.Table, keys *event.Frame) (held []bool, err error) {
	if w.lookups == nil {
		if w.lookups, err = w.endpoint.Connect(ctx); err != nil {
			return nil, err
		}
		if _, err := w.lookups.Exec(ctx, "SET lock_timeout = '100ms'; SET row_security = on"); err != nil {
			return nil, postgres.Classify(err)
		}
	}
	held = make([]bool, keys.Count)
	shapes, err := readShapes(ctx, w.lookups, []*event.Table{table})
	if err != nil || shapes[0] == nil {
		return held, ignoreRefusal(err)
	}
	t, misfit := fit(table, shapes[0], triggersOff)
	if misfit != nil {
		return held, nil //nolint:nilerr // The table is being altered, and what it holds is not known.
	}
	set := postgres.NewKeySet(table, keys)
	found := "SELECT " + t.live() + " FROM " + t.only + " AS t WHERE " + set.Match("t", event.KeyNames(table), t.equals)
	if event.Appends(table) {
		found += " ORDER BY " + latestFirst("t")
	}
	result := set.Query(ctx, w.lookups.PgConn(), "SELECT ("+found+" LIMIT 1) FROM "+set.SQL+" ORDER BY place")
	for i := 0; result.NextRow(); i++ {
		held[i] = string(result.Values()[0]) == "t"
	}
	_, err = result.Close()
	return held, ignoreRefusal(err)
}

// DropColumnSQL returns the statement that removes a column from the target.
func DropColumnSQL(table *event.Table, column string) string {
	return "ALTER TABLE " + quotedName(table) + " DROP COLUMN " + postgres.QuoteIdentifier(column)
}

func quotedName(table *event.Table) string { return postgres.QuoteIdentifier(table.Schema, table.Name) }
