package postgres

import (
	"strings"
	"testing"
)

func TestMajorVersion(t *testing.T) {
	for version, want := range map[string]int{"11.22": 11, "15.4 (Debian 15.4-1)": 15, "18beta1": 18, "17": 17, "": 0} {
		if got := majorVersion(version); got != want {
			t.Errorf("%q: got %d", version, got)
		}
	}
}

func TestSessionNamesOnlySettingsThatTheServerHas(t *testing.T) {
	for setting, since := range map[string]int{"SET idle_session_timeout": 14, "SET transaction_timeout": 17} {
		for major := 11; major <= 18; major++ {
			if got := strings.Contains(sessionSQL(major, "UTF8"), setting); got != (major >= since) {
				t.Errorf("%s on %d: got %v", setting, major, got)
			}
		}
	}
}
