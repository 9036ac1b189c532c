package standin

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/duckdb/duckdb-go/v2"
)

// objectName is the full, case-sensitive name of a database, schema, table or stage.
// Parts that do not apply are empty.
type objectName struct {
	Database, Schema, Table, Stage string
}

func (n objectName) String() string {
	return strings.TrimRight(n.Database+"."+n.Schema+"."+n.Table+n.Stage, ".")
}

func (n objectName) schema() objectName { return objectName{Database: n.Database, Schema: n.Schema} }

// entry is an object in the catalog. It is never changed once stored. DuckDB knows tables
// and columns only by their IDs, because its own names ignore case.
type entry struct {
	ID      string
	Name    objectName
	Kind    string // for a table: TABLE, TRANSIENT or TEMPORARY
	Comment string
	Columns []column
}

type column struct {
	ID      string
	Name    string
	Type    dataType
	NotNull bool
}

func newID() string { return "o" + strings.ToLower(rand.Text()[:16]) }

// account is what the sessions share, from one start of the server to its stop.
type account struct {
	server *Server
	db     *sql.DB
	ddl    sync.Mutex // held for the whole of a DDL statement

	mu       sync.Mutex
	closed   bool
	catalog  map[objectName]*entry
	sessions map[string]*session // by token
	uploads  map[string]string   // the file that each presigned URL writes
	locks    map[string]*transaction
	serial   int64            // source of session IDs, transaction IDs and versions
	versions map[string]int64 // when each table last changed
}

func openAccount(server *Server) (*account, error) {
	connector, err := duckdb.NewConnector(filepath.Join(server.dir, "account.duckdb")+
		"?autoinstall_known_extensions=false&autoload_known_extensions=false"+
		"&default_null_order=nulls_last_on_asc_first_on_desc", nil)
	if err != nil {
		return nil, err
	}
	a := &account{
		server: server, db: sql.OpenDB(connector), serial: time.Now().UnixMilli(),
		catalog: map[objectName]*entry{}, sessions: map[string]*session{}, uploads: map[string]string{},
		locks: map[string]*transaction{}, versions: map[string]int64{},
	}
	a.db.SetMaxIdleConns(0) // no session may inherit another's temporary tables
	if err := a.load(context.Background()); err != nil {
		return nil, errors.Join(err, a.db.Close())
	}
	return a, nil
}

func (a *account) load(ctx context.Context) error {
	conn, err := a.db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := duckdb.RegisterScalarUDF(conn, "snowflake_parse_json", parseJSONFunction{}); err != nil {
		return err
	}
	if _, err := conn.ExecContext(ctx, `CREATE TABLE IF NOT EXISTS entries (id VARCHAR, entry VARCHAR);
		CREATE TABLE IF NOT EXISTS load_history (id VARCHAR, file VARCHAR)`); err != nil {
		return err
	}
	for _, name := range []objectName{{Database: Database}, {Database: Database, Schema: "PUBLIC"}} {
		a.catalog[name] = &entry{ID: newID(), Name: name}
	}
	stored, err := queryColumn(ctx, conn, "SELECT entry FROM entries")
	if err != nil {
		return err
	}
	for _, text := range stored {
		e := &entry{}
		if err := json.Unmarshal([]byte(text), e); err != nil {
			return err
		}
		a.catalog[e.Name] = e
	}
	return nil
}

func (a *account) close() error {
	a.mu.Lock()
	a.closed = true
	sessions := slices.Collect(maps.Values(a.sessions))
	a.mu.Unlock()
	for _, s := range sessions {
		s.cancelStatements()
	}
	for _, s := range sessions {
		s.close()
	}
	return a.db.Close()
}

func (a *account) next() int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.serial++
	return a.serial
}

func (a *account) lookup(name objectName) *entry {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.catalog[name]
}

// queryColumn runs a DuckDB query that has one column of text.
func queryColumn(ctx context.Context, conn *sql.Conn, query string) ([]string, error) {
	rows, err := conn.QueryContext(ctx, query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var values []string
	for rows.Next() {
		var value string
		if err := rows.Scan(&value); err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, rows.Err()
}
