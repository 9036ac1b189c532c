package applysnowflake

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
)

// changeStatement applies the changes that a step has put in the work table.
func (t *table) changeStatement(number int, s *step, constants []assignment) string {
	work := fmt.Sprintf("(SELECT * FROM %s WHERE %s = %d)", t.workName(), stepColumn.name, number)
	switch {
	case event.Appends(t.source):
		return t.appendStatement(work, s, constants)
	case !t.keyed():
		return t.deleteStatement(work)
	case event.Lenient(t.source):
		return t.upsertStatement(work, s, constants)
	}
	// Each change finds its row by the old key in the table as it was, so keys may swap, and a value that was not
	// sent moves with its row.
	return fmt.Sprintf("MERGE INTO %s t USING %s s ON %s WHEN MATCHED AND %s THEN DELETE WHEN MATCHED THEN UPDATE SET %s",
		t.name, work, t.sameKey("t", "s", oldName), isDelete("s"),
		setList(t.completed(s, func(i int) string { return t.ref("t", uint32(i)) }), workStamp(), constants))
}

// completed gives each column the value of the work row s, or that of base where the change left it as it was.
func (t *table) completed(s *step, base func(index int) string) []assignment {
	values := t.valuesFrom("s")
	for i, unchanged := range s.unchanged {
		if unchanged {
			values[i].sql = fmt.Sprintf("IFF(SUBSTR(s.%s, %d, 1) = '1', %s, %s)", maskColumn.name, i+1, base(i), values[i].sql)
		}
	}
	return values
}

// deleteStatement has each work row remove one live copy of itself.
func (t *table) deleteStatement(work string) string {
	group := append(t.valueNames(t.everyColumn()), stepColumn.name)
	return fmt.Sprintf("DELETE FROM %[1]s USING (SELECT %[2]s FROM %[1]s t "+
		"JOIN (SELECT %[3]s, COUNT(*) AS copies FROM %[4]s GROUP BY %[3]s) s ON %[5]s WHERE %[6]s "+
		"QUALIFY ROW_NUMBER() OVER (PARTITION BY s.%[7]s ORDER BY %[2]s) <= s.copies) %[8]s WHERE %[9]s",
		t.name, identityList("t."), strings.Join(group, ", "), work, t.sameValues("t", "s", valueName), t.isLive("t"),
		strings.Join(group, ", s."), joined, sameIdentity(t.name.bare(), joined))
}

// upsertStatement puts each work row under its key, as fold.Row describes for a lenient table.
func (t *table) upsertStatement(work string, s *step, constants []assignment) string {
	var selected []string
	for i, value := range t.completed(s, func(i int) string { return t.ref("base", uint32(i)) }) {
		selected = append(selected, value.sql+" AS "+valueName(i))
	}
	for _, i := range t.oldColumns() {
		selected = append(selected, "s."+oldName(int(i)))
	}
	from := work + " s"
	if slices.Contains(s.unchanged, true) {
		from += fmt.Sprintf(" LEFT JOIN %s base ON %s WHERE s.%s IS NULL OR %s IS NOT NULL",
			t.name, t.sameKey("base", "s", oldName), maskColumn.name, t.ref("base", t.key[0]))
	}
	merge := fmt.Sprintf("MERGE INTO %s t USING (SELECT %s, %s FROM %s QUALIFY ROW_NUMBER() OVER (PARTITION BY s.%s ORDER BY IFF(%s, 1, 0), %s) = 1) s ON %s",
		t.name, strings.Join(selected, ", "), valueList(workStamp()), from, strings.Join(t.valueNames(t.key), ", s."),
		isDelete("s"), latestFirst("s"), t.sameKey("t", "s", valueName))

	values, stays := slices.Concat(workStamp(), t.valuesFrom("s"), constants), "NOT "+isDelete("s")
	deletes := isDelete("s")
	if t.source.KeyUnenforced {
		// An earlier batch may have put another row under the key, in a transaction that had both for a while.
		deletes += fmt.Sprintf(" AND (s.%s IS NULL OR %s)", oldName(int(t.key[0])), t.sameValues("t", "s", oldName))
	}
	switch {
	case event.MarksDeletes(t.source):
		values = append(values, assignment{deletedColumn.name, isDelete("s")})
	case event.SkipsDeletes(t.source):
		// A deleted row is written only for what happened to it before.
		values[0].sql = fmt.Sprintf("IFF(%s, '%s', %s)", isDelete("s"), opUpdate, values[0].sql)
		deletes += " AND NOT (" + t.sameValues("t", "s", valueName) + ")"
	default:
		return fmt.Sprintf("%[1]s WHEN MATCHED AND %[2]s THEN DELETE WHEN MATCHED AND %[3]s THEN UPDATE SET %[4]s WHEN NOT MATCHED AND %[3]s THEN %[5]s",
			merge, deletes, stays, setList(values), insertClause(values))
	}
	return fmt.Sprintf("%s WHEN MATCHED AND (%s OR %s) THEN UPDATE SET %s WHEN NOT MATCHED THEN %s", merge, stays, deletes, setList(values), insertClause(values))
}

