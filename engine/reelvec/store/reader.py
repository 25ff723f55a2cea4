"""Read a store. Any number of readers may work beside the one writer."""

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
from xxhash import xxh3_64_digest

from reelvec.errors import StoreError
from reelvec.media import CURRENT_REVISION
from reelvec.media.files import Stamp
from reelvec.models.card import ModelCard
from reelvec.store.database import FILE_NAME, DamagedStore, connect, is_table_sound, store_errors
from reelvec.store.filters import ALL, Filter, past_prefix
from reelvec.store.index_record import INDEX_SETTING, IndexRecord
from reelvec.store.records import StoredItem, StoredWindow, StoreSettings

FRAME_DTYPE, WINDOW_DTYPE = np.dtype("<f2"), np.dtype("<f4")
Backends = list[str] | None  # whose vectors may be taken; None for any
checksum = xxh3_64_digest
NO_METADATA = "{}"
_ROWS_PER_READ = 4096
_ITEMS = """SELECT path, size, mtime_ns, sha256, sampling, description, frames, failure,
    failed_with, metadata, coalesce(state_ns, 0), coalesce(metadata_ns, 0), birth,
    coalesce(arrived_ns, 0), edited_ns, coalesce(is_settled, 1), revision
    FROM items LEFT JOIN contents ON contents.id = items.content
    LEFT JOIN samplings ON samplings.id = sampling LEFT JOIN recipes ON recipes.id = recipe
    LEFT JOIN changes ON changes.item = items.id LEFT JOIN arrivals ON arrivals.item = items.id"""
_parse_card = lru_cache(8)(ModelCard.from_json)
_ACTIVE = """windows.id, items.id, items.path, start_us, end_us, metadata, size IS NULL, vector,
    checksum"""
_FRAMES = """FROM frames JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
    WHERE sha256 = :digest AND description = :recipe AND (:backends IS NULL OR backend IN (
        SELECT id FROM backends WHERE name IN (SELECT value FROM json_each(:backends))))"""


