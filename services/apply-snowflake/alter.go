package applysnowflake

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// alteration is an apply.Alteration that waits for the commit.
type alteration struct {
	apply.Alteration
	// from and to are nil where From and To are, and diff where either is.
	from, to *table
	diff     *schema.Diff
	// shadow is set with Activate.
	shadow *shadow
	// initial holds the added columns' values for existing rows. It is nil if all are NULL.
	initial *sideFile

	// held is the table in the commit's layout.
	held *heldTable
	// fresh says that the table keeps none of its rows.
	fresh bool
}

func newAlteration(given apply.Alteration) *alteration {
	a := &alteration{Alteration: given}
	if a.From != nil {
		a.from = newTable(a.From)
	}
	if a.To != nil {
		a.to = newTable(a.To)
	}
	if a.from != nil && a.to != nil {
		from, to := proto.CloneOf(a.From), proto.CloneOf(a.To)
		from.GeneratedColumns, to.GeneratedColumns = nil, nil
		a.diff = schema.Compare(from, to)
	}
	return a
}

// changesNothing reports whether Snowflake's table stays as it is.
func (a *alteration) changesNothing() bool {
	same := func(x, y column) bool { return x.name == y.name && x.sql == y.sql }
	return a.diff != nil && a.Activate == nil && a.from.name == a.to.name && len(a.diff.Added) == 0 &&
		slices.EqualFunc(a.from.allColumns(), a.to.allColumns(), same)
}

// startsOver reports whether the old rows have no place in the loaded table, and must be kept in another.
func (a *alteration) startsOver() bool {
	if a.diff == nil || a.Activate == nil || a.To.GetPolicy().GetSparse() {
		return false
	}
	return event.Appends(a.From) != event.Appends(a.To) ||
		!event.Irreplaceable(a.To) && (a.diff.Recreated || event.Irreplaceable(a.From)) ||
		event.MarksDeletes(a.From) && !event.MarksDeletes(a.To) && !a.to.keyed()
}

func (a *alteration) wasWithheld(c *pb.Column) bool {
	return !a.diff.Recreated && slices.Contains(a.From.Withheld, c.Number)
}

// spoolInitialValues sends them as rows are sent, so that they arrive as exactly.
func (a *alteration) spoolInitialValues(dir string) (err error) {
	if a.diff == nil || a.startsOver() {
		return nil
	}
	var columns []*pb.Column
	var values []event.Value
	for _, c := range a.diff.Added {
		if c.InitialValue != nil && !a.wasWithheld(c) {
			columns, values = append(columns, c), append(values, event.Value{Data: []byte(c.GetInitialValue())})
		}
	}
	if len(columns) > 0 {
		a.initial, err = newSideFile(dir, a.To, columns, event.Text, slices.Values([]event.Row{event.AppendRow(nil, values...)}))
	}
	return err
}

