BEGIN;
UPDATE vals SET k = 'A' WHERE n = 1;
DELETE FROM vals WHERE n = 2;
INSERT INTO vals (k) VALUES ('b');
UPDATE vals SET n = 7;
COMMIT;
DELETE FROM keyless WHERE k COLLATE "C" = 'A';
UPDATE keyless SET n = 5 WHERE n = 2;
