package applypostgres

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

// targetTable is how a source table's changes are written to the table that the target has.
type targetTable struct {
	*event.Table
	// only names the table in SQL, with its partitions but without tables that inherit from it.
	only        string
	partitioned bool
	// identity lists the columns by which a row is found.
	identity []uint32
	// equals is the operator that the key's index answers, for each column of the key.
	equals []string
	// contested names a unique index under which rows can pass a value to one another.
	contested string
	// frozen marks the columns that UPDATE may not set.
	frozen map[int]bool
	// extra lists the columns, quoted, that are not the source's and must survive when a row is replaced.
	extra []string
	// reactive says that writes set off triggers, and cascades that they may beat us to a row.
	reactive, cascades bool
	// policied says that row-level security may hide rows from us.
	policied bool
	method   apply.Method

	statements map[variant]*statement
}

func (s *shape) only(table *event.Table) string {
	if s.Kind == "p" {
		return quotedName(table)
	}
	return "ONLY " + quotedName(table)
}

// checkAccess says why a table cannot be written, whatever its columns.
func (s *shape) checkAccess(table *event.Table, triggers triggerMode) error {
	switch name := quotedName(table); {
	case s.Kind != "r" && s.Kind != "p":
		return fault.New("%s exists in the target and is not a table", name).WithFix("rename it")
	case !s.Writable:
		return fault.New("the target's role may not write table %s", name).WithFix("grant it SELECT, INSERT, UPDATE and DELETE on the table")
	case triggers == triggersStuck && slices.Contains(s.Firing, "O"):
		return fault.New("table %s has triggers, rules or foreign keys in the target, and the target's role may not turn them off", name).
			WithFix("run GRANT SET ON PARAMETER session_replication_role TO the role (before PostgreSQL 15, use a superuser), or set triggers: fire to let them act")
	}
	return nil
}

// fit says how to write a table of this shape, or why it cannot hold the source's rows exactly.
func fit(table *event.Table, s *shape, triggers triggerMode) (*targetTable, error) {
	t := &targetTable{
		Table: table, only: s.only(table), partitioned: s.Kind == "p", frozen: make(map[int]bool), statements: make(map[variant]*statement),
		cascades: s.Cascades && triggers == triggersFire, policied: s.Policied,
	}
	if t.identity = table.Key; len(table.Key) == 0 || table.KeyUnenforced {
		t.identity = make([]uint32, len(table.Columns))
		for i := range t.identity {
			t.identity[i] = uint32(i)
		}
	}
	if err := s.checkAccess(table, triggers); err != nil {
		return nil, err
	}
	if err := t.fitColumns(s); err != nil {
		return nil, err
	}
	if err := t.fitIndexes(s); err != nil {
		return nil, err
	}
	fires := "O"
	if triggers == triggersOff {
		fires = "R"
	}
	switch t.reactive = slices.Contains(s.Firing, fires) || slices.Contains(s.Firing, "A"); {
	case event.Appends(table) && !s.Policied:
	case t.reactive:
		t.method = apply.Method{Ordered: true, Reason: "its triggers, rules or foreign keys fire"}
	case s.Policied:
		t.method = apply.Method{Ordered: true, Reason: "row-level security applies to the target's role"}
	case len(table.Key) == 0 && len(t.extra) > 0 && !event.Lenient(table):
		t.method = apply.Method{Ordered: true, Reason: "it has no key, and columns of its own that updates must keep"}
	case t.contested != "" && event.Lenient(table):
		t.method = apply.Method{Ordered: true, Reason: "rows may hand over a value under the unique index " + t.contested}
	case t.contested != "":
		t.method.Reason = "rows that hand over a value under the unique index " + t.contested + " are deleted and inserted again"
	case t.frozenOutsideKey():
		t.method.Reason = "rows are deleted and inserted again, since UPDATE cannot set an identity column"
	}
	return t, nil
}

