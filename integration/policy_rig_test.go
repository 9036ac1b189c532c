package integration_test

import (
	"crypto/sha256"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/tailrace/tailrace/integration/testbed"
)

// grid is the result of a query, printed alike for every database: names in lower case, NULL as "-",
// and a long value as its hash.
type grid struct {
	columns []string
	rows    [][]string
}

// pick returns the rows, cut down to some columns. A column's name may end in * if it is the only one to start so.
func (g grid) pick(columns ...string) (rows []string, err error) {
	positions := make([]int, len(columns))
	for i, column := range columns {
		if positions[i], err = findName(g.columns, column); err != nil {
			return nil, err
		}
	}
	for _, row := range g.rows {
		values := make([]string, len(positions))
		for i, position := range positions {
			values[i] = row[position]
		}
		rows = append(rows, strings.Join(values, " "))
	}
	return rows, nil
}

func findName(names []string, pattern string) (int, error) {
	prefix, wild := strings.CutSuffix(pattern, "*")
	matches := func(name string) bool { return name == pattern || wild && strings.HasPrefix(name, prefix) }
	i := slices.IndexFunc(names, matches)
	if i < 0 || slices.ContainsFunc(names[i+1:], matches) {
		return 0, fmt.Errorf("want exactly one %s among %s", pattern, names)
	}
	return i, nil
}

// reader queries a source or a target of either kind.
type reader struct {
	t         *testing.T
	db        *sql.DB
	snowflake bool
}

func readPostgres(t *testing.T, db *testbed.DB) *reader {
	t.Helper()
	config, err := pgx.ParseConfig(db.URL() + "?sslmode=disable&default_query_exec_mode=simple_protocol")
	testbed.Must(t, err)
	r := &reader{t: t, db: stdlib.OpenDB(*config)}
	t.Cleanup(func() { testbed.Must(t, r.db.Close()) })
	return r
}

func readWarehouse(t *testing.T, warehouse *warehouseTarget) *reader {
	t.Helper()
	db, err := warehouse.Open()
	testbed.Must(t, err)
	t.Cleanup(func() { testbed.Must(t, db.Close()) })
	return &reader{t: t, db: db, snowflake: true}
}

func (r *reader) exec(statement string) {
	r.t.Helper()
	if _, err := r.db.ExecContext(testbed.Context(r.t), statement); err != nil {
		r.t.Fatalf("%s: %v", statement, err)
	}
}

func (r *reader) query(statement string) (g grid, err error) {
	rows, err := r.db.QueryContext(testbed.Context(r.t), statement)
	if err != nil {
		return g, fmt.Errorf("%s: %w", statement, err)
	}
	defer rows.Close()
	types, err := rows.ColumnTypes()
	if err != nil {
		return g, err
	}
	values, pointers := make([]sql.NullString, len(types)), make([]any, len(types))
	for i, column := range types {
		g.columns, pointers[i] = append(g.columns, strings.ToLower(column.Name())), &values[i]
	}
	for rows.Next() {
		if err := rows.Scan(pointers...); err != nil {
			return g, err
		}
		row := make([]string, len(values))
		for i, value := range values {
			switch row[i] = value.String; {
			case !value.Valid:
				row[i] = "-"
			case types[i].DatabaseTypeName() == "BOOLEAN":
				row[i] = fmt.Sprint(value.String == "1" || value.String == "true")
			case len(value.String) > 100:
				row[i] = fmt.Sprintf("%.4x", sha256.Sum256([]byte(value.String)))
			}
		}
		g.rows = append(g.rows, row)
	}
	return g, rows.Err()
}

