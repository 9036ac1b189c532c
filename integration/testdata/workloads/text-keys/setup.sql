-- A two-column text key with long common prefixes: 160,000 inserts, 120,000 updates and 20,000 deletes.
CREATE TABLE objects (
  bucket text, path text, size bigint NOT NULL, etag text NOT NULL, version int NOT NULL, modified_at timestamptz NOT NULL,
  PRIMARY KEY (bucket, path)
);
CREATE FUNCTION bucket_of(n int) RETURNS text STABLE LANGUAGE sql AS $$ SELECT 'customer-assets-' || n % 40 $$;
CREATE FUNCTION path_of(n int) RETURNS text STABLE LANGUAGE sql
  AS $$ SELECT 'uploads/images/' || n % 97 || '/' || left(md5(n::text), 16) || '.jpg' $$;
INSERT INTO objects SELECT bucket_of(g), path_of(g), g * 37 % 5000000, md5('1:' || g), 1, now() FROM generate_series(1, 200000) g;
