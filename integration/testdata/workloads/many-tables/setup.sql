-- 300 tables of 1,000 rows: 45,000 transactions of six inserts, three updates and a delete, spread over all of them.
DO $$
BEGIN
  FOR t IN 0..299 LOOP
    EXECUTE format('CREATE TABLE items_%s (
      id bigint PRIMARY KEY, owner_id int NOT NULL, name text NOT NULL, price numeric(10,2) NOT NULL, updated_at timestamptz NOT NULL)', t);
    EXECUTE format($sql$INSERT INTO items_%s SELECT g, g %% 50, 'Item ' || g, g / 10.0, now() FROM generate_series(1, 1000) g$sql$, t);
  END LOOP;
END $$;
