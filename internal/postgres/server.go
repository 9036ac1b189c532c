package postgres

import (
	"context"
	"time"
)

// ServerSQL is an expression that tells the current database from every other, physical copies of it included,
// however it is reached.
const ServerSQL = `format('%s %s %s', pg_postmaster_start_time(), current_setting('port'), current_database())`

// Close closes a connection, whether or not the context of the work on it has ended.
func Close(conn interface{ Close(context.Context) error }) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx)
}
