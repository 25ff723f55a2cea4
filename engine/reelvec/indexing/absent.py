"""The files that a run of `index` leaves out of the results: those gone, and those removed.

`MissingFiles` hides the stored files that are no longer at their paths. `RemovedFiles` keeps out
the listed files that the user took out with `store remove`. `reelvec.store.history` explains
births, presumed edits and newcomers.
"""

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
from reelvec.pipeline import FileRequest, FileResult
from reelvec.results import Failure, IndexReport
from reelvec.store.records import ItemFailure, StoredItem
from reelvec.store.removals import Removal, RemovalTable
from reelvec.store.writer import StoreWriter


class MissingFiles:
    """The store's files that a run's listing lacks.

    Those that were deleted or moved leave the results. Those that are only out of reach, as on a
    disk that is not mounted, stay.
    """

    def __init__(self, store: StoreWriter, listing: Listing) -> None:
        self._store = store
        self._listing = listing
        self._removals = RemovalTable(store)
        self._traced_contents: set[bytes] = set()  # whose other paths this run has looked at
        self._holds_files = cache(lambda folder: any(walk_files(folder, [])))

    def hide_gone(self, report: IndexReport, prune: bool) -> None:
        """Hide the files that are gone from the listed folders or, with `prune`, from anywhere."""
        folders: list[str | None] = list(self._listing.folders)
        if prune:
            folders.append(None)  # which stands for all paths
        gone = self._find_gone(folders, report, prune)
        left_by_removed_files = [
            removal.path
            for folder in folders
            for removal in self._removals.under(folder)
            if self._has_left(removal.path, removal.seen_ns)
        ]
        with self._store.transaction():
            for path in left_by_removed_files:
                self._removals.note_left(path)
            hidden = sum(self._store.hide(path) for path in gone)
            for path in self._listing.empty:  # failed and not gone, so it keeps its metadata
                item = self._store.item(path)
                if item and (item.sampling or item.failure):
                    self._store.put_item(path, Stamp(0, 0), None, failure=ItemFailure(EMPTY))
        report.removed += hidden

    def hide_moved_to_other_shards(
        self, changed_paths: Iterable[str], other_shards_paths: Iterable[str]
    ) -> None:
        """Hide the earlier file of each changed path, if it is now among another shard's files.

        This shard does not read those, so only the birth shows that the path has a newcomer.
        """
        earlier_births = {}
        for path in changed_paths:
            earlier = self._removals.at(path) or self._store.item(path)
            if earlier and earlier.birth and earlier.birth != birth_of(path):
                earlier_births[path] = earlier.birth
        if not earlier_births:
            return
        other_shards_births = {birth_of(path) for path in other_shards_paths}
        for path, birth in earlier_births.items():
            if birth in other_shards_births:
                self._removals.note_left(path)
                self._store.hide(path)

    def hide_old_paths(self, path: str, digest: bytes, birth: str | None) -> int:
        """Hide the paths that a content has left for this one, even outside the listed folders.

        Return how many files that takes out of the results for good.
        """
        if digest in self._traced_contents:
            return 0
        others = [item for item in self._store.items_with_content(digest) if item.path != path]
        if others:  # or a thousand copies would each look at all the others
            self._traced_contents.add(digest)
        hidden = 0
        for item in others:
            if is_url(item.path):
                continue
            may_be_origin = len(others) == 1 or is_same_birth(item.birth, birth)
            has_left = self._has_left(item.path, item.state_ns)
            if has_left or (may_be_origin and self.is_name_reused(item, birth)):
                # A listed path is hidden too, as the run may stop before it reaches the newcomer.
                was_in_results = self._store.hide(item.path)
                if was_in_results and item.path not in self._listing.files:
                    hidden += 1
        return hidden

    def is_name_reused(self, item: StoredItem, moved_birth: str | None = None) -> bool:
        """Say whether another file has taken an item's path.

        `moved_birth` is that of a file with the item's content, which was found elsewhere.
        """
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

    def _find_gone(self, folders: list[str | None], report: IndexReport, prune: bool) -> list[str]:
        """Return the stored paths that are gone, and report the folders that look unmounted."""
        stored_paths = {path for folder in folders for path in self._store.paths_under(folder)}
        gone = []
        kept_counts = Counter[str]()  # by mount point
        for path in filter(self._is_missing, stored_paths):
            item = self._store.item(path)
            assert item
            mount_point = None if prune else self._bare_mount_point(path, item.state_ns)
            if mount_point:
                kept_counts[mount_point] += 1
            else:
                gone.append(path)
        for mount_point, count in kept_counts.items():
            reason = f"it is empty, as if its disk were not mounted, so its {count:,} files stay"
            report.failed.append(Failure(mount_point, f"{reason}; --prune drops them"))
        return gone

    def _has_left(self, path: str, seen_ns: int) -> bool:
        """Say whether a file that was there at `seen_ns` has since been deleted or moved."""
        return self._is_missing(path) and not self._bare_mount_point(path, seen_ns)

    def _is_missing(self, path: str) -> bool:
        """Say whether a path surely has no file. In a folder that cannot be read, it may have."""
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

    def _bare_mount_point(self, path: str, seen_ns: int) -> str | None:
        """Return the nearest folder above a missing file, if it looks like an unmounted disk's.

        A deletion touches the folder. Unmounting uncovers an empty one, older than the index.
        """
        if is_url(path) or os.path.lexists(path):
            return None
        existing_folders = filter(os.path.isdir, PurePath(path).parents)
        folder = str(next(existing_folders, ""))
        if touched_since(folder, seen_ns) or self._holds_files(folder):
            return None
        return folder


