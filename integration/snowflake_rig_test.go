package integration_test

import (
	"database/sql"
	"errors"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/integration/standin"
	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	applysnowflake "github.com/tailrace/tailrace/services/apply-snowflake"
)

// snowflakeRig drives Snowflake writers of the pipeline "shop" directly.
type snowflakeRig struct {
	t      *testing.T
	server *standin.Server
	db     *sql.DB
	spool  string
	// noCreate stands for create_tables: false.
	noCreate bool
	// at is the position of loads and changes, and ordinal counts the changes made so far.
	at      event.LSN
	ordinal uint64
}

func newSnowflakeRig(t *testing.T) *snowflakeRig {
	t.Helper()
	r := &snowflakeRig{t: t, at: 100, server: newSnowflake(t), spool: filepath.Join(t.TempDir(), `it's [a]\b*`)}
	var err error
	r.db, err = r.server.Open()
	testbed.Must(t, err)
	t.Cleanup(func() { _ = r.db.Close() })
	return r
}

// target takes options that override those of the stand-in's DSN.
func (r *snowflakeRig) target(options ...string) config.Snowflake {
	return config.Snowflake{DSN: strings.Join(append([]string{strings.TrimPrefix(r.server.URL(), "snowflake://")}, options...), "&")}
}

func (r *snowflakeRig) settings(target config.Snowflake) config.Target {
	return config.Target{Snowflake: &target, CreateTables: !r.noCreate}
}

func (r *snowflakeRig) connect() apply.Writer {
	r.t.Helper()
	w, err := applysnowflake.Connect(testbed.Context(r.t), "shop", r.settings(r.target()), r.spool)
	testbed.Must(r.t, err)
	r.t.Cleanup(w.Close)
	return w
}

func (r *snowflakeRig) claim() (apply.Writer, apply.State) {
	r.t.Helper()
	w := r.connect()
	state, err := w.Claim(testbed.Context(r.t), &pb.Membership{Deployment: "d", Member: "warehouse"})
	testbed.Must(r.t, err)
	return w, state
}

func (r *snowflakeRig) frame(table *event.Table, encoding event.Encoding, rows ...event.Row) *event.Frame {
	frame, err := event.DecodeFrame(&pb.Frame{TableId: table.Id, Encoding: encoding, Rows: slices.Concat(rows...)})
	testbed.Must(r.t, err)
	return frame
}

func closedLane(steps ...apply.LoadStep) <-chan apply.LoadStep {
	lane := make(chan apply.LoadStep, len(steps))
	for _, step := range steps {
		lane <- step
	}
	close(lane)
	return lane
}

// fill checks and loads a table, and returns the alteration that activates it.
func (r *snowflakeRig) fill(w apply.Writer, table apply.TableLoad, encoding event.Encoding, rows ...event.Row) (apply.Alteration, error) {
	ctx, load := testbed.Context(r.t), &apply.Load{Tables: []apply.TableLoad{table}, Stamp: event.Stamp{Commit: r.at, Time: 1}}
	if id := table.Table.Id; len(rows) > 0 {
		load.Lanes = append(load.Lanes,
			closedLane(apply.LoadStep{TableID: id, Rows: r.frame(table.Table, encoding, rows...)}, apply.LoadStep{TableID: id, Range: &pb.PageRange{}}))
	}
	err := w.Check(ctx, load.Tables)
	if err == nil {
		err = w.Load(ctx, load)
	}
	return apply.Alteration{From: table.Previous, To: table.Table, At: r.at, Activate: &load.Stamp, Overwrite: table.Overwrite}, err
}

// load fills and activates a table, and commits.
func (r *snowflakeRig) load(w apply.Writer, table apply.TableLoad, encoding event.Encoding, rows ...event.Row) error {
	activation, err := r.fill(w, table, encoding, rows...)
	if err != nil {
		return err
	}
	if err := r.alter(w, activation); err != nil {
		return err
	}
	return w.Commit(testbed.Context(r.t), apply.Checkpoint{Position: r.at, Tables: streamingStates(table.Table)})
}

// mustLoad is load for rows as textRow reads them.
func (r *snowflakeRig) mustLoad(w apply.Writer, previous, table *event.Table, rows ...string) {
	r.t.Helper()
	testbed.Must(r.t, r.load(w, apply.TableLoad{Table: table, Previous: previous}, event.Text, textRows(rows...)...))
}

func (r *snowflakeRig) alter(w apply.Writer, alterations ...apply.Alteration) error {
	return w.Write(testbed.Context(r.t), &apply.Batch{Alterations: alterations})
}

func streamingStates(tables ...*event.Table) (states []*pb.TableState) {
	for _, table := range tables {
		states = append(states, &pb.TableState{Table: table, Phase: pb.TablePhase_TABLE_PHASE_STREAMING})
	}
	return states
}

// failFrom makes every statement fail from the nth on, so that a writer cannot even roll back: it might as well be dead.
func (r *snowflakeRig) failFrom(n int64) {
	var count atomic.Int64
	r.server.Intercept(func(string) error {
		if count.Add(1) >= n {
			return errors.New("injected")
		}
		return nil
	})
}

