package applysnowflake

import (
	"context"
	"crypto/rsa"
	"database/sql"
	"encoding/pem"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/snowflakedb/gosnowflake/v2"
	"github.com/youmark/pkcs8"

	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	"github.com/tailrace/tailrace/internal/postgres"
)

const (
	loginTimeout = 15 * time.Second
	// cleanupTimeout bounds each step of leaving: cancelling a statement, removing files, logging out.
	cleanupTimeout = 3 * time.Second
)

// sessionParameters pins what our statements depend on, whatever the account's or the DSN's settings.
var sessionParameters = map[string]string{
	"ABORT_DETACHED_QUERY": "true",
	// Should a successor abort our transaction, the statements that follow must not commit by themselves.
	"AUTOCOMMIT":                      "false",
	"CLIENT_SESSION_KEEP_ALIVE":       "true",
	"CLIENT_TELEMETRY_ENABLED":        "false",
	"ERROR_ON_NONDETERMINISTIC_MERGE": "true",
	// Longer than the five minutes after which Snowflake aborts an abandoned transaction that blocks us.
	"LOCK_TIMEOUT":                   "600",
	"QUOTED_IDENTIFIERS_IGNORE_CASE": "false",
	"TIMEZONE":                       "UTC",
	"TRANSACTION_ABORT_ON_ERROR":     "true",
}

// quietDriver keeps the driver from probing cloud metadata addresses, loading its native library and logging.
var quietDriver = sync.OnceValue(func() error {
	return errors.Join(
		os.Setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true"),
		os.Setenv("SF_DISABLE_MINICORE", "true"),
		gosnowflake.GetLogger().SetLogLevel("off"),
	)
})

// account opens sessions.
type account struct {
	db   *sql.DB
	host string
}

func openAccount(settings *gosnowflake.Config) *account {
	db := sql.OpenDB(gosnowflake.NewConnector(gosnowflake.SnowflakeDriver{}, *settings))
	db.SetMaxIdleConns(0) // The driver would hand out pooled sessions that have expired.
	return &account{db: db, host: hostOf(settings)}
}

func hostOf(settings *gosnowflake.Config) string {
	if settings.Host == "" {
		return settings.Account + ".snowflakecomputing.com"
	}
	return settings.Host
}

func (a *account) login(ctx context.Context) (*session, error) {
	attempt, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	conn, err := a.db.Conn(attempt)
	switch {
	case err == nil:
		return &session{conn: conn}, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	}
	return nil, loginError(a.host, err)
}

// driverSettings turns a target into the driver's settings.
func driverSettings(target config.Snowflake) (*gosnowflake.Config, error) {
	read := settingsFromKeys
	if target.DSN != "" {
		read = settingsFromDSN
	}
	settings, err := read(target)
	if err != nil {
		return nil, err
	}
	if settings.Protocol == "http" && !postgres.IsLocal(hostOf(settings)) {
		return nil, fault.New("protocol=http would send credentials and rows unencrypted to another machine").WithFix("remove it")
	}
	parameters := make(map[string]*string)
	for name, value := range settings.Params {
		parameters[strings.ToUpper(name)] = value
	}
	for name, value := range sessionParameters {
		parameters[name] = &value
	}
	settings.Params = parameters
	settings.Application = "Tailrace"
	settings.ValidateDefaultParameters = gosnowflake.ConfigBoolTrue
	settings.MaxRetryCount = 1 // The applier retries, and says that it does.
	settings.CleanupTimeout = cleanupTimeout
	settings.Tracing = ""                         //nolint:staticcheck // Deprecated, but a DSN can still turn the log on with it.
	settings.ConnectionDiagnosticsEnabled = false // It would end the process.
	return settings, nil
}

func settingsFromDSN(target config.Snowflake) (*gosnowflake.Config, error) {
	settings, err := gosnowflake.ParseDSN(target.DSN)
	if err == nil {
		return settings, nil
	}
	// The driver's messages may quote any part of the DSN.
	problem := "is malformed"
	if failure, ok := errors.AsType[*gosnowflake.SnowflakeError](err); ok {
		switch failure.Number {
		case gosnowflake.ErrCodeEmptyAccountCode:
			problem = "names no account"
		case gosnowflake.ErrCodeEmptyUsernameCode:
			problem = "names no user"
		case gosnowflake.ErrCodeEmptyPasswordCode:
			problem = "names no way to log in"
		case gosnowflake.ErrCodePrivateKeyParseError:
			problem = "has a privateKey that cannot be read"
		}
	}
	return nil, fault.New("the Snowflake URL %s", problem).WithFix(
		"write it as snowflake://USER@ACCOUNT/DATABASE?warehouse=WAREHOUSE&authenticator=SNOWFLAKE_JWT&privateKey=KEY, " +
			"where KEY is unencrypted PKCS#8 DER in URL-safe base64; or name a key file in tailrace.yaml")
}

func settingsFromKeys(target config.Snowflake) (*gosnowflake.Config, error) {
	settings := &gosnowflake.Config{
		Account: target.Account, User: target.User, Role: target.Role, Warehouse: target.Warehouse, Database: target.Database,
		Host: target.Host, Port: target.Port, Protocol: target.Protocol,
	}
	if settings.TokenFilePath = target.Auth.TokenFile; settings.TokenFilePath == "" {
		settings.Token = target.Auth.Token
	}
	var err error
	switch target.Auth.Type {
	case config.KeyPair:
		settings.Authenticator = gosnowflake.AuthTypeJwt
		settings.PrivateKey, err = privateKey(target.Auth.PrivateKey, target.Auth.Passphrase)
	case config.OAuth:
		settings.Authenticator = gosnowflake.AuthTypeOAuth
	case config.PAT:
		settings.Authenticator = gosnowflake.AuthTypePat
	}
	return settings, err
}

func privateKey(text, passphrase string) (*rsa.PrivateKey, error) {
	const convert = "give an RSA key in PKCS#8 PEM form, as `openssl pkcs8 -topk8 -v2 aes256 -in KEY -out key.p8` writes it"
	block, _ := pem.Decode([]byte(strings.TrimPrefix(text, "\uFEFF")))
	switch {
	case block == nil:
		return nil, fault.New("the Snowflake private key is not in PEM form").WithFix(convert)
	case block.Type == "PRIVATE KEY":
		passphrase = ""
	case block.Type != "ENCRYPTED PRIVATE KEY":
		return nil, fault.New("the Snowflake private key is a PEM block of type %q", block.Type).WithFix(convert)
	case passphrase == "":
		return nil, fault.New("the Snowflake private key is encrypted").WithFix("set auth.passphrase or auth.passphrase_file")
	}
	key, err := pkcs8.ParsePKCS8PrivateKeyRSA(block.Bytes, []byte(passphrase))
	switch {
	case err == nil:
		return key, nil
	case passphrase != "":
		return nil, fault.New("the Snowflake private key cannot be decrypted: %w", err).WithFix("check auth.passphrase, or " + convert)
	}
	return nil, fault.New("the Snowflake private key cannot be read: %w", err).WithFix(convert)
}
