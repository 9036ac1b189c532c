-- The tables for latency and idleness. The benchmark writes to them itself.
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
CREATE TABLE ledger (id bigint PRIMARY KEY, account_id int NOT NULL, amount int NOT NULL, at timestamptz NOT NULL);
INSERT INTO accounts SELECT g, 0 FROM generate_series(0, 9999) g;
