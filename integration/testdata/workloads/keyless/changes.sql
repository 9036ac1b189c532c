SET synchronous_commit = off;
DO $$
BEGIN
  FOR i IN 0..5099 LOOP
    INSERT INTO page_views
    SELECT clock_timestamp(), g, '/products/' || g % 5000, CASE WHEN g % 3 = 0 THEN 'https://example.com/' || g % 70 END, g % 900
    FROM generate_series(50001 + i * 100, 50100 + i * 100) g;
    IF i % 30 = 0 THEN
      UPDATE page_views SET millis = millis + 1000 WHERE visitor = 1 + i * 7919 % (50000 + i * 100);
    ELSIF i % 60 = 1 THEN
      DELETE FROM page_views WHERE visitor = 1 + i * 7919 % (50000 + i * 100);
    END IF;
    COMMIT;
  END LOOP;
END $$;
