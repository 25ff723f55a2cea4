"""Changes a store. There is one writer at a time, and every change is part of a transaction.

As items change, the writer records the arrivals and departures that `history` explains.
"""

import json
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike

from reelvec.errors import StoreError
from reelvec.media import CURRENT_REVISION
from reelvec.media.facts import MediaFacts
from reelvec.media.files import Stamp, existed_beside, is_same_birth
from reelvec.media.sampling import Window, sample_times
from reelvec.models.card import ModelCard
from reelvec.progress import Progress
from reelvec.store.clauses import tags_of
from reelvec.store.database import DamagedStore, connect_upgraded, store_errors
from reelvec.store.history import Departure, DepartureCause, DepartureTable
from reelvec.store.quantities import quantity_code
from reelvec.store.reader import StoreReader
from reelvec.store.records import (
    FRAME_DTYPE,
    INDEX_SETTING,
    NO_METADATA,
    FrameGroup,
    ItemFailure,
    StoredItem,
    WindowRow,
    checksum,
    is_storable,
)
from reelvec.store.scenes import cut_scenes, sampling_scenes, window_rows

_SAMPLINGS_PER_COMMIT = 500
_FRAMES_PER_STATEMENT = 1024

_turns: WeakValueDictionary[str, Any] = WeakValueDictionary()  # a lock for each store in use
_turns_lock = threading.Lock()


class ArrivalFacts(NamedTuple):
    """What is known of a file besides its bytes, which tells an edit from a newcomer.

    A time that is None is taken to be the start of the run.
    """

    birth: str | None = None
    changed_ns: int | None = None  # when the file last changed
    arrived_ns: int | None = None  # when a store first saw this content at this path
    checked_ns: int = 0  # when the path's earlier file was last found unchanged, if that is known


_NO_FACTS = ArrivalFacts()


