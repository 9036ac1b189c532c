package applysnowflake

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/fault"
)

// session is one login. Its errors are classified.
type session struct{ conn *sql.Conn }

// record is a row of a result, by column name in lower case. NULL reads as "".
type record map[string]string

func (r record) number(column string) int64 {
	n, _ := strconv.ParseInt(r[column], 10, 64) // A count that is absent is zero.
	return n
}

// close logs out, which rolls back and drops temporary tables.
func (s *session) close() { _ = s.conn.Close() }

func (s *session) exec(ctx context.Context, statement string, args ...any) error {
	_, err := s.conn.ExecContext(ctx, statement, args...)
	return statementError(ctx, err)
}

func (s *session) execAll(ctx context.Context, statements ...string) error {
	for _, statement := range statements {
		if err := s.exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}

// change runs DML and returns the number of rows that it changed.
func (s *session) change(ctx context.Context, statement string, args ...any) (int64, error) {
	result, err := s.conn.ExecContext(ctx, statement, args...)
	if err != nil {
		return 0, statementError(ctx, err)
	}
	return result.RowsAffected()
}

func (s *session) query(ctx context.Context, statement string) ([]record, error) {
	rows, err := s.conn.QueryContext(ctx, statement)
	if err != nil {
		return nil, statementError(ctx, err)
	}
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, statementError(ctx, err)
	}
	cells, destinations := make([]sql.NullString, len(names)), make([]any, len(names))
	for i := range cells {
		destinations[i] = &cells[i]
	}
	var records []record
	for rows.Next() {
		if err := rows.Scan(destinations...); err != nil {
			return nil, err
		}
		r := make(record, len(names))
		for i, name := range names {
			r[strings.ToLower(name)] = cells[i].String
		}
		records = append(records, r)
	}
	return records, statementError(ctx, rows.Err())
}

// first returns a query's first row, or an empty record.
func (s *session) first(ctx context.Context, statement string) (record, error) {
	records, err := s.query(ctx, statement)
	return append(records, record{})[0], err
}

// globEscaper turns a local path into the pattern that PUT takes. What the driver would misread becomes a wildcard,
// which matches no other file because our folders have random names.
var globEscaper = strings.NewReplacer(`*`, `?`, `[`, `?`, `\`, `?`, `'`, `?`)

// upload moves a local file into a folder of a stage.
func (s *session) upload(ctx context.Context, path, folder string) error {
	result, err := s.first(ctx, fmt.Sprintf("PUT %s %s AUTO_COMPRESS = FALSE SOURCE_COMPRESSION = NONE OVERWRITE = TRUE",
		quoteText("file://"+globEscaper.Replace(filepath.ToSlash(path))), folder))
	if err != nil {
		return err
	}
	if result["status"] != "UPLOADED" {
		return fault.Transient(errors.New("a file did not reach Snowflake's stage: its status is " + result["status"]))
	}
	return os.Remove(path)
}

// catalog looks up schemas and tables without a warehouse, and remembers what it has seen.
type catalog struct {
	*session
	// schemas maps each schema to its tables' comments, or to nil until they have been read.
	schemas map[string]map[string]string
}

func (s *session) catalog(ctx context.Context, database string) (*catalog, error) {
	schemas, err := s.query(ctx, "SHOW SCHEMAS IN DATABASE "+quoteName(database))
	c := &catalog{session: s, schemas: make(map[string]map[string]string)}
	for _, schema := range schemas {
		c.schemas[schema["name"]] = nil
	}
	return c, err
}

func (c *catalog) find(ctx context.Context, name tableName) (exists bool, err error) {
	tables, exists := c.schemas[name.schema]
	if exists && tables == nil {
		listed, err := c.query(ctx, "SHOW TABLES IN SCHEMA "+quoteName(name.schema))
		if err != nil {
			return false, err
		}
		tables = make(map[string]string, len(listed))
		for _, table := range listed {
			tables[table["name"]] = table["comment"]
		}
		c.schemas[name.schema] = tables
	}
	_, exists = tables[name.table]
	return exists, nil
}

// ensureSchema creates only a missing schema, so that a role without that right can use one that exists.
func (c *catalog) ensureSchema(ctx context.Context, schema string) error {
	if _, exists := c.schemas[schema]; exists {
		return nil
	}
	c.schemas[schema] = nil
	return c.exec(ctx, "CREATE SCHEMA IF NOT EXISTS "+quoteName(schema))
}
