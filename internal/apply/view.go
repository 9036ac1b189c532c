package apply

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

var (
	modes   = map[config.Mode]pb.Mode{config.Append: pb.Mode_MODE_APPEND, config.Replace: pb.Mode_MODE_REPLACE}
	deletes = map[config.Deletes]pb.Deletes{config.SoftDeletes: pb.Deletes_DELETES_SOFT, config.SkipDeletes: pb.Deletes_DELETES_SKIP}
)

// policyOf returns the policy of a table that has been adopted.
func (t *Target) policyOf(table *event.Table) config.Policy {
	return t.Settings.Policy(t.Target, table.GetPolicy().GetSchema(), table.GetPolicy().GetTable())
}

// adopt returns a source table under its name and policy in the target. previous, which may be nil, is what the
// target has of it.
func (t *Target) adopt(source, previous *event.Table) *event.Table {
	table := proto.CloneOf(source)
	table.SourceSchema, table.Policy = source.Schema, &pb.Policy{Schema: source.Schema, Table: source.Name}
	if t.Schema != "" {
		table.Schema = t.Schema
	}
	policy := t.policyOf(table)
	// A rename must not cost a table its policy, and with it perhaps its history, before the file has caught up.
	const unlisted = "\x00"
	if previous.GetId() == source.Id && t.policyOf(previous) != policy && policy == t.Settings.Policy(t.Target, source.Schema, unlisted) {
		table.Policy.Schema, table.Policy.Table, policy = previous.Policy.GetSchema(), previous.Policy.GetTable(), t.policyOf(previous)
	}
	table.Policy.Mode, table.Policy.Deletes = modes[policy.Mode], deletes[policy.Deletes]
	table.Policy.KeepsTruncated = policy.Truncate != config.ApplyTruncate
	return table
}

// takes reports whether the target selects a table, by its name or by the one that it was listed under before a rename.
func (t *Target) takes(source *event.Table) bool {
	rule := source.GetRule()
	return t.Tables.Includes(source.Schema, source.Name) ||
		rule.GetListedTable() != "" && t.Tables.Includes(rule.ListedSchema, rule.ListedTable) && !t.Tables.Excludes(source.Schema, source.Name)
}

// View returns the target's share of the source's tables, under their names and policies there.
func (t *Target) View(catalog []*event.Table, stored map[uint32]*event.Table) ([]*event.Table, error) {
	var tables []*event.Table
	taken := make(map[event.Name]*event.Table)
	for _, source := range catalog {
		if !t.takes(source) {
			continue
		}
		table := t.adopt(source, stored[source.Id])
		if other := taken[event.NameOf(table)]; other != nil {
			return nil, fault.New("tables %s and %s would both be %s in the target", schema.SourceName(other), event.NameOf(source), event.NameOf(table)).
				WithFix("remove the target's schema:, or leave one of them out of its tables:")
		}
		tables, taken[event.NameOf(table)] = append(tables, table), table
	}
	return tables, nil
}

// checkSelection refuses entries of the target's own list that match nothing.
func (t *Target) checkSelection(catalog []*event.Table) error {
	names := make([][2]string, len(catalog))
	for i, table := range catalog {
		names[i] = [2]string{table.Schema, table.Name}
	}
	if unmatched := t.Tables.Unmatched(names); len(unmatched) > 0 {
		return fault.New("none of the pipeline's tables matches %s", strings.Join(unmatched, ", ")).WithFix("correct or remove it under the target's tables:")
	}
	return nil
}
