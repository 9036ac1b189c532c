UPDATE vals SET id = id + 10;
UPDATE refs SET class = 'vals', type = 'refs';
UPDATE vals_arrays SET id = id + 10;
UPDATE refs_arrays SET id = id + 10;
INSERT INTO keyless TABLE keyless;
UPDATE keyless SET id = id + 10;
DELETE FROM keyless WHERE ctid = (SELECT ctid FROM keyless LIMIT 1);
