"""Keep the files that the user removed out of a run of `index`, unless the run names them."""

from collections.abc import Iterable

from reelvec.media.files import Stamp, birth_of
from reelvec.pipeline.messages import FileRequest, FileResult
from reelvec.store.removals import Removal, Removals
from reelvec.store.writer import StoreWriter


class Exclusion:
    """The store's removals, as one run applies them. `named` are the paths that it was given."""

    def __init__(self, store: StoreWriter, named: set[str]) -> None:
        self.kept_out: dict[str, FileRequest] = {}  # the listed files that were removed, by path
        self._store = store
        self._named = named
        self._removals = Removals(store)
        self._has_removals = any(self._removals)

    def passes_over(self, path: str, stamp: Stamp) -> bool:
        """Keep out, unread, a removed file that is as it was. Say whether this is one."""
        removal = None if path in self._named else self._removals.at(path)
        if not removal or removal.stamp != stamp or removal.birth != birth_of(path):
            return False
        self.kept_out[path] = FileRequest(path, stamp, removal.digest or None, {})
        return True

    def suspects_first(self, files: list[FileRequest]) -> list[list[FileRequest]]:
        """Put first what may be an edit of a removed file, so that its copies are known as such."""
        suspects: list[FileRequest] = []
        others: list[FileRequest] = []
        for file in files:
            group = suspects if self._has_removals and self._removals.at(file.path) else others
            group.append(file)
        return [group for group in (suspects, others) if group]

    def may_bar(self, path: str) -> bool:
        """Say whether a file may be a removed one, by its name or its inode."""
        return self.barring(path, None) is not None

    def barring(self, path: str, digest: bytes | None) -> Removal | None:
        """Return the removal that keeps a file out, if one does."""
        if not self._has_removals or path in self._named:
            return None
        return self._removals.barring(path, digest, birth_of(path))

    def keep_out(self, file: FileResult, removal: Removal) -> None:
        if file.digest:
            self._removals.note_sighting(
                removal,
                path=file.path,
                digest=file.digest,
                stamp=file.stamp,
                birth=birth_of(file.path),
                seen_ns=self._store.started_ns,
            )
        self.kept_out[file.path] = FileRequest(file.path, file.stamp, file.digest, {})

    def let_in(self, file: FileResult) -> None:
        if not self._has_removals:
            return
        if file.path in self._named:
            self._removals.lift(file.path, file.digest, birth_of(file.path))
        else:
            self._removals.vacate(file.path)

    def let_in_unread(self, paths: Iterable[str]) -> None:
        """Lift the removals of named files that are another shard's to read."""
        for path in self._named.intersection(paths):
            self._removals.lift(path, None, birth_of(path))

    def take_back(self) -> list[FileRequest]:
        """Return the files that were mistaken for removed ones which have turned up elsewhere."""
        hashed = [file for file in self.kept_out.values() if file.digest]
        mistaken = [file for file in hashed if not self._removals.at(file.path)]
        for file in mistaken:
            del self.kept_out[file.path]
        return mistaken

    def confirm(self) -> None:
        """Record that this run saw each kept-out file where it was."""
        for path in self.kept_out:
            self._removals.confirm(path, self._store.started_ns)
