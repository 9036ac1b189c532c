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
	// upsertRows puts each row under its key, whatever is there.
	upsertRows
	// appendRows adds entries to a table in append mode.
	appendRows
)

// variant identifies one of a table's statements.
//
// Its parameters are the old row's identity (k0, k1, …) if it needs that, then the new row (v0, v1, …) unless it
// deletes, then if partial a byte for each column that is 1 where the value is unchanged (NULL if none is),
// then those of extraInputs.
type variant struct {
	action   action
	encoding event.Encoding
	partial  bool
	// set makes each parameter an array, with an element for each row.
	set bool
}

func (v variant) needsIdentity() bool {
	return v.action != insertRows && (v.partial || v.action != upsertRows && v.action != appendRows)
}

type input struct {
	name string
	oid  uint32
}

func (t *targetTable) extraInputs(v variant) []input {
	switch {
	case v.action == appendRows:
		return []input{{"operation", pgtype.TextOID}, {"position", pgtype.TextOID}, {"sequence", pgtype.Int8OID}, {"committed_at", pgtype.TimestamptzOID}}
	case v.action == upsertRows:
		return []input{{"deleted", pgtype.BoolOID}, {"age", pgtype.Int4OID}}
	case v.action == insertRows && event.MarksDeletes(t.Table):
		return []input{{"deleted", pgtype.BoolOID}}
	}
	return nil
}

// updateAction returns how to write an update of a keyed row, alone or as one of a set.
func (t *targetTable) updateAction(moved, set bool) action {
	switch {
	case set && moved:
		return replaceRows
	case !moved && len(t.Columns) > len(t.Key) && !t.frozenOutsideKey():
		return updateRows
	case len(t.frozen) == 0:
		return rekeyRows
	default:
		return replaceRows
	}
}

func (t *targetTable) statement(v variant) *statement {
	if s := t.statements[v]; s != nil {
		return s
	}
	var inputs []input
	if v.needsIdentity() {
		for i, column := range t.identity {
			inputs = append(inputs, input{fmt.Sprint("k", i), postgres.ParameterType(t.Columns[column], v.encoding)})
		}
	}
	for i := 0; i < len(t.Columns) && v.action != deleteRows; i++ {
		inputs = append(inputs, input{fmt.Sprint("v", i), postgres.ParameterType(t.Columns[i], v.encoding)})
	}
	if v.partial {
		inputs = append(inputs, input{"unchanged", pgtype.ByteaOID})
	}
	s := new(statement)
	var outputs []string
	for i, in := range append(inputs, t.extraInputs(v)...) {
		param, oid := fmt.Sprint("$", i+1), in.oid
		if v.set {
			param, s.elementTypes = "unnest("+param+")", append(s.elementTypes, oid)
			oid, _ = event.BinaryArrayType(oid)
		}
		s.types, outputs = append(s.types, oid), append(outputs, param+" AS "+in.name)
	}
	s.sql, t.statements[v] = t.sql(v, "(SELECT "+strings.Join(outputs, ", ")+")"), s
	return s
}

// sql returns a variant's statement, given the query that supplies its inputs.
func (t *targetTable) sql(v variant, source string) string {
	var values, assignments []string
	for i, column := range t.Columns {
		value := fmt.Sprintf("s.v%d::%s", i, column.UnmodifiedType)
		if v.partial {
			value = fmt.Sprintf("CASE WHEN get_byte(s.unchanged, %d) = 1 THEN t.%s ELSE %s END", i, t.column(i), value)
		}
		values = append(values, value)
		if v.action != updateRows || !slices.Contains(t.Key, uint32(i)) {
			assignments = append(assignments, t.column(i)+" = "+value)
		}
	}
	if event.MarksDeletes(t.Table) && v.action != upsertRows {
		values, assignments = append(values, "s.deleted"), append(assignments, deletedColumn+" = s.deleted")
	}
	switch from := source + " AS s"; {
	case v.action == insertRows:
		return t.insertInto(writtenColumns(t.Table)) + "SELECT " + strings.Join(values, ", ") + " FROM " + from
	case v.action == appendRows:
		if v.partial {
			from += " LEFT JOIN LATERAL (SELECT * FROM " + t.only + " AS t WHERE s.unchanged IS NOT NULL AND " + t.keyMatch() +
				" ORDER BY " + latestFirst("t") + " LIMIT 1) AS t ON true WHERE s.unchanged IS NULL OR " + t.live()
		}
		return t.insertInto(writtenColumns(t.Table)) + "SELECT " + strings.Join(values, ", ") +
			", s.operation, s.position::pg_lsn, s.sequence, s.committed_at, " + runSQL() + " FROM " + from
	case v.action == upsertRows:
		return t.upsertSQL(v, from, values)
	case len(t.Key) == 0 && v.action == deleteRows:
		return t.keylessSQL(source, v.set, "DELETE FROM "+t.only+" AS t")
	case len(t.Key) == 0:
		return t.keylessSQL(source, v.set, "UPDATE "+t.only+" AS t SET "+strings.Join(assignments, ", ")+" FROM s")
	case v.action == deleteRows:
		return "DELETE FROM " + t.only + " AS t USING " + from + " WHERE " + t.keyMatch()
	case v.action == replaceRows:
		for _, column := range t.extra {
			values = append(values, "t."+column)
		}
		// Counting makes the deletion run to its end before the first row is inserted.
		return "WITH gone AS (DELETE FROM " + t.only + " AS t USING " + from + " WHERE " + t.keyMatch() +
			" RETURNING " + strings.Join(values, ", ") + ") " + t.insertInto(append([]string{writtenColumns(t.Table)}, t.extra...)...) +
			"SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0"
	default:
		return "UPDATE " + t.only + " AS t SET " + strings.Join(assignments, ", ") + " FROM " + from + " WHERE " + t.keyMatch()
	}
}