class StoreReader:
    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        self.connection = connection
        self.folder = folder

    def settings(self) -> StoreSettings | None:
        values = dict(self.connection.execute("SELECT key, value FROM settings"))
        if not values:
            return None
        try:
            card = _parse_card(values["card"])
            return StoreSettings(
                values["id"], card, int(values["frames"]), values.get("preset", "exact")
            )
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedStore(self.folder, f"its settings cannot be read ({error!r})") from error

    def setting(self, key: str) -> str | None:
        row = self.connection.execute("SELECT value FROM settings WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def index_record(self) -> IndexRecord | None:
        text = self.setting(INDEX_SETTING)
        return IndexRecord.from_json(text) if text else None

    def item(self, path: str) -> StoredItem | None:
        return next(self._items("path = ?", os.fsencode(path)), None)

    def items(self) -> Iterator[StoredItem]:
        return self._items("1 ORDER BY items.id")

    def holders(self, digest: bytes) -> list[StoredItem]:
        """Return the items that have this content, and are not gone."""
        items = self._items("sha256 = ? ORDER BY path", digest)
        return [item for item in items if not item.is_gone]

    def holds_file(self, digest: bytes, birth: str | None) -> bool:
        """Say whether this very file is in the results with this content, under any name."""
        query = """SELECT 1 FROM contents JOIN items ON content = contents.id
            JOIN arrivals ON item = items.id WHERE sha256 = ? AND birth = ? AND sampling LIMIT 1"""
        return bool(self.connection.execute(query, (digest, birth)).fetchone())

    def paths_under(self, folder: str | None) -> list[str]:
        """Return the items below `folder` that are not gone.

        With no folder, return all such files and URLs, and no imported id.
        """
        prefix = os.fsencode(os.path.join(folder or "", ""))
        rows = self.connection.execute(
            """SELECT path FROM items WHERE path >= ? AND path < ?
            AND (? OR size IS NOT NULL) AND (sampling IS NOT NULL OR failure IS NOT NULL
                OR NOT EXISTS (SELECT 1 FROM changes WHERE item = items.id AND state_ns))""",
            (prefix, past_prefix(prefix), folder is not None),
        )
        return [os.fsdecode(path) for (path,) in rows]

    def revision(self, digest: bytes) -> int:
        """Return the latest revision of the readers for which this content's frames hold."""
        query = "SELECT revision FROM contents WHERE sha256 = ?"
        row = self.connection.execute(query, (digest,)).fetchone()
        return row[0] if row else CURRENT_REVISION

    def knows_content(self, digest: bytes) -> bool:
        """Say whether a file with these bytes was ever read or removed, as far as is remembered."""
        query = """SELECT 1 FROM contents WHERE sha256 = ?1
            UNION ALL SELECT 1 FROM removals WHERE sha256 = ?1"""
        return bool(self.connection.execute(f"{query} LIMIT 1", (digest,)).fetchone())

    def has_frames(self, digest: bytes) -> bool:
        query = "SELECT 1 FROM frames JOIN contents ON contents.id = content WHERE sha256 = ?"
        return bool(self.connection.execute(f"{query} LIMIT 1", (digest,)).fetchone())

    def find_sampling(self, digest: bytes, recipe: str, frames: int | None = None) -> int | None:
        """With no `frames`, return the latest at any count."""
        row = self.connection.execute(
            """SELECT samplings.id FROM samplings
            JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
            WHERE sha256 = ? AND description = ? AND frames = coalesce(?, frames)
            ORDER BY samplings.id DESC""",
            (digest, recipe, frames),
        ).fetchone()
        return row[0] if row else None

    def frame_times(self, digest: bytes, recipe: str, backends: Backends = None) -> set[int]:
        """Return the times of the frames of this content that have a vector."""
        values = {"digest": digest, "recipe": recipe, "backends": backends and json.dumps(backends)}
        return {time for (time,) in self.connection.execute(f"SELECT time_us {_FRAMES}", values)}

    def frame_vectors(
        self, digest: bytes, recipe: str, times_us: Iterable[int], backends: Backends = None
    ) -> NDArray[np.float16]:
        """Return raw vectors [N, D], a row for each time. Of several backends the first counts."""
        values = {"digest": digest, "recipe": recipe, "backends": backends and json.dumps(backends)}
        rows = self.connection.execute(
            f"""SELECT vector, checksum FROM json_each(:times) AS wanted LEFT JOIN frames AS own
            ON own.id = (SELECT min(frames.id) {_FRAMES} AND time_us = wanted.value)
            AND +own.time_us = wanted.value  -- a damaged index may lead to another row
            AND +own.content = (SELECT id FROM contents WHERE sha256 = :digest)
            ORDER BY wanted.key""",
            values | {"times": json.dumps(list(times_us))},
        )
        return self._matrix(rows, FRAME_DTYPE)

    def window_frames(self, window: int) -> tuple[list[int], NDArray[np.float16] | None]:
        """Return the times and raw vectors that a window was pooled from, if it has frames."""
        row = self.connection.execute(
            """SELECT times_us, sha256, description FROM windows
            JOIN samplings ON samplings.id = sampling JOIN recipes ON recipes.id = recipe
            LEFT JOIN contents ON contents.id = content WHERE windows.id = ?""",
            (window,),
        ).fetchone()
        text, digest, recipe = row or ("", b"", "")
        times: list[int] = self.parsed(text)
        return times, self.frame_vectors(digest, recipe, times) if times else None

    def windows_after(self, window: int) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Yield the ids and vectors of later windows in blocks, in the results or not."""
        query = "SELECT id, vector, checksum FROM windows WHERE id > ? ORDER BY id"
        cursor = self.connection.execute(query, (window,))
        while rows := cursor.fetchmany(_ROWS_PER_READ):
            yield [row[0] for row in rows], self._matrix((row[1:] for row in rows), WINDOW_DTYPE)

    def newest_window(self) -> int:
        """Return the last id that was given out, though its window may be gone."""
        query = """SELECT max(seq) FROM (SELECT seq FROM sqlite_sequence WHERE name = 'windows'
            UNION ALL SELECT max(id) FROM windows)"""
        return self.connection.execute(query).fetchone()[0] or 0

    def window_vectors(self, ids: list[int]) -> NDArray[np.float32]:
        rows = self.connection.execute(
            """SELECT vector, checksum FROM json_each(?) AS wanted
            JOIN windows ON windows.id = value ORDER BY wanted.key""",
            (json.dumps(ids),),
        )
        return self._matrix(rows, WINDOW_DTYPE)

    def active_windows(self, ids: list[int], only: Filter = ALL) -> list[StoredWindow]:
        """Return these windows, once for each item that they now stand for and that passes."""
        condition, values = only.test()
        rows = self.connection.execute(
            f"""SELECT {_ACTIVE} FROM json_each(?) AS wanted
            CROSS JOIN windows ON windows.id = wanted.value
            CROSS JOIN items ON items.sampling = windows.sampling WHERE {condition}""",
            (json.dumps(ids), *values),
        )
        return list(map(self._stored, rows))

    def item_windows(self, item: int | None = None) -> Iterator[StoredWindow]:
        """Yield the windows of one item in the results, or of all, by item and time."""
        return map(
            self._stored,
            self.connection.execute(
                f"""SELECT {_ACTIVE} FROM items CROSS JOIN windows USING (sampling)
                WHERE items.id BETWEEN ? AND ? ORDER BY items.id, windows.id""",
                (0, 2**63 - 1) if item is None else (item, item),
            ),
        )

    def item_digests(self) -> Iterator[bytes | None]:
        """Yield the SHA-256 of each item that `item_windows` gives, in that order."""
        rows = self.connection.execute(
            """SELECT sha256 FROM items LEFT JOIN contents ON contents.id = content
            WHERE EXISTS (SELECT 1 FROM windows WHERE windows.sampling = items.sampling)
            ORDER BY items.id"""
        )
        return (digest for (digest,) in rows)

    def matching_windows(self, only: Filter, limit: int = -1) -> list[int]:
        """Return the ids of the active windows whose items pass, in no order and with repeats."""
        source, values = only.scan()
        rows = self.connection.execute(
            f"SELECT windows.id FROM ({source}) CROSS JOIN windows USING (sampling) LIMIT ?",
            (*values, limit),
        )
        return [window for (window,) in rows]

    def file_of(self, item: int) -> tuple[str, Stamp] | None:
        """Return the path of an item in the results, unless it was imported and has no file."""
        query = "SELECT path, size, mtime_ns FROM items WHERE id = ? AND sampling AND size"
        row = self.connection.execute(query, (item,)).fetchone()
        return (os.fsdecode(row[0]), Stamp(*row[1:])) if row else None

    def count_fast_files(self) -> int:
        query = (
            "SELECT count(*) FROM items JOIN samplings ON samplings.id = sampling WHERE recipe = ?"
        )
        recipes = self.connection.execute("SELECT id, description FROM recipes").fetchall()
        fast = [number for number, text in recipes if preset_of(text) == "fast"]
        return sum(self.connection.execute(query, (number,)).fetchone()[0] for number in fast)

    def info(self) -> dict[str, Any]:
        settings = self.settings()
        assert settings
        counts = {
            "files": "items WHERE sampling IS NOT NULL",
            "windows": "windows JOIN items USING (sampling)",
            "frame_vectors": "frames",
            "failed_files": "items WHERE failure IS NOT NULL",
        }
        return {
            "store": str(self.folder),
            "format": self.connection.execute("PRAGMA user_version").fetchone()[0],
            "model": settings.card.name,
            "space": settings.card.space,
            "dimension": settings.card.dimension,
            "frames": settings.frames,
            "preset": settings.preset,
            **{
                name: self.connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]
                for name, rows in counts.items()
            },
            "fast_files": self.count_fast_files(),
            "backends": [row[0] for row in self.connection.execute("SELECT name FROM backends")],
            "search": ((index := self.index_record()) and index.describe()) or "exact",
            "bytes": sum(file.stat().st_size for file in self.folder.glob(f"{FILE_NAME}*"))
            + (index.size if index else 0),
        }

    def check_items(self) -> None:
        for table in ("items", "tags"):
            if not is_table_sound(self.connection, table):
                raise DamagedStore(self.folder, f"its table of {table} has lost rows")

    def parsed(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, TypeError) as error:
            raise DamagedStore(self.folder, "a record cannot be read") from error

    def checked(self, blob: bytes, expected: bytes | None) -> bytes:
        if not is_intact(blob, expected):
            raise DamagedStore(self.folder, "a vector is missing or has changed")
        return blob

    def _items(self, condition: str, *values: object) -> Iterator[StoredItem]:
        rows = self.connection.execute(f"{_ITEMS} WHERE {condition}", values)
        for path, size, mtime_ns, *rest in rows:
            yield StoredItem(os.fsdecode(path), Stamp(size, mtime_ns), *rest)

    def _matrix(self, rows: Iterable[tuple[Any, ...]], dtype: np.dtype[Any]) -> NDArray[Any]:
        blobs = [self.checked(*row) for row in rows]
        if len({len(blob) for blob in blobs}) != 1:
            raise DamagedStore(self.folder, "a vector is missing or cut short")
        return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), -1)

    def _stored(self, row: tuple[Any, ...]) -> StoredWindow:
        window, item, path, start_us, end_us, metadata, imported, blob, expected = row
        vector = np.frombuffer(self.checked(blob, expected), WINDOW_DTYPE)
        return StoredWindow(
            window, item, os.fsdecode(path), start_us, end_us, metadata, imported, vector
        )


def is_intact(blob: object, expected: bytes | None) -> bool:
    return isinstance(blob, bytes) and expected in (None, checksum(blob))


def preset_of(recipe: str | None) -> str | None:
    return json.loads(recipe).get("preset") if recipe else None


@contextmanager
def snapshot_if_any(folder: Path | None) -> Iterator[StoreReader | None]:
    """Yield a reader that sees the store as it is now, or None if nothing was ever indexed."""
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


@contextmanager
def snapshot(folder: Path) -> Iterator[StoreReader]:
    """Yield a reader that sees the store as it is now, whatever is written meanwhile."""
    with snapshot_if_any(folder) as reader:
        if reader is None:
            raise StoreError(f"there is no store in {folder}: make one with `reelvec index`")
        yield reader
