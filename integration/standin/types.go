package standin

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
)

// kind is a family of types, spelt as in a result's metadata.
type kind string

const (
	kindNull    kind = "" // of the literal NULL
	kindFixed   kind = "fixed"
	kindReal    kind = "real"
	kindText    kind = "text"
	kindBinary  kind = "binary"
	kindBoolean kind = "boolean"
	kindDate    kind = "date"
	kindTime    kind = "time"
	kindNTZ     kind = "timestamp_ntz"
	kindLTZ     kind = "timestamp_ltz"
	kindTZ      kind = "timestamp_tz"
	kindVariant kind = "variant"
)

func (k kind) numeric() bool { return k == kindFixed || k == kindReal }
func (k kind) dated() bool   { return k == kindDate || k == kindNTZ || k == kindLTZ || k == kindTZ }

type dataType struct {
	Kind      kind
	Precision int
	Scale     int
	Length    int // characters of text, bytes of binary
}

const (
	maxPrecision  = 38
	defaultText   = 16 << 20
	maxText       = 128 << 20
	defaultBinary = 8 << 20
	maxBinary     = 64 << 20
)

var (
	integerType = dataType{Kind: kindFixed, Precision: maxPrecision}
	realType    = dataType{Kind: kindReal}
	textType    = dataType{Kind: kindText, Length: maxText}
	binaryType  = dataType{Kind: kindBinary, Length: maxBinary}
	booleanType = dataType{Kind: kindBoolean}
	variantType = dataType{Kind: kindVariant}

	timeKinds = map[string]kind{
		"TIME": kindTime, "TIMESTAMP": kindNTZ, "DATETIME": kindNTZ,
		"TIMESTAMP_NTZ": kindNTZ, "TIMESTAMP_LTZ": kindLTZ, "TIMESTAMP_TZ": kindTZ,
	}
	duckTypes = map[kind]string{
		kindNull: "VARCHAR", kindReal: "DOUBLE", kindText: "VARCHAR", kindBinary: "BLOB", kindBoolean: "BOOLEAN",
		kindDate: "DATE", kindTime: "TIME", kindNTZ: "TIMESTAMP", kindLTZ: "TIMESTAMPTZ", kindTZ: "TIMESTAMPTZ",
		kindVariant: "VARCHAR",
	}
)

func (t dataType) duck() string {
	if t.Kind == kindFixed {
		return fmt.Sprintf("DECIMAL(%d,%d)", t.Precision, t.Scale)
	}
	return duckTypes[t.Kind]
}

// stored is the type of a DuckDB column. A FLOAT is kept as text, because DuckDB skips an update from 0 to -0.
func (t dataType) stored() string {
	if t.Kind == kindReal {
		return "VARCHAR"
	}
	return t.duck()
}

func (p *parser) dataType() dataType {
	name := p.take(tokenWord).text
	size := func(standard, least, most int) int {
		if !p.accept("(") {
			return standard
		}
		n := p.integer()
		p.expect(")")
		if n < least || n > most {
			refuse(codeSyntax, "invalid size %d for %s: it must be between %d and %d", n, name, least, most)
		}
		return n
	}
	switch name {
	case "NUMBER", "DECIMAL", "NUMERIC":
		return p.numberType()
	case "INT", "INTEGER", "BIGINT", "SMALLINT", "TINYINT":
		return integerType
	case "DOUBLE":
		p.accept("PRECISION")
		return realType
	case "FLOAT", "FLOAT4", "FLOAT8", "REAL":
		return realType
	case "VARCHAR", "STRING", "TEXT":
		return dataType{Kind: kindText, Length: size(defaultText, 1, maxText)}
	case "CHAR":
		return dataType{Kind: kindText, Length: size(1, 1, maxText)}
	case "BINARY", "VARBINARY":
		return dataType{Kind: kindBinary, Length: size(defaultBinary, 1, maxBinary)}
	case "BOOLEAN":
		return booleanType
	case "DATE":
		return dataType{Kind: kindDate}
	case "VARIANT":
		return variantType
	}
	if timeKinds[name] == kindNull {
		refuse(codeUnsupported, "unsupported data type '%s'", name)
	}
	// Fewer than six digits would cut values, which is not imitated.
	return dataType{Kind: timeKinds[name], Scale: size(9, 6, 9)}
}

