package applypostgres

import (
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/apply"
	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

func writeError(table *event.Table, err error) error {
	err = fmt.Errorf("writing table %s: %w", event.NameOf(table), postgres.Classify(err))
	switch {
	case postgres.HasCode(err, codeUnique):
		err = fault.New("%w", err).WithFix("remove the row that is in the way, or %s", resyncFix(table))
		// Under a full identity the source can drop its primary key for a while, and the stream does not show it.
		if len(table.PrimaryKey) > 0 && !slices.ContainsFunc(table.Columns, func(c *pb.Column) bool { return !c.Identity }) && len(table.Key) < len(table.Columns) {
			return &apply.OutdatedError{TableID: table.Id, Err: err}
		}
	case postgres.HasCode(err, codeInvalidText) || violatesSourcesNotNull(table, err):
		return &apply.OutdatedError{TableID: table.Id, Err: err}
	}
	return err
}

func violatesSourcesNotNull(table *event.Table, err error) bool {
	violation, ok := errors.AsType[*pgconn.PgError](err)
	return ok && violation.Code == codeNotNull &&
		slices.ContainsFunc(schema.Columns(table), func(c *pb.Column) bool { return c.NotNull && c.Name == violation.ColumnName })
}

func resyncFix(table *event.Table) string {
	return "run tailrace resync " + schema.CommandLineName(table)
}

// refused reports whether the server turned a statement down, as opposed to being unable to run it.
func refused(err error) bool {
	_, fromServer := errors.AsType[*pgconn.PgError](err)
	return fromServer && !fault.IsTransient(postgres.Classify(err))
}

// ignoreRefusal drops the error of a lookup that the server turned down or would have had to wait for.
func ignoreRefusal(err error) error {
	if _, fromServer := errors.AsType[*pgconn.PgError](err); fromServer {
		return nil
	}
	return postgres.Classify(err)
}
