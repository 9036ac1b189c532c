package event

import pb "github.com/tailrace/tailrace/proto/tailrace/v1"

// Appends reports whether the target keeps a row for each of the table's changes.
func Appends(t *Table) bool { return t.GetPolicy().GetMode() == pb.Mode_MODE_APPEND }

// MarksDeletes reports whether the target's table has the column that marks deleted rows.
func MarksDeletes(t *Table) bool {
	return !Appends(t) && t.GetPolicy().GetDeletes() == pb.Deletes_DELETES_SOFT
}

// SkipsDeletes reports whether deletes leave no trace in the target.
func SkipsDeletes(t *Table) bool { return t.GetPolicy().GetDeletes() == pb.Deletes_DELETES_SKIP }

// Retains reports whether the target keeps deleted rows in some form.
func Retains(t *Table) bool { return Appends(t) || MarksDeletes(t) || SkipsDeletes(t) }

// KeepsAbsent reports whether a load leaves the rows that it lacks as they are.
func KeepsAbsent(t *Table) bool { return SkipsDeletes(t) || t.GetPolicy().GetHoldsTruncated() }

// Irreplaceable reports whether the target's table may have rows that no load could bring back.
func Irreplaceable(t *Table) bool { return Retains(t) || KeepsAbsent(t) }

// Lenient reports whether the target may rightly have a row that the source inserts, or lack one that it changes.
func Lenient(t *Table) bool {
	return Retains(t) || t.Filter != "" || t.GetPolicy().GetKeepsTruncated() || t.GetPolicy().GetSparse()
}

// AppendKey appends a row of just the key's values.
func AppendKey(dst []byte, t *Table, values []Value) []byte {
	dst = AppendCount(dst, len(t.Key))
	for _, column := range t.Key {
		dst = AppendValue(dst, values[column])
	}
	return dst
}

// KeyNames returns the names of the key's columns.
func KeyNames(t *Table) []string {
	names := make([]string, len(t.Key))
	for i, column := range t.Key {
		names[i] = t.Columns[column].Name
	}
	return names
}
