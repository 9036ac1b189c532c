package standin

import (
	"encoding/json"
	"maps"
	"strconv"
)

// The statement types that the driver tells apart.
const (
	typeOther  = 0x6000
	typeSelect = 0x1000
	typeInsert = 0x3100
	typeUpdate = 0x3200
	typeDelete = 0x3300
	typeMerge  = 0x3400
	typeCopy   = 0x3600
)

type result struct {
	statementType int
	columns       []column
	rows          []json.RawMessage // each an array of strings and nulls
	transfer      object            // instructions for the driver, in place of rows
}

// listing starts a result whose columns are all text.
func listing(names ...string) *result {
	r := &result{statementType: typeOther}
	for _, name := range names {
		r.columns = append(r.columns, column{Name: name, Type: textType})
	}
	return r
}

func (r *result) add(cells ...string) *result {
	row, _ := json.Marshal(cells) // strings always encode
	r.rows = append(r.rows, row)
	return r
}

func status(message string) *result { return listing("status").add(message) }

func succeeded() *result { return status("Statement executed successfully.") }

type rowCount struct {
	verb string
	rows int64
}

func counted(statementType int, counts ...rowCount) *result {
	r := &result{statementType: statementType}
	var cells []string
	for _, c := range counts {
		r.columns = append(r.columns, column{Name: "number of rows " + c.verb, Type: integerType})
		cells = append(cells, strconv.FormatInt(c.rows, 10))
	}
	return r.add(cells...)
}

// describe gives the result in the form that the driver reads.
func (r *result) describe() object {
	if r.transfer != nil {
		return maps.Clone(r.transfer)
	}
	rowType := make([]object, len(r.columns))
	for i, c := range r.columns {
		rowType[i] = object{
			"name": c.Name, "type": c.Type.Kind, "nullable": !c.NotNull,
			"precision": c.Type.Precision, "scale": c.Type.Scale, "length": c.Type.Length,
		}
	}
	return object{
		"statementTypeId": r.statementType, "queryResultFormat": "json",
		"rowtype": rowType, "rowset": r.rows, "total": len(r.rows), "returned": len(r.rows),
	}
}
