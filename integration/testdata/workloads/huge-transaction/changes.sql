SET synchronous_commit = off;
BEGIN;
UPDATE orders SET status = 'archived', updated_at = now() WHERE id % 3 > 0;
DELETE FROM orders WHERE id % 6 = 0;
INSERT INTO orders
SELECT g, 1 + g % 100000, 1 + g % 5000, 1 + g % 7, (g % 99999) / 100.0, 'imported', md5(g::text), now(), now()
FROM generate_series(300001, 600000) g;
COMMIT;
