SET synchronous_commit = off;
DO $$
BEGIN
  FOR i IN 0..19999 LOOP
    INSERT INTO objects SELECT bucket_of(g), path_of(g), g * 37 % 5000000, md5('1:' || g), 1, now()
    FROM generate_series(200001 + i * 8, 200008 + i * 8) g;
    FOR n IN i * 18 + 1..i * 18 + 6 LOOP
      UPDATE objects SET etag = md5(etag), version = version + 1, modified_at = now() WHERE bucket = bucket_of(n) AND path = path_of(n);
    END LOOP;
    DELETE FROM objects WHERE bucket = bucket_of(i * 18 + 7) AND path = path_of(i * 18 + 7);
    COMMIT;
  END LOOP;
END $$;
