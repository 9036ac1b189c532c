-- Types that are altered, renamed or made anew under their old name. Each has a table of its own.
CREATE TYPE swapped AS ENUM ('a', 'b');
CREATE TYPE fleeting AS ENUM ('a');
CREATE TYPE replaced AS ENUM ('a', 'unused');
CREATE TYPE renamed AS ENUM ('a');
CREATE TYPE reshaped AS (n int, t text);
CREATE DOMAIN remade AS numeric(9, 1);
CREATE DOMAIN loosened AS int NOT NULL CONSTRAINT positive CHECK (VALUE > 0);
SELECT format('CREATE TABLE %s_rows (id int PRIMARY KEY, v %1$s); INSERT INTO %1$s_rows VALUES (1, %L)', name, value)
FROM (VALUES ('swapped', 'a'), ('fleeting', 'a'), ('replaced', 'a'), ('renamed', 'a'), ('reshaped', '(1,a)'), ('remade', '1'), ('loosened', '1')) AS types (name, value) \gexec
