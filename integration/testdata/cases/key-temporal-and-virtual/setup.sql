-- A key WITHOUT OVERLAPS has no B-tree, and a virtual column is never sent.
CREATE EXTENSION btree_gist;
CREATE TABLE rates (id int, during daterange, rate int, twice int GENERATED ALWAYS AS (rate * 2) VIRTUAL, PRIMARY KEY (id, during WITHOUT OVERLAPS));
INSERT INTO rates VALUES (1, '[2020-01-01,2021-01-01)', 1), (1, '[2021-01-01,)', 2);
