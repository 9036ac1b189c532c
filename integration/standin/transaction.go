package standin

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"time"
)

// abandonedAfter is how long an idle transaction may block another before it is aborted.
const abandonedAfter = 5 * time.Minute

// transaction gives Snowflake's READ COMMITTED and statement-level failures on top of
// DuckDB, which has snapshots and loses a whole transaction to one failure. It does so by
// giving up DuckDB's transaction when need be, and redoing its writes in a new one.
type transaction struct {
	id      int64
	name    string
	session *session
	started time.Time
	ended   chan struct{}

	idleSince time.Time // zero while a statement runs; guarded by account.mu

	failed   bool
	open     bool  // whether DuckDB has a transaction with all of redo in it
	snapshot int64 // the version that DuckDB's transaction sees
	redo     []write
	written  []string
}

type write struct {
	sql  string
	rows int64
}

func (s *session) begin(name string) {
	if name == "" {
		name = rand.Text()
	}
	txn := &transaction{id: s.account.next(), name: name, session: s, started: time.Now(), ended: make(chan struct{})}
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	s.txn = txn
}

func (s *session) markIdle(idle bool) {
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	if s.txn == nil {
		return
	}
	s.txn.idleSince = time.Time{}
	if idle {
		s.txn.idleSince = time.Now()
	}
}

// suspend gives up DuckDB's transaction. Ours goes on, with its locks.
func (s *session) suspend() {
	if s.txn.open {
		_, _ = s.conn.ExecContext(context.Background(), "ROLLBACK") // fails only if DuckDB has already rolled back
		s.txn.open = false
	}
}

// resume makes sure that DuckDB's transaction is open and sees the latest commits to tables.
func (s *session) resume(ctx context.Context, tables []*entry) error {
	s.account.mu.Lock()
	stale := slices.ContainsFunc(tables, func(t *entry) bool { return s.account.versions[t.ID] > s.txn.snapshot })
	s.account.mu.Unlock()
	if s.txn.open && !stale {
		return nil
	}
	s.suspend()
	s.txn.snapshot, s.txn.open = s.account.next(), true
	if _, err := s.conn.ExecContext(ctx, "BEGIN"); err != nil {
		return err
	}
	for _, w := range s.txn.redo {
		rows, err := s.exec(ctx, w.sql)
		if err != nil {
			return err
		}
		if rows != w.rows {
			return errorf(codeUnsupported, "The stand-in cannot keep this transaction's earlier writes apart from later commits.")
		}
	}
	return nil
}

func (s *session) exec(ctx context.Context, sql string) (rows int64, err error) {
	r, err := s.conn.ExecContext(ctx, sql)
	if err != nil {
		return 0, err
	}
	return r.RowsAffected()
}

// write runs DuckDB DML as part of the open transaction.
func (s *session) write(ctx context.Context, sql string) (rows int64, err error) {
	if rows, err = s.exec(ctx, sql); err == nil {
		s.txn.redo = append(s.txn.redo, write{sql, rows})
	}
	return rows, err
}

// modify runs a DML statement on target, in the open transaction or in a new one.
func (s *session) modify(ctx context.Context, target *entry, exclusive bool, reads []*entry, run runFunc) (*result, error) {
	autocommit := s.txn == nil && s.enabled("AUTOCOMMIT")
	if s.txn == nil {
		s.begin("")
	}
	if autocommit {
		defer s.rollback()
	}
	if exclusive {
		if err := s.lock(ctx, target); err != nil {
			return nil, err
		}
	}
	if err := s.resume(ctx, reads); err != nil {
		return nil, err
	}
	kept := len(s.txn.redo)
	r, err := run(ctx)
	if err != nil {
		s.txn.redo = s.txn.redo[:kept]
		return nil, err
	}
	s.txn.written = append(s.txn.written, target.ID)
	if autocommit {
		return r, s.commit(ctx)
	}
	return r, nil
}

