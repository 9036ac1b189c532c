package config

import "strings"

// The readers here stand for settings that Tailrace knows but does not act on. They accept
// only what it does anyway, so that no setting is ever ignored.

func unsupported(v value) error {
	return v.errorf("%s is not supported by this version", v.name()).WithFix("remove the key")
}

// onlyEmpty accepts a list or mapping without entries.
func onlyEmpty(v value) error {
	if !v.empty() {
		return unsupported(v)
	}
	return nil
}

// only accepts the spellings of a key's default value, the usual one first.
func only(spellings ...string) reader {
	return func(v value) error {
		text, err := v.expanded()
		if err != nil {
			return err
		}
		for _, spelling := range spellings {
			if strings.EqualFold(strings.TrimSpace(text), spelling) {
				return nil
			}
		}
		return v.errorf("%s other than %s is not supported by this version", v.name(), spellings[0]).
			WithFix("set it to %s, or remove the key", spellings[0])
	}
}
