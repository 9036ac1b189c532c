package capture

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/retry"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

const (
	oldestVersion = 11
	// lockPatience outlasts the connection of a process that has just been killed.
	lockPatience = 5 * time.Second
)

// SQLSTATEs that capture acts on.
const (
	codeUndefinedFunction = "42883"
	codeUndefinedTable    = "42P01"
	codeUndefinedColumn   = "42703"
	codeUndefinedSchema   = "3F000"
	codeUntranslatable    = "22P05"
	codeForbidden         = "42501"
	codeLimitExceeded     = "53400"
	codeDiskFull          = "53100"
	codeInUse             = "55006"
	codeLockTimeout       = "55P03"
	codeCancelled         = "57014"
)

// source is capture's connection for short statements. It is safe for concurrent use.
type source struct {
	settings *config.Config
	endpoint postgres.Endpoint
	version  int
	memory   ruleMemory

	mu   sync.Mutex
	conn *pgx.Conn
}

func connectSource(ctx context.Context, settings *config.Config) (*source, error) {
	endpoint := postgres.Endpoint{Role: "source", URL: settings.Source.URL, Application: "tailrace capture " + settings.Pipeline}
	conn, err := endpoint.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return &source{settings: settings, endpoint: endpoint, conn: conn, version: postgres.MajorVersion(conn.PgConn())}, nil
}

func (s *source) close() { postgres.Close(s.conn) }

// use lends the connection. The caller's context must last as long as the source is needed,
// since cancelling a statement closes the connection.
func (s *source) use(action func(*pgx.Conn) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return postgres.Classify(action(s.conn))
}

func (s *source) rules() catalogRules {
	return catalogRules{Config: s.settings, version: s.version, remembered: s.memory.rules()}
}

