SET synchronous_commit = off;
DO $$
BEGIN
  FOR i IN 0..9999 LOOP
    INSERT INTO users
    SELECT g, left(md5(g::text), 14) || '@example.com', g * 31 % 9000, 'User ' || md5('name' || g), 'free', now(), now()
    FROM generate_series(200001 + i * 10, 200010 + i * 10) g;
    UPDATE users SET seen_at = now()
    WHERE id = ANY (ARRAY(SELECT 1 + n * 7919 % 200000 FROM generate_series(i * 8, i * 8 + 5) n));
    UPDATE users SET email = 'new.' || email, plan = 'paid' WHERE id = 1 + (i * 8 + 6) * 7919 % 200000;
    DELETE FROM users WHERE id = 1 + (i * 8 + 7) * 7919 % 200000;
    COMMIT;
  END LOOP;
END $$;
