package applypostgres

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func (w *writer) exec(ctx context.Context, statements ...string) error {
	sql := strings.Join(statements, "; ")
	if sql == "" {
		return nil
	}
	_, err := w.conn.Exec(ctx, sql)
	return err
}

// attempt runs statements, and undoes them if the server turns one down. It reports whether they went through.
func (w *writer) attempt(ctx context.Context, statements ...string) (bool, error) {
	err := w.exec(ctx, slices.Concat([]string{"SAVEPOINT attempt"}, statements, []string{"RELEASE attempt"})...)
	if refused(err) {
		return false, w.exec(ctx, "ROLLBACK TO attempt", "RELEASE attempt")
	}
	return err == nil, err
}

// alter carries out alterations inside the writer's transaction, so readers see them with the rows that go with them.
func (w *writer) alter(ctx context.Context, alterations []apply.Alteration) error {
	if err := w.provideTypes(ctx, alterations); err != nil {
		return err
	}
	p := w.startPipeline(ctx)
	p.freePlanner(true)
	if err := p.finish(); err != nil {
		return err
	}
	steps := []func(context.Context, []apply.Alteration) error{w.unlinkInheritance, w.renameTables, w.reshapeTables, w.activate, w.linkInheritance}
	for _, step := range steps {
		if err := step(ctx, alterations); err != nil {
			return err
		}
	}
	p = w.startPipeline(ctx)
	p.freePlanner(false)
	return p.finish()
}

// provideTypes uses a connection of its own, because a new enum label cannot be used until it is committed.
// A load has seen to its own tables.
func (w *writer) provideTypes(ctx context.Context, alterations []apply.Alteration) error {
	var loads []apply.TableLoad
	for _, a := range alterations {
		same := func(a, b *pb.Dependency) bool { return proto.Equal(a, b) }
		if a.Activate == nil && a.To != nil && !slices.EqualFunc(a.From.Dependencies, a.To.Dependencies, same) {
			loads = append(loads, apply.TableLoad{Table: a.To, Previous: a.From})
		}
	}
	if len(loads) == 0 {
		return nil
	}
	conn, err := w.endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close(conn)
	return (&provider{conn: conn}).provide(ctx, loads, nil)
}

// renameTables sets dropped tables aside and moves the others, by way of spare names since they may trade theirs.
func (w *writer) renameTables(ctx context.Context, alterations []apply.Alteration) error {
	var first, second []string
	var moved []*event.Table
	altered := make(map[uint32]bool, len(alterations))
	for _, a := range alterations {
		if a.From == nil {
			continue
		}
		delete(w.described, a.From.Id)
		altered[a.From.Id] = true
		rename := func(name string) string {
			return "ALTER TABLE IF EXISTS " + quotedName(a.From) + " RENAME TO " + postgres.QuoteIdentifier(name)
		}
		if a.To == nil {
			first = append(first, rename(schema.AsideName(a.From.Name, a.At, maxNameBytes)))
		} else if event.NameOf(a.From) != event.NameOf(a.To) {
			spare := fmt.Sprint("_tailrace_moving_", a.From.Id)
			first = append(first, rename(spare))
			if a.From.Schema != a.To.Schema {
				moved = append(moved, a.To)
				second = append(second, "ALTER TABLE "+postgres.QuoteIdentifier(a.From.Schema, spare)+" SET SCHEMA "+postgres.QuoteIdentifier(a.To.Schema))
			}
			second = append(second, "ALTER TABLE "+postgres.QuoteIdentifier(a.To.Schema, spare)+" RENAME TO "+postgres.QuoteIdentifier(a.To.Name))
		}
	}
	maps.DeleteFunc(w.tables, func(known *event.Table, _ *targetTable) bool { return altered[known.Id] })
	if len(moved) > 0 {
		if err := (&provider{conn: w.conn}).provide(ctx, nil, moved); err != nil {
			return err
		}
	}
	if err := w.exec(ctx, slices.Concat(first, second)...); err != nil {
		if refused(err) {
			return fault.New("following the source's renaming of a table: %w", err).WithFix("rename or drop what is in the way in the target")
		}
		return err
	}
	return nil
}

func (w *writer) reshapeTables(ctx context.Context, alterations []apply.Alteration) error {
	for _, a := range alterations {
		if a.To == nil {
			continue
		}
		w.described[a.To.Id] = a.To
		if a.From == nil {
			continue
		}
		if err := w.reshape(ctx, a); err != nil {
			return explainReshaping(a.To, err)
		}
	}
	return nil
}

// links returns the pairs of child and parent, among the tables that the target has, that have one of the tables.
func (w *writer) links(concerned func(id uint32) bool) (pairs [][2]*event.Table) {
	for _, child := range w.described {
		for _, id := range child.Parents {
			if parent := w.described[id]; parent != nil && (concerned(child.Id) || concerned(id)) {
				pairs = append(pairs, [2]*event.Table{child, parent})
			}
		}
	}
	return pairs
}

func concerning(alterations []apply.Alteration) func(uint32) bool {
	ids := make(map[uint32]bool)
	for _, a := range alterations {
		if a.From == nil || a.To == nil || a.Activate != nil || a.From.Layout != a.To.Layout || !slices.Equal(a.From.Parents, a.To.Parents) {
			ids[a.From.GetId()], ids[a.To.GetId()] = true, true
		}
	}
	return func(id uint32) bool { return ids[id] }
}

// unlinkInheritance lets each table be altered on its own, as the stream gets to it.
func (w *writer) unlinkInheritance(ctx context.Context, alterations []apply.Alteration) error {
	for _, pair := range w.links(concerning(alterations)) {
		if _, err := w.attempt(ctx, "ALTER TABLE "+quotedName(pair[0])+" NO INHERIT "+quotedName(pair[1])); err != nil {
			return err
		}
	}
	return nil
}

// linkInheritance has tables inherit as in the source, wherever their columns agree by now.
func (w *writer) linkInheritance(ctx context.Context, alterations []apply.Alteration) error {
	for _, pair := range w.links(concerning(alterations)) {
		child, parent := quotedName(pair[0]), quotedName(pair[1])
		rows, _ := w.conn.Query(ctx, `SELECT format('ALTER TABLE %s ADD COLUMN IF NOT EXISTS %I %s', $1::text, attname, format_type(atttypid, atttypmod))
			FROM pg_attribute WHERE attrelid = to_regclass($2) AND attname LIKE '\_tailrace\_dropped\_%' AND NOT attisdropped`, child, parent)
		statements, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if err == nil {
			_, err = w.attempt(ctx, append(statements, "ALTER TABLE "+child+" INHERIT "+parent)...)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
