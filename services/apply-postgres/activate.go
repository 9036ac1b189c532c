package applypostgres

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/postgres"
)

// syncPlan is the statements that give a table the rows of its shadow. Any may be empty.
type syncPlan struct {
	table                          *event.Table
	unpair, remove, update, insert string
}

// activate makes each shadow its table's contents. An existing table keeps its views, grants and policies, its
// readers see the old rows until the commit, and rows that are already right are not written.
func (w *writer) activate(ctx context.Context, alterations []apply.Alteration) error {
	activated := slices.DeleteFunc(slices.Clone(alterations), func(a apply.Alteration) bool { return a.Activate == nil })
	if len(activated) == 0 {
		return nil
	}
	shadows := w.loadedShadows()
	tables := make([]*event.Table, len(activated))
	for i, a := range activated {
		tables[i] = a.To
	}
	shapes, err := readShapes(ctx, w.conn, tables)
	if err != nil {
		return err
	}

	var plans []syncPlan
	var statements []string
	for i, a := range activated {
		s := shadows[a.To.Id]
		if shapes[i] == nil && s.becomesTable {
			statements = append(statements, w.forgetShadowSQL(s.name), "ALTER TABLE "+s.name+" RENAME TO "+postgres.QuoteIdentifier(a.To.Name))
			statements = append(statements, missingMetaSQL(a.To, nil)...)
			continue
		}
		if err := w.makeRoom(ctx, a, shapes[i]); err != nil {
			return err
		}
		if !a.To.GetPolicy().GetSparse() {
			plans = append(plans, w.tables[a.To].planSync(s.name, *a.Activate))
		}
		statements = append(statements, w.dropShadowSQL(s.name))
	}
	if err := w.sync(ctx, plans); err != nil {
		return err
	}
	if err := w.exec(ctx, statements...); err != nil {
		return fmt.Errorf("moving loaded tables into place: %w", err)
	}
	return nil
}

func (w *writer) loadedShadows() map[uint32]*shadow {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.shadows
}

// rowsReplaceable reports whether a load brings all the rows that a table is to have.
func rowsReplaceable(table *event.Table) bool {
	return !event.Irreplaceable(table) && !table.GetPolicy().GetSparse()
}

// makeRoom sees to it that a table exists and may take a load's rows.
func (w *writer) makeRoom(ctx context.Context, a apply.Alteration, s *shape) (err error) {
	switch {
	case s == nil:
		if err = w.exec(ctx, createTableSQL(quotedName(a.To), a.To, true)); err == nil {
			err = addKeys(ctx, w.conn, a.To, missingKeys(quotedName(a.To), a.To, nil))
		}
	case a.From != nil && s.Policied && rowsReplaceable(a.To):
		// Rows that a policy hides from us could not be told to be stale.
		err = w.exec(ctx, "TRUNCATE "+s.only(a.To))
	case a.From == nil:
		if err = w.checkUnclaimed(ctx, w.conn, a.To, s, a.Overwrite); err == nil {
			err = w.exec(ctx, missingMetaSQL(a.To, s)...)
		}
		if err == nil && a.Overwrite && event.Retains(a.To) && !a.To.GetPolicy().GetSparse() {
			// Somebody else's rows are no history of the source's.
			err = w.exec(ctx, "DELETE FROM "+s.only(a.To))
		}
	}
	if err != nil {
		return err
	}
	return w.learnTables(ctx, []*event.Table{a.To})
}

func (w *writer) sync(ctx context.Context, plans []syncPlan) error {
	var together [3][]string
	for _, plan := range plans {
		if err := w.exec(ctx, plan.unpair); err != nil {
			return writeError(plan.table, err)
		}
		if w.triggers == triggersFire && w.tables[plan.table].reactive && !strings.HasPrefix(plan.update, "WITH") {
			for i, statement := range []string{plan.insert, plan.update, plan.remove} {
				if statement != "" {
					together[i] = append(together[i], fmt.Sprintf("step%d AS (%s)", len(together[i]), statement))
				}
			}
			continue
		}
		if err := w.exec(ctx, plan.remove, plan.update, plan.insert); err != nil {
			return writeError(plan.table, err)
		}
	}
	// Foreign keys are checked at the end of a statement, so tables that refer to one another share theirs.
	for _, steps := range together {
		if len(steps) > 0 {
			if err := w.exec(ctx, "WITH "+strings.Join(steps, ", ")+" SELECT"); err != nil {
				return explainViolation(fmt.Errorf("moving loaded rows in: %w", postgres.Classify(err)))
			}
		}
	}
	return nil
}

// image is a digest of all that a row holds of the source's, for types that have no equality or a loose one.
func (t *targetTable) image(row string) string {
	return "sha256(textsend(ROW(" + t.columnsOf(row) + ")::text))"
}

