package applypostgres

import (
	"fmt"
	"strings"
)

// cheapTypes are quick to compare and hash. Each comes with a value to stand in for NULL.
var cheapTypes = map[string]string{
	"smallint": "0", "integer": "0", "bigint": "0", "text": "''", "character varying": "''",
	"uuid": "'00000000-0000-0000-0000-000000000000'", "date": "'epoch'",
	"timestamp without time zone": "'epoch'", "timestamp with time zone": "'epoch'",
}

// keylessSQL applies a DELETE or UPDATE to one copy of each given row. Rows are matched by how they print, because a type may have
// no equality, or one that holds between different values. The cheap columns narrow the search first.
func (t *targetTable) keylessSQL(source string, set bool, verb string) string {
	var stored, given []string
	storedCheap, givenCheap := []string{"0"}, []string{"0"}
	for i, column := range t.Columns {
		have, want := "t."+t.column(i), fmt.Sprintf("s.k%d::%s", i, column.UnmodifiedType)
		stored, given = append(stored, have), append(given, want)
		if zero, cheap := cheapTypes[column.UnmodifiedType]; cheap {
			if !column.NotNull {
				have, want = "coalesce("+have+", "+zero+")", "coalesce("+want+", "+zero+")"
			}
			storedCheap, givenCheap = append(storedCheap, have), append(givenCheap, want)
		}
	}
	list := func(items []string) string { return strings.Join(items, ", ") }
	storedImage, givenImage := "ROW("+list(stored)+")::text", "ROW("+list(given)+")::text"
	narrowed := "(" + list(storedCheap) + ") IN (SELECT " + list(givenCheap) + " FROM s)"

	chosen := "SELECT t.tableoid AS relation, t.ctid AS place FROM " + t.only + " AS t, s WHERE (" + list(storedCheap) + ") = (" +
		list(givenCheap) + ") AND " + t.live() + " AND " + storedImage + " = " + givenImage + " LIMIT 1"
	if set {
		chosen = "SELECT relation, place FROM (SELECT relation, place, copies, row_number() OVER (PARTITION BY image) AS copy FROM " +
			"(SELECT t.tableoid AS relation, t.ctid AS place, " + storedImage + " AS image FROM " + t.only + " AS t WHERE " + t.live() + " AND " + narrowed + " OFFSET 0) AS stored " +
			"JOIN (SELECT " + givenImage + " AS image, count(*) AS copies FROM s GROUP BY 1) AS given USING (image)) AS found WHERE copy <= copies"
	}
	sql := "WITH s AS " + source + ", chosen AS (" + chosen + ") " + verb + " WHERE t.ctid = ANY (ARRAY(SELECT place FROM chosen))"
	if t.partitioned {
		sql += " AND (t.tableoid, t.ctid) IN (SELECT relation, place FROM chosen)"
	}
	return sql
}