func (p *parser) numberType() dataType {
	if !p.at("(") {
		return integerType
	}
	sizes := append(parenthesized(p, p.integer), 0)
	t := dataType{Kind: kindFixed, Precision: sizes[0], Scale: sizes[1]}
	if len(sizes) > 3 || t.Precision < 1 || t.Precision > maxPrecision || t.Scale > min(t.Precision, maxPrecision-1) {
		refuse(codeSyntax, "invalid precision or scale in NUMBER(%d,%d)", t.Precision, t.Scale)
	}
	return t
}

// expr is a typed expression in DuckDB's SQL.
type expr struct {
	sql  string
	typ  dataType
	name string // of the column that it is, if it is one
	// staged marks a field of a staged file: a VARIANT whose content has type typ.
	staged bool
}

func typed(t dataType, format string, args ...any) expr {
	return expr{sql: "(" + fmt.Sprintf(format, args...) + ")", typ: t}
}

func (e expr) String() string { return e.sql }

// unless gives e, or fails where the condition holds.
func (e expr) unless(condition string, code int, message string) expr {
	return typed(e.typ, "CASE WHEN %s THEN %s ELSE %s END", condition, raise(code, message), e)
}

// quoteText writes a DuckDB string literal.
func quoteText(s string) string {
	if strings.ContainsRune(s, 0) {
		return "decode(from_hex('" + hex.EncodeToString([]byte(s)) + "'))"
	}
	return "'" + strings.ReplaceAll(s, "'", "''") + "'"
}

// cast converts e as Snowflake's :: does.
func cast(e expr, to dataType) expr {
	from := e.typ.Kind
	switch {
	case from == kindNull:
		return typed(to, "NULL::%s", to.duck())
	case e.typ == to && !e.staged:
		return expr{sql: e.sql, typ: to}
	case to.Kind == kindVariant:
		return toVariant(e)
	case from == kindVariant:
		return cast(typed(textType, "json_extract_string(%s, '$')", e), to)
	case to.Kind == kindText:
		text := typed(to, "%s", toText(e))
		return text.unless(fmt.Sprintf("strlen(%[1]s) > %[2]d AND (length(%[1]s) > %[2]d OR strlen(%[1]s) > %[3]d)",
			text, to.Length, max(defaultText, min(4*to.Length, maxText))), codeTooLong, "String is too long and would be truncated")
	case to.Kind == kindBinary && from == kindText:
		return cast(typed(binaryType, "from_hex(%s)", e), to)
	case to.Kind == kindBinary && from == kindBinary:
		return typed(to, "%s", e).unless(fmt.Sprintf("octet_length(%s) > %d", e, to.Length), codeTooLong, "Binary value is too long and would be truncated")
	}
	if to.Kind.dated() && from == kindText {
		e = typed(e.typ, `regexp_replace(%s, ' ([-+]\d\d:?\d\d)$', '\1')`, e) // DuckDB takes no space before an offset
	}
	converted := typed(to, "%s::%s", e, to.duck())
	switch {
	case to.Kind.dated() && (from.dated() || from == kindText):
		return converted.unless(fmt.Sprintf("NOT isfinite(%s)", converted), codeBadValue, "Timestamp is not recognized")
	case to.Kind == kindTime && (from == kindTime || from == kindText || from == kindNTZ):
		return converted.unless(fmt.Sprintf("%s = TIME '24:00:00'", converted), codeBadValue, "Time is not recognized")
	case to.Kind.numeric() && (from.numeric() || from == kindText),
		to.Kind == kindBoolean && slices.Contains([]kind{kindBoolean, kindFixed, kindText}, from),
		to.Kind == kindFixed && from == kindBoolean:
		return converted
	}
	// This includes integers as timestamps, whose unit Snowflake guesses.
	panic(errorf(codeTypeMismatch, "SQL compilation error: cannot convert %s to %s", from, to.Kind))
}

func toVariant(e expr) expr {
	switch {
	case e.typ.Kind == kindText && !e.staged:
		refuse(codeTypeMismatch, "text becomes a VARIANT through PARSE_JSON or TO_VARIANT")
	case e.staged:
		return typed(variantType, "coalesce(to_json(%s)::VARCHAR, 'null')", e)
	}
	return typed(variantType, "to_json(%s)::VARCHAR", e)
}

