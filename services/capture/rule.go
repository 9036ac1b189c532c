package capture

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// ruleMemory holds what the configuration's names have been found to mean, here or by a target earlier.
// That is how an exclusion follows its column, and its table, through a rename.
type ruleMemory struct {
	mu      sync.Mutex
	byTable map[uint32]*pb.TableRule
	// layouts holds the numbers of the columns that pgoutput sends, by table and layout.
	layouts map[[2]uint64][]int32
}

// remember adds to what is known. What a target has stored outranks what this process has made of today's names,
// and so comes first.
func (m *ruleMemory) remember(rule *pb.TableRule, stored bool) {
	if rule == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.byTable == nil {
		m.byTable, m.layouts = make(map[uint32]*pb.TableRule), make(map[[2]uint64][]int32)
	}
	own := proto.CloneOf(rule)
	own.Origins = union([]*pb.TableRule_Origin{{Schema: rule.Schema, Table: rule.Table}}, own.Origins)
	m.merge(own, stored)
	m.layouts[[2]uint64{uint64(rule.TableId), rule.SentLayout}] = rule.SentNumbers
	origins := bequest(rule.TableId, rule)
	for _, heirs := range rule.Heirs {
		for _, id := range heirs.TableIds {
			m.merge(&pb.TableRule{TableId: id, Columns: heirs.Columns, Origins: origins}, stored)
		}
	}
}

// merge takes rule over.
func (m *ruleMemory) merge(rule *pb.TableRule, stored bool) {
	was := m.byTable[rule.TableId]
	if rule.ListedTable == "" {
		rule.ListedSchema, rule.ListedTable = was.GetListedSchema(), was.GetListedTable()
	}
	first, second := was, rule
	if stored {
		first, second = second, first
	}
	rule.Columns, rule.Origins = union(first.GetColumns(), second.GetColumns()), union(first.GetOrigins(), second.GetOrigins())
	m.byTable[rule.TableId] = rule
}

func (m *ruleMemory) rules() map[uint32]*pb.TableRule {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.byTable)
}

func (m *ruleMemory) rule(table uint32) *pb.TableRule {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.byTable[table]
}

func (m *ruleMemory) numbers(table uint32, layout uint64) []int32 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.layouts[[2]uint64{uint64(table), layout}]
}

func listsColumns(rule config.Rule) bool { return len(rule.Columns)+len(rule.ExcludeColumns) > 0 }

// applyRule finds the table's options, and the columns that its list means.
func (d *describer) applyRule() error {
	mask := &d.table.mask
	mask.firstDropped = int32(len(d.rows)) + 1
	for i, row := range slices.Backward(d.rows) {
		if int(row.Number) != i+1 {
			mask.firstDropped = int32(i + 1)
		}
	}
	if int(d.relation.LastColumn) == len(d.rows) {
		mask.firstDropped = noneDropped
	}

	if d.lineage = d.lineageOf(d.relation); d.rule.Entry == "" {
		return nil
	}
	known := proto.CloneOf(d.known)
	known.TableId, d.table.Rule = d.relation.ID, known
	allowed, err := d.numbersOf(d.rule.Columns, "columns")
	if err != nil {
		return err
	}
	mask.allows = len(allowed) > 0
	for _, number := range allowed {
		mask.listed = append(mask.listed, int32(number))
	}
	for _, name := range d.rule.ExcludeColumns {
		// Whatever the name means now, and whatever it has meant, stays out.
		numbers := d.remembered(name)
		for _, row := range d.rows {
			if strings.EqualFold(row.Name, name) && (row.Name == name || !d.hasColumn(name)) {
				numbers = append(numbers, row.Number)
			}
		}
		if len(numbers) == 0 {
			return d.errNoColumn(name, "exclude_columns")
		}
		slices.Sort(numbers)
		for _, number := range slices.Compact(numbers) {
			if mask.allows {
				mask.listed = slices.DeleteFunc(mask.listed, func(n int32) bool { return n == int32(number) })
			} else {
				mask.listed = append(mask.listed, int32(number))
			}
			known.Columns = append(known.Columns, &pb.TableRule_Column{Name: name, Number: int32(number)})
		}
	}
	return nil
}

func (d *describer) hasColumn(name string) bool {
	return slices.ContainsFunc(d.rows, func(c columnRow) bool { return c.Name == name })
}

func (d *describer) remembered(name string) (numbers []int16) {
	for _, column := range d.meant {
		if column.Name == name {
			numbers = append(numbers, int16(column.Number))
		}
	}
	return numbers
}

// numbersOf returns the column that each name of an option means: the one that it has meant, while that exists.
func (d *describer) numbersOf(names []string, option string) (numbers []int16, err error) {
	for _, name := range names {
		meant := d.remembered(name)
		var ways []func(columnRow) bool
		for _, number := range meant {
			ways = append(ways, func(c columnRow) bool { return c.Number == number })
		}
		found := -1
		for _, matches := range append(ways, func(c columnRow) bool { return c.Name == name }, func(c columnRow) bool { return c.Name == strings.ToLower(name) }) {
			if found < 0 {
				found = slices.IndexFunc(d.rows, matches)
			}
		}
		if found >= 0 {
			meant = []int16{d.rows[found].Number}
		} else if len(meant) == 0 {
			return nil, d.errNoColumn(name, option)
		}
		number := slices.Max(meant)
		numbers = append(numbers, number)
		d.table.Rule.Columns = append(d.table.Rule.Columns, &pb.TableRule_Column{Name: name, Number: int32(number)})
	}
	return numbers, nil
}

func (d *describer) errNoColumn(name, option string) error {
	names := make([]string, len(d.rows))
	for i, row := range d.rows {
		names[i] = row.Name
	}
	return fault.New("table %s has no column %q, which its %s: lists", d.table.quoted(), name, option).
		WithFix("use one of %s", strings.Join(names, ", "))
}
