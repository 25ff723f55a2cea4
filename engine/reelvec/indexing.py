"""Bring a store up to date with some files and folders, doing no work twice."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from reelvec import __version__
from reelvec.describing import Describer
from reelvec.exclusion import Exclusion
from reelvec.machine import installed_version
from reelvec.media.births import birth_of
from reelvec.media.files import Listing, list_media, stored_path
from reelvec.media.order import Order
from reelvec.media.revisions import CURRENT_REVISION
from reelvec.media.sampling import WINDOW_US, Sampling
from reelvec.media.shards import Shard
from reelvec.metadata import Metadata
from reelvec.models.card import ModelCard
from reelvec.pipeline import Handover, Hash, Job, Runner
from reelvec.pipeline.jobs import by_file
from reelvec.progress import Progress
from reelvec.removal import Remover
from reelvec.results import Failure, IndexReport, Interrupted
from reelvec.revising import check_contents
from reelvec.store.database import connect
from reelvec.store.following import settle
from reelvec.store.last_run import LastRun
from reelvec.store.outdated import outdated_frame_count
from reelvec.store.reader import Item, Reader
from reelvec.store.removals import Removals
from reelvec.store.sealing import unseal
from reelvec.store.writer import Sighting, Writer

REMOVED_FILES = "removed files"
_READERS = ("av", "pillow", "pillow-heif")


class IndexRun:
    """One call of `Engine.index`. `resample` redoes files that were sampled another way."""

    def __init__(
        self,
        store: Writer,
        card: ModelCard,
        recipe: str,
        sampling: Sampling,
        resample: bool,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._card, self._after_commit = store, card, after_commit
        self._recipe, self._frames, self._resample = recipe, sampling.frames, resample
        self._sampling = replace(sampling, window_us=WINDOW_US)
        self._preset = "fast" if sampling.fast else "exact"
        # Exact vectors are good enough for a fast run, and never the other way round.
        self._good_recipes = [card.recipe, recipe] if sampling.fast else [recipe]
        # A failure is remembered only as long as nothing that could mend it has changed.
        readers = ", ".join(f"{name} {installed_version(name)}" for name in _READERS)
        parts = [f"reelvec {__version__}", f"readers {CURRENT_REVISION}", readers]
        parts += [f"{self._frames} frames", self._preset]
        self._attempt = ", ".join(parts)
        self._report = IndexReport()
        self._lookup_lock = threading.Lock()
        self._claimed: set[bytes] | None = set()
        self._next_pass: list[Job] = []

    def run(
        self,
        paths: Sequence[str],
        pipeline: Runner,
        progress: Progress,
        prune: bool = False,
        shard: Shard | None = None,
        metadata: Metadata | None = None,
    ) -> IndexReport:
        try:
            listing = list_media(paths, as_stored=True)
            if listing.files or self._store.settings() is None:
                with self._store.transaction():
                    self._store.adopt(self._card, self._frames, self._preset)
            named = set(map(stored_path, paths))
            self._remover = Remover(self._store, listing)
            self._describer = Describer(self._store, listing)
            self._exclusion = Exclusion(self._store, named)
            self._last_run = LastRun(self._store, named, shard)
            self._remover.remove_gone(self._report, prune)
            share = shard.of(listing) if shard else listing
            jobs = self._outdated(share)
            if shard:
                self._look_past_shard(listing.files.keys() - share.files.keys(), jobs)
            if metadata:
                self._attach(metadata, listing, shard, jobs)
            self._report.failed += share.failed
            self._report.passed_over = share.count_passed_over()
            if jobs:
                self._encode(jobs, pipeline, progress)
            self._conclude()
        except KeyboardInterrupt:
            with suppress(KeyboardInterrupt):  # the next run does it otherwise
                settle(self._store)
            raise Interrupted(self._report) from None
        self._report.failed.sort()
        return self._report

    def _look_past_shard(self, others_files: set[str], jobs: list[Job]) -> None:
        """A shard reads no other's files, but can see that one of its own has moved among them."""
        with self._store.transaction():
            self._remover.remove_moved_out((job.path for job in jobs), others_files)
            self._exclusion.let_in_unread(others_files)

    def _attach(
        self, metadata: Metadata, listing: Listing, shard: Shard | None, jobs: list[Job]
    ) -> None:
        unread = {job.path for job in jobs if job.digest is None} | {*self._exclusion.kept_out}

        def must_wait(path: str) -> bool:
            if path not in unread:
                return False
            item = self._store.item(path)
            has_content = item and item.digest and not item.is_gone
            return bool(has_content or Removals(self._store).at(path))

        def is_stale(path: str) -> bool:
            item = None if path in listing.files else self._store.item(path)
            return bool(item and item.digest and self._remover.is_name_reused(item))

        with self._store.transaction():
            self._report.failed += self._describer.attach(metadata, shard, must_wait, is_stale)

    def _conclude(self) -> None:
        settle(self._store)
        with self._store.transaction():
            self._last_run.renew()
            self._exclusion.confirm()
        if self._exclusion.kept_out:
            self._report.passed_over[REMOVED_FILES] = len(self._exclusion.kept_out)

    def _outdated(self, listing: Listing) -> list[Job]:
        """Count what is up to date, from sizes and times alone, and return the rest."""
        jobs = []
        for path, stamp in listing.files.items():
            item = self._store.item(path)
            if not item or item.is_gone:
                if not self._exclusion.passes_over(path, stamp):
                    jobs.append(Job(path, stamp))
            elif not item.is_as_indexed(stamp):
                jobs.append(Job(path, stamp))
            elif item.failure and item.failed_with == self._attempt:
                self._report.failed.append(Failure(path, item.failure))
            elif item.failure:
                jobs.append(Job(path, stamp))
            elif self._is_encoded(item):
                self._report.unchanged += 1
            else:
                jobs.append(Job(path, stamp, item.digest))
        return jobs

    def _is_encoded(self, item: Item) -> bool:
        is_sampled = item.frames == self._frames or not self._resample
        is_checked = item.revision == CURRENT_REVISION
        return item.recipe in self._good_recipes and is_sampled and is_checked

    def _encode(self, jobs: list[Job], pipeline: Runner, progress: Progress) -> None:
        connection = connect(self._store.folder)
        assert connection
        self._lookup = Reader(connection, self._store.folder)  # for the decoders' threads
        with closing(connection):
            jobs = self._check_revisions(jobs, progress)
            with progress.stage("Indexing", len(jobs), "files") as advance:
                while jobs:
                    for batch in self._exclusion.in_order(jobs):
                        with closing(pipeline.run(batch, self._admit)) as run:
                            for handover in run:
                                advance(self._write(handover))
                                self._after_commit()
                    # Copies of a file that was under way find its vectors on a second pass.
                    self._claimed = None
                    jobs, self._next_pass = self._next_pass + self._exclusion.take_back(), []
                    jobs = self._check_revisions(jobs, Progress())

    def _check_revisions(self, jobs: list[Job], progress: Progress) -> list[Job]:
        """Check the contents that earlier readers encoded. Return the jobs that are left to do."""
        unchecked: list[Job] = []
        left: list[Job] = []
        for job in jobs:
            is_unchecked = job.digest and self._store.revision(job.digest) < CURRENT_REVISION
            (unchecked if is_unchecked else left).append(job)
        if not unchecked:
            return left
        with (
            progress.stage("Checking stored files", len(unchecked), "files") as advance,
            closing(check_contents(self._store, unchecked)) as blocks,
        ):
            for block in blocks:
                done = Handover()
                for job in block:
                    assert job.digest
                    is_done = job.error or self._find_sampling(self._store, job.digest)
                    (done.finished if is_done else left).append(job)
                self._write(done)
                advance(len(block))
        return left

    def _admit(self, job: Job, hash_file: Hash) -> list[Order] | None:
        digest = job.digest = job.digest or hash_file()
        with self._lookup_lock:
            store = self._lookup
            is_unchecked = store.revision(digest) < CURRENT_REVISION
            if is_unchecked or self._find_sampling(store, digest):
                return None
            if self._exclusion.barring(store, job):
                return None
            if self._claimed is not None:
                if digest in self._claimed:
                    return None
                self._claimed.add(digest)
            known = store.frame_times(digest, self._recipe)
            frames = self._frame_count(store, digest)
        return [Order((replace(self._sampling, frames=frames),), self._card.preprocess, known)]

    def _frame_count(self, store: Reader, digest: bytes) -> int:
        """A file that is encoded again for its picture keeps its count, unless one is asked for."""
        return (None if self._resample else outdated_frame_count(store, digest)) or self._frames

    def _find_sampling(self, store: Reader, digest: bytes) -> int | None:
        """Unless a frame count was asked for, a moved file keeps the one that it had."""
        counts = [self._frames] if self._resample else [self._frames, None]
        found = (store.find_sampling(digest, r, n) for r in self._good_recipes for n in counts)
        return next(filter(None, found), None)

    def _write(self, handover: Handover) -> float:
        """Commit a handover, then count it. Return how many files' worth of work it was."""
        with self._store.transaction():
            for digest, backend, times_us, vectors in by_file(handover.frames):
                self._store.add_frames(digest, self._recipe, backend, times_us, vectors)
            outcomes = [self._finish(job) for job in handover.finished]
        self._report.frames_encoded += len(handover.frames)
        self._report.added += outcomes.count("added")
        self._report.unchanged += outcomes.count("unchanged")
        self._report.failed += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        return handover.files_done - outcomes.count("later")

    def _finish(self, job: Job) -> str | Failure:
        store = self._store
        if job.digest:
            unseal(store, job.digest)
        before = store.item(job.path)
        sighting = self._sighting(job.path, before)
        windows, job.windows = job.windows, None  # or memory grows with the run
        if job.digest and not (before and before.sampling and before.digest == job.digest):
            self._report.removed += self._remover.remove_moved(job.path, job.digest, sighting.birth)
        if removal := self._exclusion.barring(store, job):
            self._exclusion.keep_out(job, removal)
            self._report.removed += store.hide(job.path)
            return "removed"
        if job.error:
            # Vectors of the file as it still is stay in the results; those of its past do not.
            is_same = before and before.stamp == job.stamp and job.digest in (None, before.digest)
            if not (before and before.sampling and is_same):
                # With no failure on record, the file would pass for deleted and lose its metadata.
                failure = job.error.reason, self._attempt if job.error.lasting else ""
                self._exclusion.let_in(job)
                store.put_item(job.path, job.stamp, job.digest, None, failure, sighting)
            self._describer.release(job.path)
            return Failure(job.path, job.error.reason)
        assert job.digest
        sampling = None
        if windows:
            frames = self._frame_count(store, job.digest)
            sampling = store.add_sampling(job.digest, self._recipe, frames, windows[0])
        elif store.revision(job.digest) >= CURRENT_REVISION:
            sampling = self._find_sampling(store, job.digest)
        if sampling is None:
            self._next_pass.append(Job(job.path, job.stamp, job.digest))
            return "later"
        if before and before.digest == job.digest and self._is_encoded(before):
            sampling = before.sampling
        self._exclusion.let_in(job)
        store.put_item(job.path, job.stamp, job.digest, sampling, sighting=sighting)
        self._describer.release(job.path)
        is_unchanged = before and before.sampling == sampling and before.digest == job.digest
        return "unchanged" if is_unchanged else "added"

    def _sighting(self, path: str, before: Item | None) -> Sighting:
        checked_ns = self._last_run.started_ns if before and before.sampling else 0
        try:
            return Sighting(birth_of(path), os.stat(path).st_ctime_ns, checked_ns=checked_ns)
        except OSError:  # as for a URL
            return Sighting()
