package capture

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// A table's options and its selection may come from another name than its present one: a name that it had, that of
// the table it was a partition of, or that of a table it inherits from.

// absentColumn is the number of a configured column that was dropped before a partition or child could have it.
const absentColumn = 0

// ruleFor returns a table's options, and the remembered names that add to those of its present one.
func ruleFor(settings *config.Config, schema, table string, remembered *pb.TableRule) (config.Rule, *pb.TableRule) {
	rule, known := settings.Rule(schema, table), &pb.TableRule{Schema: schema, Table: table}
	for _, origin := range remembered.GetOrigins() {
		other := settings.Rule(origin.Schema, origin.Table)
		if origin.Parent != 0 {
			other.Key = nil
		}
		if narrow(&rule, other, settings.OwnsColumnList(schema, table)) {
			known.Origins = append(known.Origins, origin)
		}
	}
	return rule, known
}

// bequest returns the names whose options a table passes on to its partitions and children.
func bequest(id uint32, rule *pb.TableRule) []*pb.TableRule_Origin {
	origins := []*pb.TableRule_Origin{{Schema: rule.Schema, Table: rule.Table, Parent: id}}
	for _, origin := range rule.Origins {
		origins = append(origins, &pb.TableRule_Origin{Schema: origin.Schema, Table: origin.Table, Parent: id})
	}
	return origins
}

// union returns first, followed by what else second has.
func union[M proto.Message](first, second []M) []M {
	all := slices.Clone(first)
	for _, m := range second {
		if !slices.ContainsFunc(all, func(other M) bool { return proto.Equal(m, other) }) {
			all = append(all, m)
		}
	}
	return all
}

// narrow adds other's options to a rule, and reports whether that changed it. Unless the rule's column list is final,
// a column must then pass both lists, so the rule may have Columns as well as ExcludeColumns.
func narrow(rule *config.Rule, other config.Rule, final bool) (changed bool) {
	if rule.Where == "" && other.Where != "" {
		rule.Where, changed = other.Where, true
	}
	if len(rule.Key) == 0 && len(other.Key) > 0 {
		rule.Key, changed = other.Key, true
	}
	if !final {
		excluded := slices.Clone(other.ExcludeColumns)
		if len(rule.Columns) == 0 && len(other.Columns) > 0 {
			rule.Columns, changed = other.Columns, true
		} else if len(other.Columns) > 0 {
			excluded = append(excluded, slices.DeleteFunc(slices.Clone(rule.Columns), func(name string) bool { return slices.Contains(other.Columns, name) })...)
		}
		for _, name := range excluded {
			if !slices.Contains(rule.ExcludeColumns, name) {
				rule.ExcludeColumns, changed = append(rule.ExcludeColumns, name), true
			}
		}
	}
	if changed {
		rule.Entry = cmp.Or(rule.Entry, other.Entry)
	}
	return changed
}

// lineage is a table's options, the names that have them, and what their columns have meant in the table.
type lineage struct {
	rule  config.Rule
	known *pb.TableRule
	meant []*pb.TableRule_Column
}

// lineageOf adds to a table's own options the column lists and filters of the tables that it inherits from.
func (b *catalogBuilder) lineageOf(relation relationRow) lineage {
	if l, found := b.lineages[relation.ID]; found {
		return l
	}
	remembered := b.rules.remembered[relation.ID]
	l, names := lineage{meant: remembered.GetColumns()}, &pb.TableRule{Origins: remembered.GetOrigins()}
	for _, id := range relation.Inherits {
		if parent, found := b.relations[id]; found {
			from := b.lineageOf(parent)
			names.Origins, l.meant = union(names.Origins, bequest(id, from.known)), union(l.meant, b.translate(from.meant, id, relation.ID))
		}
	}
	l.rule, l.known = ruleFor(b.rules.Config, relation.Schema, relation.Name, names)
	b.lineages[relation.ID] = l
	return l
}

// translate renumbers a table's columns for a partition or child of it, which has them under the same names.
func (b *catalogBuilder) translate(columns []*pb.TableRule_Column, from, to uint32) []*pb.TableRule_Column {
	translated := make([]*pb.TableRule_Column, len(columns))
	for i, column := range columns {
		translated[i] = &pb.TableRule_Column{Name: column.Name, Number: absentColumn}
		at := slices.IndexFunc(b.columns[from], func(c columnRow) bool { return int32(c.Number) == column.Number })
		for _, row := range b.columns[to] {
			if at >= 0 && row.Name == b.columns[from][at].Name {
				translated[i].Number = int32(row.Number)
			}
		}
	}
	return translated
}

// describeHeirs records what the table's rule means in each partition. One that has been detached stays on record,
// since a target may store this description before it stores the partition's own.
func (d *describer) describeHeirs() {
	rule := d.table.Rule
	add := func(id uint32, columns []*pb.TableRule_Column) {
		i := slices.IndexFunc(rule.Heirs, func(h *pb.TableRule_Heirs) bool {
			return slices.EqualFunc(h.Columns, columns, func(a, b *pb.TableRule_Column) bool { return proto.Equal(a, b) })
		})
		if i < 0 {
			i, rule.Heirs = len(rule.Heirs), append(rule.Heirs, &pb.TableRule_Heirs{Columns: columns})
		}
		rule.Heirs[i].TableIds = append(rule.Heirs[i].TableIds, id)
	}
	for below := slices.Clone(d.children[d.relation.ID]); len(below) > 0; below = append(below[1:], d.children[below[0].ID]...) {
		add(below[0].ID, d.translate(rule.Columns, d.relation.ID, below[0].ID))
	}
	for _, former := range d.heirs[d.relation.ID] {
		add(former.ID, d.rules.remembered[former.ID].GetColumns())
	}
}

// listedAs returns the name by which a list of tables has a table, if any does. A renamed table keeps that name until
// another table takes it. names are those of all tables.
func (r catalogRules) listedAs(relation relationRow, names map[[2]string]bool) (schema, table string) {
	if r.Listed(relation.Schema, relation.Name) {
		return relation.Schema, relation.Name
	}
	was := r.remembered[relation.ID]
	schema, table = was.GetListedSchema(), was.GetListedTable()
	if table == "" || names[[2]string{schema, table}] || !r.Listed(schema, table) || r.Tables.Excludes(relation.Schema, relation.Name) {
		return "", ""
	}
	return schema, table
}