// upsertSQL is one statement, so that every row takes its unchanged values from the table as it was.
// Keys that differ only in spelling are told to be one by the column's own ordering.
func (t *targetTable) upsertSQL(v variant, from string, values []string) string {
	var outputs, key, assignments []string
	for i, value := range values {
		outputs = append(outputs, value+" AS "+t.column(i))
		if !t.frozen[i] {
			assignments = append(assignments, t.column(i)+" = w."+t.column(i))
		}
	}
	for _, column := range t.Key {
		key = append(key, fmt.Sprint(column+1))
	}
	removes := !event.Retains(t.Table)
	if v.partial {
		from += " LEFT JOIN " + t.only + " AS t ON " + t.keyMatch() + " WHERE s.unchanged IS NULL OR t.ctid IS NOT NULL"
		if removes {
			from += " OR s.deleted"
		}
	}
	sql := "WITH wanted AS MATERIALIZED (SELECT DISTINCT ON (" + strings.Join(key, ", ") + ") " + strings.Join(outputs, ", ") + ", s.deleted AS " + deletedColumn +
		" FROM " + from + " ORDER BY " + strings.Join(key, ", ") + ", s.deleted, s.age)"
	match, kept, inserted := t.sameKey("t", "w"), "true", t.columnsOf("w")
	switch {
	case removes:
		kept = "NOT w." + deletedColumn
		sql += ", gone AS (DELETE FROM " + t.only + " AS t USING wanted AS w WHERE w." + deletedColumn + " AND " + match + ")"
	case event.MarksDeletes(t.Table):
		assignments, inserted = append(assignments, deletedColumn+" = w."+deletedColumn), inserted+", w."+deletedColumn
	}
	if len(assignments) > 0 {
		sql += ", updated AS (UPDATE " + t.only + " AS t SET " + strings.Join(assignments, ", ") + " FROM wanted AS w WHERE " + kept + " AND " + match + ")"
	}
	return sql + " " + t.insertInto(writtenColumns(t.Table)) + "SELECT " + inserted + " FROM wanted AS w WHERE " + kept +
		" AND NOT EXISTS (SELECT FROM " + t.only + " AS t WHERE " + match + ")"
}

func (t *targetTable) insertInto(columns ...string) string {
	return "INSERT INTO " + quotedName(t.Table) + " (" + strings.Join(columns, ", ") + ") OVERRIDING SYSTEM VALUE "
}

func (t *targetTable) column(i int) string { return postgres.QuoteIdentifier(t.Columns[i].Name) }

// keyMatch finds the row t that has the identity in s. A key that the source does not enforce is not enough for that.
func (t *targetTable) keyMatch() string {
	identity := t.identity
	given := func(column uint32) string {
		return fmt.Sprintf("s.k%d::%s", slices.Index(identity, column), t.Columns[column].UnmodifiedType)
	}
	var conditions, all []string
	for i, column := range t.Key {
		conditions = append(conditions, "t."+t.column(int(column))+" "+t.equals[i]+" "+given(column))
	}
	if t.KeyUnenforced {
		for _, column := range identity {
			all = append(all, given(column))
		}
		conditions = append(conditions, "ROW("+t.columnsOf("t")+")::text = ROW("+strings.Join(all, ", ")+")::text")
	}
	return strings.Join(conditions, " AND ")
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
