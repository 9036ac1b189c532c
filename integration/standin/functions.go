package standin

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

type function struct {
	least, most int
	// inCopy says whether Snowflake lists it among the functions of a transforming COPY.
	inCopy    bool
	translate func(arguments []expr) expr
}

var functions = map[string]function{
	"IFF": {3, 3, true, func(a []expr) expr {
		values := unify(a[1], a[2])
		return typed(values[0].typ, "CASE WHEN %s THEN %s ELSE %s END", cast(a[0], booleanType), values[0], values[1])
	}},
	"COALESCE":   {2, 1000, false, sameType("coalesce")},
	"IFNULL":     {2, 2, true, sameType("coalesce")},
	"NVL":        {2, 2, true, sameType("coalesce")},
	"NULLIF":     {2, 2, true, sameType("nullif")},
	"ABS":        {1, 1, false, sameType("abs")},
	"EQUAL_NULL": {2, 2, true, func(a []expr) expr { return compare(a[0], "IS NOT DISTINCT FROM", a[1]) }},
	"LENGTH": {1, 1, true, func(a []expr) expr {
		if a[0].typ.Kind == kindBinary {
			return typed(integerType, "octet_length(%s)", a[0])
		}
		return typed(integerType, "length(%s)", cast(a[0], textType))
	}},
	"SUBSTR": {3, 3, true, func(a []expr) expr {
		return typed(textType, "substr(%s, greatest(%s, 1)::BIGINT, %s::BIGINT)", cast(a[0], textType), a[1], a[2])
	}},
	"MD5":   {1, 1, true, onText("md5")},
	"UPPER": {1, 1, false, onText("upper")},
	"LOWER": {1, 1, false, onText("lower")},
	"REPEAT": {2, 2, false, func(a []expr) expr {
		return typed(textType, "repeat(%s, %s::BIGINT)", cast(a[0], textType), a[1])
	}},
	"TO_BINARY":  {1, 1, true, func(a []expr) expr { return cast(a[0], binaryType) }},
	"TO_NUMBER":  {1, 2, true, toNumber},
	"TO_VARCHAR": {1, 2, true, toVarchar},
	"TO_CHAR":    {1, 2, true, toVarchar},
	"TO_VARIANT": {1, 1, true, func(a []expr) expr { return typed(variantType, "to_json(%s)::VARCHAR", a[0]) }},
	"TO_JSON": {1, 1, false, func(a []expr) expr {
		return typed(textType, "%s", cast(a[0], variantType))
	}},
	"PARSE_JSON": {1, 2, true, func(a []expr) expr {
		return typed(variantType, "snowflake_parse_json(%s, %t)", cast(a[0], textType), len(a) == 2 && constant(a[1]) == "d")
	}},
	"CURRENT_TIMESTAMP": {0, 0, false, func([]expr) expr {
		return typed(dataType{Kind: kindLTZ, Scale: 9}, "make_timestamptz(%d)", time.Now().UnixMicro())
	}},
}

func sameType(name string) func([]expr) expr {
	return func(arguments []expr) expr {
		arguments = unify(arguments...)
		return typed(arguments[0].typ, "%s(%s)", name, joinSQL(arguments, ", "))
	}
}

func onText(name string) func([]expr) expr {
	return func(a []expr) expr { return typed(textType, "%s(%s)", name, cast(a[0], textType)) }
}

// constant recovers the text of an argument that must be a string literal.
func constant(e expr) string {
	text := strings.TrimSuffix(strings.TrimPrefix(e.sql, "('"), "'::VARCHAR)")
	if textLiteral(text).sql != e.sql {
		refuse(codeSyntax, "an argument needs to be a constant string")
	}
	return text
}

func toNumber(a []expr) expr {
	if len(a) == 1 {
		return cast(a[0], integerType)
	}
	format := constant(a[1])
	if format == "" || len(format) > 16 || strings.Trim(format, "X") != "" {
		refuse(codeUnsupported, "the stand-in's only number format is up to 16 hexadecimal digits")
	}
	digits := cast(a[0], dataType{Kind: kindText, Length: len(format)})
	return typed(integerType, "('0x' || %s)::UBIGINT::%s", digits, integerType.duck())
}

func toVarchar(a []expr) expr {
	if len(a) == 1 {
		return cast(a[0], textType)
	}
	if k := a[0].typ.Kind; !k.dated() && k != kindTime {
		refuse(codeUnsupported, "the stand-in takes a format only for dates and times")
	}
	return typed(textType, "%s", formatTime(a[0], constant(a[1])))
}

func (p *parser) call() expr {
	name := p.take(tokenWord).text
	p.expect("(")
	if p.staged == nil && slices.Contains([]string{"COUNT", "COUNT_IF", "SUM", "MIN", "MAX", "ROW_NUMBER"}, name) {
		return p.aggregate(name)
	}
	if current, ok := map[string]string{
		"CURRENT_DATABASE": p.session.current.Database, "CURRENT_WAREHOUSE": p.session.warehouse, "CURRENT_ROLE": p.session.role,
	}[name]; ok && p.staged == nil {
		p.expect(")")
		return typed(textType, "nullif(%s, '')", quoteText(current))
	}
	f, known := functions[name]
	if !known || (p.staged != nil && !f.inCopy) {
		refuse(codeUnknownFunction, "unknown function %s (or one that is not supported here)", name)
	}
	var arguments []expr
	if !p.at(")") {
		arguments = list(p, p.expression)
	}
	p.expect(")")
	if len(arguments) < f.least || len(arguments) > f.most {
		refuse(codeSyntax, "wrong number of arguments for function %s", name)
	}
	return f.translate(arguments)
}

// aggregate parses the rest of a call to an aggregate or window function.
func (p *parser) aggregate(name string) expr {
	t, arguments := integerType, ""
	if name != "ROW_NUMBER" && (name != "COUNT" || !p.accept("*")) {
		distinct := p.acceptAny("DISTINCT")
		argument := p.expression()
		arguments = distinct + " " + argument.sql
		if !strings.HasPrefix(name, "COUNT") {
			t = argument.typ
		}
		if name == "SUM" && t.Kind == kindFixed {
			t.Precision = maxPrecision
		}
	}
	p.expect(")")
	sql := fmt.Sprintf("%s(%s)", name, arguments)
	var partition, order string
	if p.accept("OVER", "(") {
		if p.accept("PARTITION", "BY") {
			partition = "PARTITION BY " + joinSQL(list(p, p.expression), ", ")
		}
		order = p.orderBy(p.expression)
		p.expect(")")
		sql += " OVER (" + partition + order + ")"
	}
	if name == "ROW_NUMBER" && order == "" {
		refuse(codeSyntax, "window function ROW_NUMBER requires ORDER BY in its window specification")
	}
	return typed(t, "%s", sql)
}
