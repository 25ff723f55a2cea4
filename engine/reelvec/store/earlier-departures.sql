-- The deleted files of a store before format 4, as rows of `departures`. Where the same content
-- has metadata in the results, the file has moved and its metadata has followed already.
CREATE TEMP VIEW earlier_departures AS
SELECT path, coalesce(sha256, x'') AS sha256, 0 AS arrived_ns, state_ns AS left_ns, 2 AS cause,
    NULL AS birth,
    iif(
        content IS NULL OR content IN (SELECT content FROM items WHERE sampling AND metadata != '{}'),
        NULL, metadata
    ) AS metadata,
    metadata_ns, 1 AS is_settled, NULL AS sealed
FROM items JOIN changes ON item = items.id LEFT JOIN main.contents ON contents.id = content
WHERE sampling IS NULL AND failure IS NULL AND state_ns;
