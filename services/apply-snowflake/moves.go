package applysnowflake

import (
	"context"
	"encoding/json"
	"slices"
)

// DDL commits by itself, and after a crash the stream may not bring the same alterations again. So the position's row
// lists the moves of a commit and counts those that may have begun. The commit clears the list, and a Claim that
// finds one takes the tables back to what the stored states describe. No row changes before the commit.

// place names a table, or one of its columns. Its fields are part of the stored format.
type place struct {
	Schema string `json:"schema"`
	Table  string `json:"table"`
	Column string `json:"column,omitempty"`
}

// move gives a name that was free to a table or column, which is new if From is zero.
type move struct {
	From place `json:"from,omitzero"`
	To   place `json:"to"`
}

func (p place) table() tableName { return tableName{p.Schema, p.Table} }

func (p place) renameStatement(to place) string {
	if p.Column == "" {
		return "ALTER TABLE " + p.table().String() + " RENAME TO " + to.table().String()
	}
	return "ALTER TABLE " + p.table().String() + " RENAME COLUMN " + quoteName(p.Column) + " TO " + quoteName(to.Column)
}

func (p place) dropStatement() string {
	if p.Column == "" {
		return "DROP TABLE " + p.table().String()
	}
	return "ALTER TABLE " + p.table().String() + " DROP COLUMN " + quoteName(p.Column)
}

func encodeMoves(moves []move) string {
	encoded, _ := json.Marshal(moves) // Strings always encode.
	return string(encoded)
}

// runDDL runs statements, each only once a successor would know to undo it.
func (w *writer) runDDL(ctx context.Context, statements []ddl) error {
	if len(statements) == 0 {
		return nil
	}
	// A writer that has been replaced must not alter tables.
	if _, err := w.currentNotes(ctx); err != nil {
		return err
	}
	var moves []move
	for _, statement := range statements {
		if statement.move != nil {
			moves = append(moves, *statement.move)
		}
	}
	begun := 0
	for _, statement := range statements {
		if statement.move != nil {
			begun++
			if err := w.storeMoves(ctx, moves, begun); err != nil {
				return err
			}
			moves = nil
		}
		if err := w.session.exec(ctx, statement.sql); err != nil {
			return err
		}
	}
	return nil
}

// storeMoves commits how many moves may have begun, and the list unless that is nil.
func (w *writer) storeMoves(ctx context.Context, moves []move, begun int) error {
	set, args := "moves_begun = ?", []any{begun}
	if moves != nil {
		set, args = set+", moves = ?", append(args, encodeMoves(moves))
	}
	if err := w.beginWith(ctx, set, args...); err != nil {
		return err
	}
	return w.commitIf(ctx, func(stored position) bool { return stored.writer == w.id && len(stored.moves) == begun })
}

// undo takes back the moves that may have begun.
func (w *writer) undo(ctx context.Context, moves []move) error {
	for i, m := range slices.Backward(moves) {
		if err := w.undoMove(ctx, m); err != nil {
			return err
		}
		if err := w.storeMoves(ctx, nil, i); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) undoMove(ctx context.Context, m move) error {
	l, err := w.session.readLayout(ctx, w.database, []tableName{m.To.table()})
	if err != nil {
		return err
	}
	switch held := l.tables[m.To.table()]; {
	case held == nil || m.To.Column != "" && held.column(m.To.Column) == nil:
		return nil
	case m.From != place{}:
		return w.session.exec(ctx, m.To.renameStatement(m.From))
	case m.To.Column == "":
		// A table with rows is not the one that we made.
		if filled, err := w.session.hasRows(ctx, held.name); err != nil || filled {
			return err
		}
	}
	return w.session.exec(ctx, m.To.dropStatement())
}
