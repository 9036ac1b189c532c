package integration_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/integration/testbed"
)

const (
	asideT = "_tailrace_dropped_t_*"
	asideV = "_tailrace_dropped_v_*"

	enumRows = "CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE TABLE t (id int PRIMARY KEY, v mood); INSERT INTO t VALUES (1, 'sad'), (2, 'fine')"

	partitionedRows = `CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)
		CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20)
		INSERT INTO t VALUES (1, 'a'), (2, 'b'), (11, 'k')`
)

// followedInPlace are changes that only one history explains.
var followedInPlace = []scenario{
	{name: "add_columns", setup: threeRows, steps: []step{
		do(`UPDATE t SET v = 'A' WHERE id = 1
			ALTER TABLE t ADD n int NOT NULL DEFAULT 7; INSERT INTO t VALUES (4, 'd', 4)
			ALTER TABLE t ALTER n SET DEFAULT 8; ALTER TABLE t ADD s text DEFAULT 'it''s', ADD empty text
			INSERT INTO t (id) VALUES (5)`, mirrors("t"), logged("add column", "add column", "add column")),
	}},
	{name: "drop_column", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'A' WHERE id = 1\nALTER TABLE t DROP v\nINSERT INTO t VALUES (4)",
			mirrors("t"), holds("t", "id "+asideV, "1 A", "2 b", "3 c", "4 -"), logged("drop column")),
		do("ALTER TABLE t ADD v int DEFAULT 9\nINSERT INTO t VALUES (5, 5)", mirrors("t"), holds("t", "id "+asideV, "1 A", "2 b", "3 c", "4 -", "5 -")),
	}},
	{name: "rename_column", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'A' WHERE id = 1\nALTER TABLE t RENAME v TO w; ALTER TABLE t RENAME id TO k\nUPDATE t SET w = 'B' WHERE k = 2",
			mirrors("t"), logged("rename column", "rename column")),
		do("ALTER TABLE t RENAME k TO x; ALTER TABLE t RENAME w TO k; ALTER TABLE t RENAME x TO w\nDELETE FROM t WHERE w = 3", mirrors("t")),
	}},
	{name: "widen", setup: "CREATE TABLE t (id int PRIMARY KEY, v varchar(2), n numeric(3,1)); INSERT INTO t VALUES (1, 'a', 1.5)", steps: []step{
		do("ALTER TABLE t ALTER v TYPE varchar(9), ALTER n TYPE numeric(9,1)\nINSERT INTO t VALUES (2, 'long text', 12345678.5)", mirrors("t"), logged("change type", "change type")),
	}},
	{name: "enum_label", setup: enumRows, steps: []step{
		do("ALTER TYPE mood ADD VALUE 'glad' BEFORE 'fine'\nINSERT INTO t VALUES (3, 'glad')", mirrors("t"), logged("alter type")),
	}},
	{name: "rename_table", options: softDeletes, setup: threeRows, steps: []step{
		do("DELETE FROM t WHERE id = 1\nALTER TABLE t RENAME TO u\nDELETE FROM u WHERE id = 2",
			hasTables("u"), holds("u", marked, "1 a true", "2 b true", "3 c false"), logged("rename table")),
		do("DELETE FROM u", holds("u", marked, "1 a true", "2 b true", "3 c true")),
	}},
	{name: "swap_tables", setup: threeRows + "; CREATE TABLE u (n int PRIMARY KEY); INSERT INTO u VALUES (8)", steps: []step{
		do("INSERT INTO u VALUES (9)\nALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u\nINSERT INTO t VALUES (10); DELETE FROM u WHERE id = 1",
			hasTables("t", "u"), mirrors("t"), mirrors("u")),
		do("ALTER TABLE u SET SCHEMA elsewhere\nDELETE FROM elsewhere.u WHERE id = 2", hasTables("t"),
			func(source, target *reader, _ string) error { return mirrors("u")(source, target, "elsewhere") }),
	}},
	{name: "drop_table", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'last' WHERE id = 1\nDROP TABLE t", hasTables(asideT), holds(asideT, "id v", "1 last", "2 b", "3 c"), logged("drop table")),
	}},
	{name: "append_columns", options: appendMode, setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'A' WHERE id = 1\nALTER TABLE t ADD n int DEFAULT 7\nALTER TABLE t RENAME v TO w\nUPDATE t SET n = 8 WHERE id = 2",
			mirrors("t"), entries("t", "id w", "load 1 a", "load 2 b", "load 3 c", "update 1 A", "update 2 b")),
		do("ALTER TABLE t DROP w\nINSERT INTO t VALUES (4, 4)", mirrors("t"),
			entries("t", "id _tailrace_dropped_w_*", "load 1 a", "load 2 b", "load 3 c", "update 1 A", "update 2 b", "insert 4 -")),
	}},
}

