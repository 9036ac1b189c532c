package integration_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// replicationCase is a folder of testdata/cases.
type replicationCase struct {
	name string
	// options are those of CREATE DATABASE, for both sides.
	options string
}

// forEachCase runs a parallel subtest for each case, on a source that its setup.sql has been run in.
func forEachCase(t *testing.T, test func(t *testing.T, c replicationCase, source *testbed.DB)) {
	t.Helper()
	folders, err := os.ReadDir(testbed.Testdata(t, "cases"))
	testbed.Must(t, err)
	for _, folder := range folders {
		t.Run(folder.Name(), func(t *testing.T) {
			t.Parallel()
			options, err := os.ReadFile(filepath.Join(testbed.Testdata(t, "cases", folder.Name()), "createdb.txt"))
			if !errors.Is(err, fs.ErrNotExist) {
				testbed.Must(t, err)
			}
			c := replicationCase{folder.Name(), string(options)}
			source := testbed.NewSource(t, c.options)
			source.MustRunFile("cases", c.name, "setup.sql")
			test(t, c, source)
		})
	}
}

// replicateCase feeds one set of targets continuously and another by run --once, before and after the case's changes.
func replicateCase(t *testing.T, c replicationCase, source *testbed.DB, newTargets func() map[string]target) {
	t.Helper()
	streaming, batched := newPipeline(t, source, newTargets()), newPipeline(t, source, newTargets())
	batched.extra["pipeline"] = source.Name + "_once"
	process := streaming.start("run")
	catchUp := func() {
		t.Helper()
		batched.once()
		batched.requireEqual()
		streaming.wait()
		streaming.requireEqual()
	}
	catchUp()
	source.MustRunFile("cases", c.name, "changes.sql")
	catchUp()
	process.MustStop()
}

func TestCases(t *testing.T) {
	t.Parallel()
	forEachCase(t, func(t *testing.T, c replicationCase, source *testbed.DB) {
		replicateCase(t, c, source, func() map[string]target {
			targets := make(map[string]target)
			for _, mode := range []string{"collapsed", "ordered"} {
				for _, suffix := range []string{"", "-dumped"} {
					if suffix != "" && strings.HasPrefix(c.name, "ddl-") {
						continue
					}
					replica := newReplica(t, c.options)
					if replica.options["apply"] = mode; suffix != "" {
						testbed.Must(t, source.CopySchemaTo(testbed.Context(t), replica.Database))
					}
					targets[mode+suffix] = replica
				}
			}
			return targets
		})
	})
}
