-- What format 3 adds: each vector's XXH3-64, big-endian. It is NULL for one that was there before.
ALTER TABLE frames ADD COLUMN checksum BLOB;
ALTER TABLE windows ADD COLUMN checksum BLOB;