func TestPolicyFollowsInPlace(t *testing.T) {
	bothWays(t, func(t *testing.T, continuous bool) {
		for round, log := range newStage(t, followedInPlace).play(continuous) {
			if strings.Contains(log, "loaded") {
				t.Errorf("step %d needed a load:\n%s", round+1, log)
			}
		}
	})
}

// followedByLoads are changes that give rows new values without sending them.
var followedByLoads = []scenario{
	{name: "new_table", setup: "SELECT", steps: []step{
		do(threeRows+"\nUPDATE t SET v = 'A' WHERE id = 1", mirrors("t"), logged("add table")),
		do(everyChange, mirrors("t")),
	}},
	{name: "volatile_default", setup: threeRows, steps: []step{
		do("ALTER TABLE t ADD n serial, ADD r text DEFAULT md5(random()::text)\nINSERT INTO t VALUES (4, 'd')", mirrors("t"), logged("add column", "add column")),
		do("ALTER TABLE t ALTER v TYPE text USING upper(v)", mirrors("t")),
	}},
	{name: "retype", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'z' WHERE id = 1\nALTER TABLE t ALTER v TYPE int USING ascii(v), ALTER id TYPE bigint\nINSERT INTO t VALUES (5000000000, 1)",
			mirrors("t"), logged("change type", "change type")),
		do("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v)\nUPDATE t SET id = 1", mirrors("t")),
	}},
	{name: "readd_column", setup: threeRows, steps: []step{
		do("ALTER TABLE t DROP v; ALTER TABLE t ADD v text\nINSERT INTO t VALUES (4, 'new')",
			mirrors("t"), holds("t", "id "+asideV, "1 a", "2 b", "3 c", "4 -"), logged("drop column", "add column")),
	}},
	{name: "last_values", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'last'\nALTER TABLE t DROP v; ALTER TABLE t ADD w int", mirrors("t"), holds("t", asideV, "last", "last", "last")),
	}},
	{name: "enum_rename", setup: enumRows, steps: []step{
		do("INSERT INTO t VALUES (3, 'sad')\nALTER TYPE mood RENAME VALUE 'sad' TO 'blue'\nINSERT INTO t VALUES (4, 'blue')", mirrors("t"), logged("alter type")),
		do("ALTER TYPE mood RENAME VALUE 'blue' TO 'x'; ALTER TYPE mood RENAME VALUE 'fine' TO 'blue'; ALTER TYPE mood RENAME VALUE 'x' TO 'fine'", mirrors("t")),
	}},
	{name: "recreate", setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'last' WHERE id = 1\nDROP TABLE t; CREATE TABLE t (id text PRIMARY KEY, n int); INSERT INTO t VALUES ('x', 1)\nINSERT INTO t VALUES ('y', 2)",
			mirrors("t"), hasTables("t", asideT), holds(asideT, "id v", "1 last", "2 b", "3 c"),
			logged("recreate table", "drop column", "change type", "add column")),
		do("UPDATE t SET n = 3", mirrors("t")),
	}},
	{name: "swap_in", setup: threeRows, steps: []step{
		do("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9, 'i'); ALTER TABLE t RENAME TO old; ALTER TABLE u RENAME TO t\nUPDATE old SET v = 'o'",
			mirrors("t"), mirrors("old"), hasTables("t", "old")),
		do("DROP TABLE t; ALTER TABLE old RENAME TO t\nDELETE FROM t WHERE id = 1", mirrors("t"), hasTables("t", asideT), holds(asideT, "id v", "9 i")),
	}},
	{name: "many_steps", setup: threeRows, steps: []step{
		do(`ALTER TABLE t ADD n int DEFAULT 1
			UPDATE t SET n = 2 WHERE id = 1
			ALTER TABLE t RENAME v TO w
			ALTER TABLE t ADD v int DEFAULT 5
			INSERT INTO t VALUES (4, 'd', 4, 4)
			ALTER TABLE t DROP n
			ALTER TABLE t RENAME TO u
			ALTER TABLE u ALTER v TYPE text USING v || '!'
			DELETE FROM u WHERE id = 2`, mirrors("u"), hasTables("u")),
	}},
	{name: "soft_retype", options: softDeletes, setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'last' WHERE id = 1; DELETE FROM t WHERE id = 1\nALTER TABLE t ALTER id TYPE bigint\nDELETE FROM t WHERE id = 2",
			holds("t", marked, "1 last true", "2 b true", "3 c false")),
		do("ALTER TABLE t ALTER v TYPE int USING ascii(v)", mirrors("t"), holds("t", "id _tailrace_deleted", "1 true", "2 true", "3 false")),
	}},
	{name: "soft_recreate", options: softDeletes, setup: threeRows, steps: []step{
		do("DELETE FROM t WHERE id = 1\nDROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (2, 2)",
			mirrors("t"), holds("t", "id _tailrace_deleted "+asideV, "1 true a", "2 false b", "3 true c")),
		do("DELETE FROM t", mirrors("t")),
	}},
	{name: "append_recreate", options: appendMode, setup: threeRows, steps: []step{
		do("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (2, 2)",
			mirrors("t"), entries("t", "id n", "load 1 -", "load 2 -", "load 3 -", "delete 1 -", "load 2 2", "delete 3 -")),
		do("UPDATE t SET n = 3", mirrors("t")),
	}},
	{name: "append_backlog", options: appendMode, setup: threeRows, steps: []step{
		do("INSERT INTO t VALUES (4, 'd')\nDELETE FROM t WHERE id = 4\nALTER TABLE t DROP v; ALTER TABLE t ADD w int",
			entries("t", "id", "load 1", "load 2", "load 3", "insert 4", "delete 4")),
	}},
	{name: "append_rewrite", options: appendMode, setup: threeRows, steps: []step{
		do("UPDATE t SET v = 'A' WHERE id = 1\nDELETE FROM t WHERE id = 2\nALTER TABLE t ALTER v TYPE text USING upper(v)",
			mirrors("t"), entries("t", "id v", "load 1 a", "load 2 b", "load 3 c", "update 1 A", "delete 2 -", "load 3 C")),
		do("INSERT INTO t VALUES (4, 'd')\nUPDATE t SET v = 'D' WHERE id = 4\nALTER TABLE t DROP v; ALTER TABLE t ADD v int DEFAULT 1", mirrors("t")),
	}},
}

