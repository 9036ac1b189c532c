package config

import "testing"

func selection(t *testing.T, tables, exclude []string) Selection {
	t.Helper()
	s, err := NewSelection(tables, exclude)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestPatterns(t *testing.T) {
	for _, c := range []struct {
		pattern, schema, table string
		want                   bool
	}{
		{"orders", "public", "orders", true},
		{"orders", "sales", "orders", false},
		{"orders", "public", "orders_2", false},
		{"Public.Orders", "public", "orders", true},
		{"Orders", "public", "Orders", false},
		{`"Orders"`, "public", "Orders", true},
		{`"Orders"`, "public", "orders", false},
		{"Ärger", "public", "Ärger", true},
		{"*", "sales", "orders", false},
		{"*.*", "a.b", "c\nd", true},
		{"*.a*b*c", "s", "aXbXbXc", true},
		{"a*a", "public", "a", false},
		{"a*b*c", "public", "ac", false},
		{"a_c", "public", "abc", false},
		{`"a*"`, "public", "ab", false},
		{`"a*"`, "public", "a*", true},
		{`"Log "*`, "public", "Log 1", true},
		{`"a.b"."say ""hi"""`, "a.b", `say "hi"`, true},
	} {
		if got := selection(t, []string{c.pattern}, nil).Includes(c.schema, c.table); got != c.want {
			t.Errorf("%s on %q.%q: got %v", c.pattern, c.schema, c.table, got)
		}
	}
}

func TestMalformedPatterns(t *testing.T) {
	for _, text := range []string{"", ".", "a.", ".a", "a.b.c", `"a`, `""`, "a b", "a,b"} {
		_, err := NewSelection(nil, []string{text})
		requireFault(t, err, "not a table name")
	}
}

func TestExclusions(t *testing.T) {
	s := selection(t, nil, []string{"cache_*", "Secrets"})
	for table, want := range map[string]bool{"orders": true, "cache_1": false, "secrets": false, "Secrets": false} {
		requireEqual(t, s.Includes("public", table), want)
	}
	requireEqual(t, selection(t, []string{"cache_1"}, []string{"cache_*"}).Includes("public", "cache_1"), false)
	requireEqual(t, Selection{}.Includes("any", "thing"), true)
}

func TestUnmatched(t *testing.T) {
	s := selection(t, []string{"orders", "Odrers", "sales.*"}, []string{"absent"})
	requireEqual(t, s.Unmatched([][2]string{{"public", "orders"}}), []string{"Odrers", "sales.*"})
}

func TestOverlap(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"a*", "*b"}: true, {"a*", "ab*c"}: true, {"*.t", "s.*"}: true,
		{"a*", "b*"}: false, {"*a", "*b"}: false, {"s.*", "r.*"}: false, {"*.t", "s.u*"}: false,
	} {
		patterns := selection(t, pair[:], nil).include
		if patterns[0].overlaps(patterns[1]) != want || patterns[1].overlaps(patterns[0]) != want {
			t.Errorf("%q: want %v", pair, want)
		}
	}
}

func TestParseTableName(t *testing.T) {
	s, err := ParseTableName(`"Odd.Name"`)
	requireEqual(t, err, nil)
	requireEqual(t, []bool{s.Includes("public", "Odd.Name"), s.Includes("public", "orders")}, []bool{true, false})
	_, err = ParseTableName("")
	requireFault(t, err, "not a table name")
}
