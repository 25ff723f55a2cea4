"""Uploads: the items that a program has added under its own ids, and their thumbnails.

An upload is its id's, whatever its bytes. So its row in `items` names no content, and has no
arrival or departure: nothing that follows a moving file can see it. Only its sampling has a
content, which equal bytes share. A removed upload leaves a row with no sampling, by which a merge
carries the deletion, until a compaction with `forget`.
"""

import os
import time
from collections.abc import Mapping

from reelvec.store.reader import StoreReader
from reelvec.store.writer import StoreWriter


def put_upload(store: StoreWriter, item_id: str, sampling: int) -> None:
    """Point an id to a sampling. It keeps its number and its metadata, if it has them."""
    [(number,)] = store.connection.execute(
        """INSERT INTO items (path, sampling) VALUES (?1, ?2) ON CONFLICT (path) DO UPDATE
        SET sampling = ?2, size = NULL, mtime_ns = NULL, content = NULL, failure = NULL
        RETURNING id""",
        (os.fsencode(item_id), sampling),
    )
    store.connection.execute("INSERT OR IGNORE INTO uploads VALUES (?)", (number,))
    store.connection.execute("DELETE FROM arrivals WHERE item = ?", (number,))
    store.put_change_time(item_id, "state_ns", time.time_ns())


def remove_upload(store: StoreWriter, item_id: str) -> None:
    """Take an upload out of the results, and erase its metadata. The id need not be known yet."""
    execute = store.connection.execute
    store.clear_metadata(item_id)
    [(number,)] = execute(
        """UPDATE items SET sampling = NULL, size = NULL, mtime_ns = NULL, content = NULL
        WHERE path = ? RETURNING id""",
        (os.fsencode(item_id),),
    )
    execute("INSERT OR IGNORE INTO uploads VALUES (?)", (number,))
    store.put_change_time(item_id, "state_ns", time.time_ns())


def content_of(store: StoreReader, sampling: int) -> bytes:
    """Return the digest of the content that an upload's sampling is of."""
    query = """SELECT sha256 FROM samplings JOIN contents ON contents.id = content
        WHERE samplings.id = ?"""
    return bytes(store.first_value(query, sampling))


def thumbnails_of(store: StoreReader, digest: bytes) -> dict[int, bytes]:
    """Return a content's JPEGs, by the time at which each one's scene starts."""
    query = """SELECT time_us, jpeg FROM thumbnails JOIN contents ON contents.id = content
        WHERE sha256 = ?"""
    return dict(store.connection.execute(query, (digest,)))


def add_thumbnails(store: StoreWriter, digest: bytes, jpegs: Mapping[int, bytes]) -> None:
    store.connection.executemany(
        "INSERT OR IGNORE INTO thumbnails SELECT id, ?, ? FROM contents WHERE sha256 = ?",
        [(time_us, jpeg, digest) for time_us, jpeg in jpegs.items()],
    )


def thumbnail(store: StoreReader, number: int, time_us: int) -> bytes | None:
    """Return the JPEG of an upload's scene at a time, or None if this item is no upload."""
    query = """SELECT jpeg FROM uploads JOIN items ON items.id = item AND size IS NULL
        JOIN samplings ON samplings.id = sampling
        JOIN thumbnails ON thumbnails.content = samplings.content
        WHERE item = ? AND time_us <= ? ORDER BY time_us DESC LIMIT 1"""
    jpeg: bytes | None = store.first_value(query, number, max(0, time_us))
    return jpeg
