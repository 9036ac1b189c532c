package standin

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/duckdb/duckdb-go/v2"
)

// Snowflake's error numbers.
const (
	codeUnsupported       = 2
	codeInternal          = 603
	codeCancelled         = 604
	codeNoWarehouse       = 606
	codeLockTimeout       = 625
	codeAborted           = 670
	codeInvalidIdentifier = 904
	codeSyntax            = 1003
	codeInvalidOption     = 1008
	codeExists            = 2002
	codeMissing           = 2003
	codeTypeMismatch      = 2023
	codeDuplicateColumn   = 2025
	codeAmbiguous         = 2028
	codeUnknownFunction   = 2140
	codePrivilege         = 3001
	codeCannotAlter       = 40050
	codeNoDatabase        = 90105
	codeBadValue          = 100038
	codeBadJSON           = 100069
	codeNull              = 100072
	codeTooLong           = 100078
	codeDuplicateRow      = 100090
	codeFileMissing       = 100112
	codeBadLogin          = 390100
	codeSessionGone       = 390111
	codeBadJWT            = 390144
	codeBadRole           = 390189
	codeBadObject         = 390201
)

// sqlError is a failure as Snowflake would report it.
type sqlError struct {
	code    int
	message string
}

func (e *sqlError) Error() string { return fmt.Sprintf("%06d: %s", e.code, e.message) }

// state gives the class of the error's SQLSTATE.
func (e *sqlError) state() string {
	switch {
	case e.code >= codeBadLogin:
		return "08000"
	case e.code >= codeBadValue:
		return "22000"
	case e.code >= codeInvalidIdentifier:
		return "42000"
	}
	return "57000"
}

func errorf(code int, format string, args ...any) *sqlError {
	return &sqlError{code, fmt.Sprintf(format, args...)}
}

// refuse abandons the compilation of a statement; compile turns it back into an error.
func refuse(code int, format string, args ...any) {
	panic(errorf(code, "SQL compilation error: "+format, args...))
}

// raiseMarker precedes the error number in failures that we raise from inside DuckDB.
const raiseMarker = "snowflake error "

// raise is a DuckDB expression that fails with a Snowflake error.
func raise(code int, message string) string {
	return "error(" + quoteText(fmt.Sprintf("%s%06d: %s", raiseMarker, code, message)) + ")"
}

func asSQLError(err error) *sqlError {
	if known, ok := errors.AsType[*sqlError](err); ok {
		return known
	}
	if errors.Is(err, context.Canceled) {
		return errorf(codeCancelled, "SQL execution canceled")
	}
	if _, raised, ok := strings.Cut(err.Error(), raiseMarker); ok {
		e := &sqlError{}
		if _, err := fmt.Sscanf(raised, "%d:", &e.code); err == nil {
			_, e.message, _ = strings.Cut(raised, ": ")
			return e
		}
	}
	if e, ok := errors.AsType[*duckdb.Error](err); ok {
		message, _, _ := strings.Cut(e.Msg, "\n") // the rest quotes the translated statement
		switch e.Type {
		case duckdb.ErrorTypeConversion, duckdb.ErrorTypeOutOfRange, duckdb.ErrorTypeInvalidInput:
			return errorf(codeBadValue, "%s", message)
		case duckdb.ErrorTypeBinder, duckdb.ErrorTypeParser:
			return errorf(codeSyntax, "SQL compilation error: %s", message)
		default:
		}
	}
	return errorf(codeInternal, "SQL execution internal error: %v", err)
}
