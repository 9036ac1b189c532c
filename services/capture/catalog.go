package capture

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// catalogRules say which tables are wanted and what the server can do.
type catalogRules struct {
	*config.Config
	version int
	// remembered holds what the configuration's options have been found to mean, by table.
	remembered map[uint32]*pb.TableRule
}

// catalog is one read of the source's tables. It is never modified.
type catalog struct {
	// tables are those that are selected and can be replicated, sorted by name.
	tables []*sourceTable
	byID   map[uint32]*sourceTable
	// misconfigured are selected tables whose options do not fit them, refused those that need some other attention,
	// and skipped those that are simply not published.
	misconfigured, refused, skipped []error
	names                           [][2]string
	// existing are all tables, and unfit those that are selected but not among tables.
	existing, unfit []uint32
	types           map[uint32]typeRow
	// publication is nil if it does not exist.
	publication *publicationRow
	published   map[uint32]publishedRow
	hash        uint64
	// head is where the WAL ended just before the read.
	head event.LSN
}

type sourceTable struct {
	*event.Table
	partitioned bool
	// files lists "oid:file node" for each relation that holds the table's rows, in order of OID.
	files string
	// equals is the operator that finds a row, for each column of the key.
	equals []string
	// condition, if set, is the row filter as the publication words it, which follows renamed columns.
	condition string
	// filterTrial is a query that is valid only if the row filter uses no column that it must not.
	filterTrial string
	mask        columnMask
}

func (t *sourceTable) quoted() string { return postgres.QuoteIdentifier(t.Schema, t.Name) }

// only names the table in SQL so that it includes partitions, but not tables that merely inherit from it.
func (t *sourceTable) only() string {
	if t.partitioned {
		return t.quoted()
	}
	return "ONLY " + t.quoted()
}

// where returns the condition that the table's rows must meet.
func (t *sourceTable) where() string { return "(" + cmp.Or(t.condition, t.Filter, "true") + "\n)" }

// catalogBuilder indexes catalog rows by table.
type catalogBuilder struct {
	*catalog
	rules       catalogRules
	columns     map[uint32][]columnRow
	indexes     map[uint32][]indexRow
	children    map[uint32][]relationRow
	definitions map[definitionID]definitionRow
	badFilters  map[uint32]error
	relations   map[uint32]relationRow
	nameSet     map[[2]string]bool
	lineages    map[uint32]lineage
	// heirs are the tables that are no partitions, by the table whose options they are remembered to have.
	heirs map[uint32][]relationRow
}

func buildCatalog(rows *catalogRows, rules catalogRules) *catalog {
	c := &catalog{byID: make(map[uint32]*sourceTable), types: make(map[uint32]typeRow), published: make(map[uint32]publishedRow)}
	b := catalogBuilder{
		catalog: c, rules: rules, badFilters: rows.badFilters, definitions: make(map[definitionID]definitionRow),
		columns:   groupBy(rows.columns, func(r columnRow) uint32 { return r.Table }),
		indexes:   groupBy(rows.indexes, func(r indexRow) uint32 { return r.Table }),
		children:  groupBy(rows.relations, func(r relationRow) uint32 { return r.Parent }),
		relations: make(map[uint32]relationRow), nameSet: make(map[[2]string]bool), lineages: make(map[uint32]lineage),
		heirs: make(map[uint32][]relationRow),
	}
	for _, row := range b.children[0] {
		for _, origin := range rules.remembered[row.ID].GetOrigins() {
			if heirs := b.heirs[origin.Parent]; origin.Parent != 0 && (len(heirs) == 0 || heirs[len(heirs)-1].ID != row.ID) {
				b.heirs[origin.Parent] = append(heirs, row)
			}
		}
	}
	for _, row := range rows.types {
		c.types[row.OID] = row
	}
	for _, row := range rows.definitions {
		b.definitions[definitionID{row.Kind == collationKind, row.OID}] = row
	}
	for _, row := range rows.published {
		c.published[row.Table] = row
	}
	for _, row := range rows.relations {
		c.existing, b.relations[row.ID], b.nameSet[[2]string{row.Schema, row.Name}] = append(c.existing, row.ID), row, true
	}
	if len(rows.publication) > 0 {
		c.publication = &rows.publication[0]
	}

	var versions []byte
	for _, relation := range b.children[0] {
		c.names = append(c.names, [2]string{relation.Schema, relation.Name})
		schema, name := rules.listedAs(relation, b.nameSet)
		if name == "" && !rules.Taken(relation.Schema, relation.Name) {
			continue
		}
		streamed := rules.Streams(relation.Schema, relation.Name) || name != "" && rules.Streams(schema, name)
		if err := b.skip(relation); streamed && err != nil {
			c.skipped = append(c.skipped, err)
		} else if err := b.refuse(relation, streamed); err != nil {
			c.refused = append(c.refused, err)
		} else if table, err := b.describe(relation, streamed); err != nil {
			c.misconfigured = append(c.misconfigured, err)
		} else {
			c.tables, c.byID[table.Id] = append(c.tables, table), table
			versions = binary.BigEndian.AppendUint64(versions, table.Version)
			continue
		}
		c.unfit, versions = append(c.unfit, relation.ID), binary.BigEndian.AppendUint32(versions, relation.ID)
	}
	c.hash = event.Hash(versions)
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

// maxLeftOutShown keeps a report within one message.
const maxLeftOutShown = 100

// leftOut says which selected tables are not replicated, and why.
func (c *catalog) leftOut() []string {
	var reasons []string
	all := slices.Concat(c.misconfigured, c.refused, c.skipped)
	for _, reason := range all[:min(len(all), maxLeftOutShown)] {
		reasons = append(reasons, fault.Text(reason))
	}
	if len(all) > maxLeftOutShown {
		reasons = append(reasons, fmt.Sprintf("and %d more tables", len(all)-maxLeftOutShown))
	}
	return reasons
}