class StoreWriter(StoreReader):
    """The one connection that may change a store. Get it from `open_writer`.

    Attributes:
        departures: The store's table of departures.
        started_ns: When this run began. All its arrivals and departures are dated to it.
    """

    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        super().__init__(connection, folder)
        self.departures = DepartureTable(self)
        self.started_ns = time.time_ns()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make a block's changes one: on leaving it, all are on the disk, or none is."""
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def as_of(self, time_ns: int) -> Iterator[None]:
        """Date a block's arrivals and departures to the time when another store saw them."""
        started_ns = self.started_ns
        self.started_ns = time_ns
        try:
            yield
        finally:
            self.started_ns = started_ns

    # Settings.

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

    def put_setting(self, key: str, value: str | None) -> None:
        """Set one setting or, with None, delete it."""
        self.connection.execute("DELETE FROM settings WHERE key = ?", (key,))
        if value is not None:
            self.connection.execute("INSERT INTO settings VALUES (?, ?)", (key, value))

    # Vectors.

    def add_frames(
        self, digest: bytes, recipe: str, backend: str, times_us: Sequence[int], vectors: ArrayLike
    ) -> None:
        """Store raw vectors [N, D] of one content, a row for each time. Stored ones stay."""
        self.add_frame_groups(recipe, [FrameGroup(digest, backend, times_us, np.asarray(vectors))])

    def add_frame_groups(self, recipe: str, groups: Sequence[FrameGroup]) -> None:
        """Do as `add_frames` does for many contents, in a few statements for them all."""
        recipe_id = self.recipe_id(recipe)
        backends = dict.fromkeys(group.backend for group in groups)
        backend_ids = {name: self._backend_id(name) for name in backends}
        self.connection.executemany(
            "INSERT OR IGNORE INTO contents VALUES (NULL, ?, ?)",
            [(group.digest, CURRENT_REVISION) for group in groups],
        )
        # SQLite cuts a group's bytes into rows, which takes half as long as handing it each row.
        self.connection.executemany(
            """INSERT OR IGNORE INTO frames (content, recipe, backend, time_us, vector, checksum)
            SELECT contents.id, ?1, ?2, times.value, substr(?5, times.key * ?6 + 1, ?6),
                substr(?7, times.key * 8 + 1, 8)
            FROM contents CROSS JOIN json_each(?4) AS times WHERE sha256 = ?3""",
            (
                (recipe_id, backend_ids[group.backend], group.digest, *block)
                for group in groups
                for block in _frame_blocks(group)
            ),
        )

    def add_scenes(self, digest: bytes, recipe: str, frames: int, windows: list[Window]) -> int:
        """Cut a content's samples into scenes, unless that is done. Return the sampling's id.

        The frames are read back from the store, so a resumed run gives an unbroken run's bytes.
        """
        vectors = self.frame_vectors(digest, recipe, sample_times(windows)).astype(np.float32)
        rows = window_rows(cut_scenes(windows, vectors), vectors)
        return self._put_sampling(digest, recipe, frames, rows)

    def add_sampling(self, digest: bytes, recipe: str, frames: int, scenes: list[Window]) -> int:
        """Do as `add_scenes` does, with scenes that have been cut already."""
        vectors = self.frame_vectors(digest, recipe, sample_times(scenes))
        return self._put_sampling(digest, recipe, frames, window_rows(scenes, vectors))

    def cut_earlier_samplings(self, progress: Progress) -> None:
        """Replace the equal windows of an earlier format by scenes, committing a block at a time.

        A sampling with a damaged frame stays as it is, for `store repair` to deal with.
        """
        query = "SELECT id FROM samplings WHERE content IS NOT NULL AND NOT has_scenes"
        uncut = [sampling for (sampling,) in self.connection.execute(query)]
        if not uncut:
            return
        with progress.stage("Cutting stored videos into scenes", len(uncut), "files") as advance:
            for start in range(0, len(uncut), _SAMPLINGS_PER_COMMIT):
                block = uncut[start : start + _SAMPLINGS_PER_COMMIT]
                with self.transaction():
                    for sampling in block:
                        with suppress(DamagedStore):
                            self._replace_windows(sampling, sampling_scenes(self, sampling))
                advance(len(block))

    def add_windows(self, sampling: int, windows: Iterable[WindowRow]) -> None:
        rows = (
            (sampling, start_us, end_us, times_us, vector, checksum(vector))
            for start_us, end_us, vector, times_us in windows
        )
        self.connection.executemany("INSERT INTO windows VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)

    def put_revision(self, digest: bytes, revision: int) -> None:
        """Record the revision of the media readers for which a content's frames hold."""
        query = "UPDATE contents SET revision = ? WHERE id = ?"
        self.connection.execute(query, (revision, self._content_id(digest)))

    def put_facts(self, digest: bytes, facts: MediaFacts) -> None:
        """Record what a content says of itself, for the filters on every item that has it."""
        query = "REPLACE INTO facts VALUES (?, ?, ?, ?, ?, ?)"
        self.connection.execute(query, (self._content_id(digest), *facts))

    def recipe_id(self, recipe: str) -> int:
        """Return a recipe's id, adding the recipe if it is new."""
        known = self.first_value("SELECT id FROM recipes WHERE description = ?", recipe)
        return known or self._insert("recipes", recipe)

    # Items.

    def put_item(
        self,
        path: str,
        stamp: Stamp,
        digest: bytes | None,
        sampling: int | None = None,
        failure: ItemFailure | None = None,
        facts: ArrivalFacts = _NO_FACTS,
    ) -> None:
        """Record a file's state: its sampling, or why it has none. A known path keeps its id.

        With another content, the item's metadata is for `following.settle_metadata` to decide.
        With no `digest`, it keeps the content that it had.
        """
        before = self.item(path)
        content_digest = digest
        if digest is None and before and not before.is_gone:
            content_digest = before.digest
        self.connection.execute(
            """INSERT INTO items (path, size, mtime_ns, content, sampling, failure, failed_with)
            VALUES (:path, :size, :mtime, :content, :sampling, :failure, :failed_with)
            ON CONFLICT (path) DO UPDATE SET size = :size, mtime_ns = :mtime, content = :content,
                sampling = :sampling, failure = :failure, failed_with = :failed_with""",
            {
                "path": os.fsencode(path),
                "size": stamp.size,
                "mtime": stamp.mtime_ns,
                "content": self._content_id(content_digest) if content_digest else None,
                "sampling": sampling,
                "failure": failure.reason if failure else None,
                "failed_with": failure.failed_with if failure else None,
            },
        )
        if digest is not None:
            self._note_arrival(path, before, digest, facts)
        self.put_change_time(path, "state_ns", time.time_ns())

    def put_imported_item(
        self,
        name: str,
        recipe: str,
        windows: Iterable[WindowRow],
        digest: bytes | None = None,
        facts: ArrivalFacts = _NO_FACTS,
    ) -> None:
        """Record an item that has windows, but no file and no frames.

        `digest` is that of the file which the vectors were made of, if it is known.
        """
        before = self.item(name)
        sampling = self._insert("samplings", None, self.recipe_id(recipe), None, False)
        self.add_windows(sampling, windows)
        self.connection.execute(
            """INSERT INTO items (path, sampling, content) VALUES (?1, ?2, ?3)
            ON CONFLICT (path) DO UPDATE
            SET sampling = ?2, size = NULL, mtime_ns = NULL, content = ?3, failure = NULL""",
            (os.fsencode(name), sampling, self._content_id(digest) if digest else None),
        )
        if digest is not None:
            self._note_arrival(name, before, digest, facts)
        self.put_change_time(name, "state_ns", time.time_ns())

    def hide(self, path: str, cause: DepartureCause = DepartureCause.GONE) -> bool:
        """Take an item out of the results, and say whether it was in. Its vectors stay."""
        item = self.item(path)
        if not item or (item.is_gone and not item.metadata_ns):
            return False
        self._note_departure(item, cause)
        query = "UPDATE items SET sampling = NULL, failure = NULL WHERE path = ?"
        self.connection.execute(query, (os.fsencode(path),))
        self.put_change_time(path, "state_ns", time.time_ns())
        return item.sampling is not None

    def put_change_time(
        self, path: str, column: Literal["state_ns", "metadata_ns"], time_ns: int
    ) -> None:
        """Record when an item's state or metadata changed. In a merge, the later change wins."""
        self.connection.execute(
            f"""INSERT INTO changes (item, {column}) SELECT id, ?2 FROM items WHERE path = ?1
            ON CONFLICT DO UPDATE SET {column} = ?2""",
            (os.fsencode(path), time_ns),
        )

    # Metadata.

    def put_metadata(self, path: str, metadata: Mapping[str, Any]) -> None:
        """Replace an item's metadata with the user's. A file not yet indexed has it once it is."""
        text = json.dumps(metadata, sort_keys=True, allow_nan=False)
        item = self.item(path)
        if item and item.metadata_ns and not item.is_presumed_edit:
            if item.metadata == text:
                return
            if item.digest:
                self.departures.drop_metadata(item.digest, item.metadata_ns)
        self.carry_metadata(path, text, time.time_ns())

    def carry_metadata(
        self, path: str, text: str, given_ns: int, edited_ns: int | None = None
    ) -> None:
        """Give an item metadata, as JSON, that the user gave at `given_ns` and perhaps elsewhere.

        `edited_ns` makes the item a presumed edit, which may yet lose it. None clears that mark.
        """
        query = """INSERT INTO items (path, metadata) VALUES (?1, ?2)
            ON CONFLICT (path) DO UPDATE SET metadata = ?2 RETURNING id"""
        [(item,)] = self.connection.execute(query, (os.fsencode(path), text))
        self.connection.execute("DELETE FROM tags WHERE item = ?", (item,))
        self.connection.execute("DELETE FROM quantities WHERE item = ?", (item,))
        self.add_tags(item, self.parse_json(text))
        query = "UPDATE arrivals SET edited_ns = ? WHERE item = ?"
        self.connection.execute(query, (edited_ns, item))
        self.put_change_time(path, "metadata_ns", given_ns)

    def clear_metadata(self, path: str, edited_ns: int | None = None) -> None:
        """Leave an item as if it had never had metadata. `edited_ns` is as for `carry_metadata`."""
        self.carry_metadata(path, NO_METADATA, 0, edited_ns)

    def inherit_metadata(self, path: str) -> None:
        """Give a presumed edit the latest metadata of its earlier versions."""
        item = self.item(path)
        assert item
        departures = self.departures.from_path(path)
        versions = takewhile(lambda departure: departure.cause.is_edit, departures)
        newer = [version for version in versions if version.metadata_ns > item.metadata_ns]
        for version in sorted(newer, key=lambda version: version.metadata_ns):
            if version.metadata is not None:
                self.carry_metadata(path, version.metadata, version.metadata_ns, item.edited_ns)

    def add_tags(self, item: int, metadata: Mapping[str, Any]) -> None:
        """Let filters find the item with this id by its metadata."""
        is_upload = self.is_upload(item)
        rows = [(key, value, item) for key, value in tags_of(metadata, verbatim=is_upload)]
        self.connection.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?, ?)", rows)
        codes = [(key, code, item) for key, value, _ in rows if (code := quantity_code(value))]
        self.connection.executemany("INSERT OR IGNORE INTO quantities VALUES (?, ?, ?)", codes)

    # Arrivals and departures.

    def _note_arrival(
        self, path: str, before: StoredItem | None, digest: bytes, facts: ArrivalFacts
    ) -> None:
        """Record a content's arrival at a path, unless that very file was there `before`."""
        self.departures.unseal_content(digest)
        self.departures.unseal_path(path)
        edited_ns = None
        if before and before.digest and not before.is_gone:
            if before.digest == digest and facts.birth in (None, before.birth):
                return
            if before.digest == digest and before.birth is None:
                query = """INSERT INTO arrivals (item, birth) SELECT id, ?2 FROM items
                    WHERE path = ?1 ON CONFLICT DO UPDATE SET birth = ?2"""
                self.connection.execute(query, (os.fsencode(path), facts.birth))
                return
            edited_ns = self._note_displacement(before, digest, facts)
        arrived_ns = self.started_ns if facts.arrived_ns is None else facts.arrived_ns
        self.connection.execute(
            "REPLACE INTO arrivals SELECT id, ?, ?, ?, 0 FROM items WHERE path = ?",
            (facts.birth, arrived_ns, edited_ns, os.fsencode(path)),
        )

    def _note_displacement(
        self, earlier: StoredItem, digest: bytes, facts: ArrivalFacts
    ) -> int | None:
        """Record the departure of a path's earlier file, now that another has its place.

        Return the time of the edit, if the new file is presumed to be one.
        """
        if earlier.digest == digest:
            # A copy has taken its place. That is mostly a restored backup, so the metadata stays
            # for now, but it may be a twin that has metadata of its own.
            departure = Departure.of(earlier, DepartureCause.GONE, self.started_ns)
            self.departures.add(departure, wait_again=True)
            return self.started_ns
        last_seen_ns = max(earlier.state_ns, facts.checked_ns)
        if existed_beside(facts.birth, earlier.birth, last_seen_ns):
            self._note_departure(earlier, DepartureCause.GONE)
            return None
        if is_same_birth(earlier.birth, facts.birth):
            self._note_departure(earlier, DepartureCause.WRITTEN_OVER)
        else:
            self._note_departure(earlier, DepartureCause.REPLACED)
        return min(facts.changed_ns or self.started_ns, self.started_ns)

    def _note_departure(self, item: StoredItem, cause: DepartureCause) -> None:
        """Record that an item's content has left its path. The metadata leaves with it."""
        if item.is_presumed_edit and not item.is_settled:  # the run that saw it was stopped
            self.inherit_metadata(item.path)
            item = self.item(item.path) or item
        if not item.is_gone:
            self.departures.add(Departure.of(item, cause, self.started_ns), wait_again=True)
        if item.metadata_ns or item.is_presumed_edit:
            self.clear_metadata(item.path)

    def _put_sampling(self, digest: bytes, recipe: str, frames: int, rows: list[WindowRow]) -> int:
        sampling = self.find_sampling(digest, recipe, frames)
        if sampling is None:
            content = self._content_id(digest)
            sampling = self._insert("samplings", content, self.recipe_id(recipe), frames, True)
            self.add_windows(sampling, rows)
        return sampling

    def _replace_windows(self, sampling: int, scenes: list[WindowRow]) -> None:
        if scenes != self.sampling_windows(sampling):
            self.connection.execute("DELETE FROM windows WHERE sampling = ?", (sampling,))
            self.add_windows(sampling, scenes)
            self.put_setting(INDEX_SETTING, None)  # it would propose windows that are gone
        self.connection.execute("UPDATE samplings SET has_scenes = 1 WHERE id = ?", (sampling,))

    def _content_id(self, digest: bytes) -> int:
        """Return a content's id, adding the content if it is new."""
        known = self.first_value("SELECT id FROM contents WHERE sha256 = ?", digest)
        return known or self._insert("contents", digest, CURRENT_REVISION)

    def _backend_id(self, name: str) -> int:
        known = self.first_value("SELECT id FROM backends WHERE name = ?", name)
        return known or self._insert("backends", name)

    def _insert(self, table: str, *values: object) -> int:
        """Add a row with these values after its id, and return the id."""
        marks = ", ".join("?" for _ in values)
        cursor = self.connection.execute(f"INSERT INTO {table} VALUES (NULL, {marks})", values)
        assert cursor.lastrowid
        return cursor.lastrowid


