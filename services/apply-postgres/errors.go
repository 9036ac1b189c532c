package applypostgres

import (
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/event"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
	"github.com/tailrace/tailrace/internal/schema"
)

func writeError(table *event.Table, err error) error {
	err = fmt.Errorf("writing table %s: %w", event.NameOf(table), postgres.Classify(err))
	switch {
	case postgres.HasCode(err, codeUnique):
		return fault.New("%w", err).WithFix("remove the row that is in the way, or %s", resyncFix(table))
	case postgres.HasCode(err, codeInvalidText, codeNotNull):
		// The source may have just added an enum label or dropped a NOT NULL. The next session follows that first.
		return fault.Transient(err)
	}
	return err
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
