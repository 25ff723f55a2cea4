-- The deleted files of an earlier format hand their metadata to the table that now keeps it.
INSERT INTO departures SELECT * FROM earlier_departures;
DROP VIEW earlier_departures;
DELETE FROM tags WHERE item IN (SELECT id FROM items JOIN departures USING (path));
UPDATE changes SET metadata_ns = 0 WHERE item IN (SELECT id FROM items JOIN departures USING (path));
UPDATE items SET metadata = '{}' WHERE path IN (SELECT path FROM departures);
DELETE FROM settings WHERE key = 'merges';
