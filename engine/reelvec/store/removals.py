"""The files that `store remove` took out. They stay out, wherever they move, until named."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from reelvec.errors import MediaError
from reelvec.io.writing import file_sha256
from reelvec.media.files import Stamp, birth_of, existed_beside, is_same_birth, is_url, stamp_file
from reelvec.store.departures import UNKNOWN_CONTENT, Cause, Departures
from reelvec.store.filters import past_prefix
from reelvec.store.likeness import likeness, nearest_first
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredItem
from reelvec.store.writer import StoreWriter

# here: the file is at the path. presumed: another file has its name, and may be an edit of it.
# away: it has left the path, and is known by its content alone. lifted: it was let in again.
State = Literal["here", "presumed", "away", "lifted"]
_AT_PATH = "state IN ('here', 'presumed')"


@dataclass(frozen=True)
class Removal:
    """One sighting of a removed file. Those of one file share `removed_ns`."""

    path: str
    digest: bytes
    stamp: Stamp
    birth: str | None
    removed_ns: int
    seen_ns: int
    state: State

    @property
    def is_at_path(self) -> bool:
        return self.state in ("here", "presumed")


class Removals:
    def __init__(self, store: StoreReader) -> None:
        self._store = store

    def __iter__(self) -> Iterator[Removal]:
        return self._select("1")

    def get(self, path: str, digest: bytes) -> Removal | None:
        return next(self._select("path = ? AND sha256 = ?", os.fsencode(path), digest), None)

    def at(self, path: str) -> Removal | None:
        """Return the removed file that was last seen at this path, unless it has left."""
        condition = f"path = ? AND {_AT_PATH} ORDER BY seen_ns DESC"
        return next(self._select(condition, os.fsencode(path)), None)

    def under(self, folder: str | None) -> list[Removal]:
        """Return the removed files that were last seen below `folder`, or with none anywhere."""
        prefix = os.fsencode(os.path.join(folder or "", ""))
        condition = f"path >= ? AND path < ? AND (? OR size IS NOT NULL) AND {_AT_PATH}"
        return list(self._select(condition, prefix, past_prefix(prefix), folder is not None))

    def barring(self, path: str, digest: bytes | None, birth: str | None) -> Removal | None:
        """Return the removal that keeps this file out. Copies that were left in stay in."""
        if not any(self._select("1 LIMIT 1")):
            return None
        order, values = nearest_first(path, birth)
        condition = f"sha256 = ? AND state != 'lifted' ORDER BY {order} LIMIT 1"
        nearest = next(self._select(condition, digest or None, *values), None)
        item = self._store.item(path)
        if item and item.sampling and item.digest == digest:
            has_moved_here = nearest and birth != item.birth and is_same_birth(nearest.birth, birth)
            return nearest if has_moved_here else None
        if nearest:
            return None if self._is_other_copy(path, birth, nearest) else nearest
        if removal := next(self._select("birth = ? AND state != 'lifted'", birth), None):
            is_written_over = digest and self._came_from_elsewhere(removal, digest)
            return None if is_written_over else removal
        removal = self.at(path)
        if not removal or existed_beside(birth, removal.birth, removal.seen_ns):
            return None
        is_known_file = digest and self._came_from_elsewhere(removal, digest)
        return None if is_known_file or self._has_turned_up_elsewhere(removal) else removal

    def put(self, removal: Removal) -> None:
        self._store.connection.execute(
            "REPLACE INTO removals VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                os.fsencode(removal.path),
                removal.digest,
                *removal.stamp,
                removal.birth,
                removal.removed_ns,
                removal.seen_ns,
                removal.state,
            ),
        )

    def change(self, removal: Removal, state: State) -> None:
        self.put(replace(removal, state=state, seen_ns=time.time_ns()))

    def confirm(self, path: str, seen_ns: int) -> None:
        if removal := self.at(path):
            self.put(replace(removal, seen_ns=seen_ns))

    def vacate(self, path: str) -> None:
        """Note that no removed file is at this path any longer."""
        while removal := self.at(path):
            self.change(removal, "away")

    def note_sighting(
        self,
        removal: Removal,
        path: str,
        digest: bytes,
        stamp: Stamp,
        birth: str | None,
        seen_ns: int,
    ) -> None:
        """Record where a removed file is now, and what it holds."""
        is_sure = digest == removal.digest or is_same_birth(birth, removal.birth)
        stays_presumed = removal.state == "presumed" and path == removal.path
        for earlier in [removal, *self._select("birth = ? AND state = 'away'", birth)]:
            has_left = earlier.path != path and earlier.state == "away" and earlier.digest == digest
            if has_left and _may_have_moved(earlier, path, birth):
                self._release_successor(earlier)
        self.vacate(path)
        state: State = "here" if is_sure and not stays_presumed else "presumed"
        self.put(Removal(path, digest, stamp, birth, removal.removed_ns, seen_ns, state))

    def lift(self, path: str, digest: bytes | None, birth: str | None) -> None:
        """Let a file in again. Its removed copies stay out."""
        removal = self.barring(path, digest, birth)
        self.vacate(path)
        if removal:
            self.lift_related(removal, digest, birth)

    def lift_related(self, removal: Removal, digest: bytes | None, birth: str | None) -> None:
        """Lift the other sightings of a file that is let in again."""
        related = "(sha256 IN (?, ?) OR birth = ?) AND removed_ns = ? AND state != 'lifted'"
        for each in list(self._select(related, digest, removal.digest, birth, removal.removed_ns)):
            if not each.is_at_path or is_same_birth(each.birth, birth):
                self.change(each, "lifted")

    def _release_successor(self, removal: Removal) -> None:
        """The removed content has moved away, so the file that took its name was a newcomer."""
        successor = self.at(removal.path)
        is_related = successor and successor.removed_ns == removal.removed_ns
        if successor and is_related and successor.state == "presumed":
            self.change(successor, "lifted")

    def _is_other_copy(self, path: str, birth: str | None, removal: Removal) -> bool:
        """Say whether the file is more like a copy that was in the results than the removed one."""
        if is_same_birth(birth, removal.birth):
            return False
        if self._store.holds_file(removal.digest, birth):
            return True
        copy = Departures(self._store).nearest_kept(path, removal.digest, birth, removal.removed_ns)
        threshold = likeness(path, birth, removal.path, removal.birth)
        return copy is not None and likeness(path, birth, copy.path, copy.birth) > threshold

    def _has_turned_up_elsewhere(self, removal: Removal) -> bool:
        condition = f"sha256 = ? AND removed_ns = ? AND seen_ns > ? AND {_AT_PATH}"
        later = self._select(condition, removal.digest, removal.removed_ns, removal.seen_ns)
        elsewhere = (sighting for sighting in later if sighting.path != removal.path)
        return any(_may_have_moved(removal, each.path, each.birth) for each in elsewhere)

    def _came_from_elsewhere(self, removal: Removal, digest: bytes) -> bool:
        """Say whether the new bytes at a removed file's path are those of another known file."""
        paths = {item.path for item in self._store.holders(digest)}
        paths |= {departure.path for departure in Departures(self._store).of_content(digest)}
        return bool(paths - {removal.path})

    def _select(self, condition: str, *values: object) -> Iterator[Removal]:
        rows = self._store.connection.execute(f"SELECT * FROM removals WHERE {condition}", values)
        for path, digest, size, mtime_ns, *rest in rows:
            yield Removal(os.fsdecode(path), digest, Stamp(size, mtime_ns), *rest)


