-- What format 2 adds to schema.sql.

-- Each item's metadata once more, in the order that filters look it up.
CREATE TABLE tags (
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    item INTEGER NOT NULL REFERENCES items ON DELETE CASCADE,
    PRIMARY KEY (key, value, item)
) WITHOUT ROWID;
CREATE INDEX tags_by_item ON tags (item);

-- When this store, or one merged into it, last learnt of a change. In a merge the later wins.
CREATE TABLE changes (
    item INTEGER PRIMARY KEY REFERENCES items ON DELETE CASCADE,
    state_ns INTEGER NOT NULL DEFAULT 0,
    metadata_ns INTEGER NOT NULL DEFAULT 0
);

CREATE INDEX described_by_content ON items (content) WHERE metadata != '{}';
