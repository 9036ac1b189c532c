INSERT INTO swapped_rows VALUES (2, 'b');
ALTER TYPE swapped RENAME VALUE 'a' TO 'spare';
ALTER TYPE swapped RENAME VALUE 'b' TO 'a';
ALTER TYPE swapped RENAME VALUE 'spare' TO 'b';
INSERT INTO swapped_rows VALUES (3, 'b');

ALTER TYPE fleeting RENAME VALUE 'a' TO 'brief';
INSERT INTO fleeting_rows VALUES (2, 'brief');
ALTER TYPE fleeting RENAME VALUE 'brief' TO 'a';

ALTER TYPE replaced RENAME TO replaced_old;
CREATE TYPE replaced AS ENUM ('new', 'a');
ALTER TABLE replaced_rows ALTER v TYPE replaced USING v::text::replaced;
DROP TYPE replaced_old;
INSERT INTO replaced_rows VALUES (2, 'new');

CREATE SCHEMA elsewhere;
ALTER TYPE renamed RENAME TO newly_named;
ALTER TYPE newly_named SET SCHEMA elsewhere;
INSERT INTO renamed_rows VALUES (2, 'a');

ALTER TYPE reshaped ADD ATTRIBUTE d date;
INSERT INTO reshaped_rows VALUES (2, (2, 'b', '2020-01-01'));
ALTER TYPE reshaped DROP ATTRIBUTE t, ADD ATTRIBUTE t int;
ALTER TYPE reshaped RENAME ATTRIBUTE n TO m;
INSERT INTO reshaped_rows VALUES (3, (3, '2020-01-02', 4));

ALTER TABLE remade_rows ALTER v TYPE numeric;
DROP DOMAIN remade;
CREATE DOMAIN remade AS numeric(9, 2);
ALTER TABLE remade_rows ALTER v TYPE remade USING v + 0.25;

ALTER DOMAIN loosened DROP CONSTRAINT positive;
ALTER DOMAIN loosened DROP NOT NULL;
INSERT INTO loosened_rows VALUES (2, -2), (3, NULL);
