"""The suite's cache of frame vectors and captions, which decodes a video once for all that need it.

Frame vectors go through the pipeline's `FrameCache` into each model's store. The rest is kept in
the `ResultCache`: each file's hash, the times that a sampling picks, and the captions.

A video has two identities. Its digest, the SHA-256 of its bytes, names it in the stores. Its
content key names it in the result cache, and is made from the digest and the revision of reelvec's
decoding. The key changes only if a new revision gives this video other pictures, so its kept times,
captions and answers last until then.
"""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.evals.video.models import (
    LOADING,
    WORKING,
    Activity,
    OpenModel,
    SuiteModel,
    Work,
    on_model_fault,
)
from reelvec.io.cache import ResultCache
from reelvec.media import CURRENT_REVISION, FIRST_REVISION
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp, stamp_file, touched_since
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.pipeline import WHOLE_PICTURES, FileRequest, FileResult, Pipeline, Update
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.run import LocalPipeline
from reelvec.progress import Advance, Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.system import usable_cores

_MAX_HELD_VIDEOS = 32  # captioners take whole pictures, so only so many are decoded ahead


@dataclass(frozen=True)
class VideoNeeds:
    """What one task needs of each of its videos: each model's output at each sampling."""

    task: str
    samplings: Sequence[Sampling]
    dual_encoders: Sequence[SuiteModel]
    captioners: Sequence[Captioner]


PendingVideos = Mapping[str, Sequence[VideoNeeds]]  # by path, with the needs of each of its tasks


class _CaptionRequest(NamedTuple):
    """A caption that a video needs: by which model, and from which of its frames."""

    captioner: Captioner
    sampling: Sampling


class _VideoIdentity(NamedTuple):
    """A video's name in the frame stores, and its name in the result cache."""

    digest: bytes
    content_key: bytes


