-- What later versions added: multiranges, jsonpath, collations that ignore case, and generated columns in a keyless table.
CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TYPE span AS RANGE (subtype = float8, multirange_type_name = spans);
CREATE TABLE vals (k text COLLATE any_case PRIMARY KEY, n int, m int4multirange, s spans[], path jsonpath, tx xid8, snap pg_snapshot, c regcollation);
INSERT INTO vals VALUES ('a', 1, '{[1,2),[5,)}', '{"{[1,2]}","{}"}', '$.a ? (@ > 1)', '4294967297', '1:5:', '"C"'), ('B', 2, '{}', NULL, NULL, NULL, NULL, NULL);
CREATE TABLE keyless (k text COLLATE any_case, n int, twice int GENERATED ALWAYS AS (n * 2) STORED, m int4multirange);
ALTER TABLE keyless REPLICA IDENTITY FULL;
INSERT INTO keyless (k, n, m) VALUES ('a', 1, '{}'), ('A', 1, '{}'), ('a', 1, '{}'), ('b', 2, '{[1,2)}');
