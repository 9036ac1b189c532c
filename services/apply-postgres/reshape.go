package applypostgres

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// reshaping gives one table, already under its new name, the columns and keys of its new description.
// It goes by what the table has, so a change that an administrator has made ahead of us is left as it is.
type reshaping struct {
	*writer
	apply.Alteration
	diff  *schema.Diff
	shape *shape
	// copied says that the table's rows have been copied aside whole.
	copied bool
}

func explainReshaping(table *event.Table, err error) error {
	if !refused(err) {
		return err
	}
	if postgres.HasCode(err, codeForbidden) {
		return fault.New("the target's role may not alter table %s or copy it aside: %w", quotedName(table), postgres.Classify(err)).
			WithFix("grant it CREATE on the schema; for a schema change, make it the table's owner or make the change in the target yourself")
	}
	return fault.New("table %s cannot follow the source's schema change: %w", quotedName(table), postgres.Classify(err)).
		WithFix("remove what is in the way, such as a view on the column, and create it again afterwards; or make the change in the target yourself")
}

func (w *writer) reshape(ctx context.Context, a apply.Alteration) error {
	r := &reshaping{writer: w, Alteration: a, diff: schema.Compare(a.From, a.To)}
	for _, step := range []func(context.Context) error{r.changeKeys, r.removeColumns, r.renameColumns, r.retypeColumns, r.addColumns, r.addKeys, r.saveExtraValues} {
		if r.shape == nil {
			shapes, err := readShapes(ctx, w.conn, []*event.Table{a.To})
			if err != nil || shapes[0] == nil {
				return err // A missing table is created by its load, or noticed by the next write.
			}
			r.shape = shapes[0]
		}
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// run alters the table, after which its shape has to be read again.
func (r *reshaping) run(ctx context.Context, statements ...string) error {
	if len(statements) == 0 {
		return nil
	}
	r.shape = nil
	return r.exec(ctx, r.settled(statements...)...)
}

// settled runs the deferred checks ahead of statements, since a table that has any cannot be altered.
func (r *reshaping) settled(statements ...string) []string {
	if r.triggers == triggersOff {
		return statements
	}
	return slices.Concat([]string{"SET CONSTRAINTS ALL IMMEDIATE", "SET CONSTRAINTS ALL DEFERRED"}, statements)
}

func (r *reshaping) alterTable(action string) string {
	return "ALTER TABLE " + quotedName(r.To) + " " + action
}

func (r *reshaping) alterColumn(name, action string) string {
	return r.alterTable("ALTER COLUMN " + postgres.QuoteIdentifier(name) + " " + action)
}

func (r *reshaping) renameColumn(from, to string) string {
	return r.alterTable("RENAME COLUMN " + postgres.QuoteIdentifier(from) + " TO " + postgres.QuoteIdentifier(to))
}

func (r *reshaping) copyAside() []string {
	if r.copied {
		return nil
	}
	r.copied = true
	aside := postgres.QuoteIdentifier(r.To.Schema, schema.AsideName(r.From.Name, r.At, maxNameBytes))
	statements := []string{"CREATE TABLE " + aside + " AS SELECT * FROM " + r.shape.only(r.To)}
	if r.shape.Secured {
		// Default privileges must not show others what the table's policies hide.
		statements = append(statements, "ALTER TABLE "+aside+" ENABLE ROW LEVEL SECURITY")
	}
	return statements
}

// saveExtraValues copies the table aside if a load is about to remove rows that it cannot pair with its own, and they
// have values in columns that it does not bring.
func (r *reshaping) saveExtraValues(ctx context.Context) error {
	// A table in replace mode is loaded over and over, and would leave a copy each time.
	routine := r.To.GetPolicy().GetMode() == pb.Mode_MODE_REPLACE && len(r.diff.Dropped) == 0
	if r.Activate == nil || r.copied || routine || !rowsReplaceable(r.To) || len(r.To.Key) > 0 && !r.shape.Policied {
		return nil
	}
	t, err := fit(r.To, r.shape, r.triggers)
	if err != nil || len(t.extra) == 0 {
		return err
	}
	lost := "NOT (ROW(" + strings.Join(t.extra, ", ") + ") IS NULL)"
	if !t.policied {
		lost += " AND " + t.unmatched(r.loadedShadows()[r.To.Id].name)
	}
	var loses bool
	err = r.conn.QueryRow(ctx, "SELECT count(*) > 0 FROM "+t.only+" AS t WHERE "+lost, pgx.QueryExecModeExec).Scan(&loses)
	if err != nil || !loses {
		return err
	}
	return r.run(ctx, r.copyAside()...)
}

// empty removes the rows, which a load is about to replace, first copying them if they hold anything more.
func (r *reshaping) empty() (statements []string) {
	if event.Irreplaceable(r.From) || len(r.diff.Dropped) > 0 || len(r.shape.Columns) > len(r.diff.Kept) {
		statements = r.copyAside()
	}
	return append(statements, "DELETE FROM "+r.shape.only(r.To))
}

// primaryKeyChanged compares columns, whatever their names.
func (r *reshaping) primaryKeyChanged() bool {
	return r.From.PrimaryKeyDeferrable != r.To.PrimaryKeyDeferrable || !slices.EqualFunc(r.From.PrimaryKey, r.To.PrimaryKey, func(from, to string) bool {
		return slices.ContainsFunc(r.diff.Kept, func(p schema.Pair) bool { return p.From.Name == from && p.To.Name == to })
	})
}

// changeKeys drops the keys that no longer hold.
func (r *reshaping) changeKeys(ctx context.Context) error {
	var statements []string
	if r.diff.Recreated && !event.Irreplaceable(r.From) {
		statements = r.copyAside()
	}
	flipped := event.Appends(r.From) != event.Appends(r.To)
	rekeyed := flipped || r.diff.Rekeyed || r.From.KeyUnenforced != r.To.KeyUnenforced
	if flipped || rekeyed && !event.Appends(r.To) {
		statements = append(statements, r.empty()...)
	}
	oldKey := event.KeyNames(r.From)
	// Rows that a policy keeps are unique under the key alone.
	primaryHolds := !flipped && !r.primaryKeyChanged() && (!event.Retains(r.To) || containsAll(r.To.PrimaryKey, event.KeyNames(r.To)))
	for _, index := range r.shape.Indexes {
		ofKey := len(oldKey) > 0 && (index.Exclusive && slices.Equal(index.Columns, oldKey) ||
			slices.Equal(index.Columns, slices.Concat(oldKey, []string{positionColumn, sequenceColumn})))
		ofPrimary := index.Primary && slices.Equal(index.Columns, r.From.PrimaryKey)
		switch {
		case ofPrimary && primaryHolds || !ofPrimary && (!ofKey || !rekeyed):
		case index.Constraint != "":
			statements = append(statements, r.alterTable("DROP CONSTRAINT "+postgres.QuoteIdentifier(index.Constraint)))
		default:
			statements = append(statements, "DROP INDEX "+index.Name)
		}
	}
	return r.run(ctx, statements...)
}

// setAside keeps a column under another name, where it gets in nothing's way.
func (r *reshaping) setAside(column *shapeColumn) []string {
	return append(r.release(column), r.renameColumn(column.Name, schema.AsideName(column.Name, r.At, maxNameBytes)))
}

func (r *reshaping) release(column *shapeColumn) (statements []string) {
	if column.Generated {
		statements = append(statements, r.alterColumn(column.Name, "DROP EXPRESSION"))
	}
	if column.NotNull {
		statements = append(statements, r.alterColumn(column.Name, "DROP IDENTITY IF EXISTS"), r.alterColumn(column.Name, "DROP NOT NULL"))
	}
	return statements
}

// recomputed reports whether a generated column has to be made anew.
func (r *reshaping) recomputed(pair schema.Pair) bool {
	uses := func(retyped schema.Pair) bool {
		return retyped == pair || retyped.From.TypeOid != retyped.To.TypeOid && strings.Contains(pair.From.Expression, retyped.From.Name)
	}
	changed := pair.From.Expression != pair.To.Expression && (r.Activate != nil || pair.From.Expression == "")
	return pair.To.Expression != "" && (changed || slices.ContainsFunc(r.diff.Retyped, uses))
}

func (r *reshaping) removeColumns(ctx context.Context) error {
	var statements []string
	drop := func(name string) {
		statements = append(statements, r.alterTable("DROP COLUMN IF EXISTS "+postgres.QuoteIdentifier(name)+" RESTRICT"))
	}
	for _, pair := range r.diff.Kept {
		switch column := r.shape.column(pair.From.Name); {
		case column == nil:
		case r.recomputed(pair):
			drop(column.Name)
		case column.Generated && pair.To.Expression == "":
			statements = append(statements, r.alterColumn(column.Name, "DROP EXPRESSION"))
		}
	}
	// Generated columns come first, since they may use the others.
	dropped := slices.SortedStableFunc(slices.Values(r.diff.Dropped), func(a, b *pb.Column) int { return len(b.Expression) - len(a.Expression) })
	for _, gone := range dropped {
		if column := r.shape.column(gone.Name); column != nil && r.copied {
			drop(column.Name)
		} else if column != nil {
			statements = append(statements, r.setAside(column)...)
		}
	}
	for _, withheld := range r.diff.Withheld {
		if column := r.shape.column(withheld.Name); column != nil {
			statements = append(statements, r.release(column)...)
		}
	}
	for _, column := range metaColumns(r.From) {
		if !slices.Contains(metaColumns(r.To), column) {
			drop(column.name)
		}
	}
	return r.run(ctx, statements...)
}

func (r *reshaping) renameColumns(ctx context.Context) error {
	var first, second []string
	for _, pair := range r.diff.Renamed {
		if spare := fmt.Sprint("_tailrace_moving_", pair.To.Number); r.shape.column(pair.From.Name) != nil {
			first, second = append(first, r.renameColumn(pair.From.Name, spare)), append(second, r.renameColumn(spare, pair.To.Name))
		}
	}
	return r.run(ctx, slices.Concat(first, second)...)
}

func (r *reshaping) retypeColumns(ctx context.Context) error {
	before := r.shape
	for _, wanted := range r.To.Columns {
		column := before.column(wanted.Name)
		recollated := slices.ContainsFunc(r.diff.Retyped, func(p schema.Pair) bool { return p.To == wanted && p.From.Collation != wanted.Collation })
		if column == nil || column.Type == wanted.Type && !recollated {
			continue
		}
		r.shape = before
		if err := r.retype(ctx, column, wanted); err != nil {
			return err
		}
		r.shape = nil
	}
	return nil
}

// retype converts a column's values if it can. Where the source has converted them some other way, a load follows.
func (r *reshaping) retype(ctx context.Context, column *shapeColumn, wanted *pb.Column) error {
	name := postgres.QuoteIdentifier(column.Name)
	using := func(value string) string { return r.alterColumn(column.Name, "TYPE "+typeSQL(wanted)+" USING "+value) }
	convert := func(via string) []string {
		statements := []string{using(name + via + "::" + wanted.UnmodifiedType)}
		if event.Irreplaceable(r.To) {
			// No load brings these values back, so they must survive the way there and back. Dividing by zero says no.
			statements = slices.Insert(statements, 0, fmt.Sprintf("SELECT 1 / (count(*) = 0)::int FROM %s WHERE %s%s::%s%[3]s::%[5]s::text IS DISTINCT FROM %[2]s::text",
				r.shape.only(r.To), name, via, wanted.Type, column.Type))
		}
		return statements
	}
	statements := convert("")
	for _, way := range [][]string{statements, convert("::text")} {
		if converted, err := r.attempt(ctx, r.settled(way...)...); converted || err != nil {
			return err
		}
	}
	inKey := slices.Contains(event.KeyNames(r.To), column.Name) || slices.Contains(r.To.PrimaryKey, column.Name)
	switch {
	case event.Appends(r.To) || event.Irreplaceable(r.To) && !inKey:
		// What forbids any change of type, as a view does, would go on using the column that is set aside.
		probe := []string{"SAVEPOINT probe", r.alterColumn(column.Name, "TYPE "+column.Type), "ROLLBACK TO probe", "RELEASE probe"}
		return r.run(ctx, append(probe, r.setAside(column)...)...)
	case r.Activate == nil && !event.Irreplaceable(r.To):
		return r.run(ctx, statements...) // For its error.
	case inKey:
		return r.run(ctx, append(r.empty(), using("NULL"))...)
	default:
		return r.run(ctx, append(r.release(column), r.alterColumn(column.Name, "DROP DEFAULT"), using("NULL"))...)
	}
}

// addColumns leaves them nullable: the catalog is ahead of the stream, which may still bring a NULL.
func (r *reshaping) addColumns(ctx context.Context) error {
	statements := missingMetaSQL(r.To, r.shape)
	for _, wanted := range slices.Concat(r.To.Columns, r.To.GeneratedColumns) {
		initial := ""
		if wanted.InitialValue != nil && slices.Contains(r.diff.Added, wanted) {
			initial = postgres.QuoteLiteral(*wanted.InitialValue) + "::" + wanted.UnmodifiedType
		}
		relaxed := event.Appends(r.To) || slices.ContainsFunc(r.diff.Kept, func(p schema.Pair) bool { return p.To == wanted && p.From.NotNull && !wanted.NotNull })
		switch column := r.shape.column(wanted.Name); {
		case column == nil && initial != "":
			statements = append(statements, r.alterTable("ADD COLUMN "+columnSQL(wanted)+" DEFAULT "+initial), r.alterColumn(wanted.Name, "DROP DEFAULT"))
		case column == nil:
			statements = append(statements, r.alterTable("ADD COLUMN "+columnSQL(wanted)))
		case column.NotNull && relaxed:
			statements = append(statements, r.alterColumn(wanted.Name, "DROP NOT NULL"))
		case r.Activate == nil && wanted.Expression == "" && slices.Contains(r.diff.Added, wanted):
			name := postgres.QuoteIdentifier(wanted.Name)
			value := "NULL"
			if initial != "" {
				value = initial
			}
			statements = append(statements, fmt.Sprintf("UPDATE %s SET %s = %s WHERE %[2]s::text IS DISTINCT FROM (%[3]s)::text", r.shape.only(r.To), name, value))
		}
	}
	return r.run(ctx, statements...)
}

// addKeys leaves a table alone whose rows can still be found: they are older than the catalog, and need not obey a
// new primary key yet.
func (r *reshaping) addKeys(ctx context.Context) error {
	table := r.To
	if _, indexed := r.shape.keyOperators(event.KeyNames(table)); indexed && !r.diff.Rekeyed {
		return nil
	}
	return addKeys(ctx, r.conn, table, missingKeys(quotedName(table), table, r.shape))
}
