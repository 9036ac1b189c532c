package postgres

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
)

// connectError reduces the driver's list of failed attempts to one cause and its fix.
func (e Endpoint) connectError(ctx context.Context, config *pgconn.Config, err error) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return fmt.Errorf("connecting to %s: %w", e.Role, ctx.Err())
	}
	attempt := furthestAttempt(err)
	cause, fix := diagnose(config, attempt)
	return fault.New("cannot connect to %s (%s, user %q, database %q): %w",
		e.Role, describeHosts(config), config.User, databaseName(config), rewordedError{cause, attempt}).
		WithFix("%s", fix)
}

// rewordedError replaces an error's text and keeps it for HasCode and errors.Is.
type rewordedError struct {
	text string
	err  error
}

func (e rewordedError) Error() string { return e.text }

func (e rewordedError) Unwrap() error { return e.err }

func describeHosts(config *pgconn.Config) string {
	hosts := []string{fmt.Sprintf("host %s, port %d", config.Host, config.Port)}
	for _, fallback := range config.Fallbacks {
		hosts = append(hosts, fmt.Sprintf("host %s, port %d", fallback.Host, fallback.Port))
	}
	return strings.Join(slices.Compact(hosts), " or ")
}

// furthestAttempt picks the failure that says most. The driver tries each address, with and
// without TLS, and a refusal at ::1 must not hide a wrong password at 127.0.0.1.
func furthestAttempt(err error) error {
	joined, ok := errors.AsType[interface {
		error
		Unwrap() []error
	}](err)
	if !ok {
		return err
	}
	return slices.MaxFunc(joined.Unwrap(), func(a, b error) int { return progress(a) - progress(b) })
}

// progress ranks how far a failed attempt got.
func progress(err error) int {
	network, _ := errors.AsType[*net.OpError](err)
	server, _ := errors.AsType[*pgconn.PgError](err)
	switch {
	case isA[*net.DNSError](err):
		return 0
	case network != nil && network.Op == "dial":
		return 1
	case refusedTLS(err):
		return 2
	case server == nil:
		return 3
	case refusedByHBA(server):
		return 4
	default:
		return 5
	}
}

// refusedTLS goes by the text, as the driver has no type for this error.
func refusedTLS(err error) bool {
	return strings.HasSuffix(err.Error(), "server refused TLS connection")
}

// refusedByHBA relies on the file's name, which every translation of the message keeps.
func refusedByHBA(server *pgconn.PgError) bool {
	return server.Code == "28000" && strings.Contains(server.Message, "pg_hba.conf")
}

const checkAddress = "check the host and port, that PostgreSQL is running and listens there (listen_addresses), " +
	"and that no firewall is in the way"

func diagnose(config *pgconn.Config, err error) (cause, fix string) {
	if server, ok := errors.AsType[*pgconn.PgError](err); ok {
		return diagnoseRefusal(config, server)
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		if lookup.IsNotFound {
			return "the host name is unknown", "check its spelling, and that this machine is on a network that knows it"
		}
		return "the host name could not be looked up: " + lookup.Err, "check this machine's DNS settings"
	}
	if certificate, ok := errors.AsType[x509.HostnameError](err); ok {
		return "the server's TLS certificate is for another host: " + certificate.Error(),
			"connect by the name in the certificate, or set sslmode=verify-ca to check only its issuer"
	}
	network, _ := errors.AsType[*net.OpError](err)
	switch {
	case isA[x509.UnknownAuthorityError](err):
		return "the server's TLS certificate is signed by an unknown authority",
			"add sslrootcert=FILE to the URL, with the CA certificate from the server's provider"
	case isA[*tls.CertificateVerificationError](err), isA[x509.CertificateInvalidError](err):
		return "the server's TLS certificate is not valid: " + innermost(err).Error(),
			"renew the server's certificate, and check this machine's clock"
	case refusedTLS(err):
		return "the server does not offer TLS",
			"set ssl = on in the server, or add sslmode=disable to the URL if the network is trusted"
	case isA[tls.RecordHeaderError](err), network != nil && network.Op == "remote error":
		return "the TLS handshake failed: " + innermost(err).Error(),
			"check that the port is PostgreSQL's, and the client certificate (sslcert, sslkey) if the server wants one"
	case errors.Is(err, syscall.ECONNREFUSED):
		return "the connection was refused", checkAddress
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return "the host is unreachable", "check the host, and this machine's route or VPN to it"
	case errors.Is(err, fs.ErrNotExist):
		return "there is no socket in that directory",
			"start PostgreSQL, or set the host to its unix_socket_directories or to localhost"
	case pgconn.Timeout(err), errors.Is(err, context.DeadlineExceeded):
		return "the server did not answer in time", checkAddress + "; connect_timeout=SECONDS in the URL waits longer"
	case connectionLost(err):
		return "the server closed the connection", "check that the port is PostgreSQL's, and read the server's log"
	default:
		return innermost(err).Error(), "check that the port is PostgreSQL's, and the URL's parameters"
	}
}

// diagnoseRefusal tells errors with one SQLSTATE apart by the server function that raised
// them, since messages are translated.
func diagnoseRefusal(config *pgconn.Config, server *pgconn.PgError) (cause, fix string) {
	const givePassword = "put it in the URL (special characters percent-encoded), in PGPASSWORD or in ~/.pgpass"
	user, database := QuoteIdentifier(config.User), QuoteIdentifier(databaseName(config))
	switch {
	case server.Code == "28P01" && config.Password == "":
		return "the server wants a password and none was given", givePassword
	case server.Code == "28P01":
		return "password authentication failed", "check that the role exists and that the password is right; " + givePassword
	case refusedByHBA(server):
		return server.Message, fmt.Sprintf(
			"add a line such as `host %s %s ADDRESS/32 scram-sha-256` for this machine to pg_hba.conf, above any that rejects it, "+
				"and run SELECT pg_reload_conf(); if the server takes only TLS, do not set sslmode=disable", database, user)
	case server.Code == "28000" && server.Routine == "InitializeSessionUserId":
		return server.Message, fmt.Sprintf("correct the user in the URL, or run CREATE ROLE %[1]s LOGIN (ALTER ROLE %[1]s LOGIN if it exists)", user)
	case server.Code == "28000":
		return server.Message, "check the user, and the method that pg_hba.conf sets for it; the server's log has the reason"
	case server.Code == "3D000":
		return "the database does not exist", "correct its name in the URL, or run CREATE DATABASE " + database
	case server.Code == "42501" && server.Routine == "CheckMyDatabase":
		return "the role may not connect to this database", fmt.Sprintf("run GRANT CONNECT ON DATABASE %s TO %s", database, user)
	case server.Code == "42501" && server.Routine == "InitPostgres" && config.RuntimeParams["replication"] != "":
		return "the role lacks the REPLICATION right",
			fmt.Sprintf("run ALTER ROLE %[1]s REPLICATION (on RDS and Aurora: GRANT rds_replication TO %[1]s)", user)
	case server.Code == "53300" && strings.Contains(server.Message, "max_wal_senders"):
		return server.Message, "raise max_wal_senders and restart the server, or stop a replication client (see pg_stat_replication)"
	case server.Code == "53300":
		return server.Message, "close idle connections, or raise max_connections or the CONNECTION LIMIT of the role or database"
	case server.Code == "57P03":
		return server.Message, "wait until the server accepts connections"
	case server.Code == "42704", server.Code == "22023":
		return server.Message, "correct or remove that parameter in the URL"
	default:
		return fmt.Sprintf("%s (SQLSTATE %s)", server.Message, server.Code), "read the server's log for the reason"
	}
}

func innermost(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}
