package standin

import (
	"regexp"
	"strconv"
	"strings"
)

// binding is a value for a ? marker.
type binding struct {
	Type  string  `json:"type"`
	Value *string `json:"value"`
}

var decimalPattern = regexp.MustCompile(`^-?\d+(?:\.\d+)?$`)

func joinSQL(expressions []expr, separator string) string {
	parts := make([]string, len(expressions))
	for i, e := range expressions {
		parts[i] = e.sql
	}
	return strings.Join(parts, separator)
}

func (p *parser) condition() expr { return cast(p.expression(), booleanType) }

func (p *parser) expression() expr { return p.logical("OR", p.conjunction) }

func (p *parser) conjunction() expr { return p.logical("AND", p.negation) }

func (p *parser) logical(operator string, operand func() expr) expr {
	e := operand()
	if !p.at(operator) {
		return e
	}
	operands := []expr{cast(e, booleanType)}
	for p.accept(operator) {
		operands = append(operands, cast(operand(), booleanType))
	}
	return typed(booleanType, "%s", joinSQL(operands, " "+operator+" "))
}

func (p *parser) negation() expr {
	if p.accept("NOT") {
		return typed(booleanType, "NOT %s", cast(p.negation(), booleanType))
	}
	return p.comparison()
}

func compare(left expr, operator string, right expr) expr {
	return typed(booleanType, "%s", joinSQL(unify(left, right), " "+operator+" "))
}

func (p *parser) comparison() expr {
	left := p.sum()
	if operator := p.acceptAny("=", "<>", "!=", "<=", ">=", "<", ">"); operator != "" {
		return compare(left, operator, p.sum())
	}
	if p.accept("IS") {
		not := p.acceptAny("NOT")
		if p.accept("DISTINCT", "FROM") {
			return compare(left, "IS "+not+" DISTINCT FROM", p.sum())
		}
		p.expect("NULL")
		if left.staged {
			refuse(codeUnsupported, "cast a staged field before testing it: its null may be JSON null")
		}
		return typed(booleanType, "%s IS %s NULL", left, not)
	}
	not := p.acceptAny("NOT")
	switch operator := p.acceptAny("IN", "BETWEEN", "LIKE", "ILIKE"); {
	case operator == "IN" && p.at("(", "SELECT"):
		return typed(booleanType, "%s %s IN %s", left, not, p.scalarSubquery())
	case operator == "IN":
		operands := unify(append([]expr{left}, parenthesized(p, p.expression)...)...)
		return typed(booleanType, "%s %s IN (%s)", operands[0], not, joinSQL(operands[1:], ", "))
	case operator == "BETWEEN":
		low := p.sum()
		p.expect("AND")
		operands := unify(left, low, p.sum())
		return typed(booleanType, "%s %s BETWEEN %s AND %s", operands[0], not, operands[1], operands[2])
	case operator != "":
		return typed(booleanType, "%s %s %s %s", cast(left, textType), not, operator, cast(p.sum(), textType))
	case not != "":
		p.unexpected()
	}
	return left
}

func (p *parser) sum() expr {
	e := p.product()
	for {
		switch operator := p.acceptAny("+", "-", "||"); operator {
		case "":
			return e
		case "||":
			e = typed(textType, "%s || %s", cast(e, textType), cast(p.product(), textType))
		default:
			e = arithmetic(e, operator, p.product())
		}
	}
}

// product leaves out division, whose scale rules are not imitated.
func (p *parser) product() expr {
	e := p.unary()
	for {
		operator := p.acceptAny("*", "%")
		if operator == "" {
			return e
		}
		e = arithmetic(e, operator, p.unary())
	}
}

func arithmetic(left expr, operator string, right expr) expr {
	operands := unify(left, right)
	t := operands[0].typ
	if !t.Kind.numeric() {
		refuse(codeTypeMismatch, "invalid argument types for function '%s'", operator)
	}
	if t.Kind == kindFixed {
		t.Precision = maxPrecision
		if operator == "*" {
			t.Scale = left.typ.Scale + right.typ.Scale
		}
		operands[0] = cast(operands[0], dataType{Kind: kindFixed, Precision: maxPrecision, Scale: left.typ.Scale})
	}
	return typed(t, "%s %s %s", operands[0], operator, operands[1])
}

