-- Names, labels and values keep their characters when the two sides have different encodings.
SET client_encoding = 'UTF8';
CREATE TYPE "humör" AS ENUM ('müde');
CREATE TABLE "größe" ("clé" text PRIMARY KEY, h "humör", j jsonb, letters varchar(1)[], n name, v tsvector);
INSERT INTO "größe" VALUES ('ÿ', 'müde', '"é"', '{é}', 'é', 'é');
