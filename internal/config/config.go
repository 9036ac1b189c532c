// Package config reads a pipeline's settings from tailrace.yaml or from the command line.
// No error of this package repeats a secret.
package config

import "time"

// Config is a validated pipeline, with defaults filled in and secrets read.
type Config struct {
	// Pipeline is made of a-z, 0-9 and _, so it is safe in slot names, subjects and stream names.
	Pipeline string
	Source   Source
	Tables   Selection
	// Targets are sorted by name.
	Targets []Target
	Bus     Bus
	Control Control

	policy  Policy // defaults:
	entries tableEntries
}

// Slot returns the name of the pipeline's replication slot.
func (c *Config) Slot() string {
	return shorten("tailrace_"+c.Pipeline, maxIdentifierLength)
}

// Source is the database whose changes are captured.
type Source struct {
	URL         string
	Publication string
	// ManagePublication is false when the publication is to be used as it is.
	ManagePublication bool
	// InitialLoad is false when the rows that exist at the start are not copied.
	InitialLoad bool
	// WALWarning and WALCritical are thresholds for the WAL that the slot holds, in bytes.
	WALWarning, WALCritical int64
}

// Target is one copy of the source. Exactly one of Postgres and Snowflake is set.
type Target struct {
	// Name is made of A-Z, a-z, 0-9, _ and -, so it is safe in subjects and consumer names.
	Name      string
	Postgres  *Postgres
	Snowflake *Snowflake
	// Schema holds all of the target's tables. It is as written, less its double quotes, and
	// empty when they keep the source's schemas.
	Schema string
	// Tables narrows the pipeline's selection. The zero value takes all of it.
	Tables Selection
	// CreateTables is false when only `prepare` may create tables.
	CreateTables bool

	policy  Policy
	entries tableEntries
}

// Postgres holds the settings of a PostgreSQL target.
type Postgres struct {
	URL   string
	Apply ApplyMode
	// FireTriggers is false when changes are applied as a replica.
	FireTriggers bool
}

// ApplyMode says how a batch of changes is written to PostgreSQL.
type ApplyMode string

// The apply modes.
const (
	// Collapsed folds a batch to each row's final state and writes it as sets.
	Collapsed ApplyMode = "collapsed"
	// Ordered replays every change in source order.
	Ordered ApplyMode = "ordered"
)

// Snowflake holds the settings of a Snowflake target: a DSN, or the separate fields.
type Snowflake struct {
	// DSN is the driver's DSN, without "snowflake://". When it is set, all other
	// fields but Freshness are empty.
	DSN string

	Account, User, Role, Warehouse, Database string
	// Host, Protocol and Port are zero unless they replace what the driver derives from Account.
	Host, Protocol string
	Port           int
	Auth           Auth
	// Freshness is how long changes may gather before they are written. It may be zero.
	Freshness time.Duration
}

// AuthType is a way to log in to Snowflake.
type AuthType string

// The ways to log in to Snowflake.
const (
	KeyPair AuthType = "key_pair"
	OAuth   AuthType = "oauth"
	PAT     AuthType = "pat"
)

// Auth holds Snowflake credentials.
type Auth struct {
	Type AuthType
	// PrivateKey, Passphrase and Token are contents, also where they came from files.
	PrivateKey, Passphrase, Token string
	// TokenFile is the absolute path that Token was read from, if any, for tokens that rotate.
	TokenFile string
}

// Bus is the NATS JetStream that carries the changes.
type Bus struct {
	// URL is empty for the embedded server.
	URL             string
	CredentialsFile string
	Replicas        int
	MaxBytes        int64
}

// Control is the listener for the API, console and metrics.
type Control struct {
	Listen string
	// ListenIsDefault is true when nobody asked for this address.
	ListenIsDefault bool
	Token           string
}

const (
	defaultFile      = "tailrace.yaml"
	defaultFreshness = 10 * time.Minute
	minBusBytes      = 1 << 20
	maxBusReplicas   = 5 // JetStream's limit
)

func defaults() *Config {
	return &Config{
		Source:  Source{ManagePublication: true, InitialLoad: true, WALWarning: 1 << 30, WALCritical: 10 << 30},
		Bus:     Bus{Replicas: 1, MaxBytes: 8 << 30},
		Control: Control{Listen: "127.0.0.1:7470", ListenIsDefault: true},
	}
}