func (p *parser) unary() expr {
	if p.accept("-") {
		e := p.unary()
		if !e.typ.Kind.numeric() {
			refuse(codeTypeMismatch, "invalid argument type for function 'NEGATE'")
		}
		return typed(e.typ, "-%s", e)
	}
	e := p.primary()
	for {
		switch {
		case p.accept("::"):
			e = cast(e, p.dataType())
		case e.typ.Kind == kindVariant && p.accept(":"):
			e = typed(variantType, "json_extract(%s, %s)::VARCHAR", e, quoteText("$."+strconv.Quote(p.fieldName())))
		default:
			return e
		}
	}
}

// fieldName parses a key of a VARIANT, which keeps its case even without quotes.
func (p *parser) fieldName() string {
	t := p.take(tokenWord, tokenQuoted)
	if t.kind == tokenWord {
		return t.raw
	}
	return t.text
}

func (p *parser) primary() expr {
	switch t := p.peek(); {
	case t.kind == tokenNumber:
		return numberLiteral(p.take(tokenNumber).text)
	case t.kind == tokenString:
		return textLiteral(p.take(tokenString).text)
	case t.kind == tokenMarker:
		return p.bindings[p.take(tokenMarker).text].literal()
	case p.accept("NULL"):
		return expr{sql: "NULL"}
	case p.accept("TRUE"), p.accept("FALSE"):
		return expr{sql: t.text, typ: booleanType}
	case p.staged != nil && p.accept("$1", ":"):
		return p.staged.field(p.fieldName())
	case p.accept("CASE"):
		return p.caseExpression()
	case p.accept("CAST", "("):
		e := p.expression()
		p.expect("AS")
		e = cast(e, p.dataType())
		p.expect(")")
		return e
	case p.accept("EXISTS"):
		return typed(booleanType, "EXISTS (%s)", p.subquery().sql)
	case p.at("(", "SELECT"):
		return p.scalarSubquery()
	case p.accept("("):
		e := p.expression()
		p.expect(")")
		return e
	case t.kind == tokenWord && p.at(t.text, "("):
		return p.call()
	}
	name := p.identifier()
	if p.accept(".") {
		return p.scope.resolve(name, p.identifier())
	}
	return p.scope.resolve("", name)
}

func textLiteral(text string) expr { return typed(textType, "%s::VARCHAR", quoteText(text)) }

func numberLiteral(text string) expr {
	whole, fraction, _ := strings.Cut(strings.TrimPrefix(text, "-"), ".")
	t := dataType{Kind: kindFixed, Precision: len(whole) + len(fraction), Scale: len(fraction)}
	if !decimalPattern.MatchString(text) || t.Precision > maxPrecision {
		t = realType
	}
	return typed(t, "%s::%s", quoteText(text), t.duck())
}

func (b binding) literal() expr {
	if b.Value == nil {
		return expr{sql: "NULL"}
	}
	text := textLiteral(*b.Value)
	switch b.Type {
	case "TEXT":
		return text
	case "FIXED":
		return numberLiteral(*b.Value)
	case "REAL":
		return cast(text, realType)
	case "BOOLEAN":
		return cast(text, booleanType)
	case "BINARY":
		return cast(text, binaryType)
	case "TIMESTAMP_NTZ":
		return typed(dataType{Kind: kindNTZ, Scale: 9}, "make_timestamp((%s::HUGEINT // 1000)::BIGINT)", text)
	}
	panic(errorf(codeUnsupported, "The stand-in does not bind values of type %s.", b.Type))
}

func (p *parser) caseExpression() expr {
	when := p.condition
	if !p.at("WHEN") {
		subject := p.expression()
		when = func() expr { return compare(subject, "=", p.expression()) }
	}
	var conditions, values []expr
	for len(values) == 0 || p.at("WHEN") {
		p.expect("WHEN")
		conditions = append(conditions, when())
		p.expect("THEN")
		values = append(values, p.expression())
	}
	otherwise := expr{sql: "NULL"}
	if p.accept("ELSE") {
		otherwise = p.expression()
	}
	p.expect("END")
	values = unify(append(values, otherwise)...)
	var sql strings.Builder
	for i, condition := range conditions {
		sql.WriteString(" WHEN " + condition.sql + " THEN " + values[i].sql)
	}
	return typed(values[0].typ, "CASE%s ELSE %s END", sql.String(), values[len(conditions)])
}