// tables lists a schema's tables. A schema that does not exist has none.
func (r *reader) tables(schema string) ([]string, error) {
	statement := "SELECT tablename AS name FROM pg_tables WHERE schemaname = '" + schema + "'"
	if r.snowflake {
		statement = "SHOW TABLES IN SCHEMA " + schema
	}
	g, err := r.query(statement)
	if err != nil && r.snowflake && strings.Contains(err.Error(), "does not exist") {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	names, err := g.pick("name")
	return strings.Fields(strings.ToLower(strings.Join(names, " "))), err
}

// table reads a table, whose name may end in * like a column's.
func (r *reader) table(schema, name string) (grid, error) {
	if strings.HasSuffix(name, "*") {
		names, err := r.tables(schema)
		if err != nil {
			return grid{}, err
		}
		i, err := findName(names, name)
		if err != nil {
			return grid{}, err
		}
		name = names[i]
	}
	return r.query("SELECT * FROM " + schema + "." + name)
}

// trio is a pipeline with a target for each way of writing: collapsed, ordered and Snowflake.
type trio struct {
	*pipeline
	origin *reader
	copies map[string]*reader
	// process is the pipeline, while it runs continuously.
	process *testbed.TestProcess
}

// configured is a target with settings beside those of its kind.
type configured struct {
	target
	extra settings
}

func (c configured) settings() settings {
	all := c.target.settings()
	maps.Copy(all, c.extra)
	return all
}

var trioNames = []string{"collapsed", "ordered", "snowflake"}

func newTrio(t *testing.T, setup string) *trio {
	t.Helper()
	source := testbed.NewSource(t)
	source.MustExec(setup)
	p := &trio{pipeline: newPipeline(t, source, map[string]target{}), origin: readPostgres(t, source), copies: map[string]*reader{}}
	for _, kind := range trioNames {
		p.addTarget(kind, kind)
	}
	return p
}

func (p *trio) addTarget(name, kind string) {
	p.t.Helper()
	if kind == "snowflake" {
		warehouse := newWarehouse(p.t)
		warehouse.options["freshness"] = "0s"
		p.targets[name], p.copies[name] = configured{warehouse, settings{}}, readWarehouse(p.t, warehouse)
		return
	}
	replica := newReplica(p.t)
	replica.options["apply"] = kind
	p.targets[name], p.copies[name] = configured{replica, settings{}}, readPostgres(p.t, replica.DB)
}

func (p *trio) target(name string) configured {
	p.t.Helper()
	found, ok := p.targets[name].(configured)
	if !ok {
		p.t.Fatalf("there is no target %s", name)
	}
	return found
}

// configureTargets sets a key in each target.
func (p *trio) configureTargets(key string, value any) {
	for name := range p.targets {
		p.target(name).extra[key] = value
	}
}

// bothWays runs a test with the pipeline running all along, and with one that runs only after the source has changed.
func bothWays(t *testing.T, test func(t *testing.T, continuous bool)) {
	t.Parallel()
	for name, continuous := range map[string]bool{"running": true, "stopped": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, continuous)
		})
	}
}

// begin makes the first load. It returns the run's log.
func (p *trio) begin(continuous bool) (log string) {
	p.t.Helper()
	if continuous {
		p.process = p.start("run")
	}
	return p.catchUp()
}

// catchUp brings the targets up to date, and returns the run's log. A run that it starts has nothing on disk to go by.
func (p *trio) catchUp() (log string) {
	p.t.Helper()
	if p.process != nil {
		p.wait()
		return p.process.Stderr()
	}
	p.loseDataFolder()
	return p.run(runOnce...).Stderr()
}

func (p *trio) run(args ...string) *testbed.TestProcess {
	p.t.Helper()
	return testbed.Run(p.t, p.command(args...))
}

func (p *trio) stop() {
	p.t.Helper()
	if p.process != nil {
		p.process.MustStop()
		p.process = nil
	}
}

// change runs each line of a script as a transaction in a schema of the source.
func (p *trio) change(schema, script string) {
	p.t.Helper()
	ctx := testbed.Context(p.t)
	conn, err := p.origin.db.Conn(ctx)
	testbed.Must(p.t, err)
	defer conn.Close()
	for line := range strings.Lines("SET search_path = " + schema + "\n" + script + "\nRESET search_path") {
		if _, err := conn.ExecContext(ctx, line); err != nil {
			p.t.Fatalf("%s: %v", line, err)
		}
	}
}

// verify makes checks on a schema of every target.
func (p *trio) verify(when, schema string, checks ...check) {
	p.t.Helper()
	for _, name := range slices.Sorted(maps.Keys(p.copies)) {
		p.verifyIn(name, when, schema, checks...)
	}
}

func (p *trio) verifyIn(name, when, schema string, checks ...check) {
	p.t.Helper()
	for _, check := range checks {
		if err := check(p.origin, p.copies[name], schema); err != nil {
			p.t.Errorf("%s, %s, target %s: %v", schema, when, name, err)
		}
	}
}

func requireMentions(t *testing.T, what, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%s does not mention %q:\n%s", what, part, text)
		}
	}
}
