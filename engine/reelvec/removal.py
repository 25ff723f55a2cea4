"""Take the files that are gone out of the results, and no file that is only out of reach."""

import os
import stat

from reelvec.media import remote
from reelvec.media.files import Listing, is_url, touched_since
from reelvec.results import Failure, IndexReport
from reelvec.store.writer import Writer


class Remover:
    def __init__(self, store: Writer, listing: Listing) -> None:
        self._store, self._listing = store, listing
        self._followed: set[bytes] = set()

    def remove_gone(self, report: IndexReport, prune: bool) -> None:
        """Look under the folders that were listed or, with `prune`, everywhere."""
        gone = set(self._gone_under(None)) if prune else set()
        for folder, holds_files in {} if prune else self._listing.folders.items():
            missing = self._gone_under(folder)
            deleted = missing if holds_files else list(filter(self._was_deleted, missing))
            gone.update(deleted)
            if kept := len(missing) - len(deleted):
                reason = f"it is empty, as if its disk were not mounted, so its {kept:,} files stay"
                report.failed.append(Failure(folder, f"{reason}; --prune drops them"))
        with self._store.transaction():
            hidden = sum(map(self._store.hide, gone))
            for path in self._listing.empty:
                self._store.hide(path)
        report.removed += hidden

    def remove_moved(self, digest: bytes) -> int:
        """Content that has turned up at a new path leaves its old ones, wherever they were."""
        if digest in self._followed:
            return 0
        paths = self._store.paths_with(digest)
        if len(paths) > 1:  # or a thousand copies would each look at all the others
            self._followed.add(digest)
        return sum(self._store.hide(p) for p in paths if not is_url(p) and self._is_gone(p))

    def _gone_under(self, folder: str | None) -> list[str]:
        return list(filter(self._is_gone, self._store.paths_under(folder)))

    def _was_deleted(self, path: str) -> bool:
        """A deletion touches a folder. Unmounting uncovers one that is older than the index."""
        folder = os.path.dirname(path)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        return touched_since(folder, self._store.changed(path)[0])

    def _is_gone(self, path: str) -> bool:
        """A file in a folder that cannot be read is not known to be gone."""
        if path in self._listing.files:
            return False
        if is_url(path):
            return remote.is_gone(path)
        try:
            return stat.S_ISDIR(os.lstat(path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:
            return False