// toText applies Snowflake's default output formats, which drop fractions of a second.
func toText(e expr) string {
	switch e.typ.Kind {
	case kindBinary:
		return "hex(" + e.sql + ")"
	case kindReal:
		return fmt.Sprintf(`replace(regexp_replace(%s::VARCHAR, '\.0$', ''), 'nan', 'NaN')`, e)
	case kindTime:
		return fmt.Sprintf("left(%s::VARCHAR, 8)", e)
	case kindNTZ:
		return formatTime(e, "YYYY-MM-DD HH24:MI:SS.FF3")
	case kindLTZ, kindTZ:
		return formatTime(e, "YYYY-MM-DD HH24:MI:SS.FF3") + " || ' Z'"
	default:
		return e.sql + "::VARCHAR"
	}
}

var timeFormat = strings.NewReplacer("YYYY", "%Y", "MM", "%m", "DD", "%d", "HH24", "%H", "MI", "%M", "SS", "%S",
	"FF3", "%g", "FF6", "%f", "FF9", "%f000", "TZH:TZM", "+00:00", "TZHTZM", "+0000", `"T"`, "T", "%", "%%")

func formatTime(e expr, format string) string {
	value := e.sql
	switch e.typ.Kind {
	case kindTime:
		value = "DATE '1970-01-01' + " + value
	case kindLTZ, kindTZ:
		value = "make_timestamp(epoch_us(" + value + "))"
	default:
	}
	return fmt.Sprintf("strftime(%s, %s)", value, quoteText(timeFormat.Replace(format)))
}

// assign converts e for storage in a column.
func assign(e expr, c column) string {
	stored := cast(e, c.Type)
	if c.NotNull {
		stored = stored.unless(stored.sql+" IS NULL", codeNull, "NULL result in a non-nullable column")
	}
	return stored.sql + "::" + c.Type.stored()
}

// wireText renders a value as the driver reads it from a JSON result.
func wireText(value string, t dataType) string {
	// The driver adds the fraction whatever the sign, so seconds round down.
	const seconds = "((%[1]s - (%[1]s %% 1000000 + 1000000) %% 1000000) // 1000000) || '.' || lpad(((%[1]s %% 1000000 + 1000000) %% 1000000)::VARCHAR, 6, '0')"
	switch t.Kind {
	case kindFixed:
		if t.Scale == 0 {
			return value + "::VARCHAR"
		}
		return fmt.Sprintf(`regexp_replace(%s::%s::VARCHAR, '^(-?)\.', '\10.')`, value, t.duck())
	case kindDate:
		return fmt.Sprintf("(%s - DATE '1970-01-01')::VARCHAR", value)
	case kindTime, kindNTZ, kindLTZ:
		return fmt.Sprintf(seconds, "epoch_us("+value+")")
	case kindTZ:
		return fmt.Sprintf(seconds, "epoch_us("+value+")") + " || ' 1440'"
	default:
		return toText(expr{sql: value, typ: t})
	}
}

// unify converts expressions to the type in which Snowflake compares or merges them.
func unify(operands ...expr) []expr {
	var common dataType
	for _, e := range operands {
		common = wider(common, e.typ)
	}
	unified := make([]expr, len(operands))
	for i, e := range operands {
		unified[i] = expr{sql: e.sql, typ: common}
		if e.typ.Kind != common.Kind {
			unified[i] = cast(e, common)
		}
	}
	return unified
}

func wider(a, b dataType) dataType {
	order := []kind{kindNull, kindText, kindBoolean, kindFixed, kindReal, kindTime, kindDate, kindNTZ, kindLTZ, kindTZ, kindBinary, kindVariant}
	if slices.Index(order, a.Kind) < slices.Index(order, b.Kind) {
		a, b = b, a
	}
	if a.Kind == b.Kind && a != b {
		a.Scale, a.Length = max(a.Scale, b.Scale), max(a.Length, b.Length)
	}
	if a.Kind == kindFixed && a != b && b.Kind != kindNull {
		a.Precision = maxPrecision
	}
	return a
}
