"""Frame vectors and captions for the suite's videos, each decoded once for all that want it."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.contents import ContentKeys
from reelvec.evals.video.encoder import SuiteModel
from reelvec.evals.video.faults import on_model_fault
from reelvec.evals.video.row import Row
from reelvec.io.cache import ResultCache
from reelvec.media.files import Stamp, stamp_file, touched_since
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.messages import WHOLE_PICTURES, FileRequest, FileResult, Pipeline, Update
from reelvec.pipeline.run import LocalPipeline
from reelvec.progress import Advance, Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.system import usable_cores

Wants = Mapping[str, Sequence[Row]]  # the rows that want each video
_MAX_HELD_VIDEOS = 32  # captioners take whole pictures, so only so many are decoded ahead


class Bank:
    def __init__(
        self,
        encoders: Sequence[SuiteModel],
        memo: ResultCache,
        clock: Clock,
        progress: Progress,
        cluster: Pipeline | None = None,
    ) -> None:
        """A `cluster` encodes the frames. Captioners take whole pictures, and so run here."""
        self.failed: dict[str, str] = {}  # reasons by path
        self.captioning_seconds = 0.0  # charged to the caption rows, whichever row is running
        self.broken: dict[SuiteModel | Captioner, str] = {}
        self.videos_decoded = self.frames_encoded = self.captions_written = 0
        self._encoders, self._memo, self._clock = encoders, memo, clock
        self._pipeline, self._piped = LocalPipeline({}), list[SuiteModel]()
        self._cluster = cluster
        self._progress = progress
        # A file is held to its first stamp, or a newer one's frames would be kept as the old one's.
        self._stamps: dict[str, Stamp] = {}
        self._began_ns = time.time_ns()  # before any file is stamped or hashed
        self._contents = ContentKeys(memo)
        self._digests: dict[str, bytes] = {}  # each file's SHA-256
        self._keys: dict[str, bytes] = {}  # each file's content key

    def close(self) -> None:
        self._pipeline.close()
        self._contents.close()

    def has_seen(self, path: str) -> bool:
        return path in self._digests

    def digest(self, path: str) -> bytes:
        return self._keys[path]

    def frames(self, encoder: SuiteModel, path: str, sampling: Sampling) -> NDArray[np.float16]:
        """Return raw vectors [frames, D] of a video that `fill` has seen."""
        times = self._memo.get("times", self._keys[path], sampling)
        return encoder.frames.vectors(self._digests[path], times)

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
            or bool(self._missing_frames(path, rows, self._encoders, with_pictures=True))
        )

    def fill(self, wants: Wants, advance: Advance) -> None:
        """Read these videos, which are due, for the rows that want each."""
        rows = {row for listed in wants.values() for row in listed}
        encoders = {encoder for row in rows for encoder in row.encoders.values()}
        if self._cluster and encoders:
            self._read(self._cluster, self._encoders, wants, advance, with_pictures=False)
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
            files = self._read_here(encoders, dict(pairs[start : start + step]), advance)
            self._write_captions(files, wants)

    def _recognise(self, path: str) -> None:
        """Stamp a file, and take its content key if an earlier run hashed it as it is."""
        stamp = self._stamps[path] = stamp_file(path)
        known = self._memo.get("digest", os.path.abspath(path), stamp)
        if known and not touched_since(path, known["checked_ns"]):
            digest = bytes.fromhex(known["sha256"])
            self._keys[path] = self._contents.of_known_file(digest, path, stamp)
            self._digests[path] = digest

    def _learn(self, file: FileResult, digest: bytes) -> None:
        """Remember a file's hash for later runs, and take its content key."""
        known = {"sha256": digest.hex(), "checked_ns": self._began_ns}
        self._memo.put(known, "digest", os.path.abspath(file.path), file.stamp)
        self._digests[file.path] = digest
        self._keys[file.path] = self._contents.of_new_file(digest)

    def _read_here(
        self, wanted: set[SuiteModel], wants: Wants, advance: Advance
    ) -> list[FileResult]:
        """Read for all models at once. That hides whose fault a failure is, so then each alone."""

        def read(models: list[SuiteModel]) -> list[FileResult]:
            if models != self._piped:
                self._pipeline.close()
                self._pipeline = LocalPipeline({model.name: model.encoder for model in models})
                self._piped = models
            return self._read(self._pipeline, models, wants, advance, with_pictures=True)

        used = wanted.union(self._piped) - self.broken.keys()
        working = [model for model in self._encoders if model in used]
        with on_model_fault(lambda _: None):
            return read(working)
        for model in working:
            with self._ruling_out(model):
                read([model])
        return read([])

    def _read(
        self,
        pipeline: Pipeline,
        models: Sequence[SuiteModel],
        wants: Wants,
        advance: Advance,
        with_pictures: bool,
    ) -> list[FileResult]:
        """Take videos through the frame cache, and return those that have whole pictures."""
        stores = {model.name: model.frames for model in models}
        cache = FrameCache(pipeline, stores, self._progress, saves_frames=True)
        pictured = []
        paths = [path for path in wants if path not in self.failed]
        while paths:
            requests = []
            for path in paths:
                frames = self._missing_frames(path, wants[path], models, with_pictures)
                request = FileRequest(path, self._stamps[path], self._digests.get(path), frames)
                requests.append(request)
            asked = {request.path for request in requests if request.frames}
            paths = []  # those that come back undecoded, and are asked for again
            with closing(cache.ensure(requests)) as updates:
                for update in updates:
                    self._keep(update)
                    undecoded = [f.path for f in update.finished if not f.windows and not f.error]
                    again = [path for path in undecoded if path in asked]
                    paths += again
                    pictured += [f for f in update.finished if f.pictures and not f.error]
                    advance(update.files_done - len(again))
                    self._clock.check()
        return pictured

    def _ruling_out(self, model: SuiteModel | Captioner) -> AbstractContextManager[None]:
        return on_model_fault(partial(self.broken.__setitem__, model))

    def _missing_frames(
        self, path: str, rows: Sequence[Row], models: Sequence[SuiteModel], with_pictures: bool
    ) -> dict[str, FrameRequest]:
        """Return a request for each model that lacks frames, and one for all the captioners."""
        requests = {}
        for model in models:
            if model in self.broken:
                continue
            its_rows = [row for row in rows if model in row.encoders.values()]
            wanted = list(dict.fromkeys(sampling for row in its_rows for sampling in row.samplings))
            if due := self._unencoded(path, model, wanted):
                requests[model.name] = FrameRequest(tuple(due), model.card.preprocess)
        if with_pictures and (uncaptioned := self._uncaptioned(path, rows)):
            samplings = dict.fromkeys(sampling for _, sampling in uncaptioned)
            requests[WHOLE_PICTURES] = FrameRequest(tuple(samplings), None)
        return requests

    def _unencoded(self, path: str, model: SuiteModel, samplings: list[Sampling]) -> list[Sampling]:
        if not samplings or not self.has_seen(path):
            return samplings
        stored_times = model.frames.times(self._digests[path])
        due = []
        for sampling in samplings:
            times = self._memo.get("times", self._keys[path], sampling)
            if not times or not stored_times.issuperset(times):
                due.append(sampling)
        return due

    def _uncaptioned(self, path: str, rows: Sequence[Row]) -> list[tuple[Captioner, Sampling]]:
        pairs = {
            (c, s): None for row in rows for c in row.captioners.values() for s in row.samplings
        }
        return [
            (c, sampling)
            for c, sampling in pairs
            if c not in self.broken
            and (not self.has_seen(path) or self.caption(c, path, sampling) is None)
        ]

    def _keep(self, update: Update) -> None:
        self.frames_encoded += len(update.frames)
        for file in update.finished:
            if file.digest and not self.has_seen(file.path):
                self._learn(file, file.digest)
            if file.error:
                self.failed[file.path] = file.error.reason
            elif file.windows:
                self.videos_decoded += 1
                for name, windows in file.windows.items():
                    for sampling in windows:
                        times = file.sampled_times(name, sampling)
                        self._memo.put(times, "times", self._keys[file.path], sampling)
        self._memo.commit()

    def _write_captions(self, files: list[FileResult], wants: Wants) -> None:
        groups: dict[tuple[Captioner, Sampling], list[FileResult]] = {}
        for file in files:
            for pair in self._uncaptioned(file.path, wants[file.path]):
                groups.setdefault(pair, []).append(file)
        for (captioner, sampling), videos in groups.items():
            with self._ruling_out(captioner):
                for start in range(0, len(videos), captioner.batch_size):
                    self._clock.check()
                    batch, began = videos[start : start + captioner.batch_size], self._clock.worked
                    captions = captioner.write([file.sampled_pictures(sampling) for file in batch])
                    seconds = (self._clock.worked - began) / len(batch)
                    self.captioning_seconds += seconds * len(batch)
                    for file, caption in zip(batch, captions, strict=True):
                        key = self._keys[file.path]
                        self._memo.put(caption, "caption", captioner.recipe, key, sampling)
                        next(row for row in wants[file.path] if row.captioners).seconds += seconds
                    self.captions_written += len(batch)
                    self._memo.commit()
