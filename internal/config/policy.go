package config

import (
	"cmp"
	"slices"
)

// Mode says what a target's table holds.
type Mode string

// The modes.
const (
	// Mirror keeps the source's current rows.
	Mirror Mode = "mirror"
	// Append keeps a row for every change.
	Append Mode = "append"
	// Replace reloads the table whole, and streams none of its changes.
	Replace Mode = "replace"
)

// Deletes says what a delete in the source does to the target's row.
type Deletes string

// The delete policies.
const (
	HardDeletes Deletes = "hard"
	SoftDeletes Deletes = "soft"
	SkipDeletes Deletes = "skip"
)

// Truncate says what a TRUNCATE in the source does to the target's table.
type Truncate string

// The truncate policies.
const (
	ApplyTruncate  Truncate = "apply"
	StopOnTruncate Truncate = "stop"
	IgnoreTruncate Truncate = "ignore"
)

// SchemaChanges says which of the source's schema changes a target takes unasked.
type SchemaChanges string

// The schema change policies.
const (
	FollowChanges  SchemaChanges = "follow"
	AddColumnsOnly SchemaChanges = "add_columns"
	StopOnChanges  SchemaChanges = "stop"
)

// Policy says how one target keeps one table.
type Policy struct {
	Mode          Mode
	Deletes       Deletes
	Truncate      Truncate
	SchemaChanges SchemaChanges
}

// Policy returns a table's policy in a target, with every field set. Each comes from the first
// of these to set it: the target's tables:, the pipeline's tables:, the target, defaults: and
// the built-in default. Within a tables:, the named entry comes first, then the patterns in order.
func (c *Config) Policy(target Target, schema, table string) Policy {
	var policy Policy
	for _, e := range slices.Concat(target.entries.matching(schema, table), c.entries.matching(schema, table)) {
		policy = policy.or(e.policy)
	}
	return policy.or(target.policy).or(c.policy).or(Policy{Mirror, HardDeletes, ApplyTruncate, FollowChanges})
}

// Taken reports whether the pipeline selects a table and some target takes it.
func (c *Config) Taken(schema, table string) bool {
	return c.Tables.Includes(schema, table) &&
		slices.ContainsFunc(c.Targets, func(t Target) bool { return t.Tables.Includes(schema, table) })
}

// Listed reports whether a table is Taken, and the pipeline or a target has its name without a wildcard.
func (c *Config) Listed(schema, table string) bool {
	return c.Taken(schema, table) &&
		(c.Tables.lists(schema, table) || slices.ContainsFunc(c.Targets, func(t Target) bool { return t.Tables.lists(schema, table) }))
}

// Streams reports whether the pipeline selects a table and some target takes it in a mode other than Replace.
func (c *Config) Streams(schema, table string) bool {
	return c.Tables.Includes(schema, table) && slices.ContainsFunc(c.Targets, func(t Target) bool {
		return t.Tables.Includes(schema, table) && c.Policy(t, schema, table).Mode != Replace
	})
}

// or fills the fields that p leaves unset.
func (p Policy) or(fallback Policy) Policy {
	return Policy{
		cmp.Or(p.Mode, fallback.Mode), cmp.Or(p.Deletes, fallback.Deletes),
		cmp.Or(p.Truncate, fallback.Truncate), cmp.Or(p.SchemaChanges, fallback.SchemaChanges),
	}
}

// withPolicies adds the keys of defaults:, which a target or a table may override.
func (k keys) withPolicies(into *Policy) keys {
	k["mode"] = once(&into.Mode, Mirror, Append, Replace)
	k["deletes"] = once(&into.Deletes, HardDeletes, SoftDeletes, SkipDeletes)
	k["truncate"] = once(&into.Truncate, ApplyTruncate, StopOnTruncate, IgnoreTruncate)
	k["schema_changes"] = once(&into.SchemaChanges, FollowChanges, AddColumnsOnly, StopOnChanges)
	return k
}

// once is oneOf for a policy, which a target has two places for.
func once[T ~string](into *T, choices ...T) reader {
	return func(v value) error {
		if *into != "" {
			return v.errorf("%s is set both on the target and under its defaults", v.name()).WithFix("keep one of the two")
		}
		return oneOf(into, choices...)(v)
	}
}
