package postgres

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgservicefile"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/fault"
)

const defaultConnectTimeout = 10 * time.Second

// keepAlive notices a dead peer after 30 seconds of silence.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 3}

// Location says which database a connection string leads to. It holds no secret.
type Location struct {
	// Host is the first host's name, address or socket directory.
	Host     string
	Port     uint16
	Database string
}

// Locate reads a connection string without connecting. Its errors never quote the string.
func Locate(connString string) (Location, error) {
	config, err := parse(connString)
	if err != nil {
		return Location{}, err
	}
	return Location{Host: config.Host, Port: config.Port, Database: databaseName(&config.Config)}, nil
}

// IsLocal reports whether host is a loopback name or address, or a socket directory.
func IsLocal(host string) bool {
	if network, _ := pgconn.NetworkAddress(host, 0); network == "unix" {
		return true
	}
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

func databaseName(config *pgconn.Config) string { return cmp.Or(config.Database, config.User) }

// falseSeparator looks like a space, but makes the next parameter a part of the one before.
var falseSeparator = regexp.MustCompile(`\x{A0}\w+=`)

// parse reads a connection string and applies Tailrace's defaults for TLS and timeouts.
func parse(connString string) (*pgx.ConnConfig, error) {
	connString = strings.TrimSpace(connString)
	if connString == "" {
		return nil, fault.New("the connection URL is empty").WithFix("write it as %s", urlForm)
	}
	if falseSeparator.MatchString(connString) {
		return nil, fault.New("the connection URL has a no-break space between two parameters").WithFix("retype its spaces")
	}
	config, err := pgx.ParseConfig(connString)
	if err != nil {
		return nil, parseError(connString, err)
	}
	if misread(connString, config) {
		return nil, malformed(connString)
	}

	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, defaultConnectTimeout)
	hostAddress := config.RuntimeParams["hostaddr"]
	if err := applyClientParameters(&config.Config); err != nil {
		return nil, err
	}
	if !choosesSSLMode(connString) {
		verifyRemoteHosts(&config.Config, hostAddress)
	}
	return config, nil
}

const urlForm = "postgres://USER:PASSWORD@HOST:5432/DATABASE"

// parseError keeps the driver's reason only where that cannot hold a piece of the password.
func parseError(connString string, err error) error {
	failure, ok := errors.AsType[*pgconn.ParseConfigError](err)
	if !ok {
		return malformed(connString)
	}
	anonymous := *failure
	anonymous.ConnString = ""
	reason := strings.TrimPrefix(anonymous.Error(), "cannot parse ``: ")
	for _, syntax := range []string{"failed to parse", "invalid port", "could not match"} {
		if strings.HasPrefix(reason, syntax) {
			return malformed(connString)
		}
	}
	return fault.New("the connection URL cannot be used: %s", reason).
		WithFix("correct that parameter, in the URL or in the PG* environment variables")
}

func malformed(connString string) error {
	problem := fault.New("the connection URL is malformed")
	if isURL(connString) {
		return problem.WithFix("write it as %s, and percent-encode special characters in the password "+
			"(@ as %%40, / as %%2F, %% as %%25, a space as %%20)", urlForm)
	}
	return problem.WithFix("write it as %s, or as host=HOST user=USER password='PASSWORD' dbname=DATABASE", urlForm)
}

var parameterName = regexp.MustCompile(`^[A-Za-z_][\w.]*$`)

// misread reports whether a string parsed, but with what looks like a piece of the password
// taken for a host, database or parameter, from where it would reach DNS and error messages.
func misread(connString string, config *pgx.ConnConfig) bool {
	for name, value := range config.RuntimeParams {
		freeText := name == "application_name" || name == "options"
		if !parameterName.MatchString(name) || !freeText && strings.Contains(value, "@") {
			return true
		}
	}
	location, _ := splitURL(connString)
	return isURL(connString) && strings.Contains(location, "@")
}

func isURL(connString string) bool {
	return strings.HasPrefix(connString, "postgres://") || strings.HasPrefix(connString, "postgresql://")
}

