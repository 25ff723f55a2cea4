"""The files that `store remove` took out. They stay out, wherever they move, until they are named.

A removed file is no item any more, so it is tracked here: one row for each path and content under
which it has been seen. A file is kept out if it has a removed content, a removed file's birth, or
the path of one that it may be an edit of. But a copy that was in the results before the removal
stays in. `history` explains births, departures and newcomers.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from reelvec.errors import MediaError
from reelvec.io.writing import file_sha256
from reelvec.media.files import Stamp, birth_of, existed_beside, is_same_birth, is_url, stamp_file
from reelvec.store.database import folder_range
from reelvec.store.history import (
    UNKNOWN_CONTENT,
    DepartureCause,
    DepartureTable,
    most_similar_first,
    similarity,
)
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredItem
from reelvec.store.uploads import remove_upload
from reelvec.store.writer import StoreWriter

RemovalState = Literal[
    "here",  # the removed file is at the path
    "presumed",  # another file has its name, and may be an edit of it
    "away",  # it has left the path, and is known by its content and birth alone
    "lifted",  # it was let in again
]
UNKNOWN_STAMP = Stamp(0, 0)  # which no file that can be indexed has
_IS_AT_PATH = "state IN ('here', 'presumed')"


@dataclass(frozen=True)
class Removal:
    """One path and content under which a removed file has been seen.

    Attributes:
        path: Where it was seen.
        digest: The SHA-256 that it had there, or `UNKNOWN_CONTENT`.
        stamp: Its size and modification time there.
        birth: Its birth there.
        removed_ns: When the user removed it. All rows that stem from one removal share this.
        seen_ns: When this row was last found true.
        state: Whether it is still at the path, and still removed.
    """

    path: str
    digest: bytes
    stamp: Stamp
    birth: str | None
    removed_ns: int
    seen_ns: int
    state: RemovalState

    @property
    def is_at_path(self) -> bool:
        return self.state in ("here", "presumed")


class RemovalTable:
    """A store's removals, and the judgement of which files they keep out."""

    def __init__(self, store: StoreReader) -> None:
        self._store = store

    def __iter__(self) -> Iterator[Removal]:
        return self._select("1")

    def is_empty(self) -> bool:
        return not self._store.has_row("SELECT 1 FROM removals LIMIT 1")

    def get(self, path: str, digest: bytes) -> Removal | None:
        return self._first("path = ? AND sha256 = ?", os.fsencode(path), digest)

    def at(self, path: str) -> Removal | None:
        """Return the removed file that was last seen at this path, unless it has left."""
        return self._first(f"path = ? AND {_IS_AT_PATH} ORDER BY seen_ns DESC", os.fsencode(path))

    def under(self, folder: str | None) -> list[Removal]:
        """Return the removed files that are below `folder`. With none, all but the imported ids."""
        condition = f"path >= ? AND path < ? AND (? OR size IS NOT NULL) AND {_IS_AT_PATH}"
        return list(self._select(condition, *folder_range(folder), folder is not None))

    # Judging a file.

    def keeping_out(self, path: str, digest: bytes | None, birth: str | None) -> Removal | None:
        """Return the removal that keeps a file out of the results, if one does.

        With no digest, the file is judged by its birth and its path alone.
        """
        if self.is_empty():
            return None
        by_content = self._most_similar_with_content(path, digest, birth)
        item = self._store.item(path)
        if item and item.sampling and item.digest == digest:
            # This is a copy that was left in, unless the removed file has been moved over it.
            is_removed_file = by_content and is_same_birth(by_content.birth, birth)
            return by_content if is_removed_file and birth != item.birth else None
        if by_content:
            return None if self._is_copy_left_in(path, birth, by_content) else by_content
        if by_birth := self._first("birth = ? AND state != 'lifted'", birth):
            return None if self._has_other_files_bytes(digest, by_birth) else by_birth
        by_path = self.at(path)
        if by_path and not self._is_newcomer(digest, birth, by_path):
            return by_path
        return None

    def _most_similar_with_content(
        self, path: str, digest: bytes | None, birth: str | None
    ) -> Removal | None:
        order = most_similar_first(path, birth)
        condition = f"sha256 = ? AND state != 'lifted' ORDER BY {order.text} LIMIT 1"
        return self._first(condition, digest or None, *order.values)

    def _is_copy_left_in(self, path: str, birth: str | None, removal: Removal) -> bool:
        """Say whether a file is more like a copy that was in the results than the removed one."""
        if is_same_birth(birth, removal.birth):
            return False
        is_in_results = """SELECT 1 FROM contents JOIN items ON content = contents.id
            JOIN arrivals ON item = items.id WHERE sha256 = ? AND birth = ? AND sampling LIMIT 1"""
        if self._store.has_row(is_in_results, removal.digest, birth):  # under another path
            return True
        departures = DepartureTable(self._store)
        copy = departures.likeliest_origin(path, removal.digest, birth, removal.removed_ns)
        if copy is None:
            return False
        to_copy = similarity(path, birth, copy.path, copy.birth)
        to_removed = similarity(path, birth, removal.path, removal.birth)
        return to_copy > to_removed

    def _is_newcomer(self, digest: bytes | None, birth: str | None, removal: Removal) -> bool:
        """Say whether the file that has a removed one's path is known to be no edit of it."""
        return (
            existed_beside(birth, removal.birth, removal.seen_ns)
            or self._has_other_files_bytes(digest, removal)
            or self._has_turned_up_elsewhere(removal)
        )

    def _has_other_files_bytes(self, digest: bytes | None, removal: Removal) -> bool:
        """Say whether the bytes that replaced a removed file's are known from some other path."""
        if not digest:
            return False
        paths = {item.path for item in self._store.items_with_content(digest)}
        paths |= {departure.path for departure in DepartureTable(self._store).of_content(digest)}
        return bool(paths - {removal.path})

    def _has_turned_up_elsewhere(self, removal: Removal) -> bool:
        condition = f"sha256 = ? AND removed_ns = ? AND seen_ns > ? AND {_IS_AT_PATH}"
        seen_later = self._select(condition, removal.digest, removal.removed_ns, removal.seen_ns)
        elsewhere = (other for other in seen_later if other.path != removal.path)
        return any(_may_have_moved(removal, other.path, other.birth) for other in elsewhere)

    # Recording what becomes of a removed file.

    def put(self, removal: Removal) -> None:
        self._store.connection.execute(
            "REPLACE INTO removals VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                os.fsencode(removal.path),
                removal.digest,
                removal.stamp.size,
                removal.stamp.mtime_ns,
                removal.birth,
                removal.removed_ns,
                removal.seen_ns,
                removal.state,
            ),
        )

    def note_still_at(self, path: str, seen_ns: int) -> None:
        """Record that the removed file at this path was seen there again."""
        if removal := self.at(path):
            self.put(replace(removal, seen_ns=seen_ns))

    def note_left(self, path: str) -> None:
        """Record that no removed file is at this path any longer."""
        while removal := self.at(path):
            self._change_state(removal, "away")

    def note_found(
        self,
        removal: Removal,
        path: str,
        digest: bytes,
        stamp: Stamp,
        birth: str | None,
        seen_ns: int,
    ) -> None:
        """Record where the file that a removal keeps out is now, and what it holds."""
        earlier_places = [removal, *self._select("birth = ? AND state = 'away'", birth)]
        for earlier in earlier_places:
            has_left = earlier.path != path and earlier.state == "away" and earlier.digest == digest
            if has_left and _may_have_moved(earlier, path, birth):
                self._let_newcomer_in(earlier)
        self.note_left(path)
        is_sure = digest == removal.digest or is_same_birth(birth, removal.birth)
        stays_presumed = removal.state == "presumed" and path == removal.path
        state: RemovalState = "here" if is_sure and not stays_presumed else "presumed"
        self.put(Removal(path, digest, stamp, birth, removal.removed_ns, seen_ns, state))

    def lift(self, path: str, digest: bytes | None, birth: str | None) -> None:
        """Let a file in again. Its removed copies stay out."""
        removal = self.keeping_out(path, digest, birth)
        self.note_left(path)
        if removal:
            self.lift_related(removal, digest, birth)

    def lift_related(self, removal: Removal, digest: bytes | None, birth: str | None) -> None:
        """Lift all rows of a file that is let in again, except those of copies still at a path."""
        condition = "(sha256 IN (?, ?) OR birth = ?) AND removed_ns = ? AND state != 'lifted'"
        related = list(self._select(condition, digest, removal.digest, birth, removal.removed_ns))
        for other in related:
            if not other.is_at_path or is_same_birth(other.birth, birth):
                self._change_state(other, "lifted")

    def _let_newcomer_in(self, moved: Removal) -> None:
        """Let in the file that took a removed one's name, now that this is known to have moved."""
        successor = self.at(moved.path)
        if successor and successor.state == "presumed" and successor.removed_ns == moved.removed_ns:
            self._change_state(successor, "lifted")

    def _change_state(self, removal: Removal, state: RemovalState) -> None:
        self.put(replace(removal, state=state, seen_ns=time.time_ns()))

    def _first(self, condition: str, *values: object) -> Removal | None:
        return next(self._select(condition, *values), None)

    def _select(self, condition: str, *values: object) -> Iterator[Removal]:
        rows = self._store.connection.execute(f"SELECT * FROM removals WHERE {condition}", values)
        for path, digest, size, mtime_ns, *other_fields in rows:
            yield Removal(os.fsdecode(path), digest, Stamp(size, mtime_ns), *other_fields)