// alter plans alterations that are simultaneous.
func (p *plan) alter(alterations []*alteration) error {
	if err := p.moveTables(alterations); err != nil {
		return err
	}
	for _, a := range alterations {
		if a.to != nil {
			if err := p.alterTable(a); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *plan) moveTables(alterations []*alteration) error {
	moving := make(map[*heldTable]bool)
	for _, a := range alterations {
		if a.from == nil {
			continue
		}
		delete(p.sources, a.from.name)
		switch a.held = p.tables[a.from.name]; {
		case a.held == nil:
		case a.to == nil:
			p.renameTable(a.held, p.asideTable(a.held.name, a.At))
		default:
			moving[a.held] = a.to.name != a.held.name
		}
	}
	for _, a := range alterations {
		if a.to == nil {
			continue
		}
		if err := p.sources.admit(a.to); err != nil {
			return err
		}
		if !moving[a.held] {
			continue
		}
		switch other := p.tables[a.to.name]; {
		case other == nil:
		case moving[other]:
			p.renameTable(other, tableName{other.name.schema, temporaryName()})
		case other.owner == p.pipeline:
			p.renameTable(other, p.asideTable(other.name, a.At))
		default:
			return fault.New("table %s is to be renamed %s in Snowflake, which already has a table of that name", a.from.name, a.to.name).
				WithFix("rename or drop %s in Snowflake", a.to.name)
		}
		p.renameTable(a.held, a.to.name)
	}
	return nil
}

func (p *plan) alterTable(a *alteration) error {
	if a.held == nil {
		return p.introduce(a)
	}
	if a.fresh = a.startsOver(); a.fresh {
		p.copyAside(a)
	}
	p.renameColumns(a)
	added := make(map[int32]bool)
	for _, c := range a.diff.Added {
		added[c.Number] = true
	}
	// matchable says that each old row can still be told by its key, or failing one by its values.
	matchable := !a.diff.Rekeyed && (a.to.keyed() || len(a.diff.Added)+len(a.diff.Retyped) == 0)
	for i, c := range a.to.columns {
		source := a.To.Columns[i]
		// A column that is no longer withheld comes back to its old values. Any other of that name is not ours.
		if other := a.held.column(c.name); other != nil && added[source.Number] && !a.wasWithheld(source) {
			p.setColumnAside(a.held, other, a.At)
		}
		if a.held.column(c.name) == nil && !added[source.Number] && a.Activate == nil {
			return fault.New("column %s of table %s is no longer in Snowflake", c.name, a.to.name).WithFix("%s", a.to.reloadFix())
		}
		if p.fitColumn(a, c, source) {
			continue
		}
		// A table that retains rows follows the stream while its load is under way.
		if a.Activate == nil && !event.Irreplaceable(a.To) {
			return fault.New("in table %s, Snowflake cannot convert column %s to %s", a.to, source.Name, source.Type).WithFix(fixResync, schema.SourceName(a.To))
		}
		matchable = matchable && !slices.Contains(a.to.key, uint32(i))
	}
	p.fitMetadata(a)

	if a.Activate != nil && !event.Irreplaceable(a.To) && !a.To.GetPolicy().GetSparse() && !a.hasOtherColumns() {
		a.fresh = true
	}
	if a.initial != nil {
		p.setInitialValues(a)
	}
	if a.Activate == nil {
		return nil
	}
	if !a.fresh && !matchable && !event.Appends(a.To) {
		p.copyAside(a)
		if a.to.keyed() {
			p.execute(a.to, (*table).deleteSharedKeysStatement)
		}
	}
	p.activate(a)
	return nil
}

// introduce plans the first load of a table, which somebody may have made for it.
func (p *plan) introduce(a *alteration) error {
	if a.Activate == nil {
		return fault.New("table %s is no longer in Snowflake", a.from.name).WithFix("UNDROP it; otherwise it is loaded again by itself")
	}
	a.held = p.tables[a.to.name]
	if err := p.checkTakeover(a.to, a.held); err != nil {
		return err
	}
	sparse := a.To.GetPolicy().GetSparse()
	if a.fresh = a.held == nil || !sparse; a.held == nil {
		a.held = p.createTable(a.to, p.pipeline)
	} else {
		for i, c := range a.to.columns {
			p.fitColumn(a, c, a.To.Columns[i])
		}
		p.fitMetadata(a)
		if !sparse && !a.Overwrite {
			p.do(a.to, func(ctx context.Context, c *commit, t *table) error { return c.session.checkEmpty(ctx, t) })
		}
	}
	p.activate(a)
	return nil
}

// renameColumns sets the dropped columns aside, and gives the others their new names.
func (p *plan) renameColumns(a *alteration) {
	for _, dropped := range a.diff.Dropped {
		if c := a.held.column(snowflakeName(dropped.Name)); c != nil {
			p.retire(a, c)
		}
	}
	columns := make([]*heldColumn, len(a.diff.Renamed))
	for i, pair := range a.diff.Renamed {
		columns[i] = a.held.column(snowflakeName(pair.From.Name))
	}
	for i, c := range columns {
		name := snowflakeName(a.diff.Renamed[i].To.Name)
		if c == nil || c.name == name {
			continue
		}
		if other := a.held.column(name); other != nil && slices.Contains(columns, other) {
			p.renameColumn(a.held, other, temporaryName())
		} else if other != nil {
			p.setColumnAside(a.held, other, a.At)
		}
		p.renameColumn(a.held, c, name)
	}
}

// retire takes a column out of use, and keeps it unless the table is about to lose its rows anyway.
func (p *plan) retire(a *alteration, c *heldColumn) {
	if a.fresh {
		p.spendColumn(a.held, c)
	} else {
		p.setColumnAside(a.held, c, a.At)
	}
}

// fitColumn makes sure that the table has a column, and reports whether all values under its name are still there.
func (p *plan) fitColumn(a *alteration, c column, source *pb.Column) (lossless bool) {
	switch old := a.held.column(c.name); {
	case old == nil:
		p.addColumn(a.held, c)
	case contains(old.sql, c.sql):
	case contains(c.sql, old.sql):
		p.widenColumn(a.held, old, c.sql)
	case a.fresh || !converts(old.sql, source):
		p.retire(a, old)
		p.addColumn(a.held, c)
		return false
	default:
		p.spendColumn(a.held, old)
		added := p.addColumn(a.held, c)
		p.execute(a.to, func(t *table) string {
			return fmt.Sprintf("UPDATE %s SET %s = %s::%s", t.name, quoteName(added.name), quoteName(old.name), c.sql)
		})
	}
	return true
}

func (p *plan) fitMetadata(a *alteration) {
	for _, c := range a.to.metadata() {
		if held := a.held.column(c.name); held == nil {
			p.addColumn(a.held, c)
		} else {
			held.spent = false
		}
	}
	marked, marks := a.from != nil && event.MarksDeletes(a.From), event.MarksDeletes(a.To)
	switch held := a.held.column(deletedColumn.name); {
	case marked && !marks && held != nil:
		held.spent = true
	case marks && !marked && !a.fresh:
		p.execute(a.to, func(t *table) string {
			return fmt.Sprintf("UPDATE %[1]s SET %[2]s = FALSE WHERE %[2]s IS NULL", t.name, deletedColumn.name)
		})
	}
}

// hasOtherColumns reports whether the table has values that a load does not bring.
func (a *alteration) hasOtherColumns() bool {
	count := 0
	for _, c := range a.held.columns {
		if !c.spent {
			count++
		}
	}
	return count > len(a.to.allColumns())
}

// copyAside keeps the rows that the table has at this point of the transaction in a table of their own.
func (p *plan) copyAside(a *alteration) {
	aside, columns := p.createAside(a.held, a.At), slices.Clone(a.held.columns)
	list := func() string {
		return joinEach(columns, ", ", func(_ int, c *heldColumn) string { return quoteName(c.name) })
	}
	names := list()
	p.execute(a.to, func(t *table) string {
		return fmt.Sprintf("INSERT INTO %s (%s) SELECT %s FROM %s", aside, names, list(), t.name)
	})
}

func (p *plan) setInitialValues(a *alteration) {
	if a.fresh {
		p.unused = append(p.unused, a.initial.file)
		return
	}
	p.uploads = append(p.uploads, a.initial.file)
	p.needWorkTable(a.initial.table)
	p.do(a.initial.table, func(ctx context.Context, c *commit, t *table) error {
		return c.withSideFile(ctx, a.initial, c.folder, fmt.Sprintf("UPDATE %s SET %s FROM %s %s", t.name, setList(t.valuesFrom(joined)), t.workName(), joined))
	})
}
