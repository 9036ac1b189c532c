package testbed

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
)

// ErrDiffers marks a comparison that found a difference, as opposed to one that could not be made.
var ErrDiffers = errors.New("the target differs from the source")

const (
	// bucketMask spreads rows over buckets by hash, so that few need fetching to show a difference.
	bucketMask = 1023
	shownRows  = 5
)

// Compare checks that each user table of the source is in the target, with the same column names
// and types and the same multiset of rows. A partitioned table counts as one; an inheritance parent
// holds only its own rows. Column order, and tables that only the target has, do not matter.
//
// Naming tables, as unquoted "schema.table", limits the check to them. Each side is read in one
// snapshot. A difference is reported as [ErrDiffers].
func Compare(ctx context.Context, source, target *Database, tables ...string) error {
	from, err := openSide(ctx, source)
	if err != nil {
		return err
	}
	defer from.conn.Close(ctx)
	to, err := openSide(ctx, target)
	if err != nil {
		return err
	}
	defer to.conn.Close(ctx)
	if from.encoding != to.encoding {
		from.transcode, to.transcode = true, true
	}
	// PostgreSQL 11 prints more digits of a float than it needs to, and later versions cannot be made to.
	if eleven := func(s *side) bool { return strings.HasPrefix(s.conn.PgConn().ParameterStatus("server_version"), "11") }; eleven(from) != eleven(to) {
		for _, s := range []*side{from, to} {
			if _, err := s.conn.Exec(ctx, "SET extra_float_digits = 0"); err != nil {
				return err
			}
		}
	}

	chosen, err := from.choose(tables)
	if err != nil {
		return err
	}
	var differences []string
	for _, name := range chosen {
		difference, err := compareTable(ctx, from, to, name)
		if err != nil {
			return fmt.Errorf("comparing %s: %w", name, err)
		}
		if difference != "" {
			differences = append(differences, fmt.Sprintf("%s: %s", name, difference))
		}
	}
	if differences != nil {
		return fmt.Errorf("%w\n%s", ErrDiffers, strings.Join(differences, "\n"))
	}
	return nil
}

func compareTable(ctx context.Context, from, to *side, name tableName) (difference string, err error) {
	want := from.tables[name]
	got, ok := to.tables[name]
	if !ok {
		return "missing from the target", nil
	}
	if !slices.Equal(want.columns, got.columns) || !slices.Equal(want.types, got.types) {
		return fmt.Sprintf("columns differ\n  source: %s\n  target: %s", want.signature(), got.signature()), nil
	}

	wantBuckets, gotBuckets, err := onBoth(from, to, func(s *side) (map[int64]bucket, error) { return s.digest(ctx, name) })
	if err != nil {
		return "", err
	}
	differing := firstDifferences(wantBuckets, gotBuckets)
	if len(differing) == 0 {
		return "", nil
	}

	wantRows, gotRows, err := onBoth(from, to, func(s *side) (map[int64]sample, error) { return s.rows(ctx, name, differing) })
	if err != nil {
		return "", err
	}
	var report strings.Builder
	fmt.Fprintf(&report, "rows differ (source has %d, target %d), among them, as (%s):",
		countRows(wantBuckets), countRows(gotBuckets), strings.Join(want.columns, ","))
	for _, hash := range firstDifferences(wantRows, gotRows) {
		inSource, inTarget := wantRows[hash], gotRows[hash]
		fmt.Fprintf(&report, "\n  %d in source, %d in target: %s",
			inSource.copies, inTarget.copies, strings.ToValidUTF8(max(inSource.text, inTarget.text), "?"))
	}
	return report.String(), nil
}

func onBoth[T any](from, to *side, read func(*side) (T, error)) (source, target T, err error) {
	var group errgroup.Group
	group.Go(func() (err error) { source, err = read(from); return err })
	group.Go(func() (err error) { target, err = read(to); return err })
	err = group.Wait()
	return source, target, err
}

// firstDifferences returns a few of the keys at which two maps differ.
func firstDifferences[V comparable](a, b map[int64]V) []int64 {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	keys = slices.DeleteFunc(keys, func(key int64) bool { return a[key] == b[key] })
	slices.Sort(keys)
	keys = slices.Compact(keys)
	return keys[:min(len(keys), shownRows)]
}

func countRows(buckets map[int64]bucket) (total int64) {
	for _, b := range buckets {
		total += b.rows
	}
	return total
}

type tableName struct{ schema, name string }

func (n tableName) String() string { return pgx.Identifier{n.schema, n.name}.Sanitize() }

type table struct {
	partitioned    bool
	columns, types []string // by column name; the names are quoted
}

func (t table) signature() string {
	parts := make([]string, len(t.columns))
	for i, column := range t.columns {
		parts[i] = column + " " + t.types[i]
	}
	return strings.Join(parts, ", ")
}

