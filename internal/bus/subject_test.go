package bus

import (
	"net/url"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

func FuzzEscapeToken(f *testing.F) {
	for _, seed := range []string{"orders_2-b", "a.b", "*", ">", "Order Items", "%2E", "a+b", "é\xff\x00", "a\r\n\tb"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if name == "" {
			return // PostgreSQL has no empty names.
		}
		token := EscapeToken(name)
		if !server.IsValidPublishSubject(token) || strings.ContainsAny(token, ".*> \t\r\n\x00") {
			t.Errorf("%q became %q, which is not one literal token", name, token)
		}
		for _, unescape := range []func(string) (string, error){url.PathUnescape, url.QueryUnescape} {
			if back, err := unescape(token); back != name {
				t.Errorf("%q became %q, then %q: %v", name, token, back, err)
			}
		}
	})
}
