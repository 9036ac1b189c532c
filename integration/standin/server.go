// Package standin is a strict stand-in for Snowflake: a loopback server that the real
// driver logs in to, running SQL on DuckDB.
//
// It parses a documented subset of Snowflake's SQL and refuses the rest. Where Snowflake
// and DuckDB differ in a way that could hide a client's fault, it follows Snowflake; where
// Snowflake's behaviour is not documented, it refuses or takes the least forgiving reading.
//
// Known differences: times have microsecond precision, TIMESTAMP_TZ reads back in UTC,
// stages always overwrite (as on Google Cloud), and there is one user.
package standin

import (
	"crypto/rsa"
	"crypto/x509"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/snowflakedb/gosnowflake/v2"
)

// The objects that every stand-in starts with.
const (
	Account   = "STANDIN"
	User      = "TAILRACE"
	Database  = "ANALYTICS"
	Warehouse = "TAILRACE_WH"
	Role      = "TAILRACE_ROLE"
	// ReadOnlyRole may query everything and change nothing.
	ReadOnlyRole = "READER"
)

// Statement is an entry of the statement log.
type Statement struct {
	Session int64
	SQL     string
	// Warehouse says whether Snowflake would have resumed a warehouse to run it.
	Warehouse bool
	Err       error
}

// Server is a running stand-in. Its methods are safe for concurrent use.
type Server struct {
	dir  string
	addr string
	key  *rsa.PrivateKey

	lifecycle sync.Mutex
	shutdown  func() error // nil while stopped

	mu        sync.Mutex
	log       []Statement
	intercept func(sql string) error
	working   int
	since     time.Time
	busy      time.Duration
}

// Start serves the account stored in dir, creating it if need be. The data, the key pair
// and, while it is free, the port are those of the previous Start in dir.
func Start(dir string) (*Server, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	s := &Server{dir: dir}
	if s.key, err = loadKey(s.KeyFile()); err != nil {
		return nil, err
	}
	portFile := filepath.Join(dir, "port")
	port, _ := os.ReadFile(portFile) // without one, the system picks a port
	listener, err := net.Listen("tcp", "127.0.0.1:"+strings.TrimSpace(string(port)))
	if err != nil {
		if listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return nil, err
		}
	}
	s.addr = listener.Addr().String()
	if err := s.serve(listener); err != nil {
		return nil, err
	}
	if err := os.WriteFile(portFile, []byte(strings.TrimPrefix(s.addr, "127.0.0.1:")), 0o600); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Server) serve(listener net.Listener) error {
	a, err := openAccount(s)
	if err != nil {
		return errors.Join(fmt.Errorf("open the stand-in's data in %s: %w", s.dir, err), listener.Close())
	}
	web := &http.Server{Handler: a.routes(), ReadHeaderTimeout: time.Minute}
	var serving sync.WaitGroup
	serving.Go(func() { _ = web.Serve(listener) }) // ends when web is closed
	s.shutdown = func() error {
		err := web.Close()
		serving.Wait()
		return errors.Join(err, a.close())
	}
	return nil
}

// Stop takes the server down. Sessions end and their transactions roll back.
func (s *Server) Stop() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	if s.shutdown == nil {
		return nil
	}
	defer func() { s.shutdown = nil }()
	return s.shutdown()
}

// Restart brings the server back on the same port with its data, stopping it first if it runs.
func (s *Server) Restart() error {
	if err := s.Stop(); err != nil {
		return err
	}
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	listener, err := net.Listen("tcp", s.addr)
	if err != nil {
		return err
	}
	return s.serve(listener)
}

// Close stops the server and leaves its data in place.
func (s *Server) Close() error { return s.Stop() }

// Addr is the server's host and port.
func (s *Server) Addr() string { return s.addr }

// KeyFile is the path of the user's private key, as unencrypted PKCS#8 in PEM.
func (s *Server) KeyFile() string { return filepath.Join(s.dir, "key.p8") }

// URL is a ready target: "snowflake://" and the driver's DSN, private key included.
func (s *Server) URL() string {
	der, _ := x509.MarshalPKCS8PrivateKey(s.key) // cannot fail for an RSA key
	options := url.Values{
		"account":       {Account},
		"authenticator": {"SNOWFLAKE_JWT"},
		"privateKey":    {base64.URLEncoding.EncodeToString(der)},
		"protocol":      {"http"},
		"role":          {Role},
		"warehouse":     {Warehouse},
	}
	return fmt.Sprintf("snowflake://%s@%s/%s?%s", User, s.addr, Database, options.Encode())
}

// quietDriver keeps the driver from probing cloud metadata addresses, loading its native
// library and logging.
var quietDriver = sync.OnceValue(func() error {
	return errors.Join(
		os.Setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true"),
		os.Setenv("SF_DISABLE_MINICORE", "true"),
		gosnowflake.GetLogger().SetLogLevel("off"),
	)
})

// Open connects through the real driver, in schema PUBLIC and time zone UTC. Each of
// options is a DSN parameter, such as "role=READER", and overrides the default.
// Sessions do not outlive Stop, so open again after Restart.
func (s *Server) Open(options ...string) (*sql.DB, error) {
	if err := quietDriver(); err != nil {
		return nil, err
	}
	dsn := []string{strings.TrimPrefix(s.URL(), "snowflake://"), "TIMEZONE=UTC&CLIENT_TELEMETRY_ENABLED=false&maxRetryCount=1&cleanupTimeout=1"}
	return sql.Open("snowflake", strings.Join(append(dsn, options...), "&"))
}

// Statements returns the log of finished statements, oldest first.
func (s *Server) Statements() []Statement {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.log)
}

// Intercept has hook called before each statement. The hook may block; if it returns an
// error, the statement fails with Snowflake's internal error. A nil hook removes it.
func (s *Server) Intercept(hook func(sql string) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = hook
}

// Busy is the wall-clock time during which the server has been working on any request.
func (s *Server) Busy() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.working > 0 {
		return s.busy + time.Since(s.since)
	}
	return s.busy
}

// work counts the server as busy until the returned function is called.
func (s *Server) work() (done func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.working++; s.working == 1 {
		s.since = time.Now()
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.working--; s.working == 0 {
			s.busy += time.Since(s.since)
		}
	}
}

func (s *Server) record(statement Statement) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.log = append(s.log, statement)
}

func (s *Server) intercepted(sql string) error {
	s.mu.Lock()
	hook := s.intercept
	s.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook(sql)
}
