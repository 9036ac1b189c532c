package applysnowflake

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/event"
)

// activate plans the step from a table's rows to those of its shadow.
func (p *plan) activate(a *alteration) {
	s := a.shadow
	if len(s.earlier)+len(s.files) > 0 {
		p.spentFolders = append(p.spentFolders, s.folder())
	}
	for _, keys := range s.forgotten {
		p.needWorkTable(keys.table)
	}
	switch {
	case a.fresh:
		p.do(a.to, func(ctx context.Context, c *commit, t *table) error { return c.replaceRows(ctx, t, s, *a.Activate) })
	case a.To.GetPolicy().GetSparse():
		columns := slices.DeleteFunc(slices.Clone(a.held.columns), func(c *heldColumn) bool { return isMetadata(c.name) })
		p.do(a.to, func(ctx context.Context, c *commit, t *table) error {
			return c.session.execAll(ctx, t.adoptStatements(columns, *a.Activate, c.constants)...)
		})
	default:
		p.needWorkTable(a.to)
		p.do(a.to, func(ctx context.Context, c *commit, t *table) error {
			if err := c.copyShadow(ctx, s, t.key, copyInto{table: t.workName(), columns: append(t.valueColumns(), sequenceColumn)}); err != nil {
				return err
			}
			return c.session.execAll(ctx, append(t.reloadStatements(*a.Activate, c.constants), truncateStatement(t.workName()))...)
		})
	}
}

// replaceRows copies a shadow straight into its table.
func (c *commit) replaceRows(ctx context.Context, t *table, s *shadow, snapshot event.Stamp) error {
	into := copyInto{table: t.name, columns: t.columns, constants: slices.Concat(t.stamped(opLoad, snapshot, "0"), c.constants)}
	if !event.Appends(t.source) {
		into.columns = t.loadColumns()
		into.constants = slices.DeleteFunc(into.constants, func(c assignment) bool { return c.name == sequenceColumn.name })
	}
	if err := c.session.exec(ctx, truncateStatement(t.name)); err != nil {
		return err
	}
	return c.copyShadow(ctx, s, t.source.Key, into)
}

// copyShadow puts a shadow's rows into an empty table.
func (c *commit) copyShadow(ctx context.Context, s *shadow, key []uint32, into copyInto) error {
	into.folder = s.folder()
	if err := c.copyFiles(ctx, into, s.earlier); err != nil {
		return err
	}
	for _, keys := range s.forgotten {
		equal := joinEach(key, " AND ", func(i int, k uint32) string {
			return fmt.Sprintf("%s.%s = %s.%s", into.table.bare(), quoteName(into.columns[k].name), joined, valueName(i))
		})
		if err := c.withSideFile(ctx, keys, into.folder, fmt.Sprintf("DELETE FROM %s USING %s %s WHERE %s", into.table, keys.workName(), joined, equal)); err != nil {
			return err
		}
	}
	return c.copyFiles(ctx, into, s.files)
}

// adoptStatements give metadata to the rows that others have put into a table.
func (t *table) adoptStatements(columns []*heldColumn, snapshot event.Stamp, constants []assignment) []string {
	var values []assignment
	for _, c := range columns {
		values = append(values, assignment{c.name, quoteName(c.name)})
	}
	sequence, unstamped := "0", fmt.Sprintf("%s WHERE %s IS NULL", t.name, operationColumn.name)
	if !event.Appends(t.source) {
		sequence = "ROW_NUMBER() OVER (ORDER BY " + positionColumn.name + ")"
	}
	return []string{t.insertStatement(unstamped, values, t.stamped(opLoad, snapshot, sequence), constants), "DELETE FROM " + unstamped}
}

// deleteSharedKeysStatement removes the rows that a new key does not tell apart.
func (t *table) deleteSharedKeysStatement() string {
	return fmt.Sprintf("DELETE FROM %[1]s USING (SELECT %[2]s FROM %[1]s t GROUP BY %[3]s HAVING COUNT(*) > 1) %[4]s WHERE %[5]s",
		t.name, joinEach(t.key, ", ", func(_ int, k uint32) string { return t.ref("t", k) + " AS " + valueName(int(k)) }),
		t.refs("t", t.key), joined, t.sameKey(t.name.bare(), joined, valueName))
}