// identify checks that the server can serve logical replication, and says which database it is.
func (s *source) identify(ctx context.Context) (identity *pb.SourceIdentity, server string, err error) {
	if s.version < oldestVersion {
		return nil, "", fault.New("the source runs PostgreSQL %d", s.version).WithFix("upgrade it to %d or later", oldestVersion)
	}
	identity = new(pb.SourceIdentity)
	var walLevel string
	var standby bool
	err = s.use(func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT current_setting('wal_level'), pg_is_in_recovery(), oid, `+postgres.ServerSQL+`
			FROM pg_database WHERE datname = current_database()`).Scan(&walLevel, &standby, &identity.DatabaseOid, &server)
	})
	switch {
	case err != nil:
		return nil, "", fmt.Errorf("reading the source's settings: %w", err)
	case walLevel != "logical":
		return nil, "", fault.New("the source has wal_level = %s, so its WAL does not hold row changes", walLevel).
			WithFix("run ALTER SYSTEM SET wal_level = logical and restart PostgreSQL (on a managed service, turn on logical replication in its parameters)")
	case standby:
		return nil, "", fault.New("the source is a standby").WithFix("point source.url at the primary")
	}

	replication, err := s.endpoint.ConnectReplication(ctx)
	if err != nil {
		return nil, "", err
	}
	defer postgres.Close(replication)
	system, err := pglogrepl.IdentifySystem(ctx, replication)
	if err != nil {
		return nil, "", fmt.Errorf("identifying the source: %w", postgres.Classify(err))
	}
	identity.Timeline = uint32(system.Timeline)
	identity.SystemId, err = strconv.ParseUint(system.SystemID, 10, 64)
	return identity, server, err
}

// walState is where the source's WAL and our slot stand.
type walState struct {
	head event.LSN
	// slot is nil if it does not exist, or is still being created.
	slot      *pb.Slot
	freeSlots int
	at        time.Time
}

const walStateSQL = `
SELECT pg_current_wal_flush_lsn() - '0/0', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
       s.slot_name IS NOT NULL AND (s.database IS DISTINCT FROM current_database() OR s.plugin <> 'pgoutput'),
       coalesce(s.confirmed_flush_lsn - '0/0', 0), coalesce(s.restart_lsn - '0/0', 0),
       coalesce(to_jsonb(s) ->> 'wal_status' = 'lost', false)
FROM (SELECT) AS always LEFT JOIN pg_replication_slots s ON s.slot_name = $1`

func (s *source) walState(ctx context.Context) (walState, error) {
	state, slot := walState{at: time.Now()}, new(pb.Slot)
	var foreign bool
	err := s.use(func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, walStateSQL, s.settings.Slot()).
			Scan((*uint64)(&state.head), &state.freeSlots, &foreign, &slot.ConfirmedLsn, &slot.RestartLsn, &slot.Lost)
	})
	switch {
	case err != nil:
		return state, fmt.Errorf("reading the slot's state: %w", err)
	case foreign:
		return state, fault.New("the slot %s exists on the source's server for another database or plugin", s.settings.Slot()).
			WithFix("give this pipeline another name with the key pipeline:")
	case slot.ConfirmedLsn != 0:
		state.slot = slot
	}
	return state, nil
}

// lock makes this the pipeline's only capture for as long as the connection lives, whatever bus others are on.
func (s *source) lock(ctx context.Context) error {
	key := int64(event.Hash([]byte(s.settings.Slot())) >> 1)
	for deadline := time.Now().Add(lockPatience); ; {
		var locked bool
		var holder string
		err := s.use(func(conn *pgx.Conn) error {
			return conn.QueryRow(ctx, `SELECT pg_try_advisory_lock($1), coalesce((
				SELECT format('backend %s, client %s', l.pid, coalesce(host(a.client_addr), 'local'))
				FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
				WHERE locktype = 'advisory' AND classid::int8 << 32 | objid::int8 = $1 LIMIT 1), 'unknown')`, key).Scan(&locked, &holder)
		})
		if err != nil || locked {
			return err
		}
		if time.Now().After(deadline) {
			return fault.New("another Tailrace process is already capturing pipeline %s from this source (%s)", s.settings.Pipeline, holder).
				WithFix("stop that process, or give this pipeline another name with the key pipeline:")
		}
		if err := retry.Sleep(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
}

func (s *source) readCatalog(ctx context.Context) (c *catalog, err error) {
	err = s.use(func(conn *pgx.Conn) error {
		var head event.LSN
		if err := conn.QueryRow(ctx, "SELECT pg_current_wal_flush_lsn()::text").Scan(&head); err != nil {
			return err
		}
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
			if c, err = readCatalog(ctx, tx, s.rules()); err == nil {
				c.head = head
			}
			return err
		})
	})
	if err == nil {
		for _, table := range c.tables {
			s.memory.remember(table.Rule, false)
		}
	}
	return c, err
}

// errCatalogMoved means that the application was changing a table just as the publication was to be changed.
var errCatalogMoved = errors.New("a table is busy or has just been changed")

func (s *source) alterPublication(ctx context.Context, statement string) error {
	err := s.use(func(conn *pgx.Conn) error {
		// The timeout outlasts deadlock_timeout, after which autovacuum gives way.
		_, err := conn.Exec(ctx, "SET LOCAL lock_timeout = '2s'; "+statement)
		return err
	})
	switch {
	case postgres.HasCode(err, codeLockTimeout, codeUndefinedTable, codeUndefinedSchema):
		return fault.Transient(fmt.Errorf("changing the publication: %w: %w", errCatalogMoved, err))
	case postgres.HasCode(err, codeForbidden):
		return fault.New("the source's role may not manage the publication: %w", err).
			WithFix("grant it CREATE on the database, or have an administrator create the publication and set source.manage_publication: false")
	case err != nil:
		return fmt.Errorf("changing the publication: %w", err)
	}
	return nil
}

// barrier returns a position past every commit so far, and has the WAL flushed up to it.
// The flush position would not do: it trails commits made with synchronous_commit = off.
func (s *source) barrier(ctx context.Context) (position event.LSN, err error) {
	err = s.use(func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT pg_logical_emit_message(true, 'tailrace', ''::text) - '0/0'
			FROM set_config('synchronous_commit', 'local', true)`).Scan((*uint64)(&position))
	})
	return position, err
}

// logRestartPoint has the server write the kind of record that a slot's restart position can move to.
// Creating a slot does so at once, before it waits for open transactions, so it need not succeed.
func (s *source) logRestartPoint(ctx context.Context) error {
	err := s.use(func(conn *pgx.Conn) error {
		name := postgres.QuoteLiteral(temporarySlotName())
		_, err := conn.Exec(ctx, "SET LOCAL statement_timeout = '100ms'; SELECT pg_create_logical_replication_slot("+name+
			", 'pgoutput', true); SELECT pg_drop_replication_slot("+name+")")
		return err
	})
	if postgres.HasCode(err, codeCancelled, codeLimitExceeded) {
		return nil
	}
	return err
}

func temporarySlotName() string { return "tailrace_temporary_" + strings.ToLower(rand.Text()) }
