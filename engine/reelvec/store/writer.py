"""Change a store. There is one writer at a time, and every change is part of a transaction."""

import json
import os
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike

from reelvec.errors import StoreError
from reelvec.media import CURRENT_REVISION
from reelvec.media.files import Stamp, existed_beside, is_same_birth
from reelvec.media.sampling import Window
from reelvec.models.card import ModelCard
from reelvec.store.database import connect, store_errors
from reelvec.store.departures import Cause, Departures, departure_of
from reelvec.store.filters import tags_of
from reelvec.store.reader import FRAME_DTYPE, NO_METADATA, WINDOW_DTYPE, StoreReader, checksum
from reelvec.store.records import StoredItem
from reelvec.store.sealing import restore_name, unseal
from reelvec_kernels import pool


class Sighting(NamedTuple):
    """What is known of a file beside its bytes. A time that is None is the start of the run."""

    birth: str | None = None
    changed_ns: int | None = None  # when the file last changed
    arrived_ns: int | None = None  # when a store first saw this content at this path
    checked_ns: int = 0  # when the path was last found unchanged, if that is known


_UNSEEN = Sighting()


class StoreWriter(StoreReader):
    """`started_ns` dates all arrivals and departures of a run, whose order in it means nothing."""

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        super().__init__(connection, folder)
        self.departures = Departures(self)
        self.started_ns = time.time_ns()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """On leaving, all of the block's changes are on the disk, or none is."""
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def as_of(self, time_ns: int) -> Iterator[None]:
        """Date the block's arrivals and departures as the store that saw them did."""
        started_ns, self.started_ns = self.started_ns, time_ns
        try:
            yield
        finally:
            self.started_ns = started_ns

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

    def add_frames(
        self, digest: bytes, recipe: str, backend: str, times_us: Sequence[int], vectors: ArrayLike
    ) -> None:
        """Store raw vectors [N, D] of one content, a row for each time."""
        halves = np.asarray(vectors).astype(FRAME_DTYPE)
        assert np.isfinite(halves).all(), "the pipeline holds such vectors back"
        ids = self._content(digest), self.recipe_id(recipe), self._id("backends", "name", backend)
        blobs = (half.tobytes() for half in halves)
        self.connection.executemany(
            """INSERT OR IGNORE INTO frames (content, recipe, backend, time_us, vector, checksum)
            VALUES (?, ?, ?, ?, ?, ?)""",
            [(*ids, at, blob, checksum(blob)) for at, blob in zip(times_us, blobs, strict=True)],
        )

    def add_sampling(self, digest: bytes, recipe: str, frames: int, windows: list[Window]) -> int:
        """Pool stored frames into windows, so that a resumed run gives an unbroken run's bytes."""
        sampling = self.find_sampling(digest, recipe, frames)
        if sampling is not None:
            return sampling
        sampling = self.connection.execute(
            "INSERT INTO samplings VALUES (NULL, ?, ?, ?)",
            (self._content(digest), self.recipe_id(recipe), frames),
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
        sighting: Sighting = _UNSEEN,
    ) -> None:
        """Record a file's state. `failure` is (reason, settings).

        The item keeps its id. If it gets another content, its metadata is `following.settle`'s to
        decide; with no `digest` it keeps the content that it had.
        """
        before = self.item(path)
        content = self._content_after(before, digest)
        self.connection.execute(
            """INSERT INTO items (path, size, mtime_ns, content, sampling, failure, failed_with)
            VALUES (:path, :size, :mtime, :content, :sampling, :failure, :failed_with)
            ON CONFLICT (path) DO UPDATE SET size = :size, mtime_ns = :mtime, content = :content,
                sampling = :sampling, failure = :failure, failed_with = :failed_with""",
            {"path": os.fsencode(path), "size": stamp.size, "mtime": stamp.mtime_ns}
            | {"content": content, "sampling": sampling}
            | {"failure": failure[0], "failed_with": failure[1]},
        )
        self._note_arrival(path, before, digest, sighting)
        self.mark(path, "state_ns")

    def put_vectors(
        self,
        name: str,
        recipe: str,
        windows: Iterable[tuple[int, int, bytes]],
        digest: bytes | None = None,
        sighting: Sighting = _UNSEEN,
    ) -> None:
        """Make an item that is no file. Each window is its start, its end and its unit vector.

        `digest` is that of the file that they were made of, if it is known.
        """
        run = self.connection.execute
        before = self.item(name)
        query = "INSERT INTO samplings VALUES (NULL, NULL, ?, NULL)"
        sampling = run(query, (self.recipe_id(recipe),)).lastrowid
        assert sampling
        self.add_windows(sampling, windows)
        run(
            """INSERT INTO items (path, sampling, content) VALUES (?1, ?2, ?3)
            ON CONFLICT (path) DO UPDATE
            SET sampling = ?2, size = NULL, mtime_ns = NULL, content = ?3, failure = NULL""",
            (os.fsencode(name), sampling, self._content(digest) if digest else None),
        )
        self._note_arrival(name, before, digest, sighting)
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
        """Replace an item's metadata with the user's. A file not yet indexed has it once it is."""
        text = json.dumps(metadata, sort_keys=True, allow_nan=False)
        item = self.item(path)
        if item and item.metadata_ns and item.metadata == text and item.edited_ns is None:
            return
        if item and item.digest and item.metadata_ns and item.edited_ns is None:
            self.departures.supersede(item.digest, item.metadata_ns)
        self.carry_metadata(path, text, time.time_ns())

    def carry_metadata(
        self, path: str, text: str, given_ns: int, edited_ns: int | None = None
    ) -> None:
        """Set metadata that was given earlier. With `edited_ns`, it is the item's only by name."""
        run = self.connection.execute
        query = """INSERT INTO items (path, metadata) VALUES (?1, ?2)
            ON CONFLICT (path) DO UPDATE SET metadata = ?2 RETURNING id"""
        [(item,)] = run(query, (os.fsencode(path), text))
        run("DELETE FROM tags WHERE item = ?", (item,))
        tags = [(*tag, item) for tag in tags_of(self.parsed(text))]
        self.connection.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?, ?)", tags)
        run("UPDATE arrivals SET edited_ns = ? WHERE item = ?", (edited_ns, item))
        self.mark(path, "metadata_ns", given_ns)

    def inherit(self, path: str) -> None:
        """Give a file that passes for an edit the latest metadata of its earlier versions."""
        item = self.item(path)
        assert item
        history = self.departures.from_path(path)
        versions = takewhile(lambda departure: departure.cause < Cause.GONE, history)
        described = [version for version in versions if version.metadata_ns > item.metadata_ns]
        for version in sorted(described, key=lambda version: version.metadata_ns):
            if version.metadata is not None:
                self.carry_metadata(path, version.metadata, version.metadata_ns, item.edited_ns)

    def put_setting(self, key: str, value: str | None) -> None:
        self.connection.execute("DELETE FROM settings WHERE key = ?", (key,))
        if value is not None:
            self.connection.execute("INSERT INTO settings VALUES (?, ?)", (key, value))

    def hide(self, path: str, cause: Cause = Cause.GONE) -> bool:
        """Take a file out of the results, and say whether it was in. Its vectors stay."""
        item = self.item(path)
        if not item or (item.is_gone and not item.metadata_ns):
            return False
        self._note_departure(item, cause)
        query = "UPDATE items SET sampling = NULL, failure = NULL WHERE path = ?"
        self.connection.execute(query, (os.fsencode(path),))
        self.mark(path, "state_ns")
        return item.sampling is not None

    def put_revision(self, digest: bytes, revision: int) -> None:
        query = "UPDATE contents SET revision = ? WHERE id = ?"
        self.connection.execute(query, (revision, self._content(digest)))

    def recipe_id(self, recipe: str) -> int:
        return self._id("recipes", "description", recipe)

    def _note_arrival(
        self, path: str, before: StoredItem | None, digest: bytes | None, sighting: Sighting
    ) -> None:
        if digest is None:
            return
        unseal(self, digest)
        restore_name(self, path)
        run = self.connection.execute
        earlier = before if before and before.digest and not before.is_gone else None
        edited_ns = None
        seen_ns = max(earlier.state_ns, sighting.checked_ns) if earlier else 0
        if earlier and earlier.digest == digest:
            if sighting.birth in (None, earlier.birth):
                return
            if earlier.birth is None:
                query = """INSERT INTO arrivals (item, birth) SELECT id, ?2 FROM items
                    WHERE path = ?1 ON CONFLICT DO UPDATE SET birth = ?2"""
                run(query, (os.fsencode(path), sighting.birth))
                return
            # A copy has taken its place. That is mostly a restored backup, so the metadata stays
            # for now, but it may be a twin that has metadata of its own.
            self.departures.add(departure_of(earlier, Cause.GONE, self.started_ns), reopen=True)
            edited_ns = self.started_ns
        elif earlier and existed_beside(sighting.birth, earlier.birth, seen_ns):
            self._note_departure(earlier, Cause.GONE)
        elif earlier:
            is_same_file = is_same_birth(earlier.birth, sighting.birth)
            self._note_departure(earlier, Cause.WRITTEN_OVER if is_same_file else Cause.REPLACED)
            edited_ns = min(sighting.changed_ns or self.started_ns, self.started_ns)
        arrived_ns = self.started_ns if sighting.arrived_ns is None else sighting.arrived_ns
        run(
            "REPLACE INTO arrivals SELECT id, ?, ?, ?, 0 FROM items WHERE path = ?",
            (sighting.birth, arrived_ns, edited_ns, os.fsencode(path)),
        )

    def _note_departure(self, item: StoredItem, cause: Cause) -> None:
        """The item's metadata leaves with its content."""
        if item.edited_ns is not None and not item.is_settled:  # the run that saw it was stopped
            self.inherit(item.path)
            item = self.item(item.path) or item
        if not item.is_gone:
            self.departures.add(departure_of(item, cause, self.started_ns), reopen=True)
        if item.metadata_ns or item.edited_ns is not None:
            self.carry_metadata(item.path, NO_METADATA, 0)

    def _content_after(self, before: StoredItem | None, digest: bytes | None) -> int | None:
        if digest is None and before and not before.is_gone:
            digest = before.digest
        return self._content(digest) if digest else None

    def _content(self, digest: bytes) -> int:
        run = self.connection.execute
        row = run("SELECT id FROM contents WHERE sha256 = ?", (digest,)).fetchone()
        query = "INSERT INTO contents VALUES (NULL, ?, ?)"
        found = row[0] if row else run(query, (digest, CURRENT_REVISION)).lastrowid
        assert found
        return found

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
def open_writer(folder: Path) -> Iterator[StoreWriter]:
    """Lock the store, making it or bringing it to the newest format if need be."""
    with store_errors(folder), writer_lock(folder), ExitStack() as stack:
        connection = connect(folder, create=True)
        assert connection
        stack.enter_context(closing(connection))
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # or a full TMPDIR fails a small write
        connection.execute("PRAGMA secure_delete = FAST")  # or a page keeps its deleted rows
        yield StoreWriter(connection, folder)
        # SQLite empties the log when the last connection closes, and a searcher's may stay open.
        connection.execute("PRAGMA busy_timeout = 100")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
