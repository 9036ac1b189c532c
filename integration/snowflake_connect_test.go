package integration_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/youmark/pkcs8"

	"github.com/tailrace/tailrace/integration/standin"
	"github.com/tailrace/tailrace/integration/testbed"
	"github.com/tailrace/tailrace/internal/config"
	"github.com/tailrace/tailrace/internal/fault"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
	applysnowflake "github.com/tailrace/tailrace/services/apply-snowflake"
)

func TestSnowflakeLogin(t *testing.T) {
	t.Parallel()
	r := newSnowflakeRig(t)
	plain, err := os.ReadFile(r.server.KeyFile())
	testbed.Must(t, err)
	block, _ := pem.Decode(plain)
	key, err := x509.ParsePKCS8PrivateKey(block.Bytes)
	testbed.Must(t, err)
	der, err := pkcs8.MarshalPrivateKey(key, []byte("sesame"), nil)
	testbed.Must(t, err)
	encrypted := string(pem.EncodeToMemory(&pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: der}))
	otherKey, err := rsa.GenerateKey(rand.Reader, 2048)
	testbed.Must(t, err)
	der, err = x509.MarshalPKCS8PrivateKey(otherKey)
	testbed.Must(t, err)
	other := base64.URLEncoding.EncodeToString(der)
	closed, err := testbed.FreePort()
	testbed.Must(t, err)

	keys := func(key, passphrase string) config.Snowflake {
		return config.Snowflake{
			Account: "standin", User: "tailrace", Warehouse: standin.Warehouse, Database: "analytics",
			Protocol: "http", Host: "127.0.0.1", Port: int(netip.MustParseAddrPort(r.server.Addr()).Port()),
			Auth: config.Auth{Type: config.KeyPair, PrivateKey: key, Passphrase: passphrase},
		}
	}
	unreachable := keys(string(plain), "")
	unreachable.Port = closed

	for name, test := range map[string]struct {
		target config.Snowflake
		want   string // in the error, if there is to be one
	}{
		"encrypted key":         {keys(encrypted, "sesame"), ""},
		"key saved on Windows":  {keys("\uFEFF"+strings.ReplaceAll(string(plain), "\n", "\r\n"), ""), ""},
		"overridden parameters": {r.target("autocommit=true", "quoted_identifiers_ignore_case=true"), ""},
		"no passphrase":         {keys(encrypted, ""), "auth.passphrase"},
		"wrong passphrase":      {keys(encrypted, "hunter2"), "cannot be decrypted"},
		"not a key":             {keys("hunter2", ""), "not in PEM form"},
		"wrong key":             {r.target("privateKey=" + other), "RSA_PUBLIC_KEY"},
		"malformed URL":         {r.target("loginTimeout=hunter2"), "is malformed"},
		"unreachable":           {unreachable, "connection refused"},
		"missing database":      {config.Snowflake{DSN: strings.Replace(r.target().DSN, standin.Database, "nowhere", 1)}, "requested database does not exist"},
		"missing warehouse":     {r.target("warehouse=nowhere"), "requested warehouse does not exist"},
		"no warehouse":          {r.target("warehouse="), "set warehouse"},
		"missing role":          {r.target("role=nobody"), "GRANT ROLE"},
		"missing grant":         {r.target("role=" + standin.ReadOnlyRole), "GRANT USAGE, CREATE SCHEMA"},
	} {
		t.Run(name, func(t *testing.T) {
			w, err := applysnowflake.Connect(t.Context(), "shop", r.settings(test.target), t.TempDir())
			if err == nil {
				defer w.Close()
				_, err = w.Claim(t.Context(), &pb.Membership{})
			}
			if test.want == "" {
				testbed.Must(t, err)
				return
			}
			if err == nil || fault.IsTransient(err) || !strings.Contains(err.Error(), test.want) || !strings.Contains(err.Error(), "fix: ") {
				t.Fatalf("want a lasting error with %q and a fix, got: %v", test.want, err)
			}
			if strings.Contains(err.Error(), "hunter2") || strings.Contains(err.Error(), other[:40]) {
				t.Errorf("the error holds a secret: %v", err)
			}
		})
	}
}

func TestSnowflakeOutageIsTransient(t *testing.T) {
	t.Parallel()
	r, w, _ := loadedSnowflake(t)
	testbed.Must(t, r.server.Restart())
	if err := r.commit(w, 200); !fault.IsTransient(err) {
		t.Fatalf("an ended session gave: %v", err)
	}
	if _, state := r.claim(); state.Position != 100 {
		t.Errorf("position %d after a restart", state.Position)
	}
}
