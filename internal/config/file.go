package config

import (
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/postgres"
)

// loader holds the schema of tailrace.yaml, one method for each section.
type loader struct {
	config *Config
	source place
	taken  places
}

func fromFile(path string, content []byte) (*Config, error) {
	tree, err := parseYAML(path, content)
	if err != nil {
		return nil, err
	}
	root := value{node: tree, position: position{path, 1}}
	l := &loader{config: defaults(), taken: places{}}
	err = keys{
		"pipeline": parsed(&l.config.Pipeline, "up to 63 lower-case letters, digits and underscores",
			func(s string) (string, bool) { return s, pipelineName.MatchString(s) }),
		"source":   l.readSource,
		"tables":   func(v value) error { return l.config.entries.read(v, &l.config.Tables, pipelineTableKeys) },
		"exclude":  each(patternReader(l.config.Tables.addExclusion)),
		"targets":  l.readTargets,
		"bus":      l.readBus,
		"control":  l.readControl,
		"on_gap":   only("stop"),
		"defaults": keys{}.withPolicies(&l.config.policy).read,
		"schedule": unsupported,
		"auth":     onlyEmpty,
		"queries":  onlyEmpty,
	}.read(root)
	if err != nil {
		return nil, err
	}
	for _, key := range []string{"source", "targets"} {
		if !root.has(key) {
			return nil, root.missing(key)
		}
	}
	l.config.complete(l.source)
	return l.config, nil
}

func (l *loader) readSource(v value) error {
	source := &l.config.Source
	var address secret
	err := keys{
		"publication": parsed(&source.Publication, "a name of up to 63 bytes", func(s string) (string, bool) {
			return s, len(s) <= maxIdentifierLength && !strings.ContainsAny(s, "\n\x00")
		}),
		"manage_publication": boolean(&source.ManagePublication),
		"wal_warning":        size(&source.WALWarning, 1),
		"wal_critical":       size(&source.WALCritical, 1),
		"initial_load":       boolean(&source.InitialLoad),
	}.withSecret("url", &address).read(v)
	if err != nil {
		return err
	}
	if !address.given() {
		return v.missing("url")
	}

	// A threshold that is left at its default gives way to the one that is set.
	switch warning, hasWarning := v.get("wal_warning"); {
	case source.WALWarning <= source.WALCritical:
	case !hasWarning:
		source.WALWarning = source.WALCritical
	case !v.has("wal_critical"):
		source.WALCritical = source.WALWarning
	default:
		return warning.errorf("wal_warning is above wal_critical").WithFix("make wal_warning the smaller of the two")
	}

	source.URL = address.trimmed()
	if l.source, err = postgresPlace(source.URL); err != nil {
		return address.from.locate(err)
	}
	return address.from.locate(l.taken.claim(l.source, "the source"))
}

func (l *loader) readBus(v value) error {
	bus := &l.config.Bus
	var address secret
	err := keys{
		"credentials_file": func(v value) (err error) {
			bus.CredentialsFile, _, err = v.readFile()
			return err
		},
		"replicas":  integer(&bus.Replicas, 1, maxBusReplicas),
		"max_bytes": size(&bus.MaxBytes, minBusBytes),
	}.withSecret("url", &address).read(v)
	if err != nil {
		return err
	}
	bus.URL = address.trimmed()
	switch {
	case address.given() && slices.ContainsFunc(strings.Split(bus.URL, ","), malformedBusURL):
		return address.from.errorf("%s is not a NATS URL", address.from.name()).
			WithFix("write nats://HOST:4222 or tls://HOST:4222, with commas between servers, and percent-encode special characters in a password")
	case !address.given() && (bus.CredentialsFile != "" || bus.Replicas > 1):
		return v.errorf("the embedded bus has one replica and takes no credentials").
			WithFix("set bus.url, or remove replicas and credentials_file")
	}
	return nil
}

// malformedBusURL also catches a password that ends the host early, which the client would print.
func malformedBusURL(server string) bool {
	if server = strings.TrimSpace(server); !strings.Contains(server, "://") {
		server = "nats://" + server
	}
	parsed, err := url.Parse(server)
	return err != nil || parsed.Hostname() == "" || strings.Contains(parsed.Path+parsed.RawQuery+parsed.Fragment, "@") ||
		!slices.Contains([]string{"nats", "tls", "ws", "wss"}, parsed.Scheme)
}

func (l *loader) readControl(v value) error {
	control := &l.config.Control
	var token secret
	err := keys{
		"listen": parsed(&control.Listen, "a host and a port, such as 127.0.0.1:7470", func(s string) (string, bool) {
			host, port, splitErr := net.SplitHostPort(s)
			_, portErr := strconv.ParseUint(port, 10, 16)
			return s, splitErr == nil && portErr == nil && !strings.ContainsAny(host, "/@ ")
		}),
	}.withSecret("token", &token).read(v)
	if err != nil {
		return err
	}
	listen, chosen := v.get("listen")
	control.Token, control.ListenIsDefault = token.trimmed(), !chosen
	if host, _, _ := net.SplitHostPort(control.Listen); !postgres.IsLocal(host) && !token.given() {
		return listen.errorf("control.listen is open to other machines, and control.token is not set").
			WithFix("set control.token, or listen on 127.0.0.1")
	}
	return nil
}
