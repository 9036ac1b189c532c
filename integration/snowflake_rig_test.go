package integration_test

import (
	"database/sql"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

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
	// ordinal counts the changes made so far.
	ordinal uint64
}

func newSnowflakeRig(t *testing.T) *snowflakeRig {
	t.Helper()
	r := &snowflakeRig{t: t, server: newSnowflake(t), spool: filepath.Join(t.TempDir(), `it's [a]\b*`)}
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

func (r *snowflakeRig) connect() apply.Writer {
	r.t.Helper()
	w, err := applysnowflake.Connect(testbed.Context(r.t), "shop", r.target(), r.spool)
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

// load checks, loads and activates a table, and commits at position 100.
func (r *snowflakeRig) load(w apply.Writer, table apply.TableLoad, encoding event.Encoding, rows ...event.Row) error {
	ctx, tables := testbed.Context(r.t), []apply.TableLoad{table}
	frames := make(chan *event.Frame, 1)
	if len(rows) > 0 {
		frame, err := event.DecodeFrame(&pb.Frame{TableId: table.Table.Id, Encoding: encoding, Rows: slices.Concat(rows...)})
		testbed.Must(r.t, err)
		frames <- frame
	}
	close(frames)
	if err := w.Check(ctx, tables); err != nil {
		return err
	}
	if err := w.Load(ctx, &apply.Load{Tables: tables, Stamp: event.Stamp{Commit: 100, Time: 1}, Frames: frames}); err != nil {
		return err
	}
	if err := w.Write(ctx, &apply.Batch{Activate: tables}); err != nil {
		return err
	}
	return w.Commit(ctx, apply.Checkpoint{Position: 100, Tables: []*pb.TableState{{Table: table.Table, Phase: pb.TablePhase_TABLE_PHASE_STREAMING}}})
}

// write hands over one batch. Its changes commit at the load's position, where their stamps can equal loaded rows'.
func (r *snowflakeRig) write(w apply.Writer, table *event.Table, changes ...event.Change) error {
	builder := event.Builder{TableID: table.Id, Encoding: event.Text}
	for _, change := range changes {
		change.Stamp = event.Stamp{Commit: 100, Ordinal: r.ordinal, Time: 2}
		r.ordinal++
		builder.Add(&change)
	}
	frame, err := event.DecodeFrame(builder.Take())
	testbed.Must(r.t, err)
	batch := apply.NewBatch(false)
	batch.Add(table, frame, 0)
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
	for _, column := range columns {
		table.Columns = append(table.Columns, &pb.Column{Name: column, ValueTypeOid: pgtype.TextOID, ValueTypeModifier: -1})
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
