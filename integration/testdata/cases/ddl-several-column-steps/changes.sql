UPDATE readded SET a = 'x';
ALTER TABLE readded DROP b;
INSERT INTO readded VALUES (3, 'x');
ALTER TABLE readded ADD b text;
INSERT INTO readded VALUES (4, 'x', 'new');

ALTER TABLE volatile ADD r float8 DEFAULT random(), ADD n serial, ADD t timestamptz DEFAULT now();
INSERT INTO volatile VALUES (3, 'x');

UPDATE swapped SET a = 'before' WHERE id = 1;
ALTER TABLE swapped RENAME a TO spare;
ALTER TABLE swapped RENAME b TO a;
ALTER TABLE swapped RENAME spare TO b;
UPDATE swapped SET a = 'after' WHERE id = 2;

ALTER TABLE nullable ALTER a DROP NOT NULL;
UPDATE nullable SET a = NULL;
UPDATE nullable SET a = 'back';
ALTER TABLE nullable ALTER a SET NOT NULL;

ALTER TABLE backfilled ADD c int;
INSERT INTO backfilled VALUES (3, 'x');
UPDATE backfilled SET c = id;
ALTER TABLE backfilled ALTER c SET NOT NULL;

ALTER TABLE vacuumed ADD c int DEFAULT 1;
ALTER TABLE vacuumed ALTER c SET DEFAULT 2;
INSERT INTO vacuumed VALUES (3, 'x');
VACUUM FULL vacuumed;

ALTER TABLE rewritten ALTER b TYPE text USING upper(b);

UPDATE rekeyed SET b = 'x';
ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (a);
UPDATE rekeyed SET id = 1;
UPDATE rekeyed SET a = a || '!';

BEGIN;
ALTER TABLE unkeyed REPLICA IDENTITY FULL, DROP CONSTRAINT unkeyed_pkey;
INSERT INTO unkeyed VALUES (1, 'twin');
DELETE FROM unkeyed WHERE a = 'a';
ALTER TABLE unkeyed ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT;
COMMIT;

UPDATE retyped SET b = 'x';
ALTER TABLE retyped ALTER id TYPE uuid USING md5(id::text)::uuid;
UPDATE retyped SET a = 'y';
