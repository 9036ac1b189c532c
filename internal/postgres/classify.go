package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
)

// transientCodes are the SQLSTATEs that a retry can be expected to cure.
var transientCodes = []string{
	"08000", "08001", "08003", "08004", "08006", "08007", // connection exceptions, but no protocol violation
	"25P03", // idle_in_transaction_session_timeout
	"40001", // serialization_failure, also a conflict with recovery
	"40003", // statement_completion_unknown
	"40P01", // deadlock_detected
	"53300", // too_many_connections
	"55P03", // lock_not_available
	"57014", // query_canceled
	"57P01", // admin_shutdown
	"57P02", // crash_shutdown
	"57P03", // cannot_connect_now
	"57P05", // idle_session_timeout
}

// Classify marks err with fault.Transient if a retry should cure it, and adds the server's
// DETAIL and HINT to its text. Nil, a failure to connect and the end of a context are
// returned as they are, and so is an error that was classified before.
func Classify(err error) error {
	if err == nil || fault.IsTransient(err) || isA[detailedError](err) || isA[*fault.Error](err) ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		if slices.Contains(transientCodes, server.Code) {
			return fault.Transient(err)
		}
		if server.Detail != "" || server.Hint != "" {
			return detailedError{err, server}
		}
		return err
	}
	if connectionLost(err) {
		return fault.Transient(err)
	}
	return err
}

func connectionLost(err error) bool {
	return isA[*net.OpError](err) || pgconn.Timeout(err) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, net.ErrClosed) || errors.Is(err, pgconn.ErrConnClosed)
}

// HasCode reports whether err is, or wraps, a server error with one of these SQLSTATEs.
func HasCode(err error, codes ...string) bool {
	server, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, server.Code)
}

func isA[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// detailedError shows the parts of a server error that pgconn leaves out.
type detailedError struct {
	error
	server *pgconn.PgError
}

func (e detailedError) Error() string {
	var text strings.Builder
	text.WriteString(e.error.Error())
	if e.server.Detail != "" {
		fmt.Fprintf(&text, "\n  detail: %s", e.server.Detail)
	}
	if e.server.Hint != "" {
		fmt.Fprintf(&text, "\n  hint: %s", e.server.Hint)
	}
	return text.String()
}

func (e detailedError) Unwrap() error { return e.error }
