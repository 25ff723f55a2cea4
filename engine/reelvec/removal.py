"""Take the files that are gone out of the results, and no file that is only out of reach."""

import os
import stat
from collections import Counter
from functools import cache
from pathlib import PurePath

from reelvec.media import remote
from reelvec.media.files import EMPTY, Listing, Stamp, is_url, touched_since, walk_files
from reelvec.results import Failure, IndexReport
from reelvec.store.writer import Writer


class Remover:
    def __init__(self, store: Writer, listing: Listing) -> None:
        self._store, self._listing = store, listing
        self._followed: set[bytes] = set()
        self._holds_files = cache(lambda folder: any(walk_files(folder, [])))

    def remove_gone(self, report: IndexReport, prune: bool) -> None:
        """Look under the folders that were listed or, with `prune`, everywhere."""
        folders = [None] if prune else self._listing.folders
        known = {path for folder in folders for path in self._store.paths_under(folder)}
        gone, kept = [], Counter[str]()
        for path in filter(self._is_gone, known):
            if not prune and (folder := self._bare_mount_point(path)):
                kept[folder] += 1
            else:
                gone.append(path)
        for folder, count in kept.items():
            reason = f"it is empty, as if its disk were not mounted, so its {count:,} files stay"
            report.failed.append(Failure(folder, f"{reason}; --prune drops them"))
        with self._store.transaction():
            hidden = sum(map(self._store.hide, gone))
            for path in self._listing.empty:  # failed and not gone, so it keeps its metadata
                if (item := self._store.item(path)) and (item.sampling or item.failure):
                    self._store.put_item(path, Stamp(0, 0), item.digest, failure=(EMPTY, ""))
        report.removed += hidden

    def remove_moved(self, digest: bytes) -> int:
        """Content that has turned up at a new path leaves its old ones, wherever they were."""
        if digest in self._followed:
            return 0
        paths = self._store.paths_with(digest)
        if len(paths) > 1:  # or a thousand copies would each look at all the others
            self._followed.add(digest)
        gone = (path for path in paths if not is_url(path) and self._is_gone(path))
        return sum(self._store.hide(path) for path in gone if not self._bare_mount_point(path))

    def _bare_mount_point(self, path: str) -> str | None:
        """A deletion touches a folder. Unmounting uncovers an empty one, older than the index."""
        if is_url(path) or os.path.lexists(path):
            return None
        folder = str(next(filter(os.path.isdir, PurePath(path).parents), ""))
        was_deleted = touched_since(folder, self._store.changed(path)[0])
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
