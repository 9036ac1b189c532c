package capture

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// describer builds the description of one table.
type describer struct {
	*catalogBuilder
	relation relationRow
	rows     []columnRow
	// identityNames are sorted.
	identityNames []string
	lineage
	table *sourceTable
	// positions finds a column among those that rows carry, by its number.
	positions map[int16]uint32
}

// describe describes a table that has not been refused. It fails if the table's options do not fit it.
func (b *catalogBuilder) describe(relation relationRow, streamed bool) (*sourceTable, error) {
	d := &describer{
		catalogBuilder: b, relation: relation, rows: b.columns[relation.ID], identityNames: b.identity(relation),
		positions: make(map[int16]uint32),
		table: &sourceTable{partitioned: relation.Kind == "p", Table: &event.Table{
			Id: relation.ID, Schema: relation.Schema, Name: relation.Name, Unpublished: !streamed, Parents: relation.Inherits,
		}},
	}
	if err := d.applyRule(); err != nil {
		return nil, err
	}
	d.describeColumns()
	if len(d.table.Columns) == 0 {
		return nil, fault.New("all columns of table %s are excluded", d.table.quoted()).WithFix("list the table under exclude: instead")
	}
	if err := cmp.Or(d.chooseKey(), d.checkFilter()); err != nil {
		return nil, err
	}
	if d.table.partitioned && d.table.Rule != nil {
		d.describeHeirs()
	}
	if schema, name := b.rules.listedAs(relation, b.nameSet); name != "" {
		d.table.Rule = cmp.Or(d.table.Rule, &pb.TableRule{TableId: relation.ID, Schema: relation.Schema, Table: relation.Name})
		d.table.Rule.ListedSchema, d.table.Rule.ListedTable = schema, name
	}
	estimate := d.describeStorage()
	// Marshalling fails only on text that is not UTF-8, which refuse rules out for all but a type's labels.
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(d.table.Table)
	if err != nil {
		return nil, fault.New("a type of table %s has a name or label that is not valid UTF-8", d.table.quoted()).WithFix("rename it" + orExclude)
	}
	d.table.Version, d.table.EstimatedRows = event.Hash(encoded), estimate
	return d.table, nil
}

func (d *describer) describeColumns() {
	table, full := d.table, d.relation.Identity == "f"
	var layout, sent []event.LayoutColumn
	shape, leaves := event.Shape(full, nil), d.leaves(d.relation)
	required := dependencies{definitions: d.definitions}
	for _, row := range d.rows {
		_, isIdentity := slices.BinarySearch(d.identityNames, row.Name)
		wire := event.LayoutColumn{Name: row.Name, Type: row.TypeOID, Modifier: row.Modifier, Identity: isIdentity}
		if d.sent(row) {
			sent, table.mask.sent = append(sent, wire), append(table.mask.sent, sentColumn{int32(row.Number), row.TypeOID})
		}
		if generated(row) {
			table.mask.computed = append(table.mask.computed, row)
		}
		if table.mask.withholds(int32(row.Number)) {
			table.Withheld = append(table.Withheld, int32(row.Number))
			continue
		}
		column := &pb.Column{
			Name: row.Name, Number: int32(row.Number), Type: row.Type, UnmodifiedType: row.UnmodifiedType, TypeOid: row.TypeOID,
			NotNull: row.NotNull, Collation: row.Collation, Expression: row.Expression, Identity: isIdentity,
		}
		column.ValueTypeOid, column.ValueTypeModifier = d.valueType(row.TypeOID, row.Modifier)
		required.add(definitionID{true, row.CollationOID}, definitionID{false, row.TypeOID})
		if generated(row) {
			table.GeneratedColumns = append(table.GeneratedColumns, column)
			continue
		}
		shape = event.ExtendShape(shape, wire)
		column.Shape, column.InitialValue = shape, row.InitialValue
		if table.partitioned {
			column.InitialValue, column.InitialValueVaries = d.initialValue(leaves, row.Name)
		}
		d.positions[row.Number] = uint32(len(table.Columns))
		table.Columns, layout = append(table.Columns, column), append(layout, wire)
	}
	table.Layout, table.Dependencies, table.mask.sentLayout = event.Layout(full, layout), required.ordered, event.Layout(full, sent)
	if table.Rule != nil {
		table.Rule.SentLayout = table.mask.sentLayout
		for _, column := range table.mask.sent {
			table.Rule.SentNumbers = append(table.Rule.SentNumbers, column.number)
		}
	}
}

// initialValue returns what a column of a partitioned table holds in rows older than itself. Each partition has its own say.
func (d *describer) initialValue(leaves []relationRow, name string) (value *string, varies bool) {
	for i, leaf := range leaves {
		for _, row := range d.columns[leaf.ID] {
			switch {
			case row.Name != name:
			case i == 0:
				value = row.InitialValue
			case (value == nil) != (row.InitialValue == nil) || value != nil && *value != *row.InitialValue:
				return nil, true
			}
		}
	}
	return value, false
}

