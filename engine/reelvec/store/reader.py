"""Reads a store. Any number of readers may work beside the one writer, each on its own snapshot."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.media import CURRENT_REVISION
from reelvec.media.files import Stamp
from reelvec.models.card import ModelCard
from reelvec.store.database import (
    FILE_NAME,
    DamagedStore,
    SqlFragment,
    connect,
    folder_range,
    format_of,
    is_table_sound,
    store_errors,
)
from reelvec.store.records import (
    FRAME_DTYPE,
    INDEX_SETTING,
    WINDOW_DTYPE,
    IndexRecord,
    StoredItem,
    StoredWindow,
    StoreSettings,
    WindowBlock,
    WindowRow,
    is_intact,
    preset_of,
)

Backends = list[str] | None  # the backends whose frames may be taken; None for any

_WINDOWS_PER_BLOCK = 4096
_MAX_ID = 2**63 - 1
# An id that has since become a file's or an import's keeps its row in `uploads`.
_IS_UPLOAD = """(size IS NULL AND items.id IN (SELECT item FROM uploads)
    AND NOT EXISTS (SELECT 1 FROM samplings WHERE samplings.id = sampling AND content IS NULL))"""
_SELECT_ITEMS = f"""SELECT path, size, mtime_ns, sha256, sampling, description, frames, failure,
    failed_with, metadata, coalesce(state_ns, 0), coalesce(metadata_ns, 0), birth,
    coalesce(arrived_ns, 0), edited_ns, coalesce(is_settled, 1), revision, {_IS_UPLOAD}
    FROM items LEFT JOIN contents ON contents.id = items.content
    LEFT JOIN samplings ON samplings.id = sampling LEFT JOIN recipes ON recipes.id = recipe
    LEFT JOIN changes ON changes.item = items.id LEFT JOIN arrivals ON arrivals.item = items.id"""
_SELECT_WINDOWS = """SELECT windows.id, items.id, items.path, start_us, end_us, metadata,
    times_us = '[]', vector, checksum"""
_FROM_FRAMES = """FROM frames
    JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
    WHERE sha256 = :digest AND description = :recipe AND (:backends IS NULL OR backend IN (
        SELECT id FROM backends WHERE name IN (SELECT value FROM json_each(:backends))))"""
_parse_card = lru_cache(8)(ModelCard.from_json)


class StoreReader:
    """The queries on a store. Get one from `snapshot`.

    A vector that is returned as an array has passed its checksum, or `DamagedStore` is raised.
    Those that were stored before format 3 have none.
    Only this package's modules use `connection`, or pass SQL to a method.
    """

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        self.connection = connection
        self.folder = folder

    def first_value(self, query: str, *values: object) -> Any:
        """Return the first column of a query's first row, or None if it has no row."""
        row = self.connection.execute(query, values).fetchone()
        return row[0] if row else None

    def has_row(self, query: str, *values: object) -> bool:
        return self.connection.execute(query, values).fetchone() is not None

    def parse_json(self, text: str) -> Any:
        """Parse JSON that was read from the store, or raise `DamagedStore`."""
        try:
            return json.loads(text)
        except (ValueError, TypeError) as error:
            raise DamagedStore(self.folder, "a record cannot be read") from error

    # The store as a whole.

    def settings(self) -> StoreSettings | None:
        """Return the store's settings, or None if no run has given it a model yet."""
        values = dict(self.connection.execute("SELECT key, value FROM settings"))
        if not values:
            return None
        try:
            card = _parse_card(values["card"])
            preset = values.get("preset", "exact")
            return StoreSettings(values["id"], card, int(values["frames"]), preset)
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedStore(self.folder, f"its settings cannot be read ({error!r})") from error

    def known_settings(self) -> StoreSettings:
        """Return the settings of a store that is known to have some, as any `snapshot` has."""
        settings = self.settings()
        assert settings
        return settings

    def setting(self, key: str) -> str | None:
        value: str | None = self.first_value("SELECT value FROM settings WHERE key = ?", key)
        return value

    def index_record(self) -> IndexRecord | None:
        """Return the record of the approximate search index, if the store has one."""
        text = self.setting(INDEX_SETTING)
        return IndexRecord.from_json(text) if text else None

    def schema_version(self) -> int:
        """Return a number that SQLite raises whenever it changes a table or restores a backup."""
        return int(self.first_value("PRAGMA schema_version"))

    def info(self) -> dict[str, Any]:
        """Return the fields that `store info` shows."""
        settings = self.known_settings()
        index = self.index_record()
        database_bytes = sum(file.stat().st_size for file in self.folder.glob(f"{FILE_NAME}*"))
        return {
            "store": str(self.folder),
            "format": format_of(self.connection),
            "model": settings.card.name,
            "space": settings.card.space,
            "dimension": settings.card.dimension,
            "frames": settings.frames,
            "preset": settings.preset,
            "files": self._count("items WHERE sampling IS NOT NULL"),
            "windows": self._count("windows JOIN items USING (sampling)"),
            "frame_vectors": self._count("frames"),
            "failed_files": self._count("items WHERE failure IS NOT NULL"),
            "fast_files": self.count_fast_files(),
            "backends": self.backends(),
            "search": index.describe() if index else "exact",
            "bytes": database_bytes + (index.size if index else 0),
        }

    def backends(self) -> list[str]:
        """Return the names of the backends that have written frames."""
        return [name for (name,) in self.connection.execute("SELECT name FROM backends")]

    # Items.

    def item(self, path: str) -> StoredItem | None:
        return next(self._select_items("path = ?", os.fsencode(path)), None)

    def number_of(self, path: str) -> int:
        """Return the id of the row of an item that is known to exist."""
        return int(self.first_value("SELECT id FROM items WHERE path = ?", os.fsencode(path)))

    def is_upload(self, item: int) -> bool:
        return self.has_row(f"SELECT 1 FROM items WHERE id = ? AND {_IS_UPLOAD}", item)

    def items(self) -> Iterator[StoredItem]:
        """Yield every item, in the results or not, in the order of their ids."""
        return self._select_items("1 ORDER BY items.id")

    def items_with_content(self, digest: bytes) -> list[StoredItem]:
        """Return the items that have this content and are not gone, in the order of their paths."""
        items = self._select_items("sha256 = ? ORDER BY path", digest)
        return [item for item in items if not item.is_gone]

    def paths_under(self, folder: str | None) -> list[str]:
        """Return the paths of the items below `folder` that are not gone.

        With no folder, return all such files and URLs, and no imported id. Uploads never count.
        """
        rows = self.connection.execute(
            f"""SELECT path FROM items WHERE path >= ? AND path < ? AND NOT {_IS_UPLOAD}
            AND (? OR size IS NOT NULL) AND (sampling IS NOT NULL OR failure IS NOT NULL
                OR NOT EXISTS (SELECT 1 FROM changes WHERE item = items.id AND state_ns))""",
            (*folder_range(folder), folder is not None),
        )
        return [os.fsdecode(path) for (path,) in rows]

    def file_of(self, item: int) -> tuple[str, Stamp] | None:
        """Return the path and stamp of the item with this id, if it is a file in the results."""
        query = "SELECT path, size, mtime_ns FROM items WHERE id = ? AND sampling AND size"
        row = self.connection.execute(query, (item,)).fetchone()
        if row is None:
            return None
        path, size, mtime_ns = row
        return os.fsdecode(path), Stamp(size, mtime_ns)

    def count_items(self) -> int:
        """Count every item, in the results or not."""
        return self._count("items")

    def count_fast_files(self) -> int:
        """Count the items in the results whose vectors are of the fast preset."""
        recipes = self.connection.execute("SELECT id, description FROM recipes").fetchall()
        fast_ids = [recipe_id for recipe_id, recipe in recipes if preset_of(recipe) == "fast"]
        items = "items JOIN samplings ON samplings.id = sampling WHERE recipe = ?"
        return sum(self._count(items, recipe_id) for recipe_id in fast_ids)

    def check_items(self) -> None:
        """Raise `DamagedStore` if items or their tags are lost, which no query would notice."""
        for table in ("items", "tags"):
            if not is_table_sound(self.connection, table):
                raise DamagedStore(self.folder, f"its table of {table} has lost rows")

    # Contents and their frames.

    def revision(self, digest: bytes) -> int:
        """Return the latest revision of the media readers for which this content's frames hold."""
        revision = self.first_value("SELECT revision FROM contents WHERE sha256 = ?", digest)
        return CURRENT_REVISION if revision is None else int(revision)

    def has_met(self, digest: bytes) -> bool:
        """Say whether this content is stored, or is remembered as removed."""
        query = """SELECT 1 FROM contents WHERE sha256 = ?1
            UNION ALL SELECT 1 FROM removals WHERE sha256 = ?1 LIMIT 1"""
        return self.has_row(query, digest)

    def has_frames(self, digest: bytes) -> bool:
        """Say whether a content has any frame vector, under any recipe."""
        query = """SELECT 1 FROM frames JOIN contents ON contents.id = content
            WHERE sha256 = ? LIMIT 1"""
        return self.has_row(query, digest)

    def was_removed(self, digest: bytes) -> bool:
        """Say whether a file with these bytes was ever removed, as far as is remembered."""
        return self.has_row("SELECT 1 FROM removals WHERE sha256 = ? LIMIT 1", digest)

    def find_sampling(self, digest: bytes, recipe: str, frames: int | None = None) -> int | None:
        """Return the id of a content's sampling at this frame count or, with none, its latest."""
        query = """SELECT samplings.id FROM samplings
            JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
            WHERE sha256 = ? AND description = ? AND frames = coalesce(?, frames)
            ORDER BY samplings.id DESC"""
        sampling: int | None = self.first_value(query, digest, recipe, frames)
        return sampling

    def frame_times(self, digest: bytes, recipe: str, backends: Backends = None) -> set[int]:
        """Return the times of the frames of this content that have a vector."""
        values = _frame_query_values(digest, recipe, backends)
        rows = self.connection.execute(f"SELECT time_us {_FROM_FRAMES}", values)
        return {time_us for (time_us,) in rows}

    def frame_vectors(
        self, digest: bytes, recipe: str, times_us: Iterable[int], backends: Backends = None
    ) -> NDArray[np.float16]:
        """Return raw vectors [N, D], a row for each time. Of several backends the first counts."""
        values = _frame_query_values(digest, recipe, backends)
        values["times"] = json.dumps(list(times_us))
        rows = self.connection.execute(
            f"""SELECT vector, checksum FROM json_each(:times) AS wanted LEFT JOIN frames AS found
            ON found.id = (SELECT min(frames.id) {_FROM_FRAMES} AND time_us = wanted.value)
            AND +found.time_us = wanted.value  -- a damaged index may lead to another row
            AND +found.content = (SELECT id FROM contents WHERE sha256 = :digest)
            ORDER BY wanted.key""",
            values,
        )
        return self._checked_matrix(rows, FRAME_DTYPE)

    # Windows of the items in the results.

    def item_windows(self, item: int | None = None) -> Iterator[StoredWindow]:
        """Yield the windows of the item with this id, or of all items, by item and then by id."""
        rows = self.connection.execute(
            f"""{_SELECT_WINDOWS} FROM items CROSS JOIN windows USING (sampling)
            WHERE items.id BETWEEN ? AND ? ORDER BY items.id, windows.id""",
            (0, _MAX_ID) if item is None else (item, item),
        )
        return map(self._stored_window, rows)

    def windows_with_items(self, ids: list[int], condition: SqlFragment) -> list[StoredWindow]:
        """Return these windows, once for each item that has them now and meets the condition."""
        rows = self.connection.execute(
            f"""{_SELECT_WINDOWS} FROM json_each(?) AS wanted
            CROSS JOIN windows ON windows.id = wanted.value
            CROSS JOIN items ON items.sampling = windows.sampling WHERE {condition.text}""",
            (json.dumps(ids), *condition.values),
        )
        return [self._stored_window(row) for row in rows]

    # Windows, whether or not an item has them.

    def newest_window(self) -> int:
        """Return the last window id that was given out, though its window may be gone."""
        query = """SELECT max(seq) FROM (SELECT seq FROM sqlite_sequence WHERE name = 'windows'
            UNION ALL SELECT max(id) FROM windows)"""
        return self.first_value(query) or 0

    def has_windows(self, count: int) -> bool:
        """Say whether there are at least this many windows. No vector is read."""
        query = "SELECT 1 FROM main.windows INDEXED BY windows_by_sampling LIMIT 1 OFFSET ?"
        return self.has_row(query, count - 1)

    def window_samplings(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the ids of all windows, in order, and their samplings. No vector is read."""
        rows = self.connection.execute("SELECT id, sampling FROM windows ORDER BY sampling")
        ids, samplings = np.fromiter(rows, np.dtype((np.int64, 2))).T
        order = np.argsort(ids)
        return ids[order], samplings[order]

    def sampling_window_ids(self, samplings: list[int], limit: int) -> list[int]:
        """Return the ids of these samplings' windows, but no more than `limit`."""
        query = "SELECT windows.id FROM json_each(?) CROSS JOIN windows ON sampling = value LIMIT ?"
        rows = self.connection.execute(query, (json.dumps(samplings), limit))
        return [window for (window,) in rows]

    def windows_after(self, window: int) -> Iterator[WindowBlock]:
        """Yield the windows with later ids, a block at a time."""
        query = "SELECT id, sampling, vector, checksum FROM windows WHERE id > ? ORDER BY id"
        cursor = self.connection.execute(query, (window,))
        while rows := cursor.fetchmany(_WINDOWS_PER_BLOCK):
            ids, samplings, blobs, checksums = zip(*rows, strict=True)
            vectors = self._checked_matrix(zip(blobs, checksums, strict=True), WINDOW_DTYPE)
            yield WindowBlock(list(ids), list(samplings), vectors)

    def window_checksums(self, after: int, last: int) -> Iterator[tuple[int, bytes]]:
        """Yield the id and checksum of each window in a range. With no checksum, its vector."""
        query = """SELECT id, CAST(coalesce(checksum, vector) AS BLOB) FROM windows
            WHERE id > ? AND id <= ? ORDER BY id"""
        return self.connection.execute(query, (after, last))

    def window_vector(self, window: int) -> NDArray[np.float32] | None:
        """Return a window's unit vector, or None if the store no longer has that window."""
        query = "SELECT vector, checksum FROM windows WHERE id = ?"
        row = self.connection.execute(query, (window,)).fetchone()
        return np.frombuffer(self._checked(*row), WINDOW_DTYPE) if row else None

    def window_frames(self, window: int) -> tuple[list[int], NDArray[np.float16] | None]:
        """Return the times and raw vectors that a window was pooled from, if it has frames."""
        row = self.connection.execute(
            """SELECT times_us, sha256, description FROM windows
            JOIN samplings ON samplings.id = sampling JOIN recipes ON recipes.id = recipe
            LEFT JOIN contents ON contents.id = content WHERE windows.id = ?""",
            (window,),
        ).fetchone()
        if row is None:
            raise DamagedStore(self.folder, "a record cannot be read")
        times_json, digest, recipe = row
        times_us: list[int] = self.parse_json(times_json)
        if not times_us:
            return times_us, None
        return times_us, self.frame_vectors(digest, recipe, times_us)

    def frames_of_windows(
        self, ids: list[int]
    ) -> tuple[list[tuple[int, int]], NDArray[np.float16]]:
        """Do as `window_frames` does for many windows, which is several times as fast.

        Return each frame's window id and time, and the raw vectors [N, D].
        """
        rows = self.connection.execute(
            """SELECT windows.id, times.value, found.vector, found.checksum
            FROM json_each(?) AS wanted CROSS JOIN windows ON windows.id = wanted.value
            LEFT JOIN samplings ON samplings.id = sampling
            CROSS JOIN json_each(iif(json_valid(times_us), times_us, '[null]')) AS times
            LEFT JOIN frames AS found ON found.id = (SELECT min(id) FROM frames WHERE
                content = samplings.content AND recipe = samplings.recipe AND time_us = times.value)
            AND +found.time_us = times.value AND +found.content = samplings.content""",
            (json.dumps(ids),),
        ).fetchall()
        if not rows:
            return [], np.empty((0, self.known_settings().card.dimension), FRAME_DTYPE)
        return [row[:2] for row in rows], self._checked_matrix(
            [row[2:] for row in rows], FRAME_DTYPE
        )

    def sampling_windows(self, sampling: int) -> list[WindowRow]:
        """Return the rows of a sampling's windows, to compare or copy. No checksum is tested."""
        query = """SELECT start_us, end_us, vector, times_us FROM windows
            WHERE sampling = ? ORDER BY id"""
        return [WindowRow(*row) for row in self.connection.execute(query, (sampling,))]

    def _count(self, rows: str, *values: object) -> int:
        return int(self.first_value(f"SELECT count(*) FROM {rows}", *values))

    def _select_items(self, condition: str, *values: object) -> Iterator[StoredItem]:
        rows = self.connection.execute(f"{_SELECT_ITEMS} WHERE {condition}", values)
        for path, size, mtime_ns, *other_fields in rows:
            yield StoredItem(os.fsdecode(path), Stamp(size, mtime_ns), *other_fields)

    def _stored_window(self, row: tuple[Any, ...]) -> StoredWindow:
        window, item, path, start_us, end_us, metadata, is_imported, blob, checksum = row
        vector = np.frombuffer(self._checked(blob, checksum), WINDOW_DTYPE)
        return StoredWindow(
            window, item, os.fsdecode(path), start_us, end_us, metadata, is_imported, vector
        )

    def _checked(self, blob: bytes, checksum: bytes | None) -> bytes:
        if not is_intact(blob, checksum):
            raise DamagedStore(self.folder, "a vector is missing or has changed")
        return blob

    def _checked_matrix(
        self, rows: Iterable[tuple[bytes, bytes | None]], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        blobs = [self._checked(blob, checksum) for blob, checksum in rows]
        if len({len(blob) for blob in blobs}) != 1:
            raise DamagedStore(self.folder, "a vector is missing or cut short")
        return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), -1)


@contextmanager
def snapshot(folder: Path) -> Iterator[StoreReader]:
    """Yield a reader that sees the store as it is now, whatever is written meanwhile.

    Raises `StoreError` if there is no store.
    """
    with snapshot_if_any(folder) as reader:
        if reader is None:
            raise StoreError(f"there is no store in {folder}: make one with `reelvec index`")
        yield reader


@contextmanager
def snapshot_if_any(folder: Path | None) -> Iterator[StoreReader | None]:
    """Yield a `snapshot`, or None if there is no folder or nothing was ever indexed into it."""
    if folder is None:
        yield None
        return
    with store_errors(folder):
        connection = connect(folder)
        if connection is None:
            yield None
            return
        with closing(connection):
            connection.execute("BEGIN")
            reader = StoreReader(connection, folder)
            yield reader if reader.settings() else None


def _frame_query_values(digest: bytes, recipe: str, backends: Backends) -> dict[str, object]:
    """Return the values of the parameters in `_FROM_FRAMES`."""
    backends_json = None if backends is None else json.dumps(backends)
    return {"digest": digest, "recipe": recipe, "backends": backends_json}
