"""Runs that give one answer for each file: a vector, scenes, labels or a caption."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError, MediaError
from reelvec.io.reading import path_text
from reelvec.media.discovery import Listing, Shard, list_media
from reelvec.media.files import Stamp, stored_path
from reelvec.media.memory import MediaInput, Spool
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import DEFAULT_FRAMES, MICROSECONDS, WINDOW_US, Sampling, Window
from reelvec.pipeline import WHOLE_PICTURES, FileRequest, FileResult, Pipeline
from reelvec.pipeline.cluster import Cluster
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.loader import EncoderLoader
from reelvec.pipeline.run import LocalPipeline
from reelvec.results import (
    Caption,
    Captions,
    Classification,
    Classifications,
    Embeddings,
    Failure,
    Interrupted,
    LabelScore,
    Scene,
)
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.encoder import Encoder, open_scorer
from reelvec.runtimes.prompts import QA_PROMPT, check_text, label_prompts
from reelvec.store.frames import StoredFrames
from reelvec.store.reader import StoreReader, snapshot_if_any
from reelvec.store.records import FRAME_DTYPE
from reelvec.store.scenes import cut_scenes, pool_windows
from reelvec_kernels import pool_videos, unit_length

T = TypeVar("T")
ResultT = TypeVar("ResultT", Embeddings, Classifications, Captions)
# Several files' raw frame vectors [N, D] and their offsets [files + 1], to an answer for each.
Reduce = Callable[[NDArray[np.float32], NDArray[np.int64]], Iterable[T]]
_PACKED_ANSWERS = 100  # from here on, sharing the question pays for loading torch


class _EncodedVideo(NamedTuple):
    """A file's windows, and the raw vectors [N, D] of their samples."""

    windows: list[Window]
    vectors: NDArray[np.float32]


_Answer = Callable[[list[_EncodedVideo]], Iterable[T]]  # gives an answer for each


@dataclass
class _Answers(Generic[T]):
    """The answers so far for a listing's files."""

    listing: Listing
    spool: Spool
    by_path: dict[str, T] = field(default_factory=dict)
    errors: dict[str, MediaError] = field(default_factory=dict)
    was_interrupted: bool = False

    def note_errors(self, files: Iterable[FileResult]) -> list[FileResult]:
        """Record the files that failed, and return the others."""
        good = []
        for file in files:
            if file.error:
                self.errors[file.path] = file.error
            else:
                good.append(file)
        return good

    def named(self) -> list[tuple[str, T]]:
        """Return the answers after their files' names, in the order in which those were given."""
        paths = [path for path in self.listing.order if path in self.by_path]
        return [(self.spool.name_of(path), self.by_path[path]) for path in paths]

    def failures(self) -> list[Failure]:
        failed = [Failure(path, error.reason) for path, error in self.errors.items()]
        return sorted(
            Failure(self.spool.name_of(each.path), self.spool.reworded(each.path, each.reason))
            for each in self.listing.failed + failed
        )

    def finish(self, result: ResultT) -> ResultT:
        """Return `result`, or after Ctrl-C raise `Interrupted` with it."""
        if self.was_interrupted:
            raise Interrupted(result)
        return result


