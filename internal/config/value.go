package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"github.com/dustin/go-humanize"
)

// value is a node with its place in the file. Messages give that place and never the
// text, since a secret can end up under any key.
type value struct {
	*node
	position
	// path is the dotted key, empty at the top of the file.
	path string
}

// A reader checks a value and stores it.
type reader func(value) error

// keys is the schema of one mapping.
type keys map[string]reader

func (v value) name() string { return cmp.Or(v.path, "the file") }

func (v value) child(e entry) value {
	return value{e.value, position{v.file, e.line}, strings.Trim(v.path+"."+e.key, ".")}
}

// get returns the value under key, and whether there is one.
func (v value) get(key string) (value, bool) {
	i := slices.IndexFunc(v.entries, func(e entry) bool { return e.key == key })
	if i < 0 {
		return v, false
	}
	return v.child(v.entries[i]), true
}

func (v value) has(key string) bool {
	_, ok := v.get(key)
	return ok
}

// empty reports whether a list or mapping has no entries, or the value is left out.
func (v value) empty() bool { return v.kind != scalar && len(v.entries) == 0 }

// locate puts the value's place before an error from elsewhere.
func (v value) locate(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s: %w", v.position, v.name(), err)
}

func (v value) missing(key string) error {
	return v.errorf("%s needs the key %s", v.name(), key).WithFix("add it; docs/configuration.md has examples")
}

// read hands each entry of a mapping to its reader, in the file's order.
func (k keys) read(v value) error {
	if v.kind != mapping && v.kind != null {
		return v.errorf("%s must hold keys and values", v.name()).
			WithFix("write each as `key: value` on an indented line of its own; the keys are %s", k.list())
	}
	for _, e := range v.entries {
		read, known := k[e.key]
		if !known {
			return k.unknown(v, e)
		}
		if err := read(v.child(e)); err != nil {
			return err
		}
	}
	return nil
}

func (k keys) list() string { return strings.Join(slices.Sorted(maps.Keys(k)), ", ") }

var plausibleKey = regexp.MustCompile(`^[A-Za-z][\w -]{0,31}$`)

func (k keys) unknown(parent value, e entry) error {
	at, where := position{parent.file, e.line}, "at the top level"
	if parent.path != "" {
		where = "in " + parent.path
	}
	plausible := plausibleKey.MatchString(e.key)
	if plausible {
		distance := func(key string) int { return levenshtein.ComputeDistance(strings.ToLower(e.key), key) }
		nearest := slices.MinFunc(slices.Sorted(maps.Keys(k)), func(a, b string) int { return distance(a) - distance(b) })
		if distance(nearest) <= max(2, len(nearest)/3) {
			return at.errorf("unknown key %q %s", e.key, where).WithFix("did you mean %q?", nearest)
		}
	}
	// A stray piece of a secret can parse as a key.
	problem := at.errorf("unknown key %s", where)
	if plausible && e.value.kind != null {
		problem = at.errorf("unknown key %q %s", e.key, where)
	}
	return problem.WithFix("check its indentation, or remove it; the keys here are %s", k.list())
}

// each reads every item of a list. A lone scalar is a list of one.
func each(read reader) reader {
	return func(v value) error {
		switch v.kind {
		case scalar:
			return read(v)
		case mapping:
			return v.errorf("%s must be a list", v.name()).WithFix("start each entry with a dash and a space")
		default:
			for _, e := range v.entries {
				if err := read(v.child(e)); err != nil {
					return err
				}
			}
			return nil
		}
	}
}

var variable = regexp.MustCompile(`\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?`)

// expanded returns a scalar with its variables replaced. What a variable holds is not
// looked at again.
func (v value) expanded() (string, error) {
	if v.kind == mapping || v.kind == sequence {
		return "", v.errorf("%s must be a single value", v.name()).WithFix("write it on the key's line; %s", quoteIt)
	}
	if strings.ContainsRune(v.text, utf8.RuneError) {
		return "", v.errorf("%s is not UTF-8 text", v.name()).WithFix("save the file as UTF-8")
	}
	var err error
	text := variable.ReplaceAllStringFunc(v.text, func(match string) string {
		if match == "$${" {
			return "${"
		}
		name := strings.Trim(match, "${}")
		content, set := os.LookupEnv(name)
		switch {
		case err != nil:
		case name == "":
			err = v.errorf("%s has a ${ that does not start a variable", v.name()).
				WithFix("write ${NAME}, which takes no default, or $${ for the characters themselves")
		case !set:
			err = v.errorf("the environment variable %s is not set", name).
				WithFix("export %s, or write $${ for the characters themselves", name)
		}
		return content
	})
	if err == nil && strings.TrimSpace(text) == "" {
		err = v.errorf("%s is empty", v.name()).WithFix("give it, or its variable, a value, or remove the key")
	}
	return text, err
}

