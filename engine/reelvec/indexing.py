"""Bring a store up to date with some files and folders, doing no work twice."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from reelvec import __version__
from reelvec.describing import Describer
from reelvec.machine import installed_version
from reelvec.media.files import Listing, list_media, touched_since
from reelvec.media.order import Order
from reelvec.media.sampling import WINDOW_US, Sampling
from reelvec.media.shards import Shard
from reelvec.metadata import Metadata
from reelvec.models.card import ModelCard
from reelvec.pipeline import Handover, Hash, Job, Runner
from reelvec.progress import Progress
from reelvec.removal import Remover
from reelvec.results import Failure, IndexReport, Interrupted
from reelvec.store.database import connect
from reelvec.store.reader import Reader
from reelvec.store.writer import Writer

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
        self._attempt = f"reelvec {__version__}, {readers}, {self._frames} frames"
        self._attempt += ", fast" * sampling.fast
        self._report = IndexReport()
        self._lookup_lock = threading.Lock()
        self._claimed: set[bytes] | None = set()
        self._copies: list[Job] = []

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
            self._remover = Remover(self._store, listing)
            self._remover.remove_gone(self._report, prune)
            self._describer = Describer(self._store, listing)
            if metadata:
                with self._store.transaction():
                    self._report.failed += self._describer.attach(metadata, shard)
            listing = shard.of(listing) if shard else listing
            self._report.failed += listing.failed
            self._report.passed_over = listing.count_passed_over()
            if jobs := self._outdated(listing):
                self._encode(jobs, pipeline, progress)
        except KeyboardInterrupt:
            raise Interrupted(self._report) from None
        self._report.failed.sort()
        return self._report

    def _outdated(self, listing: Listing) -> list[Job]:
        """Count what is up to date, from sizes and times alone, and return the rest."""
        jobs = []
        for path, stamp in listing.files.items():
            item = self._store.item(path)
            if not item or item.stamp != stamp or touched_since(path, self._store.changed(path)[0]):
                jobs.append(Job(path, stamp))
            elif item.recipe in self._good_recipes and (
                item.frames == self._frames or not self._resample
            ):
                self._report.unchanged += 1
            elif item.failure and item.failed_with == self._attempt:
                self._report.failed.append(Failure(path, item.failure))
            else:
                jobs.append(Job(path, stamp, item.digest))
        return jobs

    def _encode(self, jobs: list[Job], pipeline: Runner, progress: Progress) -> None:
        connection = connect(self._store.folder)
        assert connection
        self._lookup = Reader(connection, self._store.folder)  # for the decoders' threads
        with closing(connection), progress.stage("Indexing", len(jobs), "files") as advance:
            while jobs:
                with closing(pipeline.run(jobs, self._admit)) as run:
                    for handover in run:
                        advance(self._write(handover))
                        self._after_commit()
                # Copies of a file that was under way find its vectors on a second pass.
                jobs, self._copies, self._claimed = self._copies, [], None

    def _admit(self, job: Job, hash_file: Hash) -> list[Order] | None:
        digest = job.digest = job.digest or hash_file()
        with self._lookup_lock:
            if self._find_sampling(self._lookup, digest):
                return None
            if self._claimed is not None:
                if digest in self._claimed:
                    return None
                self._claimed.add(digest)
            known = self._lookup.frame_times(digest, self._recipe)
        return [Order((self._sampling,), self._card.preprocess, known)]

    def _find_sampling(self, store: Reader, digest: bytes) -> int | None:
        """Unless a frame count was asked for, a moved file keeps the one that it had."""
        counts = [self._frames] if self._resample else [self._frames, None]
        found = (store.find_sampling(digest, r, n) for r in self._good_recipes for n in counts)
        return next(filter(None, found), None)

    def _write(self, handover: Handover) -> float:
        """Commit a handover, then count it. Return how many files' worth of work it was."""
        with self._store.transaction():
            for job, time_us, vector, backend, _ in handover.frames:
                assert job.digest
                self._store.add_frame(job.digest, self._recipe, backend, time_us, vector)
            outcomes = [self._finish(job) for job in handover.finished]
        self._report.frames_encoded += len(handover.frames)
        self._report.added += outcomes.count("added")
        self._report.unchanged += outcomes.count("unchanged")
        self._report.failed += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        return handover.files_done - outcomes.count("copy")

    def _finish(self, job: Job) -> str | Failure:
        store, before = self._store, self._store.item(job.path)
        windows, job.windows = job.windows, None  # or memory grows with the run
        if job.error:
            # Vectors of the file as it still is stay in the results; those of its past do not.
            is_same = before and before.stamp == job.stamp and job.digest in (None, before.digest)
            if not (before and before.sampling and is_same):
                # With no failure on record, the file would pass for deleted and lose its metadata.
                failure = job.error.reason, self._attempt if job.error.lasting else ""
                store.put_item(job.path, job.stamp, job.digest, failure=failure)
            return Failure(job.path, job.error.reason)
        assert job.digest
        if windows:
            sampling: int | None = store.add_sampling(
                job.digest, self._recipe, self._frames, windows[0]
            )
        else:
            sampling = self._find_sampling(store, job.digest)
        if sampling is None:
            self._copies.append(Job(job.path, job.stamp, job.digest))
            return "copy"
        store.put_item(job.path, job.stamp, job.digest, sampling)
        self._describer.follow(job.path, job.digest, before)
        if not (before and before.sampling and before.digest == job.digest):
            self._report.removed += self._remover.remove_moved(job.digest)
        return "unchanged" if before and before.sampling == sampling else "added"