class FileRunner:
    """Embeds, classifies and captions files, writing to no store. `index` borrows its pipeline.

    Runs take turns, by `lock`. Two runners may share a loader, and then do not wait for each other.
    With `ray`, a cluster's address, frames are decoded and encoded there.
    """

    def __init__(self, loader: EncoderLoader, ray: str | None = None) -> None:
        self.lock = threading.Lock()
        self._ray = ray
        self._loader = loader
        self._progress = loader.progress
        self._pipelines: dict[Encoder, Pipeline] = {}  # only the latest
        self._captioners: dict[tuple[str, str | None], Captioner] = {}  # only the latest

    def close(self) -> None:
        with self.lock:
            self._close_pipeline()
            self._captioners.clear()

    def pipeline(self, encoder: Encoder) -> Pipeline:
        """Return the pipeline for an encoder. Hold `lock` while using it."""
        if encoder not in self._pipelines:
            self._close_pipeline()
            if self._ray:
                cards = {encoder.name: encoder.card}
                self._pipelines[encoder] = Cluster(self._ray, cards, encoder.request)
            else:
                self._pipelines[encoder] = LocalPipeline({encoder.name: encoder})
        return self._pipelines[encoder]

    def embed(self, media: Sequence[MediaInput], shard: Shard | None = None) -> Embeddings:
        answers = self._answer_files(media, partial(_reduce_together, pool_videos), shard)
        done = answers.named()
        vectors = np.array([vector for _, vector in done], np.float32)
        lasting = {path for path, error in answers.errors.items() if error.lasting}
        result = Embeddings(
            paths=[name for name, _ in done],
            vectors=vectors.reshape(len(done), self._loader.latest().card.dimension),
            failed=answers.failures(),
            passed_over=answers.listing.count_passed_over(),
            bad_content=set(map(answers.spool.name_of, lasting.union(answers.listing.empty))),
        )
        return answers.finish(result)

    def embed_one(self, media: MediaInput) -> NDArray[np.float32]:
        """Return one file's unit vector, or raise `MediaError`."""
        pool: _Answer[NDArray[np.float32]] = partial(_reduce_together, pool_videos)
        return self._answer_one(media, pool)

    def scenes(self, media: MediaInput) -> list[Scene]:
        """Return one file's scenes, or raise `MediaError`."""
        return self._answer_one(media, lambda videos: map(_scenes_of, videos), WINDOW_US)

    def classify(
        self, media: Sequence[MediaInput], labels: list[str], templates: list[str], k: int
    ) -> Classifications:
        prompts = label_prompts(labels, templates)
        encoder = self._loader.current()
        by_label = encoder.embed_texts(prompts).reshape(len(labels), len(templates), -1)
        score = open_scorer(unit_length(by_label.mean(axis=1)), k, encoder.device_plan.scoring_gpu)

        def rank(frames: NDArray[np.float32], offsets: NDArray[np.int64]) -> list[list[LabelScore]]:
            scores, rows = score(frames, offsets)
            return [_label_scores(labels, *best) for best in zip(rows, scores, strict=True)]

        answers = self._answer_files(media, partial(_reduce_together, rank))
        ranked = [Classification(*answer) for answer in answers.named()]
        passed_over = answers.listing.count_passed_over()
        return answers.finish(Classifications(ranked, answers.failures(), passed_over))

    def ask(self, media: MediaInput, question: str, choices: list[str], k: int) -> list[LabelScore]:
        if not choices:
            raise InputError("there are no answers to choose from")
        check_text(question, "the question", blank=False)
        for choice in choices:
            check_text(choice, "an answer", blank=False)
        video = self.embed_one(media)
        texts = self._loader.latest().text_encoder(packed=len(choices) >= _PACKED_ANSWERS)
        [vectors] = texts.embed_answers([QA_PROMPT.format(question=question, answer="")], choices)
        scores, rows = open_scorer(vectors, k)(video[None], np.array([0, 1]))
        return _label_scores(choices, rows[0], scores[0])

    def caption(self, media: Sequence[MediaInput], model: str, prompt: str | None) -> Captions:
        if prompt is not None:
            check_text(prompt, "the prompt", blank=False)
        with Spool() as spool, self.lock:
            listing = list_media(spool.paths_of(media))
            if (model, prompt) not in self._captioners:
                captioner = Captioner(model, self._loader.request, self._progress, prompt)
                self._captioners = {(model, prompt): captioner}
            answers = _Answers[str](listing, spool)
            try:
                self._write_captions(self._captioners[model, prompt], answers)
            except KeyboardInterrupt:
                answers.was_interrupted = True
        captions = [Caption(*answer) for answer in answers.named()]
        return answers.finish(Captions(captions, answers.failures()))

    def _answer_one(self, media: MediaInput, answer: _Answer[T], window_us: int | None = None) -> T:
        if isinstance(media, str | os.PathLike) and os.path.isdir(path_text(media)):
            raise MediaError(path_text(media), "it must be one file, not a folder")
        answers = self._answer_files([media], answer, window_us=window_us)
        if answers.was_interrupted:
            raise KeyboardInterrupt
        if failures := answers.failures():
            lasting = all(error.lasting for error in answers.errors.values())
            raise MediaError(failures[0].path, failures[0].reason, lasting)
        _, first_answer = answers.named()[0]
        return first_answer

    def _answer_files(
        self,
        media: Sequence[MediaInput],
        answer: _Answer[T],
        shard: Shard | None = None,
        window_us: int | None = None,
    ) -> _Answers[T]:
        """Apply `answer` to the files' frame vectors, taking from the store those that it has.

        With `window_us`, a long file gets its count of frames for each such stretch.
        """
        with Spool() as spool, self.lock, snapshot_if_any(self._loader.store) as store:
            paths = spool.paths_of(media)
            settings = store.settings() if store else None
            encoder = self._loader.for_settings(settings)
            sampling = replace(self._loader.sampling(settings), window_us=window_us)
            listing = list_media(paths)
            answers = _Answers[T](shard.of(listing) if shard else listing, spool)
            stores = {encoder.name: _reusable_frames(store, encoder)} if store else {}
            cache = FrameCache(self.pipeline(encoder), stores, self._progress, saves_frames=False)
            frames = {encoder.name: encoder.frame_request(sampling)}
            try:
                requests = [
                    FileRequest(path, stamp, _indexed_digest(store, path, stamp), frames)
                    for path, stamp in answers.listing.files.items()
                ]
                with (
                    self._progress.stage("Embedding", len(requests), "files") as advance,
                    closing(cache.ensure(requests)) as updates,
                ):
                    for update in updates:
                        files = answers.note_errors(update.finished)
                        videos = [_video_of(file, cache, encoder.name, sampling) for file in files]
                        done = (file.path for file in files)
                        answers.by_path.update(zip(done, answer(videos), strict=True))
                        advance(update.files_done)
            except KeyboardInterrupt:
                answers.was_interrupted = True
            return answers

    def _write_captions(self, captioner: Captioner, answers: _Answers[str]) -> None:
        """Decode a batch at a time, since whole pictures are large."""
        sampling = Sampling(self._loader.frames or DEFAULT_FRAMES)
        frames = {WHOLE_PICTURES: FrameRequest((sampling,), None)}
        files = answers.listing.files
        requests = [FileRequest(path, stamp, None, frames) for path, stamp in files.items()]
        with (
            closing(LocalPipeline({})) as pipeline,
            self._progress.stage("Captioning", len(requests), "files") as advance,
        ):
            cache = FrameCache(pipeline, {}, self._progress, saves_frames=False)
            for start in range(0, len(requests), captioner.batch_size):
                batch = requests[start : start + captioner.batch_size]
                finished = [file for update in cache.ensure(batch) for file in update.finished]
                if good := answers.note_errors(finished):
                    captions = captioner.write([file.sampled_pictures(sampling) for file in good])
                    answers.by_path.update(zip((file.path for file in good), captions, strict=True))
                advance(len(batch))

    def _close_pipeline(self) -> None:
        for pipeline in self._pipelines.values():
            pipeline.close()
        self._pipelines.clear()


