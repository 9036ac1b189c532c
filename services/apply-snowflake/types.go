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