class RemovedFiles:
    """The store's removals, as one run applies them. A file comes back if the run names it itself.

    Attributes:
        kept_out: The listed files that this run has kept out, by path.
    """

    def __init__(self, store: StoreWriter, named_paths: set[str]) -> None:
        self.kept_out: dict[str, FileRequest] = {}
        self._store = store
        self._named_paths = named_paths
        self._removals = RemovalTable(store)
        self._has_removals = not self._removals.is_empty()

    def keep_out_unread(self, path: str, stamp: Stamp) -> bool:
        """Keep a file out without reading it, if it is a removed one and unchanged. Say if so."""
        removal = None if path in self._named_paths else self._removals.at(path)
        if not removal or removal.stamp != stamp or removal.birth != birth_of(path):
            return False
        self.kept_out[path] = FileRequest(path, stamp, removal.digest or None, {})
        return True

    def suspects_first(self, files: list[FileRequest]) -> list[list[FileRequest]]:
        """Return the files in groups to read in turn, so that each is judged on all that is known.

        First come removed files that have moved, known by their birth: what has taken their old
        path is a newcomer. Next come the files at a removed file's path, which may be edits of it.
        Their copies, among the rest, are then known as such.
        """
        moved = []
        at_removed_path = []
        others = []
        for file in files:
            if self._has_removals and self._removals.at(file.path):
                at_removed_path.append(file)
            elif self.removal_of(file.path, None):
                moved.append(file)
            else:
                others.append(file)
        return [group for group in (moved, at_removed_path, others) if group]

    def removal_of(self, path: str, digest: bytes | None) -> Removal | None:
        """Return the removal that keeps a file out. With no digest, one that may prove to."""
        if not self._has_removals or path in self._named_paths:
            return None
        return self._removals.keeping_out(path, digest, birth_of(path))

    def keep_out(self, file: FileResult, removal: Removal) -> None:
        """Record that a file which was read is a removed one."""
        if file.digest:
            self._removals.note_found(
                removal,
                path=file.path,
                digest=file.digest,
                stamp=file.stamp,
                birth=birth_of(file.path),
                seen_ns=self._store.started_ns,
            )
        self.kept_out[file.path] = FileRequest(file.path, file.stamp, file.digest, {})

    def let_in(self, file: FileResult) -> None:
        """Record that a file becomes an item. If it was named, any removal of it is lifted."""
        if not self._has_removals:
            return
        if file.path in self._named_paths:
            self._removals.lift(file.path, file.digest, birth_of(file.path))
        else:
            self._removals.note_left(file.path)

    def let_in_unread(self, other_shards_paths: Iterable[str]) -> None:
        """Lift the removals of the named files that are another shard's to read."""
        for path in self._named_paths.intersection(other_shards_paths):
            self._removals.lift(path, None, birth_of(path))

    def pop_mistaken(self) -> list[FileRequest]:
        """Return the kept-out files that are newcomers after all, and keep them out no longer.

        Each was taken for an edit of a removed file, which has since turned up elsewhere.
        """
        hashed = [file for file in self.kept_out.values() if file.digest]
        mistaken = [file for file in hashed if not self._removals.at(file.path)]
        for file in mistaken:
            del self.kept_out[file.path]
        return mistaken

    def confirm_kept_out(self) -> None:
        """Record that this run saw each kept-out file at its path."""
        for path in self.kept_out:
            self._removals.note_still_at(path, self._store.started_ns)