func (d *describer) chooseKey() error {
	table, full := d.table, d.relation.Identity == "f"
	carried := func(numbers []int16) bool {
		return !slices.ContainsFunc(numbers, func(n int16) bool { _, has := d.positions[n]; return !has })
	}
	key := d.identityIndex(d.relation)
	if key != nil && !carried(key.Columns) {
		if !table.Unpublished {
			return fault.New("the column list of table %s leaves out part of its key", table.quoted()).
				WithFix("keep the key's columns, or give the table a replica identity without them")
		}
		key = nil
	}
	for _, index := range d.indexes[d.relation.ID] {
		if !index.Primary || slices.ContainsFunc(index.Columns, func(n int16) bool { return table.mask.withholds(int32(n)) }) {
			continue
		}
		table.PrimaryKeyDeferrable = !index.Immediate
		for _, number := range index.Columns {
			table.PrimaryKey = append(table.PrimaryKey, d.rows[slices.IndexFunc(d.rows, func(c columnRow) bool { return c.Number == number })].Name)
		}
		// A full identity includes the primary key, which finds a row far faster than all its values do.
		if (full || table.Unpublished) && index.Immediate && carried(index.Columns) {
			key = &index
		}
	}

	configured, err := d.numbersOf(d.rule.Key, "key")
	switch {
	case err != nil:
		return err
	case len(configured) == 0 || key != nil && slices.Equal(slices.Sorted(slices.Values(configured)), slices.Sorted(slices.Values(key.Columns))):
	case key != nil:
		return fault.New("table %s already has another key than the one configured", table.quoted()).WithFix("remove its key:")
	case !carried(configured):
		return fault.New("the key configured for table %s has a generated or excluded column", table.quoted()).WithFix("choose other columns for its key:")
	default:
		key, table.KeyUnenforced = &indexRow{Columns: configured, Equals: slices.Repeat([]string{"="}, len(configured))}, true
	}
	if key != nil {
		for _, number := range key.Columns {
			table.Key = append(table.Key, d.positions[number])
		}
		table.equals = key.Equals
	}
	return nil
}

func (d *describer) checkFilter() error {
	table := d.table
	if managed := d.rules.Source.ManagePublication; !managed && !table.Unpublished {
		if table.Filter = d.published[table.Id].Filter; d.rule.Where != "" {
			return fault.New("table %s has a where:, but Tailrace does not manage the publication", table.quoted()).
				WithFix("put the filter into the publication, where it is picked up, and remove where:")
		}
		return nil
	}
	if table.Filter = d.rule.Where; table.Filter == "" {
		return nil
	}
	if d.publishes(table, true) {
		table.condition = d.published[table.Id].Filter
	}
	var allowed []string
	for _, row := range d.rows {
		if table.Unpublished || slices.Contains(d.identityNames, row.Name) {
			allowed = append(allowed, "NULL::"+row.Type+" AS "+postgres.QuoteIdentifier(row.Name))
		}
	}
	table.filterTrial = "SELECT FROM (SELECT " + strings.Join(allowed, ", ") + ") AS " + postgres.QuoteIdentifier(table.Name) + " WHERE " + table.where()
	switch err := d.badFilters[table.Id]; {
	case d.rules.version < 15 && !table.Unpublished:
		return fault.New("table %s has a where:, which needs PostgreSQL 15 or later in the source", table.quoted()).WithFix("remove it, or give the table mode: replace")
	case err != nil:
		return fault.New("the where: of table %s is no condition on its replica identity (%s): %w", table.quoted(), strings.Join(d.identityNames, ", "), err).
			WithFix("correct it; to filter on other columns, first run ALTER TABLE %s REPLICA IDENTITY FULL, or its updates would fail", table.quoted())
	}
	return nil
}

func (d *describer) describeStorage() (estimatedRows uint64) {
	var versions []byte
	for _, row := range d.rows {
		versions = append(append(versions, row.LastWrittenByTransaction...), ' ')
	}
	storage := &pb.Storage{
		FileNode: d.relation.FileNode, ColumnsVersion: event.Hash(versions), PublicationEntry: d.published[d.relation.ID].Entry,
		LastColumn: int32(d.relation.LastColumn), DroppedColumns: int32(int(d.relation.LastColumn) - len(d.rows)),
		Partitions: make(map[uint32]uint32), Attachments: make(map[uint32]*pb.Storage_Attachment),
	}
	leaves := d.leaves(d.relation)
	slices.SortFunc(leaves, func(a, b relationRow) int { return cmp.Compare(a.ID, b.ID) })
	files := make([]string, len(leaves))
	for i, leaf := range leaves {
		files[i], estimatedRows = fmt.Sprintf("%d:%d", leaf.ID, leaf.FileNode), estimatedRows+uint64(max(leaf.Rows, 0))
		if d.table.partitioned {
			storage.Partitions[leaf.ID] = leaf.FileNode
			var path []byte
			for at := leaf; at.Parent != 0; at = d.relations[at.Parent] {
				path = append(append(path, at.AttachedByTransaction...), ' ')
			}
			storage.Attachments[leaf.ID] = &pb.Storage_Attachment{Name: strings.ToValidUTF8(leaf.Schema+"."+leaf.Name, "?"), Version: event.Hash(path)}
		}
	}
	d.table.Storage, d.table.files = storage, strings.Join(files, ",")
	return estimatedRows
}
