-- No key and no index: 510,000 inserts, 170 updates and 85 deletes. Each update or delete may cost a scan of the table.
CREATE TABLE page_views (at timestamptz NOT NULL, visitor bigint NOT NULL, path text NOT NULL, referrer text, millis int NOT NULL);
ALTER TABLE page_views REPLICA IDENTITY FULL;
INSERT INTO page_views SELECT clock_timestamp(), g, '/products/' || g % 5000, NULL, g % 900 FROM generate_series(1, 50000) g;
