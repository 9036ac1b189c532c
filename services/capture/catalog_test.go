package capture

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/config"
)

// schema is a source's catalog for a test to change. It starts with the publishable table t (id primary key, v).
type schema struct {
	catalogRows
	catalogRules
}

func newSchema() *schema {
	s := &schema{catalogRules: catalogRules{version: 18, Config: &config.Config{
		Pipeline: "p", Source: config.Source{Publication: "pub", ManagePublication: true}, Targets: []config.Target{{Name: "replica"}},
	}}}
	s.addTable("t")
	return s
}

func (s *schema) addTable(name string) *relationRow {
	id := uint32(len(s.relations) + 1)
	s.relations = append(s.relations, relationRow{
		ID: id, Schema: "public", Name: name, Kind: "r", Persistence: "p", Identity: "d", Readable: true, Owned: true, LastColumn: 2,
	})
	s.columns = append(s.columns, columnRow{Table: id, Number: 1, Name: "id"}, columnRow{Table: id, Number: 2, Name: "v"})
	s.indexes = append(s.indexes, indexRow{Table: id, Primary: true, Immediate: true, Columns: []int16{1}})
	return &s.relations[id-1]
}

// partition makes t partitioned, and returns its new partition.
func (s *schema) partition() *relationRow {
	leaf := s.addTable("leaf")
	s.relations[0].Kind, leaf.Parent = "p", 1
	return leaf
}

func (s *schema) publish(publication publicationRow, tables ...publishedRow) {
	s.publication, s.published = []publicationRow{publication}, tables
}

func (s *schema) build() *catalog { return buildCatalog(&s.catalogRows, s.catalogRules) }

func TestEligibility(t *testing.T) {
	// want is the key of a table that is replicated, or part of the reason why it is not.
	for name, c := range map[string]struct {
		change func(*schema)
		want   string
	}{
		"plain":                  {func(*schema) {}, "key [0]"},
		"full identity":          {func(s *schema) { s.relations[0].Identity = "f" }, "key [0]"},
		"full, no key":           {func(s *schema) { s.relations[0].Identity, s.indexes = "f", nil }, "key []"},
		"full, deferrable key":   {func(s *schema) { s.relations[0].Identity, s.indexes[0].Immediate = "f", false }, "key []"},
		"no key":                 {func(s *schema) { s.indexes = nil }, "no primary key"},
		"deferrable key":         {func(s *schema) { s.indexes[0].Immediate = false }, "no primary key"},
		"identity nothing":       {func(s *schema) { s.relations[0].Identity = "n" }, "no primary key"},
		"identity index dropped": {func(s *schema) { s.relations[0].Identity = "i" }, "no primary key"},
		"identity index": {func(s *schema) {
			s.relations[0].Identity = "i"
			s.indexes = append(s.indexes, indexRow{Table: 1, Identity: true, Immediate: true, Columns: []int16{2, 1}})
		}, "key [1 0]"},
		"unlogged":               {func(s *schema) { s.relations[0].Persistence = "u" }, "unlogged"},
		"no columns":             {func(s *schema) { s.columns = nil }, "no columns"},
		"not UTF-8":              {func(s *schema) { s.columns[1].Name = "\xff" }, "UTF-8"},
		"unreadable":             {func(s *schema) { s.relations[0].Readable = false }, "may not read"},
		"row security":           {func(s *schema) { s.relations[0].Filtered = true }, "row-level security"},
		"not owned":              {func(s *schema) { s.relations[0].Owned = false }, "does not own"},
		"not owned, published":   {func(s *schema) { s.relations[0].Owned = false; s.publish(publicationRow{}, publishedRow{Table: 1}) }, "key [0]"},
		"not in own publication": {func(s *schema) { s.Source.ManagePublication = false }, "not in the publication"},
		"column list":            {func(s *schema) { s.publish(publicationRow{}, publishedRow{Table: 1, HasColumnList: true}) }, "column list"},
		"generated key":          {func(s *schema) { s.columns[0].Expression = "1" }, "includes a generated column"},
		"generated before key":   {func(s *schema) { s.columns[0].Expression, s.indexes[0].Columns = "1", []int16{2} }, "key [0]"},
		"virtual, full":          {func(s *schema) { s.columns[1].Expression, s.relations[0].Identity = "1", "f" }, "not published"},
		"stored, full": {func(s *schema) {
			s.columns[1].Expression, s.columns[1].Stored, s.relations[0].Identity = "1", true, "f"
		}, "key [0]"},
		"virtual, full partition": {func(s *schema) { s.partition().Identity = "f"; s.columns[3].Expression = "1" }, "not published"},
		"generated, full, on 17":  {func(s *schema) { s.columns[1].Expression, s.relations[0].Identity, s.version = "1", "f", 17 }, "key [0]"},
		"partitioned":             {func(s *schema) { s.partition() }, "key [0]"},
		"partitioned, on 12":      {func(s *schema) { s.partition(); s.version = 12 }, "publish_via_partition_root"},
		"not via the root":        {func(s *schema) { s.partition(); s.publish(publicationRow{}) }, "publish_via_partition_root"},
		"foreign partition":       {func(s *schema) { s.partition().Kind = "f" }, "foreign or unlogged"},
		"partition, no identity":  {func(s *schema) { s.partition().Identity = "n" }, "lacks columns"},
	} {
		s := newSchema()
		c.change(s)
		built := s.build()
		outcomes := built.leftOut()
		for _, table := range built.tables {
			outcomes = append(outcomes, fmt.Sprint("key ", table.Key))
		}
		if len(outcomes) != 1 || !strings.Contains(outcomes[0], c.want) {
			t.Errorf("%s: got %q, want %q", name, outcomes, c.want)
		}
	}
}