def _may_have_moved(removal: Removal, path: str, birth: str | None) -> bool:
    """A file keeps its birth as it moves on one disk. A copy there says nothing of the original."""
    if None in (birth, removal.birth) or birth == removal.birth:
        return True
    try:
        return os.stat(path).st_dev != os.stat(os.path.dirname(removal.path)).st_dev
    except OSError:
        return True


def _changed_since_index(item: StoredItem, removal: Removal) -> Removal | None:
    """Return the removal of the file that is under an item's name now, if the store lags behind."""
    if item.is_imported or is_url(item.path):
        return None
    try:
        stamp = stamp_file(item.path)
        if item.is_as_indexed(stamp):
            return None
        digest = bytes.fromhex(file_sha256(Path(item.path)))
    except (MediaError, OSError):
        return None
    return replace(removal, digest=digest, stamp=stamp, birth=birth_of(item.path))


def remove_item(store: StoreWriter, name: str) -> bool:
    """Take an item out for good, even if its file has gone. Say whether the store had it."""
    removals = Removals(store)
    now = time.time_ns()
    item = store.item(name)
    if item and not item.is_gone:
        store.hide(name, Cause.REMOVED)
        digest = item.digest or UNKNOWN_CONTENT
        removal = Removal(name, digest, item.stamp, item.birth, now, now, "here")
        if changed := _changed_since_index(item, removal):
            removals.put(replace(removal, state="away"))
        removals.put(changed or removal)
        return True
    last = next(iter(store.departures.from_path(name)), None)
    if removals.at(name) or not last or not last.is_open or last.cause == Cause.REMOVED:
        return False
    store.departures.put(replace(last, cause=Cause.REMOVED))
    removals.put(Removal(name, last.digest, Stamp(0, 0), last.birth, now, now, "away"))
    return True
