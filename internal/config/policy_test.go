package config

import "testing"

const secondTarget = "  second:\n    postgres: {url: 'host=localhost dbname=second'}\n"

func TestPolicyPrecedence(t *testing.T) {
	config := mustLoad(t, minimal+`
    deletes: soft
    defaults: {truncate: ignore}
    tables:
      - {name: 'o*', mode: append, deletes: skip}
      - {name: orders, mode: replace}
      - '*.*'
`+secondTarget+`
defaults: {truncate: stop, schema_changes: add_columns}
tables:
  - {name: 'or*', truncate: apply}
  - {name: 'ord*', truncate: ignore, schema_changes: stop, mode: append}
  - {name: orders, mode: mirror, deletes: hard}
  - {name: users, deletes: skip}
  - '*'
`, nil)
	replica, second := config.Targets[0], config.Targets[1]
	requireEqual(t, config.Policy(replica, "public", "orders"), Policy{Replace, SkipDeletes, ApplyTruncate, StopOnChanges})
	requireEqual(t, config.Policy(replica, "public", "offers"), Policy{Append, SkipDeletes, IgnoreTruncate, AddColumnsOnly})
	requireEqual(t, config.Policy(replica, "public", "users"), Policy{Mirror, SkipDeletes, IgnoreTruncate, AddColumnsOnly})
	requireEqual(t, config.Policy(replica, "public", "items"), Policy{Mirror, SoftDeletes, IgnoreTruncate, AddColumnsOnly})
	requireEqual(t, config.Policy(second, "public", "orders"), Policy{Mirror, HardDeletes, ApplyTruncate, StopOnChanges})
	requireEqual(t, config.Policy(second, "public", "items"), Policy{Mirror, HardDeletes, StopOnTruncate, AddColumnsOnly})
	requireEqual(t, new(Config).Policy(Target{}, "public", "items"), Policy{Mirror, HardDeletes, ApplyTruncate, FollowChanges})
}

func TestTakenAndStreams(t *testing.T) {
	config := mustLoad(t, minimal+"    tables: [a, b, cache]\n    mode: replace\n"+secondTarget+"    tables: [b, cache]\nexclude: [cache]", nil)
	for table, want := range map[string][2]bool{"a": {true, false}, "b": {true, true}, "c": {}, "cache": {}} {
		requireEqual(t, [2]bool{config.Taken("public", table), config.Streams("public", table)}, want)
	}
}

func TestRules(t *testing.T) {
	config := mustLoad(t, minimal+`
tables:
  - {name: 'public.*', exclude_columns: [ssn]}
  - {name: 'user*', exclude_columns: [ssn, Password], where: active}
  - {name: orders, where: "region = 'eu'", key: order_no}
  - {name: user_roles, columns: [ID, '"a ""b"", *"', '"Id"'], key: [id]}
  - {name: cards, exclude_columns: [pan]}
  - {name: 'sales.*', columns: [a]}
  - {name: logs.a, key: [n]}
  - {name: logs.b, deletes: soft}
`, nil)
	for table, want := range map[[2]string]Rule{
		{"public", "items"}:      {Entry: "public.*", ExcludeColumns: []string{"ssn"}},
		{"public", "users"}:      {Entry: "public.*", ExcludeColumns: []string{"ssn", "Password"}, Where: "active"},
		{"public", "orders"}:     {Entry: "public.*", ExcludeColumns: []string{"ssn"}, Where: "region = 'eu'", Key: []string{"order_no"}},
		{"public", "user_roles"}: {Entry: "user_roles", Columns: []string{"ID", `a "b", *`, "Id"}, Where: "active", Key: []string{"id"}},
		{"public", "cards"}:      {Entry: "cards", ExcludeColumns: []string{"pan"}},
		{"sales", "x"}:           {Entry: "sales.*", Columns: []string{"a"}},
		{"logs", "a"}:            {Entry: "logs.a", Key: []string{"n"}},
		{"logs", "b"}:            {},
	} {
		requireEqual(t, config.Rule(table[0], table[1]), want)
	}
	for entry, want := range map[string]Rule{
		"orders": {Entry: "orders", Where: "region = 'eu'", Key: []string{"order_no"}}, "logs.b": {}, "absent": {}, "": {},
	} {
		got, ok := config.RuleByEntry(entry)
		requireEqual(t, got, want)
		requireEqual(t, ok, want.Entry != "")
	}
}

