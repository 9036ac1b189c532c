// Package applypostgres is all that touches a PostgreSQL target.
package applypostgres

import (
	"context"
	"fmt"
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
	codeNotNull       = "23502"
	codeUnique        = "23505"
	codeForbidden     = "42501"
	codeDuplicateName = "42P07"
)

// sessionSQL makes every commit durable, and every keyed statement a loop over the key's index: statements are
// planned once, perhaps while their table is still empty.
const sessionSQL = `
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
SET plan_cache_mode = force_generic_plan;
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off`

type writer struct {
	endpoint postgres.Endpoint
	pipeline string
	ordered  bool
	conn     *pgx.Conn
	// replica says that triggers, rules and foreign keys are off for this role, as they are for built-in replication.
	replica bool

	// epoch and position are what the target's bookkeeping must still say for a commit to go through.
	epoch         int64
	position      event.LSN
	inTransaction bool

	tables     map[*event.Table]*targetTable
	statements statementCache

	// shadows is shared with Load.
	mu      sync.Mutex
	shadows map[event.Name]shadow
}

// Connect opens a session with a PostgreSQL target.
func Connect(ctx context.Context, pipeline, name string, target config.Postgres) (apply.Writer, error) {
	w := &writer{
		endpoint: postgres.Endpoint{Role: fmt.Sprintf("target %q", name), URL: target.URL, Application: "tailrace apply " + pipeline},
		pipeline: pipeline, ordered: target.Apply == config.Ordered,
		tables: make(map[*event.Table]*targetTable), shadows: make(map[event.Name]shadow),
	}
	var err error
	if w.conn, err = w.endpoint.Connect(ctx); err != nil {
		return nil, err
	}
	if version := postgres.MajorVersion(w.conn.PgConn()); version < oldestVersion {
		w.Close()
		return nil, fault.New("target %q runs PostgreSQL %d", name, version).WithFix("upgrade it to %d or later", oldestVersion)
	}
	_, err = w.conn.Exec(ctx, "SET session_replication_role = replica")
	if w.replica = err == nil; err != nil && !postgres.HasCode(err, codeForbidden) {
		w.Close()
		return nil, postgres.Classify(err)
	}
	return w, nil
}

func (w *writer) Close() { postgres.Close(w.conn) }

func (w *writer) Write(ctx context.Context, batch *apply.Batch) error {
	if len(batch.Activate) > 0 {
		if err := w.activate(ctx, batch.Activate); err != nil {
			return postgres.Classify(err)
		}
	}
	if len(batch.Tables) == 0 {
		return nil
	}
	if err := w.learnTables(ctx, batch.Tables); err != nil {
		return postgres.Classify(err)
	}
	if w.ordered {
		return w.writeOrdered(ctx, batch)
	}
	return w.writeCollapsed(ctx, batch)
}

// learnTables looks up the target's side of the tables that this session has not written yet.
func (w *writer) learnTables(ctx context.Context, changed []*apply.TableChanges) error {
	var unknown []*event.Table
	for _, changes := range changed {
		if w.tables[changes.Table] == nil {
			unknown = append(unknown, changes.Table)
		}
	}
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
		if w.tables[table], err = fit(table, shapes[i], w.replica); err != nil {
			return err
		}
	}
	return nil
}

func quotedName(table *event.Table) string { return postgres.QuoteIdentifier(table.Schema, table.Name) }