func (t *targetTable) fitColumns(s *shape) error {
	differs := func(column, how string) error {
		return fault.New("column %s of table %s %s", postgres.QuoteIdentifier(column), quotedName(t.Table), how).
			WithFix("alter the target's table to match the source's, or rename or drop it there, and it is created again")
	}
	wanted := make(map[string]bool)
	for i, column := range slices.Concat(t.Columns, t.GeneratedColumns) {
		wanted[column.Name] = true
		switch found := s.column(column.Name); {
		case found == nil:
			return differs(column.Name, "is missing in the target")
		case found.Type != column.Type:
			return differs(column.Name, fmt.Sprintf("is %s in the source and %s in the target", column.Type, found.Type))
		case found.Generated != (column.Expression != ""):
			return differs(column.Name, "is generated on one side only")
		case found.NotNull && event.Appends(t.Table):
			return differs(column.Name, "is NOT NULL in the target, but in append mode a delete has no value for it")
		case found.AlwaysIdentity:
			t.frozen[i] = true
		}
	}
	if event.Lenient(t.Table) && !event.Appends(t.Table) && len(t.Key) > 0 && t.frozenOutsideKey() {
		return fault.New("table %s has an identity column outside its key that is GENERATED ALWAYS in the target, which its policy cannot update", quotedName(t.Table)).
			WithFix("alter the column there with SET GENERATED BY DEFAULT")
	}
	for _, column := range metaColumns(t.Table) {
		if wanted[column.name] {
			return fault.New("table %s has a column %s in the source, a name that its policy needs", quotedName(t.Table), column.name).
				WithFix("list the column under exclude_columns:")
		}
		wanted[column.name] = true
	}
	for _, column := range s.Columns {
		switch {
		case wanted[column.Name] || column.Generated:
		case column.NotNull && !column.HasDefault:
			return differs(column.Name, "is not replicated, and is NOT NULL with no default in the target")
		default:
			t.extra = append(t.extra, postgres.QuoteIdentifier(column.Name))
		}
	}
	return nil
}

func (t *targetTable) frozenOutsideKey() bool {
	for column := range t.frozen {
		if !slices.Contains(t.Key, uint32(column)) {
			return true
		}
	}
	return false
}

// keptRowsBlock reports whether a row that the source has deleted can make an index refuse another row.
func (t *targetTable) keptRowsBlock(index shapeIndex) bool {
	if !index.Exclusive || !event.Retains(t.Table) || event.Appends(t.Table) {
		return false
	}
	coversKey := len(t.Key) > 0 && containsAll(index.Columns, event.KeyNames(t.Table))
	liveOnly := event.MarksDeletes(t.Table) && strings.Contains(index.Predicate, deletedColumn)
	ownValues := slices.ContainsFunc(index.Columns, func(name string) bool { return slices.Contains(t.extra, postgres.QuoteIdentifier(name)) })
	return !coversKey && !liveOnly && !ownValues
}

func (t *targetTable) fitIndexes(s *shape) error {
	key := event.KeyNames(t.Table)
	for _, index := range s.Indexes {
		if index.Exclusive && event.Appends(t.Table) && !slices.Contains(index.Columns, positionColumn) {
			return fault.New("table %s has the unique index %s in the target, but in append mode it gets a row for every change", quotedName(t.Table), index.Name).
				WithFix("drop the index, or let Tailrace create the table")
		}
		if t.keptRowsBlock(index) {
			fix := "drop the index or its constraint, or set deletes: hard"
			if event.MarksDeletes(t.Table) {
				fix = "drop the index or its constraint, or create it again WHERE NOT " + deletedColumn + ", a column that tailrace prepare adds"
			}
			return fault.New("table %s has the unique index %s in the target, under which a deleted row that is kept would block a new one", quotedName(t.Table), index.Name).
				WithFix("%s", fix)
		}
		if index.Exclusive && !containsAll(index.Columns, key) {
			t.contested = index.Name
		}
	}
	var found bool
	if t.equals, found = s.keyOperators(key); !found {
		return fault.New("table %s has no index on its key (%s) in the target", quotedName(t.Table), quotedList(key)).WithFix("run tailrace prepare, which adds one")
	}
	return nil
}