func (t *targetTable) columnsOf(row string) string {
	columns := make([]string, len(t.Columns))
	for i := range columns {
		columns[i] = row + "." + t.column(i)
	}
	return strings.Join(columns, ", ")
}

func (t *targetTable) sameKey(a, b string) string {
	conditions := make([]string, len(t.Key))
	for i, column := range t.Key {
		conditions[i] = fmt.Sprintf("%s.%s %s %s.%[2]s", a, t.column(int(column)), t.equals[i], b)
	}
	return strings.Join(conditions, " AND ")
}

// surplus is a FROM item named r with the rows that one query has more copies of than another.
func (t *targetTable) surplus(rows, others string) string {
	return "(SELECT r.*, " + t.image("r") + " AS _tailrace_image, row_number() OVER (PARTITION BY " + t.image("r") + ") AS _tailrace_copy FROM (" + rows + ") AS r) AS r " +
		"LEFT JOIN (SELECT " + t.image("o") + " AS _tailrace_image, count(*) AS _tailrace_copies FROM (" + others + ") AS o GROUP BY 1) AS o USING (_tailrace_image) " +
		"WHERE _tailrace_copy > coalesce(_tailrace_copies, 0)"
}

func (t *targetTable) liveRows() string {
	return "SELECT t.*, t.tableoid AS _tailrace_relation, t.ctid AS _tailrace_place FROM " + t.only + " AS t WHERE " + t.live()
}

// unmatched is the condition that the row t of a keyless table has no counterpart in a shadow.
func (t *targetTable) unmatched(shadow string) string {
	return "(t.tableoid, t.ctid) IN (SELECT _tailrace_relation, _tailrace_place FROM " + t.surplus(t.liveRows(), "TABLE "+shadow) + ")"
}

func (t *targetTable) planSync(shadow string, snapshot event.Stamp) syncPlan {
	if event.Appends(t.Table) {
		return syncPlan{table: t.Table, insert: t.syncLogSQL(shadow, snapshot)}
	}
	plan := syncPlan{table: t.Table}
	insert := t.insertInto(columnList(t.Table))
	var gone string
	if len(t.Key) == 0 {
		gone = t.unmatched(shadow)
		plan.insert = insert + "SELECT " + t.columnsOf("r") + " FROM " + t.surplus("TABLE "+shadow, t.liveRows())
	} else {
		gone = t.live() + " AND NOT EXISTS (SELECT FROM " + shadow + " AS r WHERE " + t.sameKey("t", "r") + ")"
		plan.insert = insert + "SELECT " + t.columnsOf("r") + " FROM " + shadow + " AS r WHERE NOT EXISTS (SELECT FROM " + t.only + " AS t WHERE " + t.sameKey("t", "r") + ")"
		if t.KeyUnenforced {
			// Rows that share a key cannot be paired, so they all go and come again.
			key := quotedList(event.KeyNames(t.Table))
			shared := func(from string) string {
				return "SELECT " + key + " FROM " + from + " GROUP BY " + key + " HAVING count(*) > 1"
			}
			plan.unpair = "DELETE FROM " + t.only + " AS t USING (" + shared(t.only) + " UNION ALL " + shared(shadow) + ") AS r WHERE " + t.sameKey("t", "r")
		}
		var outputs []string
		for i, column := range t.identity {
			outputs = append(outputs, fmt.Sprintf("t.%s AS k%d", t.column(int(column)), i))
		}
		for i := range t.Columns {
			outputs = append(outputs, fmt.Sprintf("r.%s AS v%d", t.column(i), i))
		}
		stale := "(SELECT " + strings.Join(outputs, ", ") + ", false AS deleted FROM " + shadow + " AS r JOIN " + t.only + " AS t ON " + t.sameKey("t", "r") +
			" WHERE ROW(" + t.columnsOf("t") + ")::text <> ROW(" + t.columnsOf("r") + ")::text OR NOT (" + t.live() + "))"
		action := t.updateAction(true, false)
		if t.contested != "" && !t.reactive {
			action = replaceRows
		} else if len(t.frozen) > 0 {
			action = t.updateAction(false, false)
		}
		plan.update = t.sql(variant{action: action, set: true}, stale)
	}
	if !event.KeepsAbsent(t.Table) {
		plan.remove = t.removeSQL(gone)
	}
	return plan
}

// removeSQL deletes, or marks as deleted, the rows t that meet a condition.
func (t *targetTable) removeSQL(condition string) string {
	if event.MarksDeletes(t.Table) {
		return "UPDATE " + t.only + " AS t SET " + deletedColumn + " = true WHERE " + condition
	}
	return "DELETE FROM " + t.only + " AS t WHERE " + condition
}

func timeSQL(t time.Time) string { return "'" + t.UTC().Format(time.RFC3339Nano) + "'::timestamptz" }
