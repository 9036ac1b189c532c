package applypostgres

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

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
	case postgres.HasCode(err, codeForbidden):
		return fault.New("%w", err).WithFix("grant the target's role what it lacks: with triggers that fire or row-level security, a truncate needs TRUNCATE")
	case postgres.HasCode(err, codeNotNull) && table.KeyUnenforced && !violatesSourcesNotNull(table, err):
		return fault.New("%w", err).WithFix("a configured key must not be NULL: correct the row in the source or choose another key:, then %s", resyncFix(table))
	case postgres.HasCode(err, codeUnsupported):
		cause, _, _ := strings.Cut(err.Error(), "\n  hint:")
		return fault.New("%s", cause).WithFix("remove what is in the way, such as a foreign key from a table that is not replicated, or set truncate: ignore")
	case postgres.HasCode(err, codeInvalidText) || postgres.HasCode(err, codeUndefinedTable) && refersToTables(table) || violatesSourcesNotNull(table, err):
		return &apply.OutdatedError{TableID: table.Id, Err: err}
	}
	return explainViolation(err)
}

// explainViolation gives the fix for a row that the target's partitions or check constraints have no room for.
func explainViolation(err error) error {
	const codeCheck = "23514"
	switch violation, ok := errors.AsType[*pgconn.PgError](err); {
	case !ok || violation.Code != codeCheck:
		return err
	case violation.ConstraintName == "":
		return fault.New("%w", err).WithFix("create a partition for the row in the target, or a DEFAULT one: the source's new partitions are not created there")
	default:
		return fault.New("%w", err).WithFix("drop the constraint in the target, or alter it to match the source")
	}
}

func violatesSourcesNotNull(table *event.Table, err error) bool {
	violation, ok := errors.AsType[*pgconn.PgError](err)
	return ok && violation.Code == codeNotNull &&
		slices.ContainsFunc(schema.Columns(table), func(c *pb.Column) bool { return c.NotNull && c.Name == violation.ColumnName })
}

var byteInMessage = regexp.MustCompile(`0x([0-9a-f]{2})\b`)

// explainUntranslatable finds the value with the character that the server has refused, which it names by its bytes.
func explainUntranslatable(err error, encoding event.Encoding, rows iter.Seq2[*event.Table, event.Row]) error {
	const fix = "use a target database with ENCODING 'UTF8', or correct the value in the source and run tailrace resync"
	var character []byte
	for _, match := range byteInMessage.FindAllStringSubmatch(err.Error(), -1) {
		character, _ = hex.AppendDecode(character, []byte(match[1]))
	}
	for table, row := range rows {
		values := row.Values(nil)
		for i, value := range values {
			if len(character) > 0 && table.Columns[i].ValueTypeOid != pgtype.ByteaOID && utf8.Valid(value.Data) && bytes.Contains(value.Data, character) {
				return fault.New("%w, in column %s of the row %s", err, table.Columns[i].Name, describeKey(table, encoding, values)).WithFix(fix)
			}
		}
	}
	return fault.New("%w", err).WithFix(fix)
}

func describeKey(table *event.Table, encoding event.Encoding, values []event.Value) string {
	parts := make([]string, len(table.Key))
	for i, position := range table.Key {
		column, text := table.Columns[position], string(values[position].Data)
		if types := pgtype.NewMap(); encoding == event.Binary {
			kind, _ := types.TypeForOID(column.ValueTypeOid)
			decoded, _ := kind.Codec.DecodeDatabaseSQLValue(types, kind.OID, pgtype.BinaryFormatCode, values[position].Data)
			text = fmt.Sprint(decoded)
		}
		parts[i] = column.Name + " = " + text
	}
	return "(" + strings.Join(parts, ", ") + ")"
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
