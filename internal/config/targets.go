package config

import (
	"fmt"
	"math"
	"strings"

	"github.com/tailrace/tailrace/internal/postgres"
)

func (l *loader) readTargets(v value) error {
	if v.kind != mapping || len(v.entries) == 0 {
		return v.errorf("targets must hold at least one target, each under its name").
			WithFix("write targets: {replica: {postgres: {url: URL}}}")
	}
	for _, e := range v.entries {
		target := v.child(e)
		if !targetName.MatchString(e.key) {
			return target.errorf("this is not a valid target name").
				WithFix("use up to 63 letters, digits, underscores and hyphens")
		}
		if err := l.readTarget(e.key, target); err != nil {
			return err
		}
	}
	return nil
}

func (l *loader) readTarget(name string, v value) error {
	target := Target{Name: name, CreateTables: true}
	var address value // where the target's database is named
	err := keys{
		"postgres": func(v value) (err error) {
			target.Postgres = &Postgres{Apply: Collapsed}
			address, err = target.Postgres.read(v)
			return err
		},
		"snowflake": func(v value) (err error) {
			target.Snowflake = &Snowflake{Freshness: defaultFreshness}
			address, err = target.Snowflake.read(v)
			return err
		},
		"create_tables": boolean(&target.CreateTables),
		"schema": parsed(&target.Schema, "the name of one schema", func(s string) (string, bool) {
			return unquote(s), schemaName.MatchString(s)
		}),
		"tables":    func(v value) error { return target.entries.read(v, &target.Tables, targetTableKeys) },
		"defaults":  keys{}.withPolicies(&target.policy).read,
		"shards":    only("1"),
		"detach_at": only("never"),
	}.withPolicies(&target.policy).read(v)
	if err != nil {
		return err
	}
	if (target.Postgres == nil) == (target.Snowflake == nil) {
		return v.errorf("%s needs exactly one of postgres and snowflake", v.name()).
			WithFix("give each database a target of its own, with its settings under postgres: or snowflake:")
	}
	switch schema, _ := v.get("schema"); {
	case strings.EqualFold(target.Schema, "tailrace"):
		return schema.errorf("the schema tailrace is reserved for bookkeeping").WithFix("choose another name")
	case target.Postgres != nil && (len(target.Schema) > maxIdentifierLength || strings.HasPrefix(target.Schema, "pg_")):
		return schema.errorf("%s is not a name that PostgreSQL allows", schema.name()).
			WithFix("use up to 63 bytes, and do not start with pg_")
	}
	database, err := target.place()
	if err != nil {
		return address.locate(err)
	}
	l.config.Targets = append(l.config.Targets, target)
	return address.locate(l.taken.claim(database, fmt.Sprintf("target %q", name)))
}

// read fills p, and returns the value that names the database.
func (p *Postgres) read(v value) (value, error) {
	var address secret
	var triggers string
	err := keys{
		"apply":    oneOf(&p.Apply, Collapsed, Ordered),
		"triggers": oneOf(&triggers, "skip", "fire"),
	}.withSecret("url", &address).read(v)
	if err == nil && !address.given() {
		err = v.missing("url")
	}
	p.URL, p.FireTriggers = address.trimmed(), triggers == "fire"
	return address.from, err
}

// read fills s, and returns the value that names the database.
func (s *Snowflake) read(v value) (value, error) {
	var address secret
	err := keys{
		"account":   text(&s.Account),
		"user":      text(&s.User),
		"role":      text(&s.Role),
		"warehouse": text(&s.Warehouse),
		"database":  text(&s.Database),
		"host":      text(&s.Host),
		"protocol":  oneOf(&s.Protocol, "https", "http"),
		"port":      integer(&s.Port, 1, math.MaxUint16),
		"auth":      s.Auth.read,
		"freshness": duration(&s.Freshness),
	}.withSecret("url", &address).read(v)
	if err != nil {
		return v, err
	}

	if address.given() {
		for _, e := range v.entries {
			if e.key != "url" && e.key != "url_file" && e.key != "freshness" {
				return v, v.child(e).errorf("%s cannot be combined with url", v.child(e).name()).
					WithFix("put it in the URL, or replace the URL with account, user, database and auth")
			}
		}
		s.DSN = strings.TrimPrefix(address.trimmed(), snowflakeScheme)
		return address.from, nil
	}
	for _, key := range []string{"account", "database", "auth", "user"} {
		namedByToken := key == "user" && s.Auth.Type == OAuth
		if !v.has(key) && !namedByToken {
			return v, v.missing(key)
		}
	}
	if protocol, _ := v.get("protocol"); s.Protocol == "http" && !postgres.IsLocal(s.Host) {
		return v, protocol.errorf("http would send credentials and rows unencrypted to another machine").
			WithFix("remove protocol, or set host to a loopback address")
	}
	return v, nil
}

func (a *Auth) read(v value) error {
	var key, passphrase, token secret
	err := keys{"type": oneOf(&a.Type, KeyPair, OAuth, PAT), "ref": unsupported}.
		withSecret("private_key", &key).withSecret("passphrase", &passphrase).withSecret("token", &token).read(v)
	if err != nil {
		return err
	}
	if a.Type == "" && key.given() {
		a.Type = KeyPair
	}
	needed, neededKey, unused := token, "token or token_file", []secret{key, passphrase}
	switch a.Type {
	case KeyPair:
		needed, neededKey, unused = key, "private_key or private_key_file", []secret{token}
	case OAuth, PAT:
	default:
		return v.missing("type")
	}
	if !needed.given() {
		return v.missing(neededKey)
	}
	for _, s := range unused {
		if s.given() {
			return s.from.errorf("%s has no use with type %s", s.from.name(), a.Type).WithFix("remove it, or change the type")
		}
	}
	a.PrivateKey, a.Passphrase, a.Token, a.TokenFile = key.text, passphrase.text, token.trimmed(), token.file
	return nil
}
