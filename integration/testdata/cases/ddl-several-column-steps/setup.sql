-- Several steps on the columns and keys of each table, with writes between them. Some leave the catalog as it was.
SELECT format('CREATE TABLE %I (id int PRIMARY KEY, a text NOT NULL, b text); INSERT INTO %1$I VALUES (1, ''a'', ''b''), (2, ''c'', ''d'')', name)
FROM unnest('{readded,volatile,swapped,nullable,backfilled,vacuumed,rewritten,rekeyed,unkeyed,retyped}'::text[]) AS name \gexec
