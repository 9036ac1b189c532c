package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/fault"
)

// Flags are the command-line options that say where the settings come from.
type Flags struct {
	File    string
	Source  string
	Targets []string
}

// Load reads the settings from the named file, from the URLs, or from ./tailrace.yaml when
// given neither. It connects to nothing.
func Load(flags Flags) (*Config, error) {
	if flags.Source != "" || len(flags.Targets) > 0 {
		return fromURLs(flags)
	}
	path := cmp.Or(flags.File, defaultFile)
	content, err := os.ReadFile(path) //nolint:gosec // The user names the file.
	switch {
	case errors.Is(err, fs.ErrNotExist) && flags.File == "":
		return nil, fault.New("there is no %s here, and no --source", defaultFile).
			WithFix("pass --source URL and --target URL, or --config FILE")
	case err != nil && strings.Contains(path, "://"):
		return nil, fault.New("--config takes a file, not a URL").WithFix("pass URLs with --source and --target")
	case err != nil:
		return nil, fault.New("cannot read the configuration: %w", err).WithFix("check the file's path and permissions")
	}
	return fromFile(path, content)
}

func fromURLs(flags Flags) (*Config, error) {
	switch {
	case flags.File != "":
		return nil, fault.New("--config cannot be combined with --source or --target").
			WithFix("put the source and all targets in the file, or pass them all as URLs")
	case flags.Source == "":
		return nil, fault.New("--target needs a --source").WithFix("add --source postgres://USER:PASSWORD@HOST/DATABASE")
	case len(flags.Targets) == 0:
		return nil, fault.New("--source needs a --target").WithFix("add --target postgres://USER:PASSWORD@HOST/DATABASE")
	}

	config := defaults()
	config.Source.URL = flags.Source
	source, err := postgresPlace(flags.Source)
	if err != nil {
		return nil, fmt.Errorf("--source: %w", err)
	}
	taken := places{source.identity(): "the source"}
	for i, address := range flags.Targets {
		label := "--target"
		if len(flags.Targets) > 1 {
			label = fmt.Sprintf("--target number %d", i+1)
		}
		target := Target{Postgres: &Postgres{URL: address, Apply: Collapsed}}
		if dsn, ok := strings.CutPrefix(strings.TrimSpace(address), snowflakeScheme); ok {
			target = Target{Snowflake: &Snowflake{DSN: dsn, Freshness: defaultFreshness}}
		}
		database, err := target.place()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", label, err)
		}
		if err := taken.claim(database, label); err != nil {
			return nil, err
		}
		target.Name, target.CreateTables = deriveTarget(database), true
		config.Targets = append(config.Targets, target)
	}
	config.complete(source)
	return config, nil
}

// complete fills in the defaults that depend on other settings.
func (c *Config) complete(source place) {
	c.Pipeline = cmp.Or(c.Pipeline, derivePipeline(source.name))
	c.Source.Publication = cmp.Or(c.Source.Publication, c.Slot())
	slices.SortFunc(c.Targets, func(a, b Target) int { return strings.Compare(a.Name, b.Name) })
}
