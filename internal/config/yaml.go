package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tailrace/tailrace/internal/fault"
)

// node is a YAML value with anchors resolved. Scalars keep their spelling, so a token of
// digits stays what it is.
type node struct {
	kind    kind
	text    string
	entries []entry
}

type kind int

const (
	null kind = iota
	scalar
	mapping
	sequence
)

// entry is a member of a mapping, or, without a key, of a sequence.
type entry struct {
	key   string
	line  int
	value *node
}

// The braces of a variable are hidden from the parser as two Unicode noncharacters, because
// in {token: ${TOKEN}} it would take them for a mapping.
var (
	variableBraces = regexp.MustCompile(`\$\{(\w+)\}`)
	restoreBraces  = strings.NewReplacer("\uFDD0", "{", "\uFDD1", "}")
	lineEnds       = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

func hideBraces(text string) string {
	return variableBraces.ReplaceAllString(text, "$$\uFDD0${1}\uFDD1")
}

// decodeText honours a byte-order mark, and makes all line ends alike.
func decodeText(content []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), content)
	if err != nil || slices.Contains(text, 0) {
		return "", errors.New("the file is not UTF-8 text")
	}
	return lineEnds.Replace(string(text)), nil
}

const quoteIt = "put a value that starts with a symbol, or holds a colon and a space, in single quotes: '*.orders'"

// parseYAML reads a file of one document.
func parseYAML(file string, content []byte) (*node, error) {
	text, err := decodeText(content)
	if err != nil {
		return nil, fault.New("%s: %w", file, err).WithFix("save it as UTF-8")
	}
	parsed, err := parser.ParseBytes([]byte(hideBraces(text)), 0, parser.AllowDuplicateMapKey())
	if err != nil {
		return nil, syntaxError(file, text, err)
	}
	documents := slices.DeleteFunc(parsed.Docs, func(d *ast.DocumentNode) bool {
		return d.Body == nil || d.Body.Type() == ast.DirectiveType
	})
	switch len(documents) {
	case 0:
		return nil, fault.New("%s has no settings", file).WithFix("give it source.url and at least one entry under targets")
	case 1:
		return converter{file, map[string]*node{}}.convert(documents[0].Body)
	default:
		return nil, position{file, lineOf(documents[1].Body)}.errorf("a second YAML document starts here").
			WithFix("remove the --- line; a file describes one pipeline")
	}
}

var quotedInput = regexp.MustCompile(`"(?:\\.|[^"\\])*"`)

// syntaxError leaves out the source lines that the parser would quote.
func syntaxError(file, text string, err error) error {
	syntax, ok := errors.AsType[yaml.Error](err)
	if !ok || syntax.GetToken() == nil {
		return fault.New("%s is not valid YAML", file).WithFix("check its indentation and quotes")
	}
	at := position{file, syntax.GetToken().Position.Line}
	if lines := strings.Split(text, "\n"); at.line >= 1 && at.line <= len(lines) {
		switch line := strings.TrimLeft(lines[at.line-1], " "); {
		case strings.HasPrefix(line, "\t"):
			return at.errorf("this line is indented with a tab").WithFix("indent with spaces; YAML allows no tabs")
		case strings.Contains(line, "\u00A0"):
			return at.errorf("this line has a no-break space, as text copied from a web page can").WithFix("retype its spaces")
		case strings.HasPrefix(line, "```"):
			return at.errorf("this line is a Markdown fence").WithFix("remove the ``` lines")
		}
	}
	return at.errorf("invalid YAML: %s", quotedInput.ReplaceAllString(syntax.GetMessage(), "this")).
		WithFix("check the indentation and the space after each colon; %s", quoteIt)
}

type position struct {
	file string
	line int
}

func (p position) String() string { return fmt.Sprintf("%s:%d", p.file, p.line) }

func (p position) errorf(format string, args ...any) *fault.Error {
	return fault.New("%s: %w", p, fmt.Errorf(format, args...))
}

func lineOf(n ast.Node) int { return n.GetToken().Position.Line }

type converter struct {
	file    string
	anchors map[string]*node
}

func (c converter) convert(n ast.Node) (*node, error) {
	at := position{c.file, lineOf(n)}
	switch n := n.(type) {
	case *ast.NullNode:
		return &node{}, nil
	case *ast.MappingNode:
		return c.convertMapping(n.Values)
	case *ast.SequenceNode:
		list := &node{kind: sequence}
		for _, item := range n.Values {
			converted, err := c.convert(item)
			if err != nil {
				return nil, err
			}
			list.entries = append(list.entries, entry{line: lineOf(item), value: converted})
		}
		return list, nil
	case *ast.AnchorNode:
		converted, err := c.convert(n.Value)
		c.anchors[n.Name.GetToken().Value] = converted
		return converted, err
	case *ast.AliasNode:
		if anchored, ok := c.anchors[n.Value.GetToken().Value]; ok {
			return anchored, nil
		}
		return nil, at.errorf("YAML reads a leading * as an alias, and no anchor has this name").WithFix(quoteIt)
	case *ast.TagNode:
		if n.Start.Value == "!!str" && n.Value != nil {
			return c.convert(n.Value)
		}
		return nil, at.errorf("YAML reads a leading ! as a tag").WithFix(quoteIt)
	case *ast.LiteralNode:
		return &node{kind: scalar, text: restoreBraces.Replace(n.Value.Value)}, nil
	case ast.ScalarNode:
		// The parser would drop the tab and so change the value.
		if t := n.GetToken(); t.Type == token.StringType && strings.Contains(strings.TrimSpace(t.Origin), "\t") {
			return nil, at.errorf("this value has a tab in it").WithFix("use a space, or put the value in quotes")
		}
		return &node{kind: scalar, text: restoreBraces.Replace(n.GetToken().Value)}, nil
	default:
		return nil, at.errorf("this is not a plain key or value").WithFix(quoteIt)
	}
}

func (c converter) convertMapping(pairs []*ast.MappingValueNode) (*node, error) {
	result := &node{kind: mapping}
	lines := map[string]int{}
	var inherited []entry
	for _, pair := range pairs {
		at := position{c.file, lineOf(pair.Key)}
		key, err := c.convert(pair.Key)
		if err != nil {
			return nil, err
		}
		converted, err := c.convert(pair.Value)
		if err != nil {
			return nil, err
		}
		if first, repeated := lines[key.text]; repeated {
			return nil, at.errorf("duplicate key, first given on line %d", first).WithFix("keep one of the two")
		}
		lines[key.text] = at.line
		switch {
		case !pair.Key.IsMergeKey():
			result.entries = append(result.entries, entry{key.text, at.line, converted})
		case converted.kind == mapping:
			inherited = converted.entries
		default:
			return nil, at.errorf("<< takes one mapping").WithFix("write <<: *NAME")
		}
	}
	for _, e := range inherited {
		if _, overridden := lines[e.key]; !overridden {
			result.entries = append(result.entries, e)
		}
	}
	return result, nil
}
