-- Four secondary indexes, one of them unique: 100,000 inserts, 70,000 updates of indexed columns and 10,000 deletes.
CREATE TABLE users (
  id bigint PRIMARY KEY, email text NOT NULL, team_id int NOT NULL, name text NOT NULL, plan text NOT NULL,
  created_at timestamptz NOT NULL, seen_at timestamptz NOT NULL
);
INSERT INTO users
SELECT g, left(md5(g::text), 14) || '@example.com', g * 31 % 9000, 'User ' || md5('name' || g), 'free', now(), now()
FROM generate_series(1, 200000) g;
CREATE UNIQUE INDEX users_email ON users (email);
CREATE INDEX users_team ON users (team_id, created_at);
CREATE INDEX users_name ON users (lower(name));
CREATE INDEX users_seen ON users (seen_at);
