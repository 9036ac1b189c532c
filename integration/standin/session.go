package standin

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"strconv"
	"strings"
	"sync"
)

// defaultParameters lists the session parameters that may be set, with Snowflake's defaults.
var defaultParameters = map[string]string{
	"ABORT_DETACHED_QUERY":               "false",
	"AUTOCOMMIT":                         "true",
	"CLIENT_REQUEST_MFA_TOKEN":           "false",
	"CLIENT_SESSION_KEEP_ALIVE":          "false",
	"CLIENT_STORE_TEMPORARY_CREDENTIAL":  "false",
	"CLIENT_TELEMETRY_ENABLED":           "true",
	"CLIENT_VALIDATE_DEFAULT_PARAMETERS": "false",
	"ERROR_ON_NONDETERMINISTIC_MERGE":    "true",
	"LOCK_TIMEOUT":                       "43200",
	"QUERY_TAG":                          "",
	"QUOTED_IDENTIFIERS_IGNORE_CASE":     "false",
	"TIMEZONE":                           "America/Los_Angeles",
	"TRANSACTION_ABORT_ON_ERROR":         "false",
}

var errSessionGone = errorf(codeSessionGone, "Session no longer exists. New login required to access the service.")

// session is one login. It lasts until it logs out, whatever becomes of its client.
type session struct {
	account    *account
	id         int64
	token      string
	role       string
	warehouse  string
	parameters map[string]string

	recent []*execution // guarded by account.mu

	mu        sync.Mutex // held while a statement runs
	conn      *sql.Conn  // nil once closed
	current   objectName // the current database and schema
	temporary map[objectName]*entry
	txn       *transaction // set under both mutexes, so either suffices to read it
}

// loginName resolves a name from a login request as Snowflake resolves an identifier.
func loginName(name string) string {
	if len(name) > 2 && name[0] == '"' && name[len(name)-1] == '"' {
		return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
	}
	return strings.ToUpper(name)
}

func (a *account) login(names url.Values, parameters object) (*session, error) {
	s := &session{
		account: a, id: a.next(), token: rand.Text(),
		role:       cmp.Or(loginName(names.Get("roleName")), Role),
		warehouse:  loginName(names.Get("warehouse")),
		current:    objectName{Database: loginName(names.Get("databaseName")), Schema: loginName(names.Get("schemaName"))},
		parameters: maps.Clone(defaultParameters),
		temporary:  map[objectName]*entry{},
	}
	for name, value := range parameters {
		if err := s.setParameter(strings.ToUpper(name), fmt.Sprint(value)); err != nil {
			return nil, err
		}
	}
	if err := s.checkNames(); err != nil {
		return nil, err
	}
	ctx := context.Background()
	var err error
	if s.conn, err = a.db.Conn(ctx); err != nil {
		return nil, err
	}
	if _, err := s.conn.ExecContext(ctx, "SET TimeZone = "+quoteText(s.parameters["TIMEZONE"])); err != nil {
		return nil, errors.Join(errorf(codeInvalidOption, "invalid value for parameter 'TIMEZONE'"), s.conn.Close())
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, errors.Join(errSessionGone, s.conn.Close())
	}
	a.sessions[s.token] = s
	return s, nil
}

// checkNames refuses a login that names missing objects or, if the client has not asked
// for that, leaves the session without them.
func (s *session) checkNames() error {
	if s.role != Role && s.role != ReadOnlyRole {
		return errorf(codeBadRole, "Role '%s' specified in the connect string does not exist or not authorized.", s.role)
	}
	var missing string
	if s.warehouse != "" && s.warehouse != Warehouse {
		missing, s.warehouse = "warehouse", ""
	}
	switch {
	case s.current.Database == "":
	case s.account.lookup(objectName{Database: s.current.Database}) == nil:
		missing, s.current = "database", objectName{}
	case s.account.lookup(s.current) == nil:
		missing, s.current.Schema = "schema", ""
	default:
		s.current.Schema = cmp.Or(s.current.Schema, "PUBLIC")
	}
	if missing != "" && s.enabled("CLIENT_VALIDATE_DEFAULT_PARAMETERS") {
		return errorf(codeBadObject, "The requested %s does not exist or not authorized.", missing)
	}
	return nil
}

func (s *session) setParameter(name, value string) error {
	standard, known := defaultParameters[name]
	valid := known
	if standard == "true" || standard == "false" {
		value = strings.ToLower(value)
		valid = value == "true" || value == "false"
	} else if name == "LOCK_TIMEOUT" {
		_, err := strconv.ParseUint(value, 10, 31)
		valid = err == nil
	}
	if !valid {
		return errorf(codeInvalidOption, "invalid value [%s] for parameter '%s'", value, name)
	}
	s.parameters[name] = value
	return nil
}

func (s *session) enabled(parameter string) bool { return s.parameters[parameter] == "true" }

func (s *session) execute(ctx context.Context, sql string, bindings map[string]binding) (r *result, err error) {
	logged := Statement{Session: s.id, SQL: sql}
	defer func() {
		logged.Err = err
		s.account.server.record(logged)
	}()
	injected := s.account.server.intercepted(sql)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn == nil {
		return nil, errSessionGone
	}
	s.markIdle(false)
	defer s.markIdle(true)
	st, err := s.compile(ctx, sql, bindings)
	if err = cmp.Or(injected, err, ctx.Err()); err == nil {
		logged.Warehouse = st.warehouse
		r, err = s.run(ctx, st)
	}
	if err != nil && s.txn != nil {
		s.suspend()
		s.txn.failed = s.txn.failed || s.enabled("TRANSACTION_ABORT_ON_ERROR")
	}
	return r, err
}

func (s *session) run(ctx context.Context, st statement) (*result, error) {
	switch {
	case s.txn != nil && s.txn.failed && !st.endsTransaction:
		return nil, errorf(codeAborted, "The current transaction is aborted; end it with COMMIT or ROLLBACK.")
	case st.writes && s.role == ReadOnlyRole:
		return nil, errorf(codePrivilege, "SQL access control error: Insufficient privileges to operate on database '%s'", s.current.Database)
	case st.warehouse && s.warehouse == "":
		return nil, errorf(codeNoWarehouse, "No active warehouse selected in the current session.")
	}
	return st.run(ctx)
}

func (s *session) cancelStatements() {
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	for _, e := range s.recent {
		e.cancel()
	}
}

func (s *session) close() {
	s.cancelStatements()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn == nil {
		return
	}
	s.rollback()
	_ = s.conn.Close() // nothing of it is needed again
	s.conn = nil
	s.account.mu.Lock()
	defer s.account.mu.Unlock()
	delete(s.account.sessions, s.token)
}

// lookup finds an object. The session's temporary tables shadow the account's.
func (s *session) lookup(name objectName) *entry {
	return cmp.Or(s.temporary[name], s.account.lookup(name))
}
