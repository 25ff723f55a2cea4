"""Change a store. There is one writer at a time, and every change is part of a transaction."""

import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window
from reelvec.models.card import ModelCard
from reelvec.store.database import connect, store_errors
from reelvec.store.filters import tags_of
from reelvec.store.reader import FRAME_DTYPE, WINDOW_DTYPE, Reader, checksum
from reelvec_kernels import pool


class Writer(Reader):
    @contextmanager
    def transaction(self) -> Iterator[None]:
        """On leaving, all of the block's changes are on the disk, or none is."""
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield

    def adopt(self, card: ModelCard, frames: int, preset: str = "exact") -> None:
        """Make these the store's defaults. Raises `StoreError` for a model of another space."""
        settings = self.settings()
        if settings:
            settings.check_space(card, self.folder)
            if (settings.card, settings.frames, settings.preset) == (card, frames, preset):
                return
        store_id = settings.store_id if settings else uuid.uuid4().hex
        values = {"id": store_id, "card": card.to_json(), "frames": str(frames), "preset": preset}
        self.connection.executemany("REPLACE INTO settings VALUES (?, ?)", values.items())

    def add_frame(
        self, digest: bytes, recipe: str, backend: str, time_us: int, vector: NDArray[np.float32]
    ) -> None:
        half = vector.astype(FRAME_DTYPE)
        assert np.isfinite(half).all(), "the pipeline holds such vectors back"
        self.connection.execute(
            "INSERT OR IGNORE INTO frames VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (
                self._content(digest),
                self._id("recipes", "description", recipe),
                time_us,
                self._id("backends", "name", backend),
                half.tobytes(),
                checksum(half.tobytes()),
            ),
        )

    def add_sampling(self, digest: bytes, recipe: str, frames: int, windows: list[Window]) -> int:
        """Pool stored frames into windows, so that a resumed run gives an unbroken run's bytes."""
        sampling = self.find_sampling(digest, recipe, frames)
        if sampling is not None:
            return sampling
        sampling = self.connection.execute(
            "INSERT INTO samplings VALUES (NULL, ?, ?, ?)",
            (self._content(digest), self._id("recipes", "description", recipe), frames),
        ).lastrowid
        assert sampling
        for window in windows:
            vector = pool(self.frame_vectors(digest, recipe, window.times_us)).astype(WINDOW_DTYPE)
            span = window.start_us, window.end_us, vector.tobytes()
            self.add_windows(sampling, [span], json.dumps(window.times_us))
        return sampling

    def put_item(
        self,
        path: str,
        stamp: Stamp,
        digest: bytes | None,
        sampling: int | None = None,
        failure: tuple[str, str] | tuple[None, None] = (None, None),
    ) -> None:
        """Record a file's state. It keeps its id and metadata. `failure` is (reason, settings)."""
        content = self._content(digest) if digest else None
        self.connection.execute(
            """INSERT INTO items (path, size, mtime_ns, content, sampling, failure, failed_with)
            VALUES (:path, :size, :mtime, :content, :sampling, :failure, :failed_with)
            ON CONFLICT (path) DO UPDATE SET size = :size, mtime_ns = :mtime, content = :content,
                sampling = :sampling, failure = :failure, failed_with = :failed_with""",
            {"path": os.fsencode(path), "size": stamp.size, "mtime": stamp.mtime_ns}
            | {"content": content, "sampling": sampling}
            | {"failure": failure[0], "failed_with": failure[1]},
        )
        self.mark(path, "state_ns")

    def put_vectors(
        self, name: str, recipe: str, windows: Iterable[tuple[int, int, bytes]]
    ) -> None:
        """Make an item that is no file. Each window is its start, its end and its unit vector."""
        run = self.connection.execute
        recipe_id = self._id("recipes", "description", recipe)
        sampling = run("INSERT INTO samplings VALUES (NULL, NULL, ?, NULL)", (recipe_id,)).lastrowid
        assert sampling
        self.add_windows(sampling, windows)
        run(
            """INSERT INTO items (path, sampling) VALUES (?1, ?2) ON CONFLICT (path) DO UPDATE
            SET sampling = ?2, size = NULL, mtime_ns = NULL, content = NULL, failure = NULL""",
            (os.fsencode(name), sampling),
        )
        self.mark(name, "state_ns")

    def add_windows(
        self, sampling: int, windows: Iterable[tuple[int, int, bytes]], times_us: str = "[]"
    ) -> None:
        rows = ((sampling, *span, times_us, blob, checksum(blob)) for *span, blob in windows)
        self.connection.executemany("INSERT INTO windows VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)

    def mark(
        self, path: str, what: Literal["state_ns", "metadata_ns"], when: int | None = None
    ) -> None:
        self.connection.execute(
            f"""INSERT INTO changes (item, {what}) SELECT id, ?2 FROM items WHERE path = ?1
            ON CONFLICT DO UPDATE SET {what} = ?2""",
            (os.fsencode(path), time.time_ns() if when is None else when),
        )

    def put_metadata(self, path: str, metadata: Mapping[str, Any]) -> None:
        """Replace an item's metadata. A file that is not indexed yet has it once it is."""
        run, text = self.connection.execute, json.dumps(metadata, sort_keys=True, allow_nan=False)
        query = """INSERT INTO items (path, metadata) VALUES (?1, ?2)
            ON CONFLICT (path) DO UPDATE SET metadata = ?2 WHERE metadata != ?2 RETURNING id"""
        for (item,) in run(query, (os.fsencode(path), text)).fetchall():
            run("DELETE FROM tags WHERE item = ?", (item,))
            tags = [(*tag, item) for tag in tags_of(metadata)]
            self.connection.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?, ?)", tags)
            self.mark(path, "metadata_ns")

    def put_setting(self, key: str, value: str | None) -> None:
        self.connection.execute("DELETE FROM settings WHERE key = ?", (key,))
        if value is not None:
            self.connection.execute("INSERT INTO settings VALUES (?, ?)", (key, value))

    def hide(self, path: str) -> bool:
        """Take a file out of the results, and say whether it was in. Its vectors stay."""
        item = self.item(path)
        query = "UPDATE items SET sampling = NULL, failure = NULL WHERE path = ?"
        self.connection.execute(query, (os.fsencode(path),))
        if item and (item.sampling or item.failure):
            self.mark(path, "state_ns")
        return bool(item and item.sampling)

    def _content(self, digest: bytes) -> int:
        return self._id("contents", "sha256", digest)

    def _id(self, table: str, column: str, value: str | bytes) -> int:
        run = self.connection.execute
        row = run(f"SELECT id FROM {table} WHERE {column} = ?", (value,)).fetchone()
        found = row[0] if row else run(f"INSERT INTO {table} VALUES (NULL, ?)", (value,)).lastrowid
        assert found
        return found


@contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """Make the folder if need be. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "writer.lock", timeout=0))
        except Timeout:
            raise StoreError(
                f"the store {folder} is locked by another writer: wait for it to finish"
            ) from None
        except OSError as error:
            cause = "it is not a folder" if folder.is_file() else error.strerror
            raise StoreError(f"cannot write to the store {folder}: {cause}") from error
        yield


@contextmanager
def open_writer(folder: Path) -> Iterator[Writer]:
    """Lock the store, making it or bringing it to the newest format if need be."""
    with store_errors(folder), writer_lock(folder), ExitStack() as stack:
        connection = connect(folder, create=True)
        assert connection
        stack.enter_context(closing(connection))
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        yield Writer(connection, folder)
        # SQLite empties the log when the last connection closes, and a searcher's may stay open.
        connection.execute("PRAGMA busy_timeout = 100")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