def _frame_blocks(group: FrameGroup) -> Iterator[tuple[str, bytes, int, bytes]]:
    """Yield a group in blocks: the times as JSON, the vectors, a vector's size, the checksums."""
    assert len(group.times_us) == len(group.vectors)
    for start in range(0, len(group.vectors), _FRAMES_PER_STATEMENT):
        block = slice(start, start + _FRAMES_PER_STATEMENT)
        vectors = group.vectors[block]
        assert is_storable(vectors), "the pipeline holds such vectors back"
        data = vectors.astype(FRAME_DTYPE).tobytes()
        size = len(data) // len(vectors)
        checksums = [checksum(data[first : first + size]) for first in range(0, len(data), size)]
        yield json.dumps(list(group.times_us[block])), data, size, b"".join(checksums)


@contextmanager
def open_writer(folder: Path, progress: Progress | None = None) -> Iterator[StoreWriter]:
    """Lock a store and yield its writer. The store is made, or upgraded, if need be."""
    with store_errors(folder), writer_lock(folder), closing(connect_upgraded(folder)) as connection:
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # or a full TMPDIR fails a small write
        connection.execute("PRAGMA secure_delete = FAST")  # or a page keeps its deleted rows
        writer = StoreWriter(connection, folder)
        writer.cut_earlier_samplings(progress or Progress())
        yield writer
        # SQLite empties the log when the last connection closes, and a searcher's may stay open.
        connection.execute("PRAGMA busy_timeout = 100")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def writing_turn(folder: Path) -> Any:
    """Return the lock at which this process's writers of a store queue up. It is re-entrant.

    A writer that also needs an engine's pipeline takes this lock first.
    """
    with _turns_lock:
        return _turns.setdefault(os.path.realpath(folder), threading.RLock())


@contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """Hold the lock that keeps a second writer out, or raise `StoreError` at once.

    The folder is made if need be. The lock ends with the process, however that ends.
    """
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
