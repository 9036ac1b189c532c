INSERT INTO east VALUES (3, 'east');
BEGIN;
ALTER TABLE east RENAME TO spare;
ALTER TABLE west RENAME TO east;
ALTER TABLE spare RENAME TO west;
COMMIT;
INSERT INTO east VALUES (3, 'was west', NULL, 1);

CREATE SCHEMA first_name;
ALTER TABLE moved SET SCHEMA first_name;
CREATE TABLE moved (other int PRIMARY KEY);
INSERT INTO moved VALUES (9);
CREATE TABLE first_name.fresh (id int PRIMARY KEY);
INSERT INTO first_name.fresh VALUES (1);
ALTER SCHEMA first_name RENAME TO second_name;
INSERT INTO second_name.moved VALUES (3, 'x');

BEGIN;
CREATE TABLE rebuilt_new (LIKE rebuilt INCLUDING ALL);
INSERT INTO rebuilt_new SELECT id, upper(a) FROM rebuilt;
DROP TABLE rebuilt;
ALTER TABLE rebuilt_new RENAME TO rebuilt;
COMMIT;
INSERT INTO rebuilt VALUES (3, 'x');

-- PostgreSQL lets only an unpublished table go unlogged.
BEGIN;
SELECT format('ALTER PUBLICATION %I DROP TABLE unlogged_once', pubname) FROM pg_publication_tables WHERE tablename = 'unlogged_once' \gexec
ALTER TABLE unlogged_once SET UNLOGGED;
COMMIT;
INSERT INTO unlogged_once VALUES (3, 'never in the log');
ALTER TABLE unlogged_once SET LOGGED;
INSERT INTO unlogged_once VALUES (4, 'x');
