package event

import (
	"cmp"
	"encoding/binary"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	pb "github.com/tailrace/tailrace/proto/tailrace/v1"
)

// Table describes a source table. A description is never modified once it is shared.
type Table = pb.Table

// Name identifies a table among those of a target.
type Name struct{ Schema, Table string }

// NameOf returns a table's name.
func NameOf(t *Table) Name { return Name{t.Schema, t.Name} }

// String is for messages, not for SQL.
func (n Name) String() string { return n.Schema + "." + n.Table }

// Compare orders names by schema, then table.
func (n Name) Compare(other Name) int {
	return cmp.Or(cmp.Compare(n.Schema, other.Schema), cmp.Compare(n.Table, other.Table))
}

// binaryTypes maps each type that may travel in binary to its array type. Their binary forms are the same in
// every supported PostgreSQL version, and every writer can read them.
var binaryTypes = map[uint32]uint32{
	pgtype.BoolOID:        pgtype.BoolArrayOID,
	pgtype.Int2OID:        pgtype.Int2ArrayOID,
	pgtype.Int4OID:        pgtype.Int4ArrayOID,
	pgtype.Int8OID:        pgtype.Int8ArrayOID,
	pgtype.Float4OID:      pgtype.Float4ArrayOID,
	pgtype.Float8OID:      pgtype.Float8ArrayOID,
	pgtype.NumericOID:     pgtype.NumericArrayOID,
	pgtype.TextOID:        pgtype.TextArrayOID,
	pgtype.VarcharOID:     pgtype.VarcharArrayOID,
	pgtype.BPCharOID:      pgtype.BPCharArrayOID,
	pgtype.ByteaOID:       pgtype.ByteaArrayOID,
	pgtype.UUIDOID:        pgtype.UUIDArrayOID,
	pgtype.DateOID:        pgtype.DateArrayOID,
	pgtype.TimeOID:        pgtype.TimeArrayOID,
	pgtype.TimestampOID:   pgtype.TimestampArrayOID,
	pgtype.TimestamptzOID: pgtype.TimestamptzArrayOID,
	pgtype.JSONOID:        pgtype.JSONArrayOID,
	pgtype.JSONBOID:       pgtype.JSONBArrayOID,
}

// BinaryArrayType returns the array type of a type that may travel in binary, and whether it may.
func BinaryArrayType(oid uint32) (uint32, bool) {
	array, ok := binaryTypes[oid]
	return array, ok
}

// SupportsBinary reports whether all of a table's values may travel in binary.
func SupportsBinary(t *Table) bool {
	return !slices.ContainsFunc(t.Columns, func(c *pb.Column) bool { return binaryTypes[c.ValueTypeOid] == 0 })
}

// LayoutColumn is what pgoutput says of a column.
type LayoutColumn struct {
	Name     string
	Type     uint32
	Modifier int32
	// Identity says that the column is part of the replica identity.
	Identity bool
}

// Layout hashes what pgoutput says of a table. Targets store the result, so the method must not change.
func Layout(fullIdentity bool, columns []LayoutColumn) uint64 {
	flag := map[bool]byte{false: 0, true: 1}
	data := []byte{flag[fullIdentity]}
	for _, c := range columns {
		data = append(append(data, c.Name...), 0, flag[c.Identity])
		data = binary.BigEndian.AppendUint32(data, c.Type)
		data = binary.BigEndian.AppendUint32(data, uint32(c.Modifier))
	}
	return Hash(data)
}

// Shape is like Layout, but is the same after columns have been renamed or widened.
func Shape(fullIdentity bool, columns []LayoutColumn) uint64 {
	shape := Layout(fullIdentity, nil)
	for _, c := range columns {
		shape = ExtendShape(shape, c)
	}
	return shape
}

// ExtendShape returns the shape after one more column.
func ExtendShape(shape uint64, c LayoutColumn) uint64 {
	data := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, shape), c.Type)
	return Hash(strconv.AppendBool(data, c.Identity))
}

// Hash is the stable hash behind layouts and catalog versions.
func Hash(data []byte) uint64 {
	hash := fnv.New64a()
	hash.Write(data)
	return hash.Sum64()
}

// PhaseName returns a table's phase as users see it: loading, streaming or retired.
func PhaseName(phase pb.TablePhase) string {
	return strings.ToLower(strings.TrimPrefix(phase.String(), "TABLE_PHASE_"))
}
