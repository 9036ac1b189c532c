SET synchronous_commit = off;
SET plan_cache_mode = force_generic_plan;
DO $$
BEGIN
  FOR i IN 0..8999 LOOP
    CALL add_contacts(40001 + i * 10, 40010 + i * 10);
    UPDATE contacts SET count_1 = count_1 + 1, at_1 = now(), tags_1 = tags_1 || 'contacted'::text, stage_1 = 'trial'
    WHERE id = ANY (ARRAY(SELECT 1 + n * 7919 % 40000 FROM generate_series(i * 8, i * 8 + 7) n));
    COMMIT;
  END LOOP;
END $$;
