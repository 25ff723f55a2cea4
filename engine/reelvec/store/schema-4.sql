-- What format 4 adds: the history by which metadata and removals follow a file's content.

-- The latest revision of the readers for which the content's frames are known to hold.
ALTER TABLE contents ADD COLUMN revision INTEGER NOT NULL DEFAULT 1;

DROP INDEX described_by_content;
CREATE INDEX items_by_content ON items (content) WHERE content IS NOT NULL;

-- How an item came by the content that it has.
CREATE TABLE arrivals (
    item INTEGER PRIMARY KEY REFERENCES items ON DELETE CASCADE,
    birth TEXT,  -- the file's inode and time of creation
    arrived_ns INTEGER NOT NULL DEFAULT 0,
    edited_ns INTEGER,  -- when the file changed, for as long as that passes for an edit in place
    is_settled INTEGER NOT NULL DEFAULT 1  -- 0 until it has been compared with the departures
);
CREATE INDEX unsettled_arrivals ON arrivals (item) WHERE NOT is_settled;

-- A content that has left a path. These rows outlast compaction.
CREATE TABLE departures (
    path BLOB NOT NULL,
    sha256 BLOB NOT NULL,  -- empty if it was never known
    arrived_ns INTEGER NOT NULL,
    left_ns INTEGER NOT NULL,
    cause INTEGER NOT NULL,  -- 0 written over, 1 replaced by another file, 2 gone, 3 removed
    birth TEXT,
    metadata TEXT,  -- NULL once it has followed the content, or was dropped
    metadata_ns INTEGER NOT NULL,
    is_settled INTEGER NOT NULL,
    sealed BLOB,  -- the name and metadata after compaction: see history.py
    UNIQUE (path, sha256, arrived_ns)
);
CREATE INDEX departures_by_content ON departures (sha256, birth);
CREATE INDEX departures_by_birth ON departures (birth) WHERE birth IS NOT NULL;
CREATE INDEX unsettled_departures ON departures (sha256) WHERE NOT is_settled;

-- Each path and content under which a file that `store remove` took out has been seen.
CREATE TABLE removals (
    path BLOB NOT NULL,
    sha256 BLOB NOT NULL,
    size INTEGER,
    mtime_ns INTEGER,
    birth TEXT,
    removed_ns INTEGER NOT NULL,  -- the same in all rows that stem from one removal
    seen_ns INTEGER NOT NULL,
    state TEXT NOT NULL,  -- 'here', 'presumed', 'away' or 'lifted'
    UNIQUE (path, sha256)
);
CREATE INDEX removals_by_content ON removals (sha256);
CREATE INDEX removals_by_birth ON removals (birth);
