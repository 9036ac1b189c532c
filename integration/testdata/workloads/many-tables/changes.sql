SET synchronous_commit = off;
DO $$
BEGIN
  FOR i IN 0..44999 LOOP
    EXECUTE format($sql$INSERT INTO items_%s SELECT g, g %% 50, 'Item ' || g, g / 10.0, now() FROM generate_series($1, $1 + 5) g$sql$, i % 300)
      USING 1001 + i / 300 * 6;
    EXECUTE format('UPDATE items_%s SET price = price + 1, updated_at = now() WHERE id IN ($1, $1 + 250, $1 + 500)', i * 7 % 300)
      USING 201 + i / 300;
    EXECUTE format('DELETE FROM items_%s WHERE id = $1', i * 11 % 300) USING 1 + i / 300;
    COMMIT;
  END LOOP;
END $$;
