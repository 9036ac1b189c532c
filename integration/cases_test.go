package integration_test

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

// replicationCase is a folder of testdata/cases. Beside setup.sql and changes.sql it may hold:
//
//	createdb.txt         options of CREATE DATABASE
//	createdb-target.txt  the same for PostgreSQL targets, where they differ
//	since.txt            the oldest major version of the source that can run it
type replicationCase struct {
	name string
	// options are those of CREATE DATABASE, for PostgreSQL targets.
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
			optional := func(file string) string {
				text, err := os.ReadFile(filepath.Join(testbed.Testdata(t, "cases", folder.Name()), file))
				if !errors.Is(err, fs.ErrNotExist) {
					testbed.Must(t, err)
				}
				return strings.TrimSpace(string(text))
			}
			options := optional("createdb.txt")
			c := replicationCase{folder.Name(), cmp.Or(optional("createdb-target.txt"), options)}
			source := testbed.NewSource(t, options)
			since, err := strconv.Atoi(cmp.Or(optional("since.txt"), "0"))
			if testbed.Must(t, err); majorVersion(source) < since {
				t.Skipf("the case uses what came with PostgreSQL %d", since)
			}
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
