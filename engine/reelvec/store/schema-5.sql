-- What format 5 adds: a file's windows are its scenes.

-- 0 while a content's windows are still the equal ones of an earlier format.
ALTER TABLE samplings ADD COLUMN has_scenes INTEGER NOT NULL DEFAULT 0;
CREATE INDEX uncut_samplings ON samplings (id) WHERE content IS NOT NULL AND NOT has_scenes;

-- The tables below are reserved, and still empty. Filling them will need no further format.

-- What a file says of itself.
CREATE TABLE facts (
    content INTEGER PRIMARY KEY REFERENCES contents ON DELETE CASCADE,
    kind TEXT NOT NULL,  -- 'video' or 'photo'
    taken_us INTEGER,  -- since 1970
    duration_us INTEGER NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL
);

-- The numbers and dates in an item's metadata, in the order that filters on a range look them up.
CREATE TABLE quantities (
    key TEXT NOT NULL,
    value NUMERIC NOT NULL,
    item INTEGER NOT NULL REFERENCES items ON DELETE CASCADE,
    PRIMARY KEY (key, value, item)
) WITHOUT ROWID;
CREATE INDEX quantities_by_item ON quantities (item);

-- An item that a program has added under its own id. Its media is not kept.
CREATE TABLE uploads (item INTEGER PRIMARY KEY REFERENCES items ON DELETE CASCADE);

-- A small picture of one scene of an upload.
CREATE TABLE thumbnails (
    content INTEGER NOT NULL REFERENCES contents ON DELETE CASCADE,
    time_us INTEGER NOT NULL,
    jpeg BLOB NOT NULL,
    UNIQUE (content, time_us)
);
