-- Bodies of 4 to 16 kB, stored out of line: 12,000 inserts, 48,000 updates that leave the body alone, 1,200 that change it.
CREATE TABLE documents (
  id bigint PRIMARY KEY, title text NOT NULL, state text NOT NULL, views int NOT NULL, body text NOT NULL,
  updated_at timestamptz NOT NULL
);
-- Each body is a different stretch of one long text.
CREATE FUNCTION body_of(corpus bytea, n int) RETURNS text IMMUTABLE LANGUAGE sql
  AS $$ SELECT encode(substr(corpus, 1 + n * 7919 % 600000, 4000 + n * 131 % 12000), 'escape') $$;
CREATE FUNCTION corpus() RETURNS bytea IMMUTABLE LANGUAGE sql
  AS $$ SELECT string_agg(left(md5(g::text), 2 + g % 9), ' ')::bytea FROM generate_series(1, 100000) g $$;
INSERT INTO documents SELECT g, 'Document ' || g, 'draft', 0, body_of(corpus(), g), now() FROM generate_series(1, 3000) g;