class VideoCache:
    """Frame vectors and captions by video, made only where no earlier run has kept them.

    Ask `pending` which videos lack something, `read` those, and then look up what you need.
    A video or a model that fails is recorded here, and left out from then on.
    """

    def __init__(
        self,
        dual_encoders: Sequence[SuiteModel],
        cache: ResultCache,
        progress: Progress,
        cluster: Pipeline | None = None,
    ) -> None:
        """Encode frames here, or on `cluster` if there is one. Captioners always run here."""
        self.failed_videos: dict[str, str] = {}  # the reason, by path
        self.failed_models: dict[OpenModel, str] = {}
        self.videos_decoded = 0
        self.frames_encoded = 0
        self.captions_written = 0
        self._dual_encoders = dual_encoders
        self._cache = cache
        self._progress = progress
        self._cluster = cluster
        self._pipeline = LocalPipeline({})
        self._pipeline_models: list[SuiteModel] = []
        self._files = _FileIdentities(cache)
        self._expected: dict[str, list[VideoNeeds]] = defaultdict(list)

    def close(self) -> None:
        self._pipeline.close()
        self._files.close()

    def content_key(self, path: str) -> bytes | None:
        """Return the key of a video's kept work, or None if the video has not been hashed yet."""
        identity = self._files.known.get(path)
        return identity.content_key if identity else None

    def frame_vectors(
        self, model: SuiteModel, path: str, sampling: Sampling
    ) -> NDArray[np.float16]:
        """Return the raw vectors [frames, D] of a video that has been read for this model."""
        times_us = self._cache.get("times", self.content_key(path), sampling)
        return model.frames.vectors(self._files.known[path].digest, times_us)

    def caption(self, captioner: Captioner, path: str, sampling: Sampling) -> str | None:
        """Return a video's caption, if one is kept."""
        content_key = self.content_key(path)
        if content_key is None:
            return None
        caption: str | None = self._cache.get("caption", captioner.recipe, content_key, sampling)
        return caption

    def expect(self, paths: Iterable[str], needs: VideoNeeds) -> None:
        """Announce a task's videos, so that whichever task decodes one meets these `needs` too."""
        for path in paths:
            self._expected[path].append(needs)

    def pending(
        self, paths: Iterable[str], needs: VideoNeeds, *, with_expected: bool = True
    ) -> PendingVideos:
        """Return the videos that must be read for a task, or for others that `expect` them.

        No file is hashed for this: one is recognised by its size and times.
        """
        videos = {}
        for path in paths:
            all_needs = [needs]
            if with_expected:
                all_needs += self._expected.get(path, ())
            if self._is_pending(path, all_needs):
                videos[path] = all_needs
        return videos

    def read(self, videos: PendingVideos, advance: Advance = lambda _: None) -> Work[None]:
        """Decode pending videos, and keep all that is needed of them. `advance` counts videos."""
        dual_encoders: set[SuiteModel] = set()
        captioners: set[Captioner] = set()
        for all_needs in videos.values():
            for needs in all_needs:
                dual_encoders.update(needs.dual_encoders)
                captioners.update(needs.captioners)

        if self._cluster and dual_encoders:
            yield from self._decode(self._cluster, self._dual_encoders, videos, advance)
            rest = {path: needs for path, needs in videos.items() if self._is_pending(path, needs)}
            yield from self._read_locally(rest, set(), captioners, lambda _: None)
        else:
            yield from self._read_locally(videos, dual_encoders, captioners, advance)

    def _is_pending(self, path: str, all_needs: Sequence[VideoNeeds]) -> bool:
        if path in self.failed_videos:
            return False
        try:
            self._files.recognise(path)
        except MediaError as error:
            self.failed_videos[path] = error.reason
            return False
        if path not in self._files.known:
            return True
        if self._missing_vectors(path, all_needs, self._dual_encoders):
            return True
        return bool(self._missing_captions(path, all_needs))

    def _missing_vectors(
        self, path: str, all_needs: Sequence[VideoNeeds], models: Sequence[SuiteModel]
    ) -> dict[str, FrameRequest]:
        """Return a request, by the model's name, for each working model that lacks frames."""
        requests = {}
        for model in models:
            if model in self.failed_models:
                continue
            samplings: list[Sampling] = []
            for needs in all_needs:
                if model in needs.dual_encoders:
                    samplings += needs.samplings
            missing = self._missing_samplings(path, model, list(dict.fromkeys(samplings)))
            if missing:
                requests[model.name] = model.encoder.frame_request(*missing)
        return requests

    def _missing_samplings(
        self, path: str, model: SuiteModel, samplings: list[Sampling]
    ) -> list[Sampling]:
        identity = self._files.known.get(path)
        if not samplings or identity is None:
            return samplings
        stored_times = model.frames.times(identity.digest)
        missing = []
        for sampling in samplings:
            times_us = self._cache.get("times", identity.content_key, sampling)
            if not times_us or not stored_times.issuperset(times_us):
                missing.append(sampling)
        return missing

    def _missing_captions(
        self, path: str, all_needs: Sequence[VideoNeeds]
    ) -> list[_CaptionRequest]:
        needed = []
        for needs in all_needs:
            for captioner in needs.captioners:
                if captioner not in self.failed_models:
                    needed += [_CaptionRequest(captioner, each) for each in needs.samplings]
        return [
            request
            for request in dict.fromkeys(needed)
            if self.caption(request.captioner, path, request.sampling) is None
        ]

    def _read_locally(
        self,
        videos: PendingVideos,
        dual_encoders: set[SuiteModel],
        captioners: set[Captioner],
        advance: Advance,
    ) -> Work[None]:
        """Load the models here, decode and encode the videos, and then write their captions."""
        for model in dual_encoders.difference(self.failed_models):
            with self._recording_failure_of(model):
                yield from model.load_image_tower()
        for captioner in captioners.difference(self.failed_models):
            yield LOADING
            with self._recording_failure_of(captioner):
                captioner.load()

        paths = list(videos)
        if not paths:
            return
        group_size = min(2 * usable_cores(), _MAX_HELD_VIDEOS) if captioners else len(paths)
        for start in range(0, len(paths), group_size):
            group = {path: videos[path] for path in paths[start : start + group_size]}
            files_to_caption = yield from self._decode_despite_faults(dual_encoders, group, advance)
            yield from self._write_captions(files_to_caption, group)

    def _decode_despite_faults(
        self, needed: set[SuiteModel], videos: PendingVideos, advance: Advance
    ) -> Work[list[FileResult]]:
        """Decode for all the models at once. If that fails, find the culprit by trying each."""

        def decode_for(models: list[SuiteModel]) -> Work[list[FileResult]]:
            return self._decode(self._pipeline_for(models), models, videos, advance)

        # Models stay in the pipeline once they are in it, which saves restarting its decoders.
        included = needed.union(self._pipeline_models).difference(self.failed_models)
        models = [model for model in self._dual_encoders if model in included]
        with on_model_fault(lambda _: None):  # the error does not say whose fault it is
            return (yield from decode_for(models))
        for model in models:
            with self._recording_failure_of(model):
                yield from decode_for([model])
        return (yield from decode_for([]))  # for the captioners' pictures

    def _pipeline_for(self, models: list[SuiteModel]) -> LocalPipeline:
        if models != self._pipeline_models:
            self._pipeline.close()
            self._pipeline = LocalPipeline({model.name: model.encoder for model in models})
            self._pipeline_models = models
        return self._pipeline

    def _decode(
        self,
        pipeline: Pipeline,
        models: Sequence[SuiteModel],
        videos: PendingVideos,
        advance: Advance,
    ) -> Work[list[FileResult]]:
        """Take videos through the frame cache. Return those with whole pictures for captioners."""
        yield WORKING
        stores = {model.name: model.frames for model in models}
        frame_cache = FrameCache(pipeline, stores, self._progress, saves_frames=True)
        with_pictures = pipeline is not self._cluster
        files_to_caption = []
        paths = [path for path in videos if path not in self.failed_videos]
        while paths:
            requests = [self._request(path, videos[path], models, with_pictures) for path in paths]
            lacking_frames = {request.path for request in requests if request.frames}
            # The frame cache may hash a file and leave it undecoded. It is then asked for again.
            paths = []
            with closing(frame_cache.ensure(requests)) as updates:
                for update in updates:
                    self._record(update)
                    sound_files = [file for file in update.finished if not file.error]
                    undecoded = [file.path for file in sound_files if not file.windows]
                    to_ask_again = [path for path in undecoded if path in lacking_frames]
                    paths += to_ask_again
                    files_to_caption += [file for file in sound_files if file.pictures]
                    advance(update.files_done - len(to_ask_again))
                    yield WORKING
        return files_to_caption

    def _request(
        self,
        path: str,
        all_needs: Sequence[VideoNeeds],
        models: Sequence[SuiteModel],
        with_pictures: bool,
    ) -> FileRequest:
        """Ask for the frames that each model lacks, and once for all the captioners' pictures."""
        frames = self._missing_vectors(path, all_needs, models)
        captions = self._missing_captions(path, all_needs) if with_pictures else []
        if captions:
            samplings = dict.fromkeys(request.sampling for request in captions)
            frames[WHOLE_PICTURES] = FrameRequest(tuple(samplings), None)
        identity = self._files.known.get(path)
        digest = identity.digest if identity else None
        return FileRequest(path, self._files.stamps[path], digest, frames)

    def _record(self, update: Update) -> None:
        """Commit what an update says of its finished files: hashes, failures and sampled times."""
        self.frames_encoded += update.frame_count
        for file in update.finished:
            if file.digest and file.path not in self._files.known:
                self._files.add(file.path, file.digest)
            if file.error:
                self.failed_videos[file.path] = file.error.reason
            elif file.windows:
                self.videos_decoded += 1
                self._keep_sampled_times(file)
        self._cache.commit()

    def _keep_sampled_times(self, file: FileResult) -> None:
        for request_name, windows in file.windows.items():
            for sampling in windows:
                times_us = file.sampled_times(request_name, sampling)
                self._cache.put(times_us, "times", self.content_key(file.path), sampling)

    def _write_captions(self, files: Sequence[FileResult], videos: PendingVideos) -> Work[None]:
        files_by_request: dict[_CaptionRequest, list[FileResult]] = defaultdict(list)
        for file in files:
            for request in self._missing_captions(file.path, videos[file.path]):
                files_by_request[request].append(file)

        for (captioner, sampling), its_files in files_by_request.items():
            with self._recording_failure_of(captioner):
                for start in range(0, len(its_files), captioner.batch_size):
                    batch = its_files[start : start + captioner.batch_size]
                    # The time counts for the caption tasks, whichever task had the videos decoded.
                    tasks = tuple(_first_caption_task(videos[file.path]) for file in batch)
                    yield Activity("working", charged_to=tasks)
                    self._caption_batch(captioner, sampling, batch)

    def _caption_batch(
        self, captioner: Captioner, sampling: Sampling, files: Sequence[FileResult]
    ) -> None:
        captions = captioner.write([file.sampled_pictures(sampling) for file in files])
        for file, caption in zip(files, captions, strict=True):
            content_key = self.content_key(file.path)
            self._cache.put(caption, "caption", captioner.recipe, content_key, sampling)
        self.captions_written += len(files)
        self._cache.commit()

    def _recording_failure_of(self, model: OpenModel) -> AbstractContextManager[None]:
        return on_model_fault(partial(self.failed_models.__setitem__, model))