def _reusable_frames(store: StoreReader, encoder: Encoder) -> StoredFrames:
    """Return the store's frames, or with a named precision only those of the planned backends."""
    is_named = encoder.request.precision != "auto"
    return StoredFrames(store, encoder.recipe, encoder.plan.image_backends if is_named else None)


def _indexed_digest(store: StoreReader | None, path: str, stamp: Stamp) -> bytes | None:
    """Return a file's SHA-256, if the store has indexed the file as it is now."""
    item = store.item(stored_path(path)) if store else None
    if item and not item.failure and item.is_as_indexed(stamp):
        return item.digest
    return None


def _video_of(
    file: FileResult, cache: FrameCache, encoder: str, sampling: Sampling
) -> _EncodedVideo:
    return _EncodedVideo(file.windows[encoder][sampling], cache.vectors(file, encoder, sampling))


def _reduce_together(reduce: Reduce[T], videos: list[_EncodedVideo]) -> Iterable[T]:
    """Reduce several files' frame vectors in one call."""
    if not videos:
        return []
    offsets = np.cumsum([0, *(len(video.vectors) for video in videos)])
    return reduce(np.concatenate([video.vectors for video in videos]), offsets)


def _scenes_of(video: _EncodedVideo) -> list[Scene]:
    vectors = video.vectors.astype(FRAME_DTYPE)  # as a store rounds them, to get the same cuts
    scenes = cut_scenes(video.windows, vectors)
    return [
        Scene(scene.start_us / MICROSECONDS, scene.end_us / MICROSECONDS, vector)
        for scene, vector in zip(scenes, pool_windows(scenes, vectors), strict=True)
    ]


def _label_scores(
    labels: list[str], rows: NDArray[np.int64], scores: NDArray[np.float32]
) -> list[LabelScore]:
    pairs = zip(rows.tolist(), scores.tolist(), strict=True)
    return [LabelScore(labels[row], score) for row, score in pairs]
