package config

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"
)

// Names outlive the process, in slots and in the targets' bookkeeping. A change to how they
// are derived would orphan running pipelines.
const (
	maxIdentifierLength = 63 // PostgreSQL's limit, in bytes
	maxStemLength       = 24 // of the readable part of a derived target name
)

var (
	pipelineName = regexp.MustCompile(`^[a-z0-9_]{1,63}$`)
	targetName   = regexp.MustCompile(`^[A-Za-z0-9_-]{1,63}$`)
	unsafeRun    = regexp.MustCompile(`[^a-z0-9_]+`)
)

// derivePipeline names a pipeline after its source database.
func derivePipeline(database string) string {
	if pipelineName.MatchString(database) {
		return database
	}
	return withHash(sanitize(database), "_", database, maxIdentifierLength)
}

// deriveTarget names a command-line target after its database.
func deriveTarget(database place) string {
	stem := sanitize(database.name)
	return withHash(stem[:min(len(stem), maxStemLength)], "-", database.identity(), maxIdentifierLength)
}

func sanitize(name string) string {
	if safe := strings.Trim(unsafeRun.ReplaceAllString(strings.ToLower(name), "_"), "_"); safe != "" {
		return safe
	}
	return "db"
}

// shorten fits an ASCII name into limit bytes and keeps different names different.
func shorten(name string, limit int) string {
	if len(name) <= limit {
		return name
	}
	return withHash(name, "_", name, limit)
}

// withHash ends stem with a hash of identity, in at most limit bytes.
func withHash(stem, separator, identity string, limit int) string {
	sum := sha256.Sum256([]byte(identity))
	suffix := separator + hex.EncodeToString(sum[:4])
	return stem[:min(len(stem), limit-len(suffix))] + suffix
}