def _first_caption_task(all_needs: Sequence[VideoNeeds]) -> str:
    return next(needs.task for needs in all_needs if needs.captioners)


class _FileIdentities:
    """The stamp of each file of a run, and the identity of each that has been hashed."""

    def __init__(self, cache: ResultCache) -> None:
        # A file is stamped once. If it then changes, its new frames must not get the old digest.
        self.stamps: dict[str, Stamp] = {}
        self.known: dict[str, _VideoIdentity] = {}
        self._cache = cache
        self._decoder = Decoder()
        self._began_ns = time.time_ns()  # before any file is stamped or hashed

    def close(self) -> None:
        self._decoder.close()

    def recognise(self, path: str) -> None:
        """Stamp a file once, and take its identity if an earlier run hashed it as it is now."""
        if path in self.stamps:
            return
        stamp = stamp_file(path)
        self.stamps[path] = stamp
        entry = self._cache.get("digest", os.path.abspath(path), stamp)
        if not entry or touched_since(path, entry["checked_ns"]):
            return
        digest = bytes.fromhex(entry["sha256"])
        content_key = self._kept_content_key(digest)
        if not content_key:  # an earlier revision read it, and may have shown other pictures
            content_key = self._make_content_key(digest, self._decoder.revision(path, stamp))
        self.known[path] = _VideoIdentity(digest, content_key)

    def add(self, path: str, digest: bytes) -> None:
        """Take the identity of a file that was hashed just now, and keep it for later runs."""
        entry = {"sha256": digest.hex(), "checked_ns": self._began_ns}
        self._cache.put(entry, "digest", os.path.abspath(path), self.stamps[path])
        content_key = self._kept_content_key(digest)
        if not content_key:
            content_key = self._make_content_key(digest, CURRENT_REVISION)
        self.known[path] = _VideoIdentity(digest, content_key)

    def _kept_content_key(self, digest: bytes) -> bytes | None:
        content_key: bytes | None = self._cache.get("content", CURRENT_REVISION, digest)
        return content_key

    def _make_content_key(self, digest: bytes, revision: int) -> bytes:
        """Make and keep the key of a video whose pictures last changed in this `revision`."""
        content_key = digest
        if revision != FIRST_REVISION:
            content_key = hashlib.sha256(b"%b revision %d" % (digest, revision)).digest()
        self._cache.put(content_key, "content", CURRENT_REVISION, digest)
        return content_key
