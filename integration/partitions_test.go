package integration_test

import (
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

func TestPartitionsAndChildrenKeepTheirRules(t *testing.T) {
	t.Parallel()
	const child = "ALTER TABLE t RENAME v TO w\nCREATE TABLE child (id int PRIMARY KEY, n int); ALTER TABLE child ADD w text; ALTER TABLE child INHERIT t; INSERT INTO child VALUES (5, 6, 'secret')"
	deny := settings{"exclude_columns": []string{"v"}}
	scenarios := []scenario{{name: "inherits", options: deny, setup: threeRows, steps: []step{
		do(child, shows("child", "SELECT id, n FROM %s.child")),
		do("ALTER TABLE child NO INHERIT t\nINSERT INTO child VALUES (7, 8, 'secret')", shows("child", "SELECT id, n FROM %s.child")),
	}}}
	if majorVersion(testbed.NewSource(t)) >= 15 {
		filtered := shows("low", "SELECT id FROM %s.low WHERE id > 1")
		scenarios = append(scenarios,
			scenario{name: "detached", options: settings{"exclude_columns": []string{"v"}, "where": "id > 1"}, setup: partitionedRows, steps: []step{
				do("ALTER TABLE t DETACH PARTITION low\nALTER TABLE low RENAME v TO w", filtered, logged("remove partition", "add table")),
				do("DROP TABLE t\nINSERT INTO low VALUES (0, 'secret'), (3, 'secret')", filtered),
			}},
			scenario{name: "reattached", setup: partitionedRows, steps: []step{
				do("ALTER TABLE t DETACH PARTITION low; UPDATE low SET v = 'x'; ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10)",
					mirrors("t"), logged("reattach partition")),
			}},
			scenario{name: "passed_through", setup: partitionedRows, steps: []step{
				do("CREATE TABLE brief PARTITION OF t FOR VALUES FROM (20) TO (30)\nINSERT INTO t VALUES (3, 'c'), (21, 'u')\nDROP TABLE brief", mirrors("t")),
			}},
			scenario{name: "emptied", options: settings{"truncate": "ignore"}, setup: partitionedRows, steps: []step{
				do("TRUNCATE low; CREATE TABLE more PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 'u')",
					holds("t", "id", "1", "2", "11", "21"), logged("ignore truncate", "add partition")),
			}})
	}
	newStage(t, scenarios).play(false)
}

func TestAListedTableIsFollowedThroughARename(t *testing.T) {
	t.Parallel()
	p := newTrio(t, threeRows)
	p.extra["tables"] = []string{"t"}
	p.begin(false)
	for _, script := range []string{"ALTER TABLE t RENAME TO u\nDELETE FROM u WHERE id = 1", "DELETE FROM u WHERE id = 2"} {
		p.change("public", script)
		p.catchUp()
		p.verify("after the rename", "public", hasTables("u"), mirrors("u"))
	}
}
