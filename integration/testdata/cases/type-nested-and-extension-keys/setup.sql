-- Types built on one another, and those of extensions, are created in the target and work as keys.
CREATE SCHEMA "Odd types";
CREATE EXTENSION hstore SCHEMA "Odd types";
CREATE EXTENSION ltree;
CREATE COLLATION bytewise FROM "C";
CREATE TYPE "Odd types".label AS ENUM ('', 'a,b', 'NULL', 'it''s\');
CREATE DOMAIN labels AS "Odd types".label[] CHECK (cardinality(VALUE) < 9);
CREATE DOMAIN required AS text NOT NULL;
CREATE TYPE leaf AS (l labels, t text COLLATE bytewise, j json);
CREATE TYPE tree AS (leaves leaf[], n numeric(5, 2));
CREATE TYPE pair AS (a int, b text);
CREATE TYPE span AS RANGE (subtype = float8, subtype_diff = float8mi);
CREATE TYPE label_range AS RANGE (subtype = "Odd types".label);
CREATE TABLE typed OF pair (PRIMARY KEY (a));
INSERT INTO typed VALUES (1, 'a');
CREATE TABLE nested (k pair PRIMARY KEY, n int, t tree, s span, ranges label_range[], whole typed, body required);
ALTER TABLE nested ALTER body SET STORAGE EXTERNAL;
INSERT INTO nested VALUES
  ((1, NULL), 1, (ARRAY[('{"",NULL}', '"', '{ }')::leaf], 1.5), '[1,2.5]', '{"[\"\",)"}', (1, 'x'), repeat('x', 3000)),
  ((NULL, NULL), 2, (NULL, NULL), 'empty', NULL, (NULL, NULL), '');
CREATE TABLE keyed (h "Odd types".hstore, path ltree, r numrange, a int[], j jsonb, w text COLLATE bytewise, n int, PRIMARY KEY (h, path, r, a, j, w));
INSERT INTO keyed VALUES ('a=>NULL', 'a.b', '[1.0,2)', '{1,NULL}', '1.0', 't', 1), ('a=>NULL', 'a.b', '[1.0,2)', '[0:1]={1,NULL}', '1.0', 't', 2), ('', '', 'empty', '{}', '{}', '', 3);
CREATE TABLE keyless AS SELECT * FROM nested JOIN keyed USING (n);
ALTER TABLE keyless REPLICA IDENTITY FULL;
CREATE TABLE long_key (k text PRIMARY KEY, n int);
ALTER TABLE long_key ALTER k SET STORAGE EXTERNAL;
INSERT INTO long_key VALUES (repeat('k', 2500), 1);
