package postgres

import "strings"

// QuoteIdentifier quotes each part of a name and joins them with dots.
func QuoteIdentifier(parts ...string) string {
	quoted := make([]string, len(parts))
	for i, part := range parts {
		quoted[i] = `"` + strings.ReplaceAll(part, `"`, `""`) + `"`
	}
	return strings.Join(quoted, ".")
}

// QuoteLiteral quotes a string constant, for SQL or a replication command. It relies on
// standard_conforming_strings, which every Endpoint connection has on.
func QuoteLiteral(value string) string {
	return "'" + strings.ReplaceAll(value, "'", "''") + "'"
}