// parsed reads a scalar through parse. want describes what parse accepts.
func parsed[T any](into *T, want string, parse func(string) (T, bool)) reader {
	return func(v value) error {
		text, err := v.expanded()
		if err != nil {
			return err
		}
		result, ok := parse(strings.TrimSpace(text))
		if !ok {
			return v.errorf("%s has an invalid value", v.name()).WithFix("use %s", want)
		}
		*into = result
		return nil
	}
}

func text(into *string) reader {
	return parsed(into, "one line of text", func(s string) (string, bool) { return s, !strings.ContainsAny(s, "\n\x00") })
}

func oneOf[T ~string](into *T, choices ...T) reader {
	names := make([]string, len(choices))
	for i, choice := range choices {
		names[i] = string(choice)
	}
	return parsed(into, strings.Join(names, " or "), func(s string) (T, bool) {
		choice := T(strings.ReplaceAll(strings.ToLower(s), "-", "_"))
		return choice, slices.Contains(choices, choice)
	})
}

func boolean(into *bool) reader {
	words := map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}
	return parsed(into, "true or false", func(s string) (bool, bool) {
		b, ok := words[strings.ToLower(s)]
		return b, ok
	})
}

func integer(into *int, lowest, highest int) reader {
	return parsed(into, fmt.Sprintf("a whole number from %d to %d", lowest, highest), func(s string) (int, bool) {
		n, err := strconv.Atoi(s)
		return n, err == nil && lowest <= n && n <= highest
	})
}

// size refuses commas, because "1,5 GB" would be read as 15 GB.
func size(into *int64, lowest uint64) reader {
	want := fmt.Sprintf("a size of at least %s, written without commas, such as 512MiB or 1.5GB", humanize.IBytes(lowest))
	return parsed(into, want, func(s string) (int64, bool) {
		n, err := humanize.ParseBytes(s)
		if err != nil || n < lowest || n > math.MaxInt64 || strings.Contains(s, ",") {
			return 0, false
		}
		return int64(n), true
	})
}

func duration(into *time.Duration) reader {
	return parsed(into, "a duration such as 30s, 10m or 1h30m, or 0", func(s string) (time.Duration, bool) {
		d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(s, " ", "")))
		return d, err == nil && d >= 0
	})
}

// readFile reads the file that a value names, relative to the configuration file. Errors
// leave the path out: it may be the secret itself, put under the wrong key.
func (v value) readFile() (path string, content []byte, err error) {
	if path, err = v.expanded(); err != nil {
		return "", nil, err
	}
	directory, err := filepath.Abs(filepath.Dir(v.file))
	if err != nil {
		return "", nil, v.locate(err)
	}
	if path = strings.TrimSpace(path); !filepath.IsAbs(path) {
		path = filepath.Join(directory, path)
	}
	content, err = os.ReadFile(path) //nolint:gosec // The user names the file.
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return "", nil, v.errorf("cannot read the file that %s names: %w", v.name(), failure.Err).
			WithFix("check its path and permissions; a relative path starts at %s", directory)
	}
	return path, content, v.locate(err)
}

// secret is a setting that is given under its key, or in a file under that key plus "_file".
type secret struct {
	text string
	// file is the path that text came from, if any.
	file string
	from value
}

func (s *secret) given() bool { return s.text != "" }

func (s *secret) trimmed() string { return strings.TrimSpace(s.text) }

// withSecret adds both of a secret's keys.
func (k keys) withSecret(key string, into *secret) keys {
	store := func(s secret) error {
		if into.given() {
			return s.from.errorf("%s and %s_file are both set", key, key).WithFix("keep one of the two")
		}
		*into = s
		return nil
	}
	k[key] = func(v value) error {
		text, err := v.expanded()
		if err != nil {
			return err
		}
		return store(secret{text: text, from: v})
	}
	k[key+"_file"] = func(v value) error {
		path, content, err := v.readFile()
		if err != nil {
			return err
		}
		text, err := decodeText(content)
		if err != nil || strings.TrimSpace(text) == "" || strings.ContainsRune(text, utf8.RuneError) {
			return v.errorf("the file that %s names is empty, or is not text", v.name()).
				WithFix("put the %s in it, saved as UTF-8", key)
		}
		return store(secret{strings.TrimRight(text, "\n"), path, v})
	}
	return k
}