func TestPublicationChanges(t *testing.T) {
	ours, t1 := publicationRow{Comment: ownerPrefix("p") + "D"}, publishedRow{Table: 1, Name: "public.t"}
	mark, add := `COMMENT ON PUBLICATION "pub" IS '`+ours.Comment+`'`, `ALTER PUBLICATION "pub" ADD TABLE ONLY "public".`
	for name, c := range map[string]struct {
		change func(*schema)
		want   []string
	}{
		"first run":          {func(*schema) {}, []string{`CREATE PUBLICATION "pub" WITH (publish_via_partition_root = true, publish_generated_columns = stored); ` + mark, add + `"t"`}},
		"first run, on 12":   {func(s *schema) { s.version = 12 }, []string{`CREATE PUBLICATION "pub"; ` + mark, add + `"t"`}},
		"up to date":         {func(s *schema) { s.publish(ours, t1) }, nil},
		"earlier deployment": {func(s *schema) { s.publish(publicationRow{Comment: ownerPrefix("p") + "C"}, t1) }, []string{mark}},
		"withdrawals come first": {
			func(s *schema) { s.publish(ours, t1); s.indexes = nil; s.addTable(`a"; b`) },
			[]string{`ALTER PUBLICATION "pub" DROP TABLE ONLY public.t`, add + `"a""; b"`},
		},
	} {
		s := newSchema()
		c.change(s)
		if got := publicationChanges(s.build(), s.Config, "D", s.version); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestManyTablesArePublishedInBoundedStatements(t *testing.T) {
	s := newSchema()
	for i := range 249 {
		s.addTable(fmt.Sprint("t", i))
	}
	var counts []int
	for _, statement := range publicationChanges(s.build(), s.Config, "D", s.version) {
		counts = append(counts, strings.Count(statement, "ONLY "))
	}
	if want := []int{0, 100, 100, 50}; !slices.Equal(counts, want) {
		t.Errorf("the statements add %v tables, want %v", counts, want)
	}
}
