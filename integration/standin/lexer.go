package standin

import (
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

type tokenKind int

const (
	tokenEnd    tokenKind = iota
	tokenWord             // a keyword or unquoted name
	tokenQuoted           // a name in double quotes
	tokenString
	tokenNumber
	tokenSymbol
	tokenLocation // an unquoted @stage/path or file://path
	tokenMarker   // a ?, whose text is its ordinal
)

type token struct {
	kind tokenKind
	text string // unescaped; in upper case for a word
	raw  string
}

const maxNameLength = 255

var (
	blankPattern  = regexp.MustCompile(`^(?:\s+|(?:--|//)[^\n]*|(?s:/\*.*?\*/))+`)
	escapePattern = regexp.MustCompile(`(?s)''|\\(?:x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|[0-7]{3}|.)`)
	tokenPatterns = []struct {
		kind    tokenKind
		pattern *regexp.Regexp
	}{
		{tokenLocation, regexp.MustCompile(`^(?:file://[^\s;]+|@(?:"(?:[^"]|"")*"|[\w~%$./=-])+)`)},
		{tokenWord, regexp.MustCompile(`^[A-Za-z_][\w$]*`)},
		{tokenQuoted, regexp.MustCompile(`^"(?:[^"]|"")*"`)},
		{tokenString, regexp.MustCompile(`^(?s:'(?:[^'\\]|''|\\.)*'|\$\$.*?\$\$)`)},
		{tokenNumber, regexp.MustCompile(`^\d+(?:\.\d+)?(?:[eE][-+]?\d+)?`)},
		{tokenSymbol, regexp.MustCompile(`^(?:::|\|\||<=|>=|<>|!=|\$1\b|[-+*/%=<>(),.;:])`)},
		{tokenMarker, regexp.MustCompile(`^\?`)},
	}
)

// tokenize splits sql by Snowflake's rules. The last token is always tokenEnd.
func tokenize(sql string) (tokens []token, markers int) {
	for {
		sql = sql[len(blankPattern.FindString(sql)):]
		if sql == "" {
			return append(tokens, token{kind: tokenEnd, raw: "<EOF>"}), markers
		}
		t := scanToken(sql)
		if t.kind == tokenMarker {
			markers++
			t.text = strconv.Itoa(markers)
		}
		if (t.kind == tokenWord || t.kind == tokenQuoted) && utf8.RuneCountInString(t.text) > maxNameLength {
			refuse(codeSyntax, "an identifier is longer than %d characters", maxNameLength)
		}
		tokens = append(tokens, t)
		sql = sql[len(t.raw):]
	}
}

func scanToken(sql string) token {
	for _, candidate := range tokenPatterns {
		raw := candidate.pattern.FindString(sql)
		if raw == "" {
			continue
		}
		t := token{kind: candidate.kind, text: raw, raw: raw}
		switch {
		case t.kind == tokenWord:
			t.text = strings.ToUpper(raw)
		case t.kind == tokenQuoted:
			t.text = strings.ReplaceAll(raw[1:len(raw)-1], `""`, `"`)
		case t.kind == tokenString && raw[0] == '$':
			t.text = raw[2 : len(raw)-2]
		case t.kind == tokenString:
			t.text = escapePattern.ReplaceAllStringFunc(raw[1:len(raw)-1], unescape)
		}
		return t
	}
	panic(errorf(codeSyntax, "SQL compilation error: syntax error near '%.20s'", sql))
}

func unescape(escape string) string {
	body := escape[1:]
	if len(body) > 2 && body[0] < utf8.RuneSelf {
		digits, base := body[1:], 16
		if body[0] != 'x' && body[0] != 'u' {
			digits, base = body, 8
		}
		code, _ := strconv.ParseInt(digits, base, 32) // the pattern admits only digits
		return string(rune(code))
	}
	if i := strings.Index("bfnrt0", body); i >= 0 {
		return "\b\f\n\r\t\x00"[i : i+1]
	}
	return body
}
