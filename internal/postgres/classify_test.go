package postgres

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
)

func TestClassify(t *testing.T) {
	for cause, transient := range map[error]bool{
		&pgconn.PgError{Code: "40P01"}:                    true,
		&pgconn.PgError{Code: "57P01"}:                    true,
		&pgconn.PgError{Code: "53300"}:                    true,
		&net.OpError{Op: "read", Err: syscall.ECONNRESET}: true,
		io.ErrUnexpectedEOF:                               true,
		pgconn.ErrConnClosed:                              true,
		&pgconn.PgError{Code: "23505"}:                    false,
		&pgconn.PgError{Code: "53100"}:                    false,
		&pgconn.PgError{Code: "08P01"}:                    false,
		context.Canceled:                                  false,
		errors.New("connection reset, in words only"):     false,
	} {
		err := Classify(fmt.Errorf("applying: %w", cause))
		if fault.IsTransient(err) != transient || !errors.Is(err, cause) {
			t.Errorf("%v: transient is %v, wraps its cause is %v", cause, fault.IsTransient(err), errors.Is(err, cause))
		}
	}
	if err := Classify(nil); err != nil {
		t.Errorf("nil became %v", err)
	}
}

func TestClassifyAddsDetailAndHintOnce(t *testing.T) {
	err := Classify(Classify(&pgconn.PgError{Severity: "ERROR", Code: "23505", Message: "m", Detail: "d", Hint: "h"}))
	if want := "ERROR: m (SQLSTATE 23505)\n  detail: d\n  hint: h"; err.Error() != want {
		t.Errorf("got %q, want %q", err, want)
	}
	if !HasCode(err, "42P01", "23505") || HasCode(err, "42P01") || HasCode(nil, "23505") {
		t.Error("HasCode is wrong")
	}
}
