"""Keep removed files out of a run of `index`, unless the run names them."""

from collections.abc import Iterable

from reelvec.media.births import birth_of
from reelvec.media.files import Stamp
from reelvec.pipeline import Job
from reelvec.store.reader import Reader
from reelvec.store.removals import Removal, Removals
from reelvec.store.writer import Writer


class Exclusion:
    """`kept_out` has the listed files that were found to be removed ones, by path."""

    def __init__(self, store: Writer, named: set[str]) -> None:
        self._store = store
        self._named = named
        self._removals = Removals(store)
        self.kept_out: dict[str, Job] = {}

    def passes_over(self, path: str, stamp: Stamp) -> bool:
        """Keep out, unread, a removed file that is as it was."""
        removal = None if path in self._named else self._removals.at(path)
        if not removal or (removal.stamp, removal.birth) != (stamp, birth_of(path)):
            return False
        self.kept_out[path] = Job(path, stamp, removal.digest or None)
        return True

    def in_order(self, jobs: list[Job]) -> list[list[Job]]:
        """Put first what may be an edit of a removed file, so that its copies are known as such."""
        suspects: list[Job] = []
        others: list[Job] = []
        for job in jobs:
            (suspects if self._removals.at(job.path) else others).append(job)
        return [batch for batch in (suspects, others) if batch]

    def barring(self, store: Reader, job: Job) -> Removal | None:
        """Return the removal that covers a hashed file. It only reads `store`."""
        if job.path in self._named:
            return None
        return Removals(store).barring(job.path, job.digest, birth_of(job.path))

    def keep_out(self, job: Job, removal: Removal) -> None:
        if job.digest:
            file = job.path, job.digest, job.stamp, birth_of(job.path)
            self._removals.note_sighting(removal, *file, self._store.started_ns)
        self.kept_out[job.path] = job

    def let_in(self, job: Job) -> None:
        if job.path in self._named:
            self._removals.lift(job.path, job.digest, birth_of(job.path))
        else:
            self._removals.vacate(job.path)

    def let_in_unread(self, paths: Iterable[str]) -> None:
        """Lift the removals of named files that are another shard's to read."""
        for path in self._named.intersection(paths):
            self._removals.lift(path, None, birth_of(path))

    def take_back(self) -> list[Job]:
        """Return the files that were mistaken for removed ones which have turned up elsewhere."""
        hashed = [job for job in self.kept_out.values() if job.digest]
        mistaken = [job for job in hashed if not self._removals.at(job.path)]
        for job in mistaken:
            del self.kept_out[job.path]
        return [Job(job.path, job.stamp, job.digest) for job in mistaken]

    def confirm(self) -> None:
        for path in self.kept_out:
            self._removals.confirm(path, self._store.started_ns)