// splitURL returns what follows the user and password, divided as libpq does.
func splitURL(connString string) (location, query string) {
	_, rest, _ := strings.Cut(connString, "://")
	if i := strings.IndexAny(rest, "@/"); i >= 0 && rest[i] == '@' {
		rest = rest[i+1:]
	}
	location, query, _ = strings.Cut(rest, "?")
	return location, query
}

// applyClientParameters handles the libpq parameters that the driver would pass on to the
// server, which refuses them.
func applyClientParameters(config *pgconn.Config) error {
	take := func(name string) string {
		defer delete(config.RuntimeParams, name)
		return config.RuntimeParams[name]
	}
	dialer := net.Dialer{KeepAliveConfig: keepAlive}
	for name, set := range map[string]func(int){
		"keepalives_idle":     func(n int) { dialer.KeepAliveConfig.Idle = time.Duration(n) * time.Second },
		"keepalives_interval": func(n int) { dialer.KeepAliveConfig.Interval = time.Duration(n) * time.Second },
		"keepalives_count":    func(n int) { dialer.KeepAliveConfig.Count = n },
	} {
		if n, err := strconv.Atoi(take(name)); err == nil && n > 0 {
			set(n)
		}
	}
	config.DialFunc = dialer.DialContext

	if address := take("hostaddr"); address != "" {
		network, _ := pgconn.NetworkAddress(config.Host, config.Port)
		if _, err := netip.ParseAddr(address); err != nil || network == "unix" {
			return fault.New("hostaddr must be one IP address, and needs a host name beside it").
				WithFix("give the address as the host, and remove hostaddr")
		}
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{address}, nil }
	}
	if take("gssencmode") == "require" {
		return fault.New("GSSAPI encryption is not supported").WithFix("replace gssencmode with sslmode=verify-full")
	}
	for _, hint := range []string{
		"keepalives", "tcp_user_timeout", "sslcompression", "gsslib", "fallback_application_name", "load_balance_hosts",
	} {
		take(hint)
	}
	return nil
}

var keywordValue = regexp.MustCompile(`(?s)(\S+?)\s*=\s*(?:'((?:\\.|[^'\\])*)'|((?:\\.|\S)*))`)

// choosesSSLMode reports whether the string, the environment or the service file sets
// sslmode. The driver's result does not tell an explicit "prefer" from its default.
func choosesSSLMode(connString string) bool {
	given := map[string]string{}
	if isURL(connString) {
		_, query := splitURL(connString)
		for pair := range strings.SplitSeq(query, "&") {
			name, value, _ := strings.Cut(pair, "=")
			given[name], _ = url.PathUnescape(value)
		}
	} else {
		for _, match := range keywordValue.FindAllStringSubmatch(connString, -1) {
			given[match[1]] = match[2] + match[3]
		}
	}
	if given["sslmode"] != "" || os.Getenv("PGSSLMODE") != "" {
		return true
	}

	name := cmp.Or(given["service"], os.Getenv("PGSERVICE"))
	if name == "" {
		return false
	}
	home, _ := os.UserHomeDir()
	file, err := pgservicefile.ReadServicefile(
		cmp.Or(given["servicefile"], os.Getenv("PGSERVICEFILE"), filepath.Join(home, ".pg_service.conf")))
	if err != nil {
		return false
	}
	service, err := file.GetService(name)
	return err == nil && service.Settings["sslmode"] != ""
}

// verifyRemoteHosts gives each host that is not local the attempts of sslmode=verify-full.
func verifyRemoteHosts(config *pgconn.Config, hostAddress string) {
	first := &pgconn.FallbackConfig{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}
	var kept []*pgconn.FallbackConfig
	for _, attempt := range append([]*pgconn.FallbackConfig{first}, config.Fallbacks...) {
		if !IsLocal(attempt.Host) || hostAddress != "" && !IsLocal(hostAddress) {
			if attempt.TLSConfig == nil {
				continue
			}
			attempt.TLSConfig.InsecureSkipVerify = false
			attempt.TLSConfig.ServerName = attempt.Host
		}
		kept = append(kept, attempt)
	}
	if len(kept) > 0 {
		config.Host, config.Port, config.TLSConfig = kept[0].Host, kept[0].Port, kept[0].TLSConfig
		config.Fallbacks = kept[1:]
	}
}
