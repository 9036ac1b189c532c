SET client_encoding = 'UTF8';
UPDATE "größe" SET "clé" = 'ß';
INSERT INTO "größe" VALUES ('à', 'müde', '{"ñ": 1}', '{ø,å}', 'ü', 'ü');
