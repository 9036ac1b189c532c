package applysnowflake

import (
	"bytes"
	"encoding/binary"
	"errors"
	"time"

	"github.com/parquet-go/parquet-go"
)

const (
	secondsPerDay = 24 * 60 * 60
	microsPerDay  = secondsPerDay * 1_000_000

	// These count days since 1970.
	postgresEpoch = 10957   // 2000-01-01
	firstDay      = -719162 // 0001-01-01
	lastDay       = 2932896 // 9999-12-31

	dateLength = len("2006-01-02")
	timeLength = len("15:04:05")
)

var (
	errYear     = errors.New("is infinite, or outside the years 1 to 9999")
	errMidnight = errors.New("is 24:00:00, which a TIME cannot hold")
)

// number reads a short run of decimal digits. It returns a negative number for anything else.
func number(digits []byte) int {
	n := 0
	for _, c := range digits {
		if !isDigit(c) {
			return -1
		}
		n = n*10 + int(c-'0')
	}
	return n
}

// parseDate reads the date at the start of a date or timestamp, as days since 1970.
func parseDate(data []byte) (int64, error) {
	// This rules out infinities, years of more than four digits, and those marked BC.
	if len(data) < dateLength || data[4] != '-' || data[len(data)-1] == 'C' {
		return 0, errYear
	}
	year, month, day := number(data[:4]), number(data[5:7]), number(data[8:10])
	if year|month|day < 0 {
		return 0, errMalformed
	}
	return time.Date(year, time.Month(month), day, 0, 0, 0, 0, time.UTC).Unix() / secondsPerDay, nil
}

// parseTime reads a time of day, as microseconds.
func parseTime(data []byte) (int64, error) {
	const digits = 6
	if len(data) < timeLength || len(data) > timeLength+1+digits {
		return 0, errMalformed
	}
	fraction := [digits]byte{'0', '0', '0', '0', '0', '0'}
	copy(fraction[:], bytes.TrimPrefix(data[timeLength:], []byte(".")))
	hour, minute, second, micros := number(data[:2]), number(data[3:5]), number(data[6:8]), number(fraction[:])
	if hour|minute|second|micros < 0 {
		return 0, errMalformed
	}
	return int64((hour*60+minute)*60+second)*1_000_000 + int64(micros), nil
}

func decodeDate(_ *[]byte, data []byte) (parquet.Value, error) {
	days, err := parseDate(data)
	return parquet.Int32Value(int32(days)), err
}

func decodeBinaryDate(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) != 4 {
		return parquet.Value{}, errMalformed
	}
	days := int64(int32(binary.BigEndian.Uint32(data))) + postgresEpoch
	if days < firstDay || days > lastDay {
		return parquet.Value{}, errYear
	}
	return parquet.Int32Value(int32(days)), nil
}

func decodeTime(_ *[]byte, data []byte) (parquet.Value, error) {
	micros, err := parseTime(data)
	if micros == microsPerDay {
		err = errMidnight
	}
	return parquet.Int64Value(micros), err
}

func decodeBinaryTime(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) != 8 {
		return parquet.Value{}, errMalformed
	}
	micros := int64(binary.BigEndian.Uint64(data))
	if micros == microsPerDay {
		return parquet.Value{}, errMidnight
	}
	return parquet.Int64Value(micros), nil
}

// decodeTimestamp reads a timestamp without a zone, or in UTC.
func decodeTimestamp(_ *[]byte, data []byte) (parquet.Value, error) {
	days, err := parseDate(data)
	if err != nil {
		return parquet.Value{}, err
	}
	micros, err := parseTime(bytes.TrimSuffix(bytes.TrimPrefix(data[dateLength:], []byte(" ")), []byte("+00")))
	return parquet.Int64Value(days*microsPerDay + micros), err
}

func decodeBinaryTimestamp(_ *[]byte, data []byte) (parquet.Value, error) {
	if len(data) != 8 {
		return parquet.Value{}, errMalformed
	}
	micros := int64(binary.BigEndian.Uint64(data))
	if micros < (firstDay-postgresEpoch)*microsPerDay || micros >= (lastDay+1-postgresEpoch)*microsPerDay {
		return parquet.Value{}, errYear
	}
	return parquet.Int64Value(micros + postgresEpoch*microsPerDay), nil
}