// reloadStatements lead from a table's rows to those in its work table, keeping what the latter cannot supply.
func (t *table) reloadStatements(snapshot event.Stamp, constants []assignment) []string {
	loaded := fmt.Sprintf("SELECT %s FROM %s", strings.Join(append(t.valueNames(t.everyColumn()), identityList("")), ", "), t.workName())
	if event.Appends(t.source) {
		live := t.liveEntries(fmt.Sprintf("(t.%[1]s < %[2]d OR t.%[1]s = %[2]d AND t.%[3]s = 0)", positionColumn.name, uint64(snapshot.Commit), sequenceColumn.name))
		load := t.insertStatement("("+t.surplus(loaded, live, t.everyColumn())+") s", t.valuesFrom("s"), t.stamped(opLoad, snapshot, "0"), constants)
		if event.KeepsAbsent(t.source) {
			return []string{load}
		}
		return []string{t.logDeletesStatement(t.surplus(live, loaded, t.identifying()), snapshot, 0, constants), load}
	}

	values := slices.Concat(t.valuesFrom("s"), t.stamped(opLoad, snapshot, "s."+sequenceColumn.name), constants)
	marks := setList(t.stamped(opDelete, snapshot, "0"), constants)
	var statements []string
	if t.keyed() {
		absent := fmt.Sprintf("NOT EXISTS (SELECT 1 FROM %s %s WHERE %s)", t.workName(), joined, t.sameKey(t.name.bare(), joined, valueName))
		switch {
		case event.KeepsAbsent(t.source):
		case event.MarksDeletes(t.source):
			statements = []string{fmt.Sprintf("UPDATE %s SET %s WHERE %s AND %s", t.name, marks, t.isLive(t.name.bare()), absent)}
		default:
			statements = []string{fmt.Sprintf("DELETE FROM %s WHERE %s", t.name, absent)}
		}
		return append(statements, fmt.Sprintf("MERGE INTO %s t USING %s s ON %s WHEN MATCHED THEN UPDATE SET %s WHEN NOT MATCHED THEN %s",
			t.name, t.workName(), t.sameKey("t", "s", valueName), setList(values), insertClause(values)))
	}

	// The changes since the snapshot come again, and without a key they would count twice.
	statements = []string{fmt.Sprintf("DELETE FROM %s WHERE %s >= %d AND %s <> '%s'",
		t.name, positionColumn.name, uint64(snapshot.Commit), operationColumn.name, opLoad)}
	live := t.selectRows(t.isLive("t"))
	absent := fmt.Sprintf("(%s) %s WHERE %s", t.surplus(live, loaded, t.everyColumn()), joined, sameIdentity(t.name.bare(), joined))
	switch {
	case event.KeepsAbsent(t.source):
	case event.MarksDeletes(t.source):
		statements = append(statements, fmt.Sprintf("UPDATE %s SET %s FROM %s", t.name, marks, absent))
	default:
		statements = append(statements, fmt.Sprintf("DELETE FROM %s USING %s", t.name, absent))
	}
	return append(statements, t.insertStatement("("+t.surplus(loaded, live, t.everyColumn())+") s", values))
}

// surplus selects the rows of one query that another lacks, counting copies and comparing some columns.
// Both must have the columns of selectRows.
func (t *table) surplus(these, those string, compared []uint32) string {
	names := t.valueNames(compared)
	selected, grouping, partition, equal := "", "", "", "TRUE"
	if len(names) > 0 {
		selected, grouping, partition = strings.Join(names, ", ")+", ", " GROUP BY "+strings.Join(names, ", "), "PARTITION BY a."+strings.Join(names, ", a.")+" "
		equal = joinEach(names, " AND ", func(_ int, name string) string { return fmt.Sprintf("EQUAL_NULL(a.%[1]s, b.%[1]s)", name) })
	}
	return fmt.Sprintf("SELECT a.* FROM (%s) a LEFT JOIN (SELECT %sCOUNT(*) AS copies FROM (%s)%s) b ON %s "+
		"QUALIFY ROW_NUMBER() OVER (%sORDER BY %s) > COALESCE(b.copies, 0)", these, selected, those, grouping, equal, partition, identityList("a."))
}
