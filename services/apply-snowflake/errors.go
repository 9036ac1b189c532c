package applysnowflake

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"

	"github.com/snowflakedb/gosnowflake/v2"

	"github.com/tailrace/tailrace/internal/fault"
)

const (
	fixAddress   = "check the account identifier (ORGANIZATION-ACCOUNT), and that this machine can reach it"
	fixWarehouse = "set warehouse, and run GRANT USAGE ON WAREHOUSE <warehouse> TO ROLE <role>"
	fixGrants    = "run GRANT USAGE, CREATE SCHEMA ON DATABASE <database> TO ROLE <role>, " +
		"and let the role create or own the tables of any schema that already exists"
	fixToken = "get a new token"
)

// remedies holds the failures that need an operator, by Snowflake's error number.
var remedies = map[int]string{
	606:    fixWarehouse,
	2003:   "a replicated table that was dropped is loaded again by itself; UNDROP anything else, or " + fixGrants,
	3001:   fixGrants,
	90073:  "raise the quota of the warehouse's resource monitor",
	100090: "a configured key is not unique in the source; correct the rows, or configure another key",
	390100: "check the user and its credentials",
	390144: "check account and user, that this key's public half is set with ALTER USER <user> SET RSA_PUBLIC_KEY, and this machine's clock",
	390189: "check the role's name, and run GRANT ROLE <role> TO USER <user>",
	390201: "check the names of the database and the warehouse, and grant the role USAGE on both",
	390303: fixToken,
	390318: fixToken,
}

// transientNumbers are the failures that a new session should cure.
var transientNumbers = []int{
	603,                    // internal error
	604,                    // cancelled
	625,                    // lock timeout
	630,                    // statement timeout
	390111, 390112, 390114, // the session has ended
	gosnowflake.ErrCodeServiceUnavailable,
	gosnowflake.ErrFailedToPostQuery,
	gosnowflake.ErrFailedToRenewSession,
	gosnowflake.ErrFailedToGetChunk,
	gosnowflake.ErrFailedToUploadToStage,
}

// urlQuery matches the query of a URL, which is a credential in a presigned one.
var urlQuery = regexp.MustCompile(`(https?://[^\s"?]+)\?[^\s"]*`)

// describe returns the driver's message, fit for a log, with Snowflake's error number if there is one.
func describe(err error) (message string, number int) {
	if failure, ok := errors.AsType[*gosnowflake.SnowflakeError](err); ok {
		number = failure.Number
	} else if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	return urlQuery.ReplaceAllString(err.Error(), "$1"), number
}

// loginError is never transient, so that a wrong setting is reported at once.
func loginError(host string, err error) error {
	message, number := describe(err)
	if fix, known := remedies[number]; known {
		return fault.New("Snowflake refused the login: %s", message).WithFix("%s", fix)
	}
	return fault.New("cannot log in to Snowflake at %s: %s", host, message).WithFix(fixAddress)
}

func statementError(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	message, number := describe(err)
	if fix, known := remedies[number]; known {
		return fault.New("Snowflake refused a statement: %s", message).WithFix("%s", fix)
	}
	err = fmt.Errorf("a statement failed in Snowflake: %s", message)
	// Without a number, the failure lies on the way to Snowflake or its storage.
	if number == 0 || slices.Contains(transientNumbers, number) {
		return fault.Transient(err)
	}
	return err
}
