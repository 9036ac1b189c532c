SET synchronous_commit = off;
DO $$
DECLARE words bytea := corpus();
BEGIN
  FOR i IN 0..11999 LOOP
    INSERT INTO documents VALUES (3001 + i, 'Document ' || 3001 + i, 'draft', 0, body_of(words, 3001 + i), now());
    UPDATE documents SET state = 'published', views = views + 1, updated_at = now()
    WHERE id = ANY (ARRAY(SELECT 1 + n * 7919 % (3000 + i) FROM generate_series(i * 4, i * 4 + 3) n));
    IF i % 10 = 0 THEN
      UPDATE documents SET body = body || ' Revised.', updated_at = now() WHERE id = 1 + i;
    END IF;
    COMMIT;
  END LOOP;
END $$;
