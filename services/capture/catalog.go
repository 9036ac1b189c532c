package capture

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// catalogRules say which tables are wanted and what the server can do.
type catalogRules struct {
	selection   config.Selection
	publication string
	managed     bool
	version     int
}

// catalog is one read of the source's tables. It is never modified.
type catalog struct {
	// tables are those that are selected and can be replicated, sorted by name.
	tables []*sourceTable
	byID   map[uint32]*sourceTable
	// refused are selected tables that need the user's attention, and skipped those that are simply not published.
	refused, skipped []error
	names            [][2]string
	types            map[uint32]typeRow
	// publication is nil if it does not exist.
	publication *publicationRow
	published   map[uint32]publishedRow
	hash        uint64
}

type sourceTable struct {
	*event.Table
	partitioned bool
	// files lists "oid:file node" for each relation that holds the table's rows, in order of OID.
	files string
}

func (t *sourceTable) quoted() string { return postgres.QuoteIdentifier(t.Schema, t.Name) }

// only names the table in SQL so that it includes partitions, but not tables that merely inherit from it.
func (t *sourceTable) only() string {
	if t.partitioned {
		return t.quoted()
	}
	return "ONLY " + t.quoted()
}

// catalogBuilder indexes catalog rows by table.
type catalogBuilder struct {
	*catalog
	rules    catalogRules
	columns  map[uint32][]columnRow
	indexes  map[uint32][]indexRow
	children map[uint32][]relationRow
}

func buildCatalog(rows *catalogRows, rules catalogRules) *catalog {
	c := &catalog{byID: make(map[uint32]*sourceTable), types: make(map[uint32]typeRow), published: make(map[uint32]publishedRow)}
	b := catalogBuilder{
		catalog: c, rules: rules,
		columns:  groupBy(rows.columns, func(r columnRow) uint32 { return r.Table }),
		indexes:  groupBy(rows.indexes, func(r indexRow) uint32 { return r.Table }),
		children: groupBy(rows.relations, func(r relationRow) uint32 { return r.Parent }),
	}
	for _, row := range rows.types {
		c.types[row.OID] = row
	}
	for _, row := range rows.published {
		c.published[row.Table] = row
	}
	if len(rows.publication) > 0 {
		c.publication = &rows.publication[0]
	}

	var fingerprint []byte
	for _, relation := range b.children[0] {
		c.names = append(c.names, [2]string{relation.Schema, relation.Name})
		if !rules.selection.Includes(relation.Schema, relation.Name) {
			continue
		}
		if err := b.skip(relation); err != nil {
			c.skipped = append(c.skipped, err)
			continue
		}
		if err := b.refuse(relation); err != nil {
			c.refused = append(c.refused, err)
			continue
		}
		table, estimate := b.describe(relation)
		// Marshalling fails only on a name that is not UTF-8, which refuse rules out.
		fingerprint, _ = proto.MarshalOptions{Deterministic: true}.MarshalAppend(fingerprint, table.Table)
		table.EstimatedRows = estimate
		c.tables, c.byID[table.Id] = append(c.tables, table), table
	}
	c.hash = event.Hash(fingerprint)
	return c
}

func groupBy[T any](rows []T, key func(T) uint32) map[uint32][]T {
	groups := make(map[uint32][]T)
	for _, row := range rows {
		groups[key(row)] = append(groups[key(row)], row)
	}
	return groups
}

// leaves returns the relations that hold a table's rows.
func (b *catalogBuilder) leaves(relation relationRow) []relationRow {
	if relation.Kind != "p" {
		return []relationRow{relation}
	}
	var leaves []relationRow
	for _, child := range b.children[relation.ID] {
		leaves = append(leaves, b.leaves(child)...)
	}
	return leaves
}

// identityIndex returns the index whose columns the source sends to identify a row, if it uses one.
func (b *catalogBuilder) identityIndex(relation relationRow) *indexRow {
	for _, index := range b.indexes[relation.ID] {
		if index.Immediate && (relation.Identity == "d" && index.Primary || relation.Identity == "i" && index.Identity) {
			return &index
		}
	}
	return nil
}

