package standin

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

const maxCopyFiles = 1000

// stagedFiles is the Parquet input of a COPY.
type stagedFiles struct {
	at    location
	names []string // from FILES, if given
	files []stagedFile
	types map[string]string // DuckDB's type for each field

	parquet, binaryAsText, logicalTypes, vectorized bool
	force, purge                                    bool
}

var parquetTypes = map[string]dataType{
	"BOOLEAN": booleanType, "INTEGER": integerType, "BIGINT": integerType, "FLOAT": realType, "DOUBLE": realType,
	"VARCHAR": textType, "BLOB": binaryType, "DATE": {Kind: kindDate}, "TIME": {Kind: kindTime, Scale: 9},
	"TIMESTAMP": {Kind: kindNTZ, Scale: 9}, "TIMESTAMP WITH TIME ZONE": {Kind: kindLTZ, Scale: 9},
}

// field is $1:name. Names are case-sensitive, and a missing field is NULL.
func (s *stagedFiles) field(name string) expr {
	duckType, present := s.types[name]
	if !present {
		return expr{sql: "NULL"}
	}
	e := expr{sql: `"` + strings.ReplaceAll(name, `"`, `""`) + `"`, typ: parquetTypes[duckType], staged: true}
	switch kind := e.typ.Kind; {
	case kind == kindNull:
		// Whether a wide decimal survives $1 is not documented.
		e.typ.Kind = kindFixed
		if _, err := fmt.Sscanf(duckType, "DECIMAL(%d,%d)", &e.typ.Precision, &e.typ.Scale); err != nil || e.typ.Precision > 18 {
			refuse(codeUnsupported, "the stand-in does not read Parquet field %s of type %s", name, duckType)
		}
	case kind == kindBinary && s.binaryAsText && !s.vectorized:
		e.sql, e.typ = "decode("+e.sql+")", textType
	case (kind == kindTime || kind == kindNTZ || kind == kindLTZ) && !s.logicalTypes && !s.vectorized:
		refuse(codeUnsupported, "Parquet field %s would load wrongly without USE_LOGICAL_TYPE", name)
	}
	return e
}

// copyStatement knows one form: a transforming load of Parquet that stops at the first error.
func (p *parser) copyStatement(ctx context.Context) statement {
	t := p.table()
	columns := p.targetColumns(t)
	p.expect("FROM", "(", "SELECT")
	staged := &stagedFiles{binaryAsText: true}
	var row string
	p.outOfOrder(func() {
		p.staged = staged
		row = fullRow(t, columns, list(p, p.expression))
	}, func() {
		staged.at = p.location()
		p.expect(")")
		p.copyOptions(staged)
		if err := staged.inspect(ctx, p.session); err != nil {
			panic(asSQLError(err))
		}
	})
	if !staged.parquet {
		refuse(codeUnsupported, "the stand-in loads only with FILE_FORMAT = (TYPE = PARQUET ...) from a stage")
	}
	st := p.dml(t, false, func(ctx context.Context) (*result, error) { return staged.load(ctx, p.session, t, row) })
	if load := st.run; staged.purge {
		st.run = func(ctx context.Context) (*result, error) {
			r, err := load(ctx)
			if err == nil {
				for _, f := range staged.files {
					_ = os.Remove(f.local) // Snowflake is silent about a failed purge
				}
			}
			return r, err
		}
	}
	return st
}

func (p *parser) copyOptions(s *stagedFiles) {
	p.options(map[string]func(){
		"FILES":    func() { s.names = parenthesized(p, func() string { return p.take(tokenString).text }) },
		"ON_ERROR": func() { p.choice("ABORT_STATEMENT") },
		"FORCE":    p.flag(&s.force),
		"PURGE":    p.flag(&s.purge),
		"FILE_FORMAT": func() {
			p.expect("(")
			p.options(map[string]func(){
				"TYPE":                   func() { s.parquet = p.choice("PARQUET") != "" },
				"BINARY_AS_TEXT":         p.flag(&s.binaryAsText),
				"USE_LOGICAL_TYPE":       p.flag(&s.logicalTypes),
				"USE_VECTORIZED_SCANNER": p.flag(&s.vectorized),
				"NULL_IF":                func() { p.expect("(", ")") },
			})
			p.expect(")")
		},
	})
	if len(s.names) > maxCopyFiles {
		refuse(codeInvalidOption, "FILES takes at most %d names", maxCopyFiles)
	}
}

func fileList(files []stagedFile) string {
	paths := make([]string, len(files))
	for i, f := range files {
		paths[i] = quoteText(f.local)
	}
	return "[" + strings.Join(paths, ", ") + "]"
}

func readParquet(files []stagedFile) string {
	return "read_parquet(" + fileList(files) + ", union_by_name = true, hive_partitioning = false)"
}

// inspect finds the files and reads their schema.
func (s *stagedFiles) inspect(ctx context.Context, session *session) (err error) {
	if s.files, err = s.at.files(); err != nil {
		return err
	}
	if s.names != nil {
		all := s.files
		s.files = nil
		for _, name := range s.names {
			// Snowflake puts no separator between the path and a name in FILES.
			i := slices.IndexFunc(all, func(f stagedFile) bool { return f.path == s.at.prefix+name })
			if i < 0 {
				return errorf(codeFileMissing, "Remote file '%s' was not found.", s.at.prefix+name)
			}
			s.files = append(s.files, all[i])
		}
	}
	if len(s.files) == 0 {
		return nil
	}
	fields, err := queryColumn(ctx, session.conn, "SELECT column_type || ':' || column_name FROM (DESCRIBE FROM "+readParquet(s.files)+")")
	if err != nil {
		return err
	}
	s.types = map[string]string{}
	for _, field := range fields {
		duckType, name, _ := strings.Cut(field, ":")
		s.types[name] = duckType
	}
	if s.vectorized {
		return nil
	}
	modern, err := queryColumn(ctx, session.conn, "SELECT encodings FROM parquet_metadata("+fileList(s.files)+") WHERE encodings LIKE '%DELTA%'")
	if len(modern) > 0 {
		return errorf(codeUnsupported, "Parquet encodings %s need USE_VECTORIZED_SCANNER.", modern[0])
	}
	return err
}

// load inserts the files that the table's load history does not hold.
func (s *stagedFiles) load(ctx context.Context, session *session, t *entry, row string) (*result, error) {
	history, err := queryColumn(ctx, session.conn, "SELECT file FROM load_history WHERE id = "+quoteText(t.ID))
	if err != nil {
		return nil, err
	}
	r := listing("file", "status", "rows_parsed", "rows_loaded", "error_limit", "errors_seen")
	r.statementType = typeCopy
	for _, f := range s.files {
		sum, err := f.checksum()
		if err != nil {
			return nil, err
		}
		identity := f.local + ":" + sum
		if slices.Contains(history, identity) && !s.force {
			continue
		}
		rows, err := session.write(ctx, fmt.Sprintf("INSERT INTO %s SELECT %s FROM %s", t.ID, row, readParquet([]stagedFile{f})))
		if err != nil {
			return nil, err
		}
		if _, err := session.write(ctx, fmt.Sprintf("INSERT INTO load_history VALUES (%s, %s)", quoteText(t.ID), quoteText(identity))); err != nil {
			return nil, err
		}
		count := strconv.FormatInt(rows, 10)
		r.add(s.at.label+f.path, "LOADED", count, count, "1", "0")
	}
	if len(r.rows) == 0 {
		return status("Copy executed with 0 files processed."), nil
	}
	return r, nil
}
