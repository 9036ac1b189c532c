package applysnowflake

import (
	"fmt"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Snowflake's limits.
const (
	maxPrecision = 38
	maxScale     = 37
	maxText      = 128 << 20
	maxBinary    = 64 << 20
	maxJSON      = 64 << 20
)

// decoder converts a value from one of PostgreSQL's encodings. The result may alias data, or what the decoder
// has appended to scratch. An error completes the sentence "the value ...".
type decoder func(scratch *[]byte, data []byte) (parquet.Value, error)

// columnType says how values of a PostgreSQL type travel to Snowflake and are stored there.
type columnType struct {
	sql          string
	parquet      parquet.Node
	text, binary decoder
}

var (
	textType      = columnType{fmt.Sprintf("VARCHAR(%d)", maxText), parquet.String(), decodeText, decodeText}
	variantType   = columnType{"VARIANT", parquet.String(), decodeJSONB, decodeBinaryJSONB}
	bigintType    = columnType{"NUMBER(19,0)", parquet.Leaf(parquet.Int64Type), decodeInteger, decodeBinaryInteger}
	timestampType = columnType{"TIMESTAMP_TZ", parquet.TimestampAdjusted(parquet.Microsecond, true), decodeTimestamp, decodeBinaryTimestamp}

	nativeTypes = map[uint32]columnType{
		pgtype.BoolOID:        {"BOOLEAN", parquet.Leaf(parquet.BooleanType), decodeBool, decodeBool},
		pgtype.Int2OID:        {"NUMBER(5,0)", bigintType.parquet, decodeInteger, decodeBinaryInteger},
		pgtype.Int4OID:        {"NUMBER(10,0)", bigintType.parquet, decodeInteger, decodeBinaryInteger},
		pgtype.Int8OID:        bigintType,
		pgtype.Float4OID:      {"FLOAT", parquet.Leaf(parquet.DoubleType), floatDecoder(32), decodeBinaryFloat},
		pgtype.Float8OID:      {"FLOAT", parquet.Leaf(parquet.DoubleType), floatDecoder(64), decodeBinaryFloat},
		pgtype.ByteaOID:       {fmt.Sprintf("BINARY(%d)", maxBinary), parquet.Leaf(parquet.ByteArrayType), decodeBytea, decodeBinaryBytea},
		pgtype.UUIDOID:        {"VARCHAR(36)", parquet.String(), decodeText, decodeBinaryUUID},
		pgtype.DateOID:        {"DATE", parquet.Date(), decodeDate, decodeBinaryDate},
		pgtype.TimeOID:        {"TIME", parquet.TimeAdjusted(parquet.Microsecond, false), decodeTime, decodeBinaryTime},
		pgtype.TimestampOID:   {"TIMESTAMP_NTZ", parquet.TimestampAdjusted(parquet.Microsecond, false), decodeTimestamp, decodeBinaryTimestamp},
		pgtype.TimestamptzOID: timestampType,
		pgtype.JSONBOID:       variantType,
	}
)

// typeOf picks the native type that holds a column's values exactly, or else text as PostgreSQL prints it.
func typeOf(column *pb.Column) columnType {
	if column.ValueTypeOid == pgtype.NumericOID {
		return numericType(column.ValueTypeModifier)
	}
	if native, ok := nativeTypes[column.ValueTypeOid]; ok {
		return native
	}
	return textType
}

// numericType has the values travel as text, since Snowflake does not say that it reads wide Parquet decimals exactly.
func numericType(modifier int32) columnType {
	const headerSize, scaleBits = 4, 11
	// The scale is signed, and may exceed the precision.
	declared, scale := (modifier-headerSize)>>16, (modifier-headerSize)<<(32-scaleBits)>>(32-scaleBits)
	precision := max(declared-scale, 0) + max(scale, 0)
	if modifier < headerSize || precision > maxPrecision || scale > maxScale {
		return columnType{textType.sql, textType.parquet, decodeText, decodeBinaryNumeric}
	}
	return columnType{fmt.Sprintf("NUMBER(%d,%d)", precision, max(scale, 0)), textType.parquet, decodeFinite, decodeBinaryFinite}
}

func (t columnType) decoder(encoding event.Encoding) decoder {
	if encoding == event.Binary {
		return t.binary
	}
	return t.text
}

// read is the expression with which COPY takes a field from a staged file.
func (t columnType) read(field string) string {
	if t.sql == variantType.sql {
		return "PARSE_JSON(" + textType.read(field) + ")"
	}
	return "$1:" + quoteName(field) + "::" + t.sql
}

// digits returns how many digits a NUMBER has before and after the point.
func digits(sql string) (whole, scale int, isNumber bool) {
	_, err := fmt.Sscanf(sql, "NUMBER(%d,%d)", &whole, &scale)
	return whole - scale, scale, err == nil
}

// contains reports whether one type differs from another at most by being wider, as ALTER COLUMN can make it.
func contains(wide, narrow string) bool {
	length := func(sql string) (n int) {
		_, _ = fmt.Sscanf(sql, "VARCHAR(%d)", &n) // It stays zero for other types.
		return n
	}
	wideWhole, wideScale, wideIsNumber := digits(wide)
	whole, scale, isNumber := digits(narrow)
	return wide == narrow || length(narrow) > 0 && length(wide) >= length(narrow) ||
		wideIsNumber && isNumber && wideScale == scale && wideWhole >= whole
}

// converts reports whether a cast in Snowflake keeps every value of a type, and gives what PostgreSQL's would.
func converts(from string, to *pb.Column) bool {
	sql := typeOf(to).sql
	whole, scale, isNumber := digits(from)
	if toWhole, toScale, toNumber := digits(sql); toNumber {
		return isNumber && toWhole >= whole && toScale >= scale
	}
	switch to.ValueTypeOid {
	case pgtype.NumericOID:
		return isNumber
	case pgtype.TextOID, pgtype.VarcharOID:
		return isNumber || from == "BOOLEAN"
	case pgtype.Float8OID:
		const exactDigits = 15
		return isNumber && whole+scale <= exactDigits
	case pgtype.TimestampOID, pgtype.TimestamptzOID:
		// Our sessions are in UTC, and so is the source's when it changes between these without a rewrite.
		return from == "DATE" || from == "TIMESTAMP_NTZ" || from == "TIMESTAMP_TZ"
	}
	return false
}