// lock waits until no other transaction holds the table.
func (s *session) lock(ctx context.Context, table *entry) error {
	seconds, _ := strconv.Atoi(s.parameters["LOCK_TIMEOUT"]) // checked when it was set
	timeout := time.After(time.Duration(seconds) * time.Second)
	for {
		s.account.mu.Lock()
		holder := s.account.locks[table.ID]
		if holder == nil || holder == s.txn {
			s.account.locks[table.ID] = s.txn
			s.account.mu.Unlock()
			return nil
		}
		abandoned := !holder.idleSince.IsZero() && time.Since(holder.idleSince) > abandonedAfter
		s.account.mu.Unlock()
		if abandoned {
			holder.abort()
		}
		select {
		case <-holder.ended:
		case <-time.After(time.Second):
		case <-ctx.Done():
			return ctx.Err()
		case <-timeout:
			return errorf(codeLockTimeout, "Table '%s' is locked by transaction %d, and this statement has waited for LOCK_TIMEOUT.", table.Name, holder.id)
		}
	}
}

// commit ends the open transaction, if any. One that has failed rolls back.
func (s *session) commit(ctx context.Context) error {
	if s.txn == nil {
		return nil
	}
	defer s.rollback()
	if s.txn.failed || len(s.txn.redo) == 0 {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	if err := s.resume(ctx, nil); err != nil {
		return err
	}
	if _, err := s.conn.ExecContext(ctx, "COMMIT"); err != nil {
		return err
	}
	s.txn.open = false
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	s.account.serial++
	for _, id := range s.txn.written {
		s.account.versions[id] = s.account.serial
	}
	return nil
}

// rollback ends the open transaction, if any, and frees its locks.
func (s *session) rollback() {
	if s.txn == nil {
		return
	}
	s.suspend()
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	for id, holder := range s.account.locks {
		if holder == s.txn {
			delete(s.account.locks, id)
		}
	}
	close(s.txn.ended)
	s.txn = nil
}

// abort rolls back another session's transaction. Snowflake does not document what that
// session sees next, so it gets the worst: no notice, and no open transaction.
func (t *transaction) abort() {
	t.session.cancelStatements()
	t.session.mu.Lock()
	defer t.session.mu.Unlock()
	if t.session.txn == t {
		t.session.rollback()
	}
}

func (a *account) transactions() []*transaction {
	a.mu.Lock()
	defer a.mu.Unlock()
	var open []*transaction
	for _, s := range a.sessions {
		if s.txn != nil {
			open = append(open, s.txn)
		}
	}
	slices.SortFunc(open, func(x, y *transaction) int { return int(x.id - y.id) })
	return open
}

func (p *parser) beginStatement() statement {
	var name string
	if p.accept("NAME") {
		name = p.identifier()
	}
	return statement{run: func(context.Context) (*result, error) {
		if p.session.txn == nil {
			p.session.begin(name)
		}
		return succeeded(), nil
	}}
}

func (p *parser) endStatement(commit bool) statement {
	p.accept("WORK")
	return statement{endsTransaction: true, run: func(ctx context.Context) (*result, error) {
		if commit {
			return succeeded(), p.session.commit(ctx)
		}
		p.session.rollback()
		return succeeded(), nil
	}}
}

// abortStatement parses what follows SELECT SYSTEM$ABORT_TRANSACTION.
func (p *parser) abortStatement() statement {
	p.expect("(")
	id := p.integer()
	p.expect(")")
	return statement{run: func(context.Context) (*result, error) {
		text := strconv.Itoa(id)
		r := listing("SYSTEM$ABORT_TRANSACTION(" + text + ")")
		r.statementType = typeSelect
		for _, t := range p.session.account.transactions() {
			if t.id != int64(id) {
				continue
			}
			if t == p.session.txn {
				p.session.rollback()
			} else {
				t.abort()
			}
			return r.add("Aborted transaction id: " + text), nil
		}
		return r.add("Could not abort transaction with id: " + text), nil
	}}
}
