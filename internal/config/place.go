package config

import (
	"cmp"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	snowflakeScheme = "snowflake://"
	snowflakeDomain = ".snowflakecomputing.com"
)

// place identifies a database as far as that is possible without connecting. It holds no
// secret, and nothing that differs between two ways of logging in to the same database.
type place struct {
	server, name string
}

func (p place) identity() string { return p.server + "/" + p.name }

// places records, by identity, what each database is used as.
type places map[string]string

func (p places) claim(database place, label string) error {
	if other, taken := p[database.identity()]; taken {
		return fault.New("%s is the same database as %s (%q)", label, other, database.name).
			WithFix("give each target a database of its own")
	}
	p[database.identity()] = label
	return nil
}

func (t Target) place() (place, error) {
	if t.Postgres != nil {
		return postgresPlace(t.Postgres.URL)
	}
	s := t.Snowflake
	if s.DSN != "" {
		return dsnPlace(s.DSN)
	}
	return snowflakePlace(cmp.Or(s.Host, s.Account), s.Port, s.Database), nil
}

func postgresPlace(connString string) (place, error) {
	location, err := postgres.Locate(connString)
	if err != nil {
		return place{}, err
	}
	host := location.Host
	switch {
	case host == "127.0.0.1" || host == "::1":
		host = "localhost"
	case !strings.HasPrefix(host, "/"):
		host = strings.ToLower(host)
	}
	return place{"postgres://" + net.JoinHostPort(host, strconv.Itoa(int(location.Port))), location.Database}, nil
}

// dsnPlace reads USER[:PASSWORD]@ACCOUNT[:PORT]/DATABASE[/SCHEMA][?PARAMETERS]. The driver
// checks the rest when it connects.
func dsnPlace(dsn string) (place, error) {
	malformed := fault.New("the Snowflake URL is malformed, or names no database").
		WithFix("write it as snowflake://USER@ACCOUNT/DATABASE?warehouse=WAREHOUSE, and percent-encode special characters in its values")

	// The driver looks back from the last slash for the @ that ends the password.
	end := strings.LastIndex(dsn, "/")
	if end < 0 {
		end = len(dsn)
	}
	at := strings.LastIndex(dsn[:end], "@")
	parsed, err := url.Parse("//" + dsn[at+1:])
	if err != nil || parsed.Hostname() == "" || strings.Contains(parsed.RawQuery, "/") || strings.Contains(parsed.Path, "@") {
		return place{}, malformed
	}
	database, _, _ := strings.Cut(strings.TrimPrefix(parsed.Path, "/"), "/")
	database = cmp.Or(parsed.Query().Get("database"), database)
	if database == "" {
		return place{}, malformed
	}
	port, _ := strconv.Atoi(parsed.Port())
	return snowflakePlace(parsed.Hostname(), port, database), nil
}

func snowflakePlace(host string, port int, database string) place {
	host = strings.TrimSuffix(strings.ToLower(host), snowflakeDomain)
	if !strings.HasPrefix(database, `"`) {
		database = strings.ToUpper(database)
	}
	return place{snowflakeScheme + net.JoinHostPort(host, strconv.Itoa(cmp.Or(port, 443))), strings.Trim(database, `"`)}
}
