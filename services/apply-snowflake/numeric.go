package applysnowflake

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strconv"

	"github.com/parquet-go/parquet-go"
)

var (
	errNotFinite  = errors.New("is NaN, which a NUMBER cannot hold")
	errJSONNumber = errors.New("holds a number that a VARIANT would round")
)

// The sign field of a numeric in binary.
const (
	numericPositive         = 0x0000
	numericNegative         = 0x4000
	numericNaN              = 0xC000
	numericInfinity         = 0xD000
	numericNegativeInfinity = 0xF000
)

// decodeFinite is for a numeric with a declared precision, whose only value that is no number is NaN.
func decodeFinite(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) == 0 || !isDigit(data[len(data)-1]) {
		return parquet.Value{}, errNotFinite
	}
	return parquet.ByteArrayValue(data), nil
}

func decodeBinaryFinite(scratch *[]byte, data []byte) (parquet.Value, error) {
	text, err := decodeBinaryNumeric(scratch, data)
	if err != nil {
		return text, err
	}
	return decodeFinite(scratch, text.ByteArray())
}

// decodeBinaryNumeric prints a numeric as PostgreSQL does. Its binary form is a header, then groups of four decimal
// digits, of which the first has the weight 10000^weight.
func decodeBinaryNumeric(scratch *[]byte, data []byte) (parquet.Value, error) {
	const headerSize = 8
	if len(data) < headerSize || len(data) != headerSize+2*int(binary.BigEndian.Uint16(data)) {
		return parquet.Value{}, errMalformed
	}
	weight, scale := int(int16(binary.BigEndian.Uint16(data[2:]))), int(binary.BigEndian.Uint16(data[6:]))
	text := *scratch
	switch binary.BigEndian.Uint16(data[4:]) {
	case numericPositive:
	case numericNegative:
		text = append(text, '-')
	case numericNaN:
		return appended(scratch, append(text, "NaN"...)), nil
	case numericInfinity:
		return appended(scratch, append(text, "Infinity"...)), nil
	case numericNegativeInfinity:
		return appended(scratch, append(text, "-Infinity"...)), nil
	default:
		return parquet.Value{}, errMalformed
	}
	groups := data[headerSize:]
	group := func(power int) uint16 {
		if at := 2 * (weight - power); at >= 0 && at < len(groups) {
			return binary.BigEndian.Uint16(groups[at:])
		}
		return 0
	}
	text = strconv.AppendUint(text, uint64(group(max(weight, 0))), 10)
	for power := weight - 1; power >= 0; power-- {
		text = appendGroup(text, group(power))
	}
	if scale > 0 {
		text = append(text, '.')
		end := len(text) + scale
		for power := -1; len(text) < end; power-- {
			text = appendGroup(text, group(power))
		}
		text = text[:end]
	}
	return appended(scratch, text), nil
}

func appendGroup(text []byte, n uint16) []byte {
	return append(text, byte('0'+n/1000), byte('0'+n/100%10), byte('0'+n/10%10), byte('0'+n%10))
}

// fitsVariant reports whether an unsigned decimal survives PARSE_JSON, which makes a double of what fits no NUMBER.
func fitsVariant(number []byte) bool {
	whole, fraction, _ := bytes.Cut(number, []byte("."))
	if len(bytes.TrimLeft(whole, "0"))+len(fraction) <= maxPrecision && len(fraction) <= maxScale {
		return true
	}
	if len(fraction) > 0 {
		number = bytes.TrimSuffix(bytes.TrimRight(number, "0"), []byte("."))
	}
	double, err := strconv.ParseFloat(string(number), 64)
	return err == nil && strconv.FormatFloat(double, 'f', -1, 64) == string(number)
}