// names lists the tables of the schema PUBLIC, or the columns of one of them other than the usual metadata.
func (r *snowflakeRig) names(table string) (names []string) {
	statement := "SHOW TABLES IN SCHEMA public"
	if table != "" {
		statement = "SHOW COLUMNS IN TABLE " + table
	}
	for _, line := range r.query(statement) {
		if name := strings.Split(line, ",")[2]; !usualMetadata.MatchString(name) {
			names = append(names, name)
		}
	}
	return names
}

var usualMetadata = regexp.MustCompile(`^_TAILRACE_(OPERATION|POSITION|SEQUENCE|RUN_ID|\w+_AT)$`)

func (r *snowflakeRig) expectNames(table string, want ...string) {
	r.t.Helper()
	if got := r.names(table); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		r.t.Fatalf("names in %q\n got: %q\nwant: %q", table, got, want)
	}
}

// write hands over one batch. Its changes commit at the load's position, where their stamps can equal loaded rows'.
func (r *snowflakeRig) write(w apply.Writer, table *event.Table, changes ...event.Change) error {
	builder := event.Builder{TableID: table.Id, Encoding: event.Text}
	for _, change := range changes {
		change.Stamp = event.Stamp{Commit: r.at, Ordinal: r.ordinal, Time: 2}
		r.ordinal++
		builder.Add(&change)
	}
	frame, err := event.DecodeFrame(builder.Take())
	testbed.Must(r.t, err)
	batch := apply.NewBatch(false)
	batch.Add(table, frame, event.After(0))
	return w.Write(testbed.Context(r.t), batch)
}

func (r *snowflakeRig) commit(w apply.Writer, position event.LSN) error {
	return w.Commit(testbed.Context(r.t), apply.Checkpoint{Position: position, CommitTime: int64(position)})
}

// query returns the rows of a statement, sorted, each with its values joined by commas.
func (r *snowflakeRig) query(statement string) []string {
	r.t.Helper()
	rows, err := r.db.QueryContext(testbed.Context(r.t), statement)
	testbed.Must(r.t, err)
	defer rows.Close()
	names, err := rows.Columns()
	testbed.Must(r.t, err)
	var lines []string
	for rows.Next() {
		cells, destinations, texts := make([]sql.NullString, len(names)), make([]any, len(names)), make([]string, len(names))
		for i := range cells {
			destinations[i] = &cells[i]
		}
		testbed.Must(r.t, rows.Scan(destinations...))
		for i, cell := range cells {
			if texts[i] = cell.String; !cell.Valid {
				texts[i] = "NULL"
			}
		}
		lines = append(lines, strings.Join(texts, ","))
	}
	testbed.Must(r.t, rows.Err())
	slices.Sort(lines)
	return lines
}

func (r *snowflakeRig) expect(statement string, want ...string) {
	r.t.Helper()
	if got := r.query(statement); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		r.t.Fatalf("%s\n got: %q\nwant: %q", statement, got, want)
	}
}

func (r *snowflakeRig) expectNoLeftovers() {
	r.t.Helper()
	r.expect("LIST @tailrace.stage_shop/files/")
	r.expect("LIST @tailrace.stage_shop/shadows/")
	testbed.Must(r.t, filepath.WalkDir(r.spool, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			r.t.Errorf("left on disk: %s", path)
		}
		return err
	}))
}

func (r *snowflakeRig) expectError(err error, parts ...string) {
	r.t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			r.t.Fatalf("want an error with %q, got: %v", part, err)
		}
	}
}

// textTable describes public.NAME with columns of text.
func textTable(name string, key []uint32, columns ...string) *event.Table {
	table := &event.Table{Id: uint32(event.Hash([]byte(name))), Schema: "public", Name: name, Key: key}
	for i, column := range columns {
		table.Columns = append(table.Columns, &pb.Column{
			Name: column, Number: int32(i + 1), ValueTypeOid: pgtype.TextOID, ValueTypeModifier: -1,
			Identity: len(key) == 0 || slices.Contains(key, uint32(i)),
		})
	}
	return table
}

// textRow reads values joined by commas, of which NULL and UNCHANGED are special.
func textRow(values string) event.Row {
	row := event.AppendCount(nil, strings.Count(values, ",")+1)
	for text := range strings.SplitSeq(values, ",") {
		value := event.Value{Data: []byte(text)}
		if kind, special := map[string]event.Kind{"NULL": event.Null, "UNCHANGED": event.Unchanged}[text]; special {
			value = event.Value{Kind: kind}
		}
		row = event.AppendValue(row, value)
	}
	return row
}

func textRows(lines ...string) (rows []event.Row) {
	for _, line := range lines {
		rows = append(rows, textRow(line))
	}
	return rows
}

// changed returns a copy of a table that a function has changed.
func changed(table *event.Table, change func(*event.Table)) *event.Table {
	table = proto.CloneOf(table)
	change(table)
	return table
}

// textChange is an insert, update or delete, according to which rows it is given.
func textChange(before, after string) event.Change {
	switch {
	case before == "":
		return event.Change{Operation: event.Insert, New: textRow(after)}
	case after == "":
		return event.Change{Operation: event.Delete, Old: textRow(before)}
	}
	return event.Change{Operation: event.Update, Old: textRow(before), New: textRow(after)}
}

func numbered(prefix string, n int) string { return prefix + strconv.Itoa(n) }
