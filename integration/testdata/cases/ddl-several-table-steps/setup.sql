-- Tables that trade names, move, are rebuilt or go unlogged for a while, with writes between the steps.
SELECT format('CREATE TABLE %I (id int PRIMARY KEY, a text NOT NULL, b text); INSERT INTO %1$I VALUES (1, ''a'', ''b''), (2, ''c'', ''d'')', name)
FROM unnest('{east,west,moved,rebuilt,unlogged_once}'::text[]) AS name \gexec
ALTER TABLE west ADD only_west int;
