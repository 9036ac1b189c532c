package applypostgres

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
)

// action is what a statement does to the rows that it is given.
type action uint8

const (
	insertRows action = iota
	deleteRows
	// updateRows sets the columns outside the key.
	updateRows
	// rekeyRows sets all columns. It is safe for one row at a time.
	rekeyRows
	// replaceRows deletes all its rows before it inserts them again, so they may trade keys and unique values.
	replaceRows
)

// variant identifies one of a table's statements.
//
// Its parameters are the old row's identity (k0, k1, …) unless it inserts, then the new row (v0, v1, …) unless it
// deletes, then, if partial, a byte for each column that is 1 where the value is unchanged.
type variant struct {
	action   action
	encoding event.Encoding
	partial  bool
	// set makes each parameter an array, with an element for each row.
	set bool
}

// identity returns the columns by which a row is found.
func (t *targetTable) identity() []uint32 {
	if len(t.Key) > 0 {
		return t.Key
	}
	all := make([]uint32, len(t.Columns))
	for i := range all {
		all[i] = uint32(i)
	}
	return all
}

// updateAction returns how to write an update of a keyed row, alone or as one of a set.
func (t *targetTable) updateAction(moved, set bool) action {
	frozenOutsideKey := false
	for column := range t.frozen {
		frozenOutsideKey = frozenOutsideKey || !slices.Contains(t.Key, uint32(column))
	}
	switch {
	case set && (moved || t.contested):
		return replaceRows
	case !moved && !frozenOutsideKey && len(t.Columns) > len(t.Key):
		return updateRows
	case len(t.frozen) == 0:
		return rekeyRows
	default:
		return replaceRows
	}
}

func (t *targetTable) statement(v variant) *statement {
	s := t.statements[v]
	if s == nil {
		s = t.build(v)
		t.statements[v] = s
	}
	return s
}

func (t *targetTable) build(v variant) *statement {
	s := new(statement)
	var inputs []string
	input := func(name string, valueType uint32) {
		param := fmt.Sprintf("$%d", len(s.types)+1)
		if v.set {
			s.elementTypes = append(s.elementTypes, valueType)
			valueType, _ = event.BinaryArrayType(valueType)
			param = "unnest(" + param + ")"
		}
		s.types, inputs = append(s.types, valueType), append(inputs, param+" AS "+name)
	}
	if v.action != insertRows {
		for i, column := range t.identity() {
			input(fmt.Sprintf("k%d", i), t.valueType(int(column), v.encoding))
		}
	}
	var values, assignments []string
	if v.action != deleteRows {
		for i, column := range t.Columns {
			input(fmt.Sprintf("v%d", i), t.valueType(i, v.encoding))
			value := fmt.Sprintf("s.v%d::%s", i, column.UnmodifiedType)
			if v.partial {
				value = fmt.Sprintf("CASE WHEN get_byte(s.unchanged, %d) = 1 THEN t.%s ELSE %s END", i, t.column(i), value)
			}
			values = append(values, value)
			if v.action != updateRows || !slices.Contains(t.Key, uint32(i)) {
				assignments = append(assignments, t.column(i)+" = "+value)
			}
		}
	}
	if v.partial {
		input("unchanged", pgtype.ByteaOID)
	}

	source := "(SELECT " + strings.Join(inputs, ", ") + ")"
	insertInto := func(columns ...string) string {
		return "INSERT INTO " + quotedName(t.Table) + " (" + strings.Join(columns, ", ") + ") OVERRIDING SYSTEM VALUE "
	}
	switch {
	case v.action == insertRows:
		s.sql = insertInto(columnList(t.Table)) + "SELECT " + strings.Join(values, ", ") + " FROM " + source + " AS s"
	case len(t.Key) == 0:
		s.sql = t.deleteKeylessSQL(source, v.set)
	case v.action == deleteRows:
		s.sql = "DELETE FROM " + t.only + " AS t USING " + source + " AS s WHERE " + t.keyMatch()
	case v.action == replaceRows:
		for _, column := range t.extra {
			values = append(values, "t."+column)
		}
		// Counting makes the deletion run to its end before the first row is inserted.
		s.sql = "WITH gone AS (DELETE FROM " + t.only + " AS t USING " + source + " AS s WHERE " + t.keyMatch() +
			" RETURNING " + strings.Join(values, ", ") + ") " + insertInto(append([]string{columnList(t.Table)}, t.extra...)...) +
			"SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0"
	default:
		s.sql = "UPDATE " + t.only + " AS t SET " + strings.Join(assignments, ", ") + " FROM " + source + " AS s WHERE " + t.keyMatch()
	}
	return s
}

// valueType returns the type of a column's parameter. Text values travel as text, and the statement casts them.
func (t *targetTable) valueType(column int, encoding event.Encoding) uint32 {
	if encoding == event.Binary {
		return t.Columns[column].ValueTypeOid
	}
	return pgtype.TextOID
}

func (t *targetTable) column(i int) string { return postgres.QuoteIdentifier(t.Columns[i].Name) }

func (t *targetTable) keyMatch() string {
	conditions := make([]string, len(t.Key))
	for i, column := range t.Key {
		conditions[i] = fmt.Sprintf("t.%s %s s.k%d::%s", t.column(int(column)), t.equals[i], i, t.Columns[column].UnmodifiedType)
	}
	return strings.Join(conditions, " AND ")
}

// cheapTypes are quick to compare and hash. Each comes with a value to stand in for NULL.
var cheapTypes = map[string]string{
	"smallint": "0", "integer": "0", "bigint": "0", "text": "''", "character varying": "''",
	"uuid": "'00000000-0000-0000-0000-000000000000'", "date": "'epoch'",
	"timestamp without time zone": "'epoch'", "timestamp with time zone": "'epoch'",
}

// deleteKeylessSQL removes one copy of each given row. Rows are matched by how they print, because a type may have
// no equality, or one that holds between different values. The cheap columns narrow the search first.
func (t *targetTable) deleteKeylessSQL(source string, set bool) string {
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

	doomed := "SELECT t.tableoid AS relation, t.ctid AS place FROM " + t.only + " AS t, s WHERE (" + list(storedCheap) + ") = (" +
		list(givenCheap) + ") AND " + storedImage + " = " + givenImage + " LIMIT 1"
	if set {
		doomed = "SELECT relation, place FROM (SELECT relation, place, copies, row_number() OVER (PARTITION BY image) AS copy FROM " +
			"(SELECT t.tableoid AS relation, t.ctid AS place, " + storedImage + " AS image FROM " + t.only + " AS t WHERE " + narrowed + " OFFSET 0) AS stored " +
			"JOIN (SELECT " + givenImage + " AS image, count(*) AS copies FROM s GROUP BY 1) AS given USING (image)) AS found WHERE copy <= copies"
	}
	sql := "WITH s AS " + source + ", doomed AS (" + doomed + ") DELETE FROM " + t.only + " AS t WHERE t.ctid = ANY (ARRAY(SELECT place FROM doomed))"
	if t.partitioned {
		sql += " AND (t.tableoid, t.ctid) IN (SELECT relation, place FROM doomed)"
	}
	return sql
}

func columnList(table *event.Table) string {
	names := make([]string, len(table.Columns))
	for i, column := range table.Columns {
		names[i] = column.Name
	}
	return quotedList(names)
}

func quotedList(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = postgres.QuoteIdentifier(name)
	}
	return strings.Join(quoted, ", ")
}
