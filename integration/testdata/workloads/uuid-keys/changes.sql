SET synchronous_commit = off;
DO $$
BEGIN
  FOR i IN 0..24999 LOOP
    INSERT INTO payments
    SELECT md5('payment' || g)::uuid, md5('account' || g % 20000)::uuid, (g % 99999) / 100.0, 'EUR', 'pending', now(), NULL
    FROM generate_series(200001 + i * 10, 200010 + i * 10) g;
    UPDATE payments SET state = 'settled', settled_at = now()
    WHERE id = ANY (ARRAY(SELECT md5('payment' || g)::uuid FROM generate_series(i * 18 + 1, i * 18 + 6) g));
    DELETE FROM payments WHERE id = md5('payment' || (i * 18 + 7)::text)::uuid;
    COMMIT;
  END LOOP;
END $$;