// bucket is an order-independent digest. A sum, unlike XOR, notices a row that is there twice more.
type bucket struct {
	rows    int64
	hashSum string
}

type sample struct {
	copies int64
	text   string
}

// side is one snapshot of a database under comparison.
type side struct {
	conn      *pgx.Conn
	tables    map[tableName]table
	encoding  string
	transcode bool // hash rows as UTF-8, because the sides' encodings differ
}

// pinSession makes equal values print alike, whatever the database's own settings.
const pinSession = `
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
SET search_path = pg_catalog; SET DateStyle = 'ISO, YMD'; SET IntervalStyle = postgres; SET TimeZone = 'UTC';
SET extra_float_digits = 3; SET bytea_output = hex; SET lc_monetary = 'C'; SET quote_all_identifiers = off;
SET row_security = off; SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; SET jit = off;
SELECT set_config('client_encoding', CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false)`

const listTables = `
SELECT n.nspname::text, c.relname::text, c.relkind = 'p', a.columns, a.types
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
LATERAL (SELECT array_agg('"' || replace(attname, '"', '""') || '"' ORDER BY attname) AS columns,
                array_agg(format_type(atttypid, atttypmod) ORDER BY attname) AS types
         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attname !~ '^_tailrace_dropped_') a
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'tailrace')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')`

func openSide(ctx context.Context, db *Database) (*side, error) {
	conn, err := db.Connect(ctx)
	if err != nil {
		return nil, err
	}
	s := &side{conn: conn, tables: map[tableName]table{}, encoding: conn.PgConn().ParameterStatus("server_encoding")}
	if _, err = conn.Exec(ctx, pinSession); err == nil {
		var (
			name tableName
			t    table
		)
		rows, _ := conn.Query(ctx, listTables)
		_, err = pgx.ForEachRow(rows, []any{&name.schema, &name.name, &t.partitioned, &t.columns, &t.types}, func() error {
			s.tables[name] = t
			return nil
		})
	}
	if err != nil {
		conn.Close(ctx)
		return nil, fmt.Errorf("reading the tables of %s: %w", db.Name, err)
	}
	return s, nil
}

// choose returns the tables to compare. It refuses a choice that would let the comparison pass unseen.
func (s *side) choose(wanted []string) ([]tableName, error) {
	var chosen []tableName
	missing := slices.Clone(wanted)
	for name := range s.tables {
		plain := name.schema + "." + name.name
		if len(wanted) == 0 || slices.Contains(wanted, plain) {
			chosen = append(chosen, name)
			missing = slices.DeleteFunc(missing, func(m string) bool { return m == plain })
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("the source has no table %s", strings.Join(missing, " or "))
	}
	if len(chosen) == 0 {
		return nil, errors.New("the source has no tables to compare")
	}
	slices.SortFunc(chosen, func(a, b tableName) int { return strings.Compare(a.String(), b.String()) })
	return chosen, nil
}

// hashedRows returns a subquery that gives each row's text and its 64-bit hash.
func (s *side) hashedRows(name tableName) string {
	t := s.tables[name]
	only, hashed := "ONLY", "line"
	if t.partitioned {
		only = ""
	}
	if s.transcode {
		hashed = "encode(convert_to(line, 'UTF8'), 'hex')"
	}
	// OFFSET 0 keeps the planner from computing an expression once for each use.
	return fmt.Sprintf(`(SELECT line, hashtextextended(%s COLLATE "C", 0) AS hash
		FROM (SELECT ROW(%s)::text COLLATE "C" AS line FROM %s %s OFFSET 0) lines OFFSET 0) hashed`,
		hashed, strings.Join(t.columns, ", "), only, name)
}

func (s *side) digest(ctx context.Context, name tableName) (map[int64]bucket, error) {
	var (
		buckets = map[int64]bucket{}
		key     int64
		b       bucket
	)
	rows, _ := s.conn.Query(ctx, fmt.Sprintf(
		"SELECT hash & %d, count(*), sum(hash)::text FROM %s GROUP BY 1", bucketMask, s.hashedRows(name)))
	_, err := pgx.ForEachRow(rows, []any{&key, &b.rows, &b.hashSum}, func() error {
		buckets[key] = b
		return nil
	})
	return buckets, err
}

// rows returns the distinct rows of some buckets, by hash.
func (s *side) rows(ctx context.Context, name tableName, buckets []int64) (map[int64]sample, error) {
	var (
		samples = map[int64]sample{}
		hash    int64
		row     sample
	)
	rows, _ := s.conn.Query(ctx, fmt.Sprintf(
		"SELECT hash, count(*), min(left(line, 300)) FROM %s WHERE hash & %d = ANY ($1) GROUP BY 1",
		s.hashedRows(name), bucketMask), buckets)
	_, err := pgx.ForEachRow(rows, []any{&hash, &row.copies, &row.text}, func() error {
		samples[hash] = row
		return nil
	})
	return samples, err
}
