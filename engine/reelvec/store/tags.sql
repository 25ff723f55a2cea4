-- What format 2 adds: each item's metadata once more, in the order that filters look it up.
CREATE TABLE tags (
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    item INTEGER NOT NULL REFERENCES items ON DELETE CASCADE,
    PRIMARY KEY (key, value, item)
) WITHOUT ROWID;
CREATE INDEX tags_by_item ON tags (item);
