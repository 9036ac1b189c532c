-- The rarer built-in types and their arrays arrive exactly, and find their row without a key, whatever the database's settings.
SELECT format('ALTER DATABASE %I SET %s', current_database(), setting) FROM unnest(ARRAY[
  'IntervalStyle = sql_standard', 'extra_float_digits = -10', 'array_nulls = off', 'xmloption = document',
  'standard_conforming_strings = off', 'quote_all_identifiers = on', 'transform_null_equals = on']) AS setting \gexec
CREATE TABLE vals (id int PRIMARY KEY, ch "char", nm name, o oid, x xml, place tid, tx xid, command cid, lsn pg_lsn, snap txid_snapshot,
  shorts int2vector, oids oidvector, cur refcursor, tz timetz, mac macaddr8, padded bpchar, b box, l line, q tsquery, i interval, f float8, r float4, p point);
INSERT INTO vals VALUES
  (1, 'c', 'a name', 4294967295, '<?xml version="1.1" standalone="yes"?><a>é</a>', '(1,2)', '5', '6', 'A/B', '1:5:2,3', '1 2', '3 4', 'c', '23:00-15:59',
   '01:02:03:04:05:06:07:08', 'a  ', '(1,1),(0,0)', '{1,2,3}', 'a <2> !b:*', '-1 day +2 hours', '0.30000000000000004', '1.1754944e-38', '(0.30000000000000004,1)');
INSERT INTO vals (id, ch, nm, x, shorts, padded, i, f) VALUES (2, '', '', 'text<b/>', '', '', '-1 year -1 day -1 second', '-0');
CREATE TABLE refs (id int PRIMARY KEY, class regclass, type regtype, proc regproc, signature regprocedure, oper regoper, operator regoperator,
  config regconfig, dictionary regdictionary, namespace regnamespace, role regrole, acl aclitem);
INSERT INTO refs VALUES (1, 'pg_class', 'int4', 'now', 'abs(int)', '||/', '+(int,int)', 'english', 'simple', 'public', 'postgres', 'postgres=r/postgres');
SELECT format('CREATE TABLE %s_arrays AS SELECT id, %s FROM %1$s', attrelid::regclass, string_agg(format('ARRAY[%I, NULL] AS %1$I', attname), ', '))
FROM pg_attribute WHERE attrelid IN ('vals'::regclass, 'refs'::regclass) AND attnum > 1 AND attname NOT IN ('shorts', 'oids') GROUP BY attrelid \gexec
CREATE TABLE keyless AS SELECT * FROM vals LEFT JOIN refs USING (id);
ALTER TABLE vals_arrays REPLICA IDENTITY FULL;
ALTER TABLE refs_arrays REPLICA IDENTITY FULL;
ALTER TABLE keyless REPLICA IDENTITY FULL;