// appendStatement adds the entries that take values from earlier ones.
func (t *table) appendStatement(work string, s *step, constants []assignment) string {
	bases := t.liveEntries(fmt.Sprintf("EXISTS (SELECT 1 FROM %s s WHERE %s)", work, t.sameKey("t", "s", oldName)))
	equal := joinEach(t.key, " AND ", func(_ int, k uint32) string { return "base." + valueName(int(k)) + " = s." + oldName(int(k)) })
	return t.insertStatement(fmt.Sprintf("%s s JOIN (%s) base ON %s", work, bases, equal),
		t.completed(s, func(i int) string { return "base." + valueName(i) }), workStamp(), constants)
}

// liveEntries is like selectRows, for the rows that are left by those entries of a log which meet the condition.
func (t *table) liveEntries(where string) string {
	if t.keyed() {
		// Entries from before a change of key may lack the present one.
		for _, k := range t.key {
			where += " AND " + t.ref("t", k) + " IS NOT NULL"
		}
		return fmt.Sprintf("%s QUALIFY ROW_NUMBER() OVER (PARTITION BY %s ORDER BY %s) = 1 AND NOT %s",
			t.selectRows(where), t.refs("t", t.key), latestFirst("t"), isDelete("t"))
	}
	// Without a key, an update that is not logged as a delete and an insert has left its row as it was.
	where += fmt.Sprintf(" AND t.%s <> '%s'", operationColumn.name, opUpdate)
	var partition string
	if len(t.columns) > 0 {
		partition = "PARTITION BY " + t.refs("t", t.everyColumn())
	}
	return fmt.Sprintf("%[1]s QUALIFY ROW_NUMBER() OVER (%[2]s ORDER BY IFF(%[3]s, 1, 0)) <= SUM(IFF(%[3]s, -1, 1)) OVER (%[2]s)",
		t.selectRows(where), partition, isDelete("t"))
}

// logDeletesStatement adds a delete for each row of a query, with the values that the source would have sent.
func (t *table) logDeletesStatement(rows string, stamp event.Stamp, sequence uint64, constants []assignment) string {
	var sent []assignment
	for i, value := range t.valuesFrom("s") {
		if !t.keyed() || t.source.Columns[i].Identity || slices.Contains(t.key, uint32(i)) {
			sent = append(sent, value)
		}
	}
	return t.insertStatement("("+rows+") s", sent, t.stamped(opDelete, stamp, strconv.FormatUint(sequence, 10)), constants)
}

// deleteAllStatement records a truncate in a table that is a log or marks its deletes.
func (t *table) deleteAllStatement(at *truncation, constants []assignment) string {
	if event.Appends(t.source) {
		return t.logDeletesStatement(t.liveEntries("TRUE"), at.Stamp, at.sequence, constants)
	}
	return fmt.Sprintf("UPDATE %s SET %s WHERE %s",
		t.name, setList(t.stamped(opDelete, at.Stamp, strconv.FormatUint(at.sequence, 10)), constants), t.isLive(t.name.bare()))
}