var partitionChanges = []scenario{
	{name: "attach", setup: partitionedRows, steps: []step{
		do("CREATE TABLE more (LIKE t); INSERT INTO more VALUES (21, 'u'); ALTER TABLE t ATTACH PARTITION more FOR VALUES FROM (20) TO (30)\nINSERT INTO t VALUES (22, 'v')",
			mirrors("t"), hasTables("t")),
		do("ALTER TABLE t DETACH PARTITION low\nINSERT INTO low VALUES (3, 'c')", mirrors("t"), mirrors("low")),
	}},
	{name: "truncate_partition", setup: partitionedRows, steps: []step{
		do("TRUNCATE low\nINSERT INTO t VALUES (3, 'c')", mirrors("t")),
		do("TRUNCATE t\nINSERT INTO t VALUES (12, 'l')", mirrors("t")),
	}},
	{name: "soft_partition", options: softDeletes, setup: partitionedRows, steps: []step{
		do("TRUNCATE low\nINSERT INTO t VALUES (2, 'back')", holds("t", marked, "1 a true", "2 back false", "11 k false")),
		do("DROP TABLE high", holds("t", marked, "1 a true", "2 back false", "11 k true")),
	}},
}

func TestPolicyFollowsByLoading(t *testing.T) {
	bothWays(t, func(t *testing.T, continuous bool) {
		scenarios := followedByLoads
		// Older servers cannot publish a partitioned table; see TestPolicyTruncatedPartition.
		if majorVersion(testbed.NewSource(t)) >= 13 {
			scenarios = slices.Concat(scenarios, partitionChanges)
		}
		newStage(t, scenarios).play(continuous)
	})
}
