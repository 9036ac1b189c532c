package postgres

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
)

// These failures are constructed, because provoking them would send traffic to other machines.
func TestConnectErrorHasOneCause(t *testing.T) {
	dial := func(err error) error { return &net.OpError{Op: "dial", Err: err} }
	verify := func(err error) error { return &tls.CertificateVerificationError{Err: err} }
	refused, noTLS := dial(syscall.ECONNREFUSED), errors.New("tls error: server refused TLS connection")
	hba := &pgconn.PgError{Code: "28000", Message: "no pg_hba.conf entry"}
	config := &pgconn.Config{
		Host: "db.invalid", Port: 5432, User: "app", Password: "hunter2", Database: "shop",
		Fallbacks: []*pgconn.FallbackConfig{{Host: "db.invalid", Port: 5432}},
	}
	for want, failures := range map[string][]error{
		"the host name is unknown":                   {&net.DNSError{IsNotFound: true}},
		"the host name could not be looked up":       {&net.DNSError{Err: "server misbehaving"}},
		"the host is unreachable":                    {&net.DNSError{IsNotFound: true}, dial(syscall.EHOSTUNREACH)},
		"the server did not answer in time":          {dial(context.DeadlineExceeded)},
		"the server does not offer TLS":              {refused, noTLS},
		"password authentication failed":             {refused, noTLS, &pgconn.PgError{Code: "28P01"}},
		"too many clients":                           {hba, &pgconn.PgError{Code: "53300", Message: "too many clients"}},
		"the server's TLS certificate is for anothe": {verify(x509.HostnameError{Certificate: &x509.Certificate{}, Host: "db.invalid"})},
		"the server's TLS certificate is not valid":  {verify(x509.CertificateInvalidError{Reason: x509.Expired})},
		"the server's TLS certificate is signed by":  {verify(x509.UnknownAuthorityError{}), refused},
	} {
		err := Endpoint{Role: "source"}.connectError(t.Context(), config, fmt.Errorf("failed: %w", errors.Join(failures...)))
		cause, fix, _ := strings.Cut(err.Error(), "\n  fix: ")
		prefix := `cannot connect to source (host db.invalid, port 5432, user "app", database "shop"): `
		if !strings.HasPrefix(cause, prefix+want) || fix == "" || strings.Contains(cause+fix, "\n") {
			t.Errorf("got %q, want %q and a fix", err, want)
		}
		if fault.IsTransient(Classify(err)) {
			t.Errorf("%q is transient", err)
		}
	}
}
