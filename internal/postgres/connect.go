// Package postgres opens connections on which values read the same whatever the server's
// settings, and turns the driver's errors into ones that an operator can act on.
package postgres

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Endpoint is a database that Tailrace connects to.
//
// When a context ends, the statement running under it is cancelled on the server and its
// connection is closed. Waiting for a message of a replication stream is the exception:
// the stream stays usable. Failures to connect come with a fix and are never Transient.
type Endpoint struct {
	// Role names the database in messages: source, or target "replica".
	Role string
	// URL is a connection string in any libpq form.
	URL string
	// Application is the application_name, unless the URL sets one.
	Application string
}

// Connect opens an ordinary connection with pinned session settings.
func (e Endpoint) Connect(ctx context.Context) (*pgx.Conn, error) {
	config, err := e.config(false)
	if err != nil {
		return nil, err
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, e.connectError(ctx, &config.Config, err)
	}
	return conn, nil
}

// ConnectReplication opens a logical replication connection with pinned session settings.
func (e Endpoint) ConnectReplication(ctx context.Context) (*pgconn.PgConn, error) {
	config, err := e.config(true)
	if err != nil {
		return nil, err
	}
	conn, err := pgconn.ConnectConfig(ctx, &config.Config)
	if err != nil {
		return nil, e.connectError(ctx, &config.Config, err)
	}
	return conn, nil
}

// config builds the settings for one connection.
func (e Endpoint) config(replication bool) (*pgx.ConnConfig, error) {
	config, err := parse(e.URL)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e.Role, err)
	}
	if config.RuntimeParams["application_name"] == "" && e.Application != "" {
		config.RuntimeParams["application_name"] = e.Application
	}
	delete(config.RuntimeParams, "replication")
	if replication {
		config.RuntimeParams["replication"] = "database"
	}
	config.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error {
		ctx, cancel := context.WithTimeout(ctx, config.ConnectTimeout)
		defer cancel()
		statements := []string{sessionSQL(MajorVersion(conn), conn.ParameterStatus("server_encoding"))}
		if MajorVersion(conn) < 15 && config.RuntimeParams["replication"] != "" {
			// Before 2022, a walsender took one statement at a time.
			statements = strings.Split(statements[0], "; ")
		}
		for _, statement := range statements {
			if err := conn.Exec(ctx, statement).Close(); err != nil {
				return err
			}
		}
		return nil
	}
	tuneWire(&config.Config)
	return config, nil
}

// sessionSQL pins every setting that changes how a value is written or read, or that could
// interrupt a long load. These are statements because poolers refuse such startup parameters.
func sessionSQL(major int, serverEncoding string) string {
	settings := []string{"statement_timeout = 0"}
	if major >= 17 {
		settings = append(settings, "transaction_timeout = 0")
	}
	if major >= 14 {
		settings = append(settings, "idle_session_timeout = 0")
	}
	// SQL_ASCII holds bytes of no known encoding, which the server would refuse to send as UTF-8.
	encoding := "UTF8"
	if serverEncoding == "SQL_ASCII" {
		encoding = serverEncoding
	}
	settings = append(settings,
		"idle_in_transaction_session_timeout = 0",
		"lock_timeout = 0",
		"client_encoding = '"+encoding+"'",
		"DateStyle = 'ISO, MDY'",
		"IntervalStyle = postgres",
		"TimeZone = 'UTC'",
		"extra_float_digits = 3",
		"bytea_output = hex",
		"lc_monetary = 'C'",
		"xmloption = content",
		"array_nulls = on",
		"standard_conforming_strings = on",
		"quote_all_identifiers = off",
		"search_path = pg_catalog", // names come out qualified, and no user's object can stand in for a built-in
		"row_security = off",       // a policy that would hide rows raises an error instead
		"jit = off",
		"default_transaction_isolation = 'read committed'",
		// The server, too, must notice a dead peer, or it would keep our slot and locks for hours.
		fmt.Sprintf("tcp_keepalives_idle = %.0f", keepAlive.Idle.Seconds()),
		fmt.Sprintf("tcp_keepalives_interval = %.0f", keepAlive.Interval.Seconds()),
		fmt.Sprintf("tcp_keepalives_count = %d", keepAlive.Count),
	)
	return "SET " + strings.Join(settings, "; SET ")
}

// MajorVersion returns the server's major version, such as 18, or 0 if it reported none.
func MajorVersion(conn *pgconn.PgConn) int {
	return majorVersion(conn.ParameterStatus("server_version"))
}

func majorVersion(version string) int {
	rest := strings.TrimLeft(version, "0123456789")
	major, _ := strconv.Atoi(strings.TrimSuffix(version, rest))
	return major
}
