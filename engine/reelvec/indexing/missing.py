"""Take the files that are gone out of the results, and no file that is only out of reach."""

import os
import stat
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath

from reelvec.errors import MediaError
from reelvec.io.writing import file_sha256
from reelvec.media import remote
from reelvec.media.discovery import Listing, walk_files
from reelvec.media.files import (
    EMPTY,
    Stamp,
    birth_of,
    is_same_birth,
    is_url,
    stamp_file,
    touched_since,
)
from reelvec.results import Failure, IndexReport
from reelvec.store.records import StoredItem
from reelvec.store.removals import Removals
from reelvec.store.writer import StoreWriter


class MissingFiles:
    """The store's files that a listing lacks: deleted, moved, or only out of reach."""

    def __init__(self, store: StoreWriter, listing: Listing) -> None:
        self._store = store
        self._listing = listing
        self._followed: set[bytes] = set()
        self._holds_files = cache(lambda folder: any(walk_files(folder, [])))

    def hide_gone(self, report: IndexReport, prune: bool) -> None:
        """Look under the folders that were listed or, with `prune`, everywhere."""
        folders = [*self._listing.folders, None] if prune else self._listing.folders
        known = {path for folder in folders for path in self._store.paths_under(folder)}
        gone, kept = [], Counter[str]()
        for path in filter(self._is_gone, known):
            item = self._store.item(path)
            assert item
            if not prune and (folder := self._bare_mount_point(path, item.state_ns)):
                kept[folder] += 1
            else:
                gone.append(path)
        for folder, count in kept.items():
            reason = f"it is empty, as if its disk were not mounted, so its {count:,} files stay"
            report.failed.append(Failure(folder, f"{reason}; --prune drops them"))
        removals = Removals(self._store)
        vacated = [
            removal.path
            for folder in folders
            for removal in removals.under(folder)
            if self._has_left(removal.path, removal.seen_ns)
        ]
        with self._store.transaction():
            for path in vacated:
                removals.vacate(path)
            hidden = sum(map(self._store.hide, gone))
            for path in self._listing.empty:  # failed and not gone, so it keeps its metadata
                if (item := self._store.item(path)) and (item.sampling or item.failure):
                    self._store.put_item(path, Stamp(0, 0), None, failure=(EMPTY, ""))
        report.removed += hidden

    def hide_moved_out(self, changed: Iterable[str], others_files: Iterable[str]) -> None:
        """Tell a newcomer from an edit where the name's earlier file has moved to another shard."""
        removals = Removals(self._store)
        replaced = {}
        for path in changed:
            earlier = removals.at(path) or self._store.item(path)
            if earlier and earlier.birth and earlier.birth != birth_of(path):
                replaced[path] = earlier.birth
        births = set(map(birth_of, others_files)) if replaced else set()
        for path, birth in replaced.items():
            if birth in births:
                removals.vacate(path)
                self._store.hide(path)

    def hide_moved(self, path: str, digest: bytes, birth: str | None) -> int:
        """Content that has turned up at a new path leaves its old ones, wherever they were."""
        if digest in self._followed:
            return 0
        others = [item for item in self._store.holders(digest) if item.path != path]
        if others:  # or a thousand copies would each look at all the others
            self._followed.add(digest)
        local = [item for item in others if not is_url(item.path)]
        gone = {item.path for item in local if self._has_left(item.path, item.state_ns)}
        origins = (item for item in local if len(others) == 1 or is_same_birth(item.birth, birth))
        gone |= {item.path for item in origins if self.is_name_reused(item, birth)}
        # A listed name is hidden too, as the run may be stopped before it reaches the newcomer.
        hidden = filter(self._store.hide, gone)
        return sum(path not in self._listing.files for path in hidden)

    def is_name_reused(self, item: StoredItem, moved_birth: str | None = None) -> bool:
        """Say whether another file has an item's name. `moved_birth` is of one found elsewhere."""
        birth = birth_of(item.path)
        if is_same_birth(item.birth, birth):
            return False
        try:
            if item.is_as_indexed(stamp_file(item.path)):
                return False
            if birth and is_same_birth(item.birth, moved_birth):
                return True
            return bytes.fromhex(file_sha256(Path(item.path))) != item.digest
        except (MediaError, OSError):
            return False

    def _has_left(self, path: str, seen_ns: int) -> bool:
        return self._is_gone(path) and not self._bare_mount_point(path, seen_ns)

    def _bare_mount_point(self, path: str, seen_ns: int) -> str | None:
        """A deletion touches a folder. Unmounting uncovers an empty one, older than the index."""
        if is_url(path) or os.path.lexists(path):
            return None
        folder = str(next(filter(os.path.isdir, PurePath(path).parents), ""))
        was_deleted = touched_since(folder, seen_ns)
        return None if was_deleted or self._holds_files(folder) else folder

    def _is_gone(self, path: str) -> bool:
        """A file in a folder that cannot be read is not known to be gone."""
        if path in self._listing.files:
            return False
        if is_url(path):
            return remote.is_gone(path)
        try:
            return stat.S_ISDIR(os.lstat(path).st_mode) or self._listing.is_alias(path)
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:
            return False