func TestLoadAndTargetSettings(t *testing.T) {
	config := mustLoad(t, sourceSection+"  initial_load: false\n"+targetsSection+
		"      triggers: fire\n    create_tables: false\n    schema: Shop\n"+secondTarget+`    schema: '"a ""b"""'`, nil)
	replica := config.Targets[0]
	requireEqual(t, []bool{config.Source.InitialLoad, replica.CreateTables, replica.Postgres.FireTriggers}, []bool{false, false, true})
	requireEqual(t, []string{replica.Schema, config.Targets[1].Schema}, []string{"Shop", `a "b"`})
}

func TestBadTableSettings(t *testing.T) {
	const long = "a123456789b123456789c123456789d123456789e123456789f123456789g123"
	for lines, want := range map[string]string{
		"tables: [{name: t, columns: [a], exclude_columns: [b]}]":                   ":7: columns and exclude_columns are both set",
		"tables: [{name: t, columns: []}]":                                          ":7: tables.columns is empty",
		"tables: [{name: t, exclude_columns: []}]":                                  ":7: tables.exclude_columns is empty",
		"tables:\n- name: t\n  key:":                                                ":9: tables.key is empty",
		"tables: [{name: t, where: ' '}]":                                           ":7: tables.where is empty",
		"tables: [{name: t, columns: [a, A]}]":                                      ":7: tables.columns names a column twice",
		`tables: [{name: t, key: [A, '"A"']}]`:                                      ":7: tables.key names a column twice",
		"tables: [{name: t, exclude_columns: 'a, b'}]":                              "one column name per entry",
		"tables: [{name: t, exclude_columns: ['pii_*']}]":                           "one column name per entry",
		"tables: [{name: 't*', key: [a], exclude_columns: [A]}]":                    ":7: tables.key has a column that",
		"tables: [{name: t, key: [a], columns: [b]}]":                               ":7: tables.key has a column that",
		"tables:\n- {name: t, key: [a]}\n- {name: '*', exclude_columns: [a]}":       ":8: tables.key has a column that",
		"tables:\n- {name: 'a*', columns: [a]}\n- {name: '*b', exclude_columns: b}": ":9: this pattern and the one on line 8",
		"tables:\n- t\n- name: Public.\"t\"":                                        ":9: this entry names the same table as the one on line 8",
		"defaults: {mode: merge}":                                                   "use mirror or append or replace",
		"    tables: [t, public.t]":                                                 ":7: this entry names the same table",
		"    tables: []":                                                            ":7: targets.replica.tables is empty",
		"    tables: [{name: t, columns: [a]}]":                                     "put it in the pipeline's tables:",
		"    tables: [{name: t, exclude_columns: [a]}]":                             "put it in the pipeline's tables:",
		"    tables: [{name: t, where: a}]":                                         "put it in the pipeline's tables:",
		"    tables: [{name: t, key: a}]":                                           "put it in the pipeline's tables:",
		"    deletes: soft\n    defaults: {deletes: skip}":                          ":8: targets.replica.defaults.deletes is set both",
		"    schema: ''":                                                            ":7: targets.replica.schema is empty",
		`    schema: '""'`:                                                          ":7: targets.replica.schema has an invalid value",
		"    schema: TAILRACE":                                                      ":7: the schema tailrace is reserved",
		"    schema: pg_copy":                                                       ":7: targets.replica.schema is not a name that PostgreSQL allows",
		"    schema: " + long:                                                       ":7: targets.replica.schema is not a name that PostgreSQL allows",
	} {
		t.Run(lines, func(t *testing.T) {
			_, err := load(t, minimal+lines, nil)
			requireFault(t, err, want)
		})
	}
	mustLoad(t, minimal+"    schema: "+long[1:]+"\n  w: {snowflake: {url: u@a/d}, schema: "+long+"}", nil)
}
