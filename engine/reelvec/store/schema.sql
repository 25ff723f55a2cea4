CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE recipes (id INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE);

CREATE TABLE backends (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);

CREATE TABLE contents (id INTEGER PRIMARY KEY, sha256 BLOB NOT NULL UNIQUE);

CREATE TABLE frames (
    id INTEGER PRIMARY KEY,
    content INTEGER NOT NULL REFERENCES contents,
    recipe INTEGER NOT NULL REFERENCES recipes,
    time_us INTEGER NOT NULL,
    backend INTEGER NOT NULL REFERENCES backends,
    vector BLOB NOT NULL,  -- raw, little-endian float16
    UNIQUE (content, recipe, time_us, backend)
);

-- One way of sampling one content. With no content, the windows' vectors are primary data.
CREATE TABLE samplings (
    id INTEGER PRIMARY KEY,
    content INTEGER REFERENCES contents,
    recipe INTEGER NOT NULL REFERENCES recipes,
    frames INTEGER,  -- per window
    UNIQUE (content, recipe, frames)
);

-- Never changed, and ids are never used twice, so a search index only has to read what is new.
CREATE TABLE windows (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sampling INTEGER NOT NULL REFERENCES samplings,
    start_us INTEGER NOT NULL,
    end_us INTEGER NOT NULL,
    times_us TEXT NOT NULL,  -- a JSON list of the frames that were pooled, with repeats
    vector BLOB NOT NULL  -- unit length, little-endian float32
);
CREATE INDEX windows_by_sampling ON windows (sampling);

CREATE TABLE items (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path BLOB UNIQUE,  -- absolute, in the file system's own bytes; a URL; or an imported id
    size INTEGER,  -- NULL if the item is no file
    mtime_ns INTEGER,
    content INTEGER REFERENCES contents,  -- of the file at that size and time
    sampling INTEGER REFERENCES samplings,  -- the active one; NULL keeps the item out of results
    failure TEXT,  -- why that content gave no frames
    failed_with TEXT,  -- the versions and settings that it failed with
    metadata TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX items_by_sampling ON items (sampling);
