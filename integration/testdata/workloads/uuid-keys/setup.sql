-- Random uuid keys: 250,000 inserts, 150,000 updates and 25,000 deletes in 25,000 transactions.
CREATE TABLE payments (
  id uuid PRIMARY KEY, account_id uuid NOT NULL, amount numeric(12,2) NOT NULL, currency char(3) NOT NULL,
  state text NOT NULL, created_at timestamptz NOT NULL, settled_at timestamptz
);
INSERT INTO payments
SELECT md5('payment' || g)::uuid, md5('account' || g % 20000)::uuid, (g % 99999) / 100.0, 'EUR', 'pending', now(), NULL
FROM generate_series(1, 200000) g;
