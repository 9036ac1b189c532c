-- 100 columns of 16 types, with arrays and NULLs: 90,000 inserts and 72,000 updates of a few columns.
CREATE TYPE stage AS ENUM ('lead', 'trial', 'customer', 'lost');
-- Each kind of column appears several times. Its value is an expression of the row g and the copy's number #.
DO $do$
DECLARE definitions text; expressions text;
BEGIN
  SELECT string_agg(format('%s_%s %s', name, n, type), ', ' ORDER BY n, name), string_agg(replace(value, '#', n::text), ', ' ORDER BY n, name)
  INTO definitions, expressions
  FROM (VALUES
    ('count',   'int',           16, $$g * # % 1000$$),
    ('ref',     'bigint',         8, $$g * 1000003::bigint + #$$),
    ('label',   'text',          18, $$CASE WHEN (g + #) % 3 > 0 THEN 'label ' || g * # END$$),
    ('code',    'varchar(12)',    8, $$to_hex(g * #)$$),
    ('amount',  'numeric(14,2)', 10, $$(g * # % 999999) / 100.0$$),
    ('score',   'float8',         6, $$sqrt(g + #)$$),
    ('flag',    'bool',           9, $$(g + #) % 2 = 0$$),
    ('at',      'timestamptz',    8, $$now() - g * # * interval '1 second'$$),
    ('day',     'date',           5, $$date '2020-01-01' + (g + #) % 2000$$),
    ('token',   'uuid',           2, $$md5(g || ':#')::uuid$$),
    ('tags',    'text[]',         2, $$ARRAY['tag' || g % 50, 'group #']$$),
    ('history', 'int[]',          2, $$ARRAY[g, g + #, g % 7]$$),
    ('extra',   'jsonb',          2, $$jsonb_build_object('source', 'form #', 'visits', g % 40)$$),
    ('address', 'inet',           1, $$inet '10.0.0.0' + g$$),
    ('term',    'interval',       1, $$g % 36 * interval '1 month'$$),
    ('stage',   'stage',          1, $$(enum_range(NULL::stage))[1 + g % 4]$$)
  ) kinds (name, type, copies, value), generate_series(1, copies) n;
  EXECUTE format('CREATE TABLE contacts (id bigint PRIMARY KEY, %s)', definitions);
  EXECUTE format('CREATE PROCEDURE add_contacts(low int, high int) LANGUAGE plpgsql AS %L',
    format('BEGIN INSERT INTO contacts SELECT g, %s FROM generate_series(low, high) g; END', expressions));
END $do$;
CALL add_contacts(1, 40000);
