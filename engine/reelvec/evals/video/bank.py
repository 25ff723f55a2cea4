"""Frame vectors and captions for the suite's videos, each decoded once for all that want it."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial

import numpy as np
from numpy.typing import NDArray

from reelvec.captioners.captioner import Captioner
from reelvec.captioning import write_captions
from reelvec.errors import MediaError
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.contents import ContentKeys
from reelvec.evals.video.encoder import Encoder
from reelvec.evals.video.faults import on_model_fault
from reelvec.evals.video.row import Row
from reelvec.machine import usable_cores
from reelvec.media.files import Stamp, stamp_file, touched_since
from reelvec.media.order import Order
from reelvec.media.sampling import Sampling, Window
from reelvec.memo import Memo
from reelvec.pipeline import Handover, Hash, Job, Pipeline, Runner
from reelvec.progress import Advance

Wants = Mapping[str, Sequence[Row]]  # the rows that want each video
_MAX_HELD_VIDEOS = 32  # captioners take whole pictures, so only so many are decoded ahead


class Bank:
    def __init__(
        self, encoders: Sequence[Encoder], memo: Memo, clock: Clock, cluster: Runner | None = None
    ) -> None:
        """A `cluster` encodes the frames. Captioners take whole pictures, and so run here."""
        self.failed: dict[str, str] = {}  # reasons by path
        self.captioning_seconds = 0.0  # charged to the caption rows, whichever row is running
        self.broken: dict[Encoder | Captioner, str] = {}
        self.videos_decoded = self.frames_encoded = self.captions_written = 0
        self._encoders, self._memo, self._clock = encoders, memo, clock
        self._pipeline, self._piped = Pipeline([]), list[Encoder]()
        self._cluster = cluster
        # A file is held to its first stamp, or a newer one's frames would be kept as the old one's.
        self._stamps: dict[str, Stamp] = {}
        self._began_ns = time.time_ns()  # before any file is stamped or hashed
        self._contents = ContentKeys(memo)
        self._digests: dict[str, bytes] = {}  # each file's content key
        self._orders: dict[Job, list[Order]] = {}
        self._lock = threading.Lock()  # of the databases, which the decoders' threads read

    def close(self) -> None:
        self._pipeline.close()
        self._contents.close()

    def has_seen(self, path: str) -> bool:
        return path in self._digests

    def digest(self, path: str) -> bytes:
        return self._digests[path]

    def frames(self, encoder: Encoder, path: str, sampling: Sampling) -> NDArray[np.float16]:
        """Return raw vectors [frames, D] of a video that `fill` has seen."""
        digest = self._digests[path]
        return encoder.frame_vectors(digest, self._memo.get("times", digest, sampling))

    def caption(self, captioner: Captioner, path: str, sampling: Sampling) -> str | None:
        caption: str | None = self._memo.get(
            "caption", captioner.recipe, self.digest(path), sampling
        )
        return caption

    def is_due(self, path: str, rows: Sequence[Row]) -> bool:
        """Say whether a video must be read for these rows, from its size and times alone."""
        if path not in self._stamps and path not in self.failed:
            try:
                self._recognise(path)
            except MediaError as error:
                self.failed[path] = error.reason
        return path not in self.failed and (
            path not in self._digests
            or any(order.samplings for order in self._make_orders(path, rows, self._encoders))
        )

    def fill(self, wants: Wants, advance: Advance) -> None:
        """Read these videos, which are due, for the rows that want each."""
        rows = {row for listed in wants.values() for row in listed}
        encoders = {encoder for row in rows for encoder in row.encoders.values()}
        if self._cluster and encoders:
            self._read(self._cluster, self._encoders, wants, advance)
            wants = {path: own for path, own in wants.items() if self.is_due(path, own)}
            advance, encoders = lambda _: None, set()
        for encoder in encoders - self.broken.keys():
            with self._ruling_out(encoder):
                encoder.load_image_tower()
        captioners = {captioner for row in rows for captioner in row.captioners.values()}
        for captioner in captioners - self.broken.keys():
            with self._clock.loading(), self._ruling_out(captioner):
                _ = captioner.write
        pairs = list(wants.items())
        step = min(2 * usable_cores(), _MAX_HELD_VIDEOS) if captioners else len(pairs)
        for start in range(0, len(pairs), max(step, 1)):
            jobs = self._read_here(encoders, dict(pairs[start : start + step]), advance)
            self._write_captions([job for job in jobs if not job.error], wants)

    def _recognise(self, path: str) -> None:
        """Stamp a file, and take its content key if an earlier run hashed it as it is."""
        stamp = self._stamps[path] = stamp_file(path)
        known = self._memo.get("digest", os.path.abspath(path), stamp)
        if known and not touched_since(path, known["checked_ns"]):
            digest = bytes.fromhex(known["sha256"])
            self._digests[path] = self._contents.of_known_file(digest, path, stamp)

    def _learn(self, job: Job, digest: bytes) -> None:
        """Remember a file's hash for later runs, and take its content key."""
        with self._lock:
            known = {"sha256": digest.hex(), "checked_ns": self._began_ns}
            self._memo.put(known, "digest", os.path.abspath(job.path), job.stamp)
            self._digests[job.path] = self._contents.of_new_file(digest)

    def _read_here(self, wanted: set[Encoder], wants: Wants, advance: Advance) -> list[Job]:
        """A failure does not say whose it is, so after one each model reads on its own."""

        def read(encoders: list[Encoder]) -> list[Job]:
            if encoders != self._piped:
                self._pipeline.close()
                self._pipeline, self._piped = Pipeline([e.runtimes for e in encoders]), encoders
            return self._read(self._pipeline, encoders, wants, advance)

        used = wanted.union(self._piped) - self.broken.keys()
        working = [encoder for encoder in self._encoders if encoder in used]
        with on_model_fault(lambda _: None):
            return read(working)
        for encoder in working:
            with self._ruling_out(encoder):
                read([encoder])
        return read([])

    def _read(
        self, runner: Runner, encoders: Sequence[Encoder], wants: Wants, advance: Advance
    ) -> list[Job]:
        def admit(job: Job, hash_file: Hash) -> list[Order] | None:
            if job.path not in self._digests:
                self._learn(job, hash_file())
            with self._lock:
                job.digest = self._digests[job.path]
                orders = self._make_orders(job.path, wants[job.path], encoders)
                orders = self._orders[job] = orders[:-1] if runner is self._cluster else orders
            return orders if any(order.samplings for order in orders) else None

        jobs = [Job(path, self._stamps[path]) for path in wants if path not in self.failed]
        with closing(runner.run(jobs, admit)) as run:
            for handover in run:
                self._keep(handover, encoders)
                advance(handover.files_done)
                self._clock.check()
        return jobs

    def _ruling_out(self, model: Encoder | Captioner) -> AbstractContextManager[None]:
        return on_model_fault(partial(self.broken.__setitem__, model))

    def _make_orders(
        self, path: str, rows: Sequence[Row], encoders: Sequence[Encoder]
    ) -> list[Order]:
        """Return an order for each encoder, then one for all the captioners."""
        digest, orders = self._digests[path], []
        for encoder in encoders:
            own = (
                []
                if encoder in self.broken
                else [r for r in rows if encoder in r.encoders.values()]
            )
            wanted = {sampling: None for row in own for sampling in row.samplings}
            known = encoder.frame_times(digest) if wanted else set()
            due = (
                s for s in wanted if not known >= set(self._memo.get("times", digest, s) or [-1])
            )
            orders.append(Order(tuple(due), encoder.card.preprocess, known))
        uncaptioned = {sampling: None for _, sampling in self._uncaptioned(path, rows)}
        return [*orders, Order(tuple(uncaptioned), None)]

    def _uncaptioned(self, path: str, rows: Sequence[Row]) -> list[tuple[Captioner, Sampling]]:
        pairs = {
            (c, s): None for row in rows for c in row.captioners.values() for s in row.samplings
        }
        return [
            (c, sampling)
            for c, sampling in pairs
            if c not in self.broken and self.caption(c, path, sampling) is None
        ]

    def _keep(self, handover: Handover, encoders: Sequence[Encoder]) -> None:
        with self._lock:
            for number, encoder in enumerate(encoders):
                encoder.keep_frames(frame for frame in handover.frames if frame.encoder == number)
            self.frames_encoded += len(handover.frames)
            for job in handover.finished:
                orders = self._orders.pop(job, [])
                if job.error:
                    self.failed[job.path] = job.error.reason
                elif job.windows:
                    self.videos_decoded += 1
                    for order, windows in zip(orders, job.windows, strict=True):
                        for sampling, window in zip(order.samplings, windows, strict=True):
                            self._memo.put(window.times_us, "times", job.digest, sampling)
                job.windows = job.windows if job.pictures else None  # or memory grows with the run
            self._memo.commit()

    def _write_captions(self, jobs: list[Job], wants: Wants) -> None:
        groups: dict[tuple[Captioner, Sampling], list[tuple[Job, Window]]] = {}
        for job in jobs:
            pairs = self._uncaptioned(job.path, wants[job.path]) if job.windows else []
            samplings = list(dict.fromkeys(sampling for _, sampling in pairs))  # as it was ordered
            for captioner, sampling in pairs:
                assert job.windows
                window = job.windows[-1][samplings.index(sampling)]
                groups.setdefault((captioner, sampling), []).append((job, window))
        for (captioner, sampling), videos in groups.items():
            with self._ruling_out(captioner):
                for start in range(0, len(videos), captioner.batch_size):
                    self._clock.check()
                    batch, began = videos[start : start + captioner.batch_size], self._clock.worked
                    captions = write_captions(captioner, batch)
                    seconds = (self._clock.worked - began) / len(batch)
                    self.captioning_seconds += seconds * len(batch)
                    for (job, _), caption in zip(batch, captions, strict=True):
                        self._memo.put(caption, "caption", captioner.recipe, job.digest, sampling)
                        next(row for row in wants[job.path] if row.captioners).seconds += seconds
                    self.captions_written += len(batch)
                    self._memo.commit()
