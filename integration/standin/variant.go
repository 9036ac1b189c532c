package standin

import (
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/duckdb/duckdb-go/v2"
)

// parseJSONFunction is PARSE_JSON(text, allowDuplicates). A VARIANT is stored as compact
// JSON with sorted keys, so that equal values are equal text.
type parseJSONFunction struct{}

func (parseJSONFunction) Config() duckdb.ScalarFuncConfig {
	// Both are primitive types, for which NewTypeInfo cannot fail.
	text, _ := duckdb.NewTypeInfo(duckdb.TYPE_VARCHAR)
	boolean, _ := duckdb.NewTypeInfo(duckdb.TYPE_BOOLEAN)
	return duckdb.ScalarFuncConfig{InputTypeInfos: []duckdb.TypeInfo{text, boolean}, ResultTypeInfo: text}
}

func (parseJSONFunction) Executor() duckdb.ScalarFuncExecutor {
	return duckdb.ScalarFuncExecutor{RowExecutor: func(arguments []driver.Value) (any, error) {
		text, _ := arguments[0].(string)
		allowDuplicates, _ := arguments[1].(bool)
		if strings.TrimSpace(text) == "" {
			return nil, nil //nolint:nilnil // SQL NULL
		}
		variant, err := parseJSON(text, allowDuplicates)
		if err != nil {
			return nil, fmt.Errorf("%s%06d: Error parsing JSON: %w", raiseMarker, codeBadJSON, err)
		}
		return variant, nil
	}}
}

func parseJSON(text string, allowDuplicates bool) (string, error) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	value, err := decodeVariant(decoder, allowDuplicates)
	if err != nil {
		return "", err
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return "", errors.New("more than one document in the input")
	}
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err = encoder.Encode(value)
	return strings.TrimSuffix(out.String(), "\n"), err
}

func decodeVariant(decoder *json.Decoder, allowDuplicates bool) (any, error) {
	t, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	if number, ok := t.(json.Number); ok {
		return variantNumber(string(number))
	}
	if t != json.Delim('[') && t != json.Delim('{') {
		return t, nil
	}
	elements, fields := []any{}, object{}
	for decoder.More() {
		var key json.Token
		if t == json.Delim('{') {
			if key, err = decoder.Token(); err != nil {
				return nil, err
			}
		}
		value, err := decodeVariant(decoder, allowDuplicates)
		if err != nil {
			return nil, err
		}
		name, isField := key.(string)
		if !isField {
			elements = append(elements, value)
			continue
		}
		if _, seen := fields[name]; seen && !allowDuplicates {
			return nil, fmt.Errorf("duplicate object attribute %q", name)
		}
		fields[name] = value
	}
	if _, err = decoder.Token(); t == json.Delim('[') {
		return elements, err
	}
	return fields, err
}

// variantNumber keeps what fits a NUMBER, and rounds anything else to a double.
func variantNumber(text string) (json.Number, error) {
	whole, fraction, _ := strings.Cut(strings.TrimPrefix(text, "-"), ".")
	if strings.ContainsAny(text, "eE") || len(strings.TrimLeft(whole, "0"))+len(fraction) > maxPrecision || len(fraction) >= maxPrecision {
		double, err := strconv.ParseFloat(text, 64)
		return json.Number(strconv.FormatFloat(double, 'e', -1, 64)), err
	}
	if fraction != "" {
		text = strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
	}
	return json.Number(text), nil
}
