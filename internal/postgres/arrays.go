package postgres

import (
	"context"
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/event"
	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// IndexEqualsSQL is the equality operator, as SQL, that column k of the B-tree index i (a row of pg_index) answers,
// or NULL. A plain = would miss an extension's operator, since the search path is pinned, and with it the index.
const IndexEqualsSQL = `(
  SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
  FROM pg_opclass oc JOIN pg_am am ON am.oid = oc.opcmethod AND am.amname = 'btree'
  JOIN pg_amop m ON m.amopfamily = oc.opcfamily AND m.amoplefttype = oc.opcintype AND m.amoprighttype = oc.opcintype AND m.amopstrategy = 3
  JOIN pg_operator o ON o.oid = m.amopopr WHERE oc.oid = i.indclass[k])`

// BinaryParameters is the list of format codes that makes every parameter binary.
var BinaryParameters = []int16{pgtype.BinaryFormatCode}

// ParameterType returns the type as which a column's values are bound. Text values are bound as text, and the
// statement casts them.
func ParameterType(column *pb.Column, encoding event.Encoding) uint32 {
	if encoding == event.Binary {
		return column.ValueTypeOid
	}
	return pgtype.TextOID
}

// Arrays turns rows into one array for each column, in PostgreSQL's binary form. An element is laid out as a value
// of a row is.
type Arrays struct {
	// Rows and Size count what has been added.
	Rows, Size int

	arrays [][]byte
	used   int
}

// Reset starts empty arrays with elements of these types, reusing the storage of the last.
func (a *Arrays) Reset(elementTypes []uint32) {
	a.Rows, a.Size, a.used = 0, 0, len(elementTypes)
	for i, element := range elementTypes {
		if i == len(a.arrays) {
			a.arrays = append(a.arrays, nil)
		}
		a.arrays[i] = a.arrays[i][:0]
		const dimensions, mayHaveNulls, length, lowerBound = 1, 1, 0, 1
		for _, field := range [...]uint32{dimensions, mayHaveNulls, element, length, lowerBound} {
			a.arrays[i] = binary.BigEndian.AppendUint32(a.arrays[i], field)
		}
	}
}

// Add appends one value, which must not be Unchanged, to each array.
func (a *Arrays) Add(values []event.Value) {
	for i, value := range values {
		a.arrays[i] = event.AppendValue(a.arrays[i], value)
		a.Size += len(value.Data)
	}
	a.Rows++
}

// Parameters returns the arrays, which stay valid until Reset.
func (a *Arrays) Parameters() [][]byte {
	const lengthAt = 12
	for _, array := range a.arrays[:a.used] {
		binary.BigEndian.PutUint32(array[lengthAt:], uint32(a.Rows))
	}
	return a.arrays[:a.used]
}

// KeySet binds some keys of a table to a statement.
type KeySet struct {
	// SQL is a FROM item named tailrace_keys. Its column place counts the keys from 0.
	SQL    string
	types  []uint32
	arrays Arrays
}

// NewKeySet takes a frame whose rows have just the values of the table's key.
func NewKeySet(table *event.Table, keys *event.Frame) *KeySet {
	s := new(KeySet)
	outputs := []string{fmt.Sprintf("generate_series(0, %d) AS place", keys.Count-1)}
	var elementTypes []uint32
	for i, position := range table.Key {
		column := table.Columns[position]
		array, _ := event.BinaryArrayType(ParameterType(column, keys.Encoding))
		s.types, elementTypes = append(s.types, array), append(elementTypes, ParameterType(column, keys.Encoding))
		outputs = append(outputs, fmt.Sprintf("unnest($%d)::%s AS k%d", i+1, column.UnmodifiedType, i))
	}
	s.SQL = "(SELECT " + strings.Join(outputs, ", ") + ") AS tailrace_keys"
	s.arrays.Reset(elementTypes)
	var values []event.Value
	for row := range keys.LoadRows() {
		values = row.Values(values)
		s.arrays.Add(values)
	}
	return s
}

// Match returns the condition that a row of a relation has one of the keys, given its key's columns and operators.
func (*KeySet) Match(relation string, columns, equals []string) string {
	conditions := make([]string, len(columns))
	for i, column := range columns {
		conditions[i] = fmt.Sprintf("%s.%s %s tailrace_keys.k%d", relation, QuoteIdentifier(column), equals[i], i)
	}
	return strings.Join(conditions, " AND ")
}

// Query runs a statement that uses the set's SQL.
func (s *KeySet) Query(ctx context.Context, conn *pgconn.PgConn, sql string, resultFormats ...int16) *pgconn.ResultReader {
	return conn.ExecParams(ctx, sql, s.arrays.Parameters(), s.types, BinaryParameters, resultFormats)
}
