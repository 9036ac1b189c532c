-- One transaction of 300,000 inserts, 200,000 updates and 50,000 deletes, beyond the default logical_decoding_work_mem.
CREATE TABLE orders (
  id bigint PRIMARY KEY, customer_id bigint NOT NULL, product_id int NOT NULL, quantity int NOT NULL,
  amount numeric(12,2) NOT NULL, status text NOT NULL, note text,
  created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL
);
INSERT INTO orders
SELECT g, 1 + g % 100000, 1 + g % 5000, 1 + g % 7, (g % 99999) / 100.0, 'placed', md5(g::text), now(), now()
FROM generate_series(1, 300000) g;
