package applysnowflake

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math"
	"strconv"
	"unicode/utf8"

	"github.com/parquet-go/parquet-go"
)

var (
	errMalformed = errors.New("is not in the form that PostgreSQL gives its type")
	errTooLarge  = errors.New("is over Snowflake's size limit")
	errNotUTF8   = errors.New("is not valid UTF-8")
)

// appended keeps a grown scratch buffer, and returns what it has gained as a value.
func appended(scratch *[]byte, grown []byte) parquet.Value {
	value := parquet.ByteArrayValue(grown[len(*scratch):])
	*scratch = grown
	return value
}

func decodeText(_ *[]byte, data []byte) (parquet.Value, error) {
	switch {
	case len(data) > maxText:
		return parquet.Value{}, errTooLarge
	case !utf8.Valid(data):
		return parquet.Value{}, errNotUTF8
	}
	return parquet.ByteArrayValue(data), nil
}

func decodeBool(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) != 1 {
		return parquet.Value{}, errMalformed
	}
	return parquet.BooleanValue(data[0] == 't' || data[0] == 1), nil
}

func decodeInteger(_ *[]byte, data []byte) (parquet.Value, error) {
	n, err := strconv.ParseInt(string(data), 10, 64)
	if err != nil {
		return parquet.Value{}, errMalformed
	}
	return parquet.Int64Value(n), nil
}

func decodeBinaryInteger(_ *[]byte, data []byte) (parquet.Value, error) {
	switch len(data) {
	case 2:
		return parquet.Int64Value(int64(int16(binary.BigEndian.Uint16(data)))), nil
	case 4:
		return parquet.Int64Value(int64(int32(binary.BigEndian.Uint32(data)))), nil
	case 8:
		return parquet.Int64Value(int64(binary.BigEndian.Uint64(data))), nil
	}
	return parquet.Value{}, errMalformed
}

// floatDecoder needs the size so that a real widens to the same double from either encoding.
func floatDecoder(bits int) decoder {
	return func(_ *[]byte, data []byte) (parquet.Value, error) {
		f, err := strconv.ParseFloat(string(data), bits)
		if err != nil {
			return parquet.Value{}, errMalformed
		}
		return parquet.DoubleValue(f), nil
	}
}

func decodeBinaryFloat(_ *[]byte, data []byte) (parquet.Value, error) {
	switch len(data) {
	case 4:
		return parquet.DoubleValue(float64(math.Float32frombits(binary.BigEndian.Uint32(data)))), nil
	case 8:
		return parquet.DoubleValue(math.Float64frombits(binary.BigEndian.Uint64(data))), nil
	}
	return parquet.Value{}, errMalformed
}

func decodeBytea(scratch *[]byte, data []byte) (parquet.Value, error) {
	digits, isHex := bytes.CutPrefix(data, []byte(`\x`))
	if len(digits) > 2*maxBinary {
		return parquet.Value{}, errTooLarge
	}
	grown, err := hex.AppendDecode(*scratch, digits)
	if !isHex || err != nil {
		return parquet.Value{}, errMalformed
	}
	return appended(scratch, grown), nil
}

func decodeBinaryBytea(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) > maxBinary {
		return parquet.Value{}, errTooLarge
	}
	return parquet.ByteArrayValue(data), nil
}

func decodeBinaryUUID(scratch *[]byte, data []byte) (parquet.Value, error) {
	if len(data) != 16 {
		return parquet.Value{}, errMalformed
	}
	text := hex.AppendEncode(*scratch, data[:4])
	for _, group := range [...][]byte{data[4:6], data[6:8], data[8:10], data[10:]} {
		text = hex.AppendEncode(append(text, '-'), group)
	}
	return appended(scratch, text), nil
}

func decodeJSONB(scratch *[]byte, data []byte) (parquet.Value, error) {
	if len(data) > maxJSON {
		return parquet.Value{}, errTooLarge
	}
	for i := 0; i < len(data); i++ {
		switch start := i; {
		case data[i] == '"':
			for i++; i < len(data) && data[i] != '"'; i++ {
				if data[i] == '\\' {
					i++
				}
			}
		case isDigit(data[i]):
			// jsonb prints no exponents.
			for i < len(data) && (isDigit(data[i]) || data[i] == '.') {
				i++
			}
			if !fitsVariant(data[start:i]) {
				return parquet.Value{}, errJSONNumber
			}
		}
	}
	return decodeText(scratch, data)
}

func decodeBinaryJSONB(scratch *[]byte, data []byte) (parquet.Value, error) {
	const version = 1
	if len(data) == 0 || data[0] != version {
		return parquet.Value{}, errMalformed
	}
	return decodeJSONB(scratch, data[1:])
}

func isDigit(c byte) bool { return c-'0' <= 9 }