// identity returns the columns that the source sends to identify a row, sorted by name.
func (b *catalogBuilder) identity(relation relationRow) []string {
	index := b.identityIndex(relation)
	var names []string
	for _, column := range b.columns[relation.ID] {
		if relation.Identity == "f" || index != nil && slices.Contains(index.Columns, column.Number) {
			names = append(names, column.Name)
		}
	}
	slices.Sort(names)
	return names
}

func (b *catalogBuilder) describe(relation relationRow) (described *sourceTable, estimatedRows uint64) {
	table := &event.Table{Id: relation.ID, Schema: relation.Schema, Name: relation.Name}
	identity := b.identity(relation)
	var layout []event.LayoutColumn
	var versions []byte
	position, names := make(map[int16]uint32), make(map[int16]string)
	for _, row := range b.columns[relation.ID] {
		column := &pb.Column{
			Name: row.Name, Number: int32(row.Number), Type: row.Type, UnmodifiedType: row.UnmodifiedType,
			NotNull: row.NotNull, Collation: row.Collation, Expression: row.Expression,
		}
		column.ValueTypeOid, column.ValueTypeModifier = b.valueType(row.TypeOID, row.Modifier)
		versions, names[row.Number] = append(append(versions, row.LastWrittenByTransaction...), ' '), row.Name
		if row.Expression != "" {
			table.GeneratedColumns = append(table.GeneratedColumns, column)
			continue
		}
		_, isIdentity := slices.BinarySearch(identity, row.Name)
		position[row.Number] = uint32(len(table.Columns))
		table.Columns = append(table.Columns, column)
		layout = append(layout, event.LayoutColumn{Name: row.Name, Type: row.TypeOID, Modifier: row.Modifier, Identity: isIdentity})
	}
	table.Layout = event.Layout(relation.Identity == "f", layout)

	key := b.identityIndex(relation)
	for _, index := range b.indexes[relation.ID] {
		if !index.Primary {
			continue
		}
		table.PrimaryKeyDeferrable = !index.Immediate
		sent := true
		for _, number := range index.Columns {
			_, isSent := position[number]
			table.PrimaryKey, sent = append(table.PrimaryKey, names[number]), sent && isSent
		}
		// A full identity includes the primary key, which finds a row far faster than all its values do.
		if relation.Identity == "f" && index.Immediate && sent {
			key = &index
		}
	}
	if key != nil {
		for _, number := range key.Columns {
			table.Key = append(table.Key, position[number])
		}
	}

	leaves := b.leaves(relation)
	slices.SortFunc(leaves, func(a, b relationRow) int { return cmp.Compare(a.ID, b.ID) })
	files := make([]string, len(leaves))
	for i, leaf := range leaves {
		files[i], estimatedRows = fmt.Sprintf("%d:%d", leaf.ID, leaf.FileNode), estimatedRows+uint64(max(leaf.Rows, 0))
	}
	described = &sourceTable{Table: table, partitioned: relation.Kind == "p", files: strings.Join(files, ",")}
	table.Storage = &pb.Storage{FileNode: relation.FileNode, ColumnsVersion: event.Hash(versions), PublicationEntry: b.published[relation.ID].Entry}
	if described.partitioned {
		table.Storage.Partitions = event.Hash([]byte(described.files))
	}
	return described, estimatedRows
}

// valueType resolves a declared type to the one whose encoding its values have.
func (c *catalog) valueType(oid uint32, modifier int32) (uint32, int32) {
	for {
		derived, found := c.types[oid]
		switch {
		case !found:
			return oid, modifier
		case derived.Base == 0:
			return pgtype.TextOID, -1
		}
		oid, modifier = derived.Base, max(modifier, derived.Modifier)
	}
}

// leftOut says which selected tables are not replicated, and why.
func (c *catalog) leftOut() []string {
	var reasons []string
	for _, reason := range slices.Concat(c.refused, c.skipped) {
		reasons = append(reasons, fault.Text(reason))
	}
	return reasons
}