def remove_item(store: StoreWriter, name: str) -> bool:
    """Take an item out for good, even if its file has gone. Say whether the store had it."""
    item = store.item(name)
    if item and item.is_upload:  # its id may be used again, and its bytes are no one's
        remove_upload(store, name)
        return not item.is_gone
    if item and not item.is_gone:
        _remove_present(store, item)
        return True
    return _remove_departed(store, name)


def _remove_present(store: StoreWriter, item: StoredItem) -> None:
    """Remove an item. If its file has changed since it was indexed, both versions stay out."""
    removals = RemovalTable(store)
    now_ns = time.time_ns()
    store.hide(item.path, DepartureCause.REMOVED)
    digest = item.digest or UNKNOWN_CONTENT
    as_indexed = Removal(item.path, digest, item.stamp, item.birth, now_ns, now_ns, "here")
    if as_it_is_now := _removal_of_changed_file(item, as_indexed):
        removals.put(replace(as_indexed, state="away"))
        removals.put(as_it_is_now)
    else:
        removals.put(as_indexed)


def _remove_departed(store: StoreWriter, path: str) -> bool:
    """Remove the file that last left a path, if its metadata still waits. Say whether it did."""
    removals = RemovalTable(store)
    last = store.departures.last_from_path(path)
    if removals.at(path) or not last or not last.is_waiting or last.cause == DepartureCause.REMOVED:
        return False
    now_ns = time.time_ns()
    store.departures.overwrite(replace(last, cause=DepartureCause.REMOVED))
    removals.put(Removal(path, last.digest, UNKNOWN_STAMP, last.birth, now_ns, now_ns, "away"))
    return True


def _removal_of_changed_file(item: StoredItem, as_indexed: Removal) -> Removal | None:
    """Return the removal of the file that is at an item's path now, if the store lags behind."""
    if item.is_imported or is_url(item.path):
        return None
    try:
        stamp = stamp_file(item.path)
        if item.is_as_indexed(stamp):
            return None
        digest = bytes.fromhex(file_sha256(Path(item.path)))
    except (MediaError, OSError):
        return None
    return replace(as_indexed, digest=digest, stamp=stamp, birth=birth_of(item.path))


def _may_have_moved(removal: Removal, path: str, birth: str | None) -> bool:
    """Say whether the file at `path` may be the removed one itself, and not a copy of it.

    A file keeps its birth as it moves on one disk, so one with another birth there is a copy.
    """
    if birth is None or removal.birth is None or birth == removal.birth:
        return True
    try:
        return os.stat(path).st_dev != os.stat(os.path.dirname(removal.path)).st_dev
    except OSError:
        return True
