"""The public `Engine`: a model, its backends and, if wanted, a store."""

import copy
import math
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelvec.arguments import PathLike, Paths, absolute_path, path_list, path_text, text_list
from reelvec.captioners.captioner import Captioner
from reelvec.captioning import caption_files
from reelvec.cluster import Cluster
from reelvec.embedding import Answers, Reduce, reduce_files
from reelvec.errors import InputError, MediaError
from reelvec.indexing import IndexRun
from reelvec.media.files import list_media
from reelvec.media.limits import check_frame_count
from reelvec.media.sampling import DEFAULT_FRAMES, Sampling
from reelvec.media.shards import Shard
from reelvec.metadata import Metadata
from reelvec.models.card import ModelCard
from reelvec.models.model import Model
from reelvec.models.names import DEFAULT_CAPTIONER, DEFAULT_MODEL, canonical_name
from reelvec.pipeline import Pipeline, Runner
from reelvec.progress import Progress
from reelvec.prompts import DEFAULT_TEMPLATE, QA_PROMPT, check_text, label_prompts
from reelvec.results import (
    Captions,
    Classification,
    Classifications,
    Embeddings,
    Hit,
    IndexReport,
    Interrupted,
    LabelScore,
)
from reelvec.runtimes.plan import Plan, cpu_plan
from reelvec.runtimes.pool import RuntimePool
from reelvec.runtimes.recipe import recipe_of
from reelvec.runtimes.request import DecoderName, Preset, Request, RuntimeName
from reelvec.search.searcher import Query, Searcher
from reelvec.search.upkeep import is_far_behind, update_index
from reelvec.store.filters import Filter
from reelvec.store.listing import check_prefix
from reelvec.store.reader import Reader, Settings, snapshot, snapshot_if_any
from reelvec.store.writer import open_writer
from reelvec.texts import PADDED_BATCH, TextEncoder
from reelvec_kernels import pool_videos, unit_length
from reelvec_kernels.scorer import open_scorer

T = TypeVar("T")
R = TypeVar("R", Embeddings, Classifications)
_PACKED_ANSWERS = 100  # from here on, sharing the question pays for loading torch


@dataclass(frozen=True)
class _Encoder:
    model: Model
    request: Request
    runtimes: RuntimePool
    pipeline: Runner

    @property
    def recipe(self) -> str:
        asked = self.request
        return recipe_of(self.model.card, asked.image_onnx, asked.decoder, asked.preset)


class Engine:
    """Embeds, indexes, searches and classifies videos and images.

    `model`, `frames` and `preset`, when left out, come from the store, or else are the defaults.
    Nothing is loaded until it is needed. Threads may share an engine; its runs over files take
    turns. `one_query` makes a text search start sooner, and each one slower. With `ray`, the
    address of a Ray cluster or "local", files are decoded and encoded there.
    """

    def __init__(
        self,
        store: PathLike | None = None,
        *,
        model: PathLike | None = None,
        frames: int | None = None,
        preset: Preset | None = None,
        device: str = "auto",
        runtime: RuntimeName = "auto",
        decoder: DecoderName = "auto",
        image_onnx: PathLike | None = None,
        progress: bool = False,
        one_query: bool = False,
        ray: str | None = None,
    ) -> None:
        if frames is not None:
            check_frame_count(frames)
        own_tower = None if image_onnx is None else os.path.abspath(path_text(image_onnx))
        self._request = Request(device, runtime, decoder, own_tower, one_query, preset or "exact")
        self._named_preset = preset
        self.store = None if store is None else absolute_path(store)
        self._named_model = None if model is None else canonical_name(path_text(model))
        self._named_frames = None if frames is None else int(frames)
        self._progress = Progress(progress)
        self._ray = ray
        self._searchers: dict[bool, Searcher] = {}  # by whether they are exact
        self._encoder: _Encoder | None = None
        self._captioners: dict[tuple[str, str | None], Captioner] = {}
        self._files_lock, self._search_lock, self._load_lock = (threading.Lock() for _ in range(3))

    @property
    def plan(self) -> Plan:
        """The backends and their reasons. A model's first use has to try them."""
        return self._current().runtimes.plan

    @property
    def card(self) -> ModelCard:
        """The model's name, its vectors' width, and what decides them."""
        return self._current().model.card

    def twin(self) -> "Engine":
        """Return an engine that shares this one's loaded model, and takes no turns with it."""
        twin, encoder = copy.copy(self), self._current()
        pipeline = self._runner(encoder.model, encoder.request, encoder.runtimes)
        twin._encoder = replace(encoder, pipeline=pipeline)
        twin._files_lock, twin._searchers, twin._captioners = threading.Lock(), {}, {}
        return twin

    def count_tokens(self, texts: str | Iterable[str]) -> list[int]:
        """Return how many tokens of each text the model reads."""
        model = self._model()
        ids = model.tokenize(text_list(texts))
        return np.maximum((ids != model.card.text.pad_id).sum(axis=1), 1).tolist()  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the decoder processes and free the model. They come back if the engine is used."""
        with self._files_lock, self._load_lock:
            if self._encoder:
                self._encoder.pipeline.close()
            self._encoder, self._captioners = None, {}
        with self._search_lock:
            self._searchers = {}

    def index(
        self,
        paths: Paths,
        *,
        prune: bool = False,
        shard: str | None = None,
        metadata: Metadata | Mapping[str, Mapping[str, Any]] | None = None,
    ) -> IndexReport:
        """Add new and changed files to the store, and drop those gone from the given folders.

        Bad files are listed in the report. Work is saved as it is done. With `prune`, every file
        that is gone leaves the results, wherever it was. `shard`, such as "3/8", takes one share
        of the files. `metadata`, by path, replaces what those files had. A file that was removed
        from the store comes back only if `paths` names the file itself.
        """
        folder, names = self._need_store("index"), path_list(paths)
        share = Shard.parse(shard) if shard else None
        facts = Metadata.of(metadata) if isinstance(metadata, Mapping) else metadata
        with self._files_lock:
            with snapshot_if_any(folder) as reader:
                if reader is None:
                    _ = self._load(None).model.card  # an unknown model leaves no empty store
            with open_writer(folder) as writer:
                settings = writer.settings()
                encoder, resample = self._load(settings), self._named_frames is not None
                card, sampling = encoder.model.card, self._sampling(settings, encoder)
                update = partial(update_index, writer, self.embed_texts, self._progress)

                def keep_up() -> None:
                    if is_far_behind(writer):
                        update()

                run = IndexRun(writer, card, encoder.recipe, sampling, resample, keep_up)
                report = run.run(names, encoder.pipeline, self._progress, prune, share, facts)
                try:
                    update()
                except KeyboardInterrupt:
                    raise Interrupted(report) from None
                return report

    def search(
        self,
        text: str | None = None,
        k: int = 10,
        *,
        like: PathLike | None = None,
        vector: ArrayLike | None = None,
        moments: bool = False,
        prefix: str | None = None,
        where: Mapping[str, Any] | None = None,
        min_score: float | None = None,
        offset: int = 0,
        exact: bool = False,
    ) -> list[Hit]:
        """Return the `k` files that best match a text, the file `like`, or a vector, best first.

        Each file appears once, at its best window. With `moments`, every window may be a hit.
        Hits have an absolute path that starts with `prefix`, and for each key of `where` its value
        or one of its list. A large store is searched approximately, unless `exact`.
        """
        folder, k, only = self._need_store("search"), _checked_k(k), Filter.make(prefix, where)
        if sum(given is not None for given in (text, like, vector)) != 1:
            raise InputError("give either a text to search for or a file to be like")
        if offset < 0 or (min_score is not None and math.isnan(min_score)):
            raise InputError("the offset must be at least 0, and the least score a number")
        if text is not None:
            vector = self._embed_query(folder, text)
        elif like is not None:
            with snapshot(folder):
                vector = self._embed_example(path_text(like))
        with self._search_lock, snapshot(folder) as reader:
            encoder = self._load(reader.settings())
            if exact not in self._searchers:
                backend = cpu_plan(self._request, "").search.name
                find_gpu = partial(_search_gpu, encoder.runtimes)
                self._searchers[exact] = Searcher(backend, find_gpu, exact)
            unit = _checked_vector(vector, encoder.model.card.dimension)
            floor = -math.inf if min_score is None else min_score
            hits = self._searchers[exact].search(
                reader, Query(unit, k, moments, only, floor, offset)
            )
            if not hits:
                check_prefix(reader, only.prefix)
            return hits

    def embed(self, paths: Paths, *, shard: str | None = None) -> Embeddings:
        """Return a unit vector for each file, however long. Folders are searched for media."""
        files, width = self._reduce(paths, pool_videos, shard), self.card.dimension
        vectors = np.array(files.values, np.float32).reshape(len(files.paths), width)
        result = Embeddings(
            files.paths, vectors, files.failed, files.passed_over, files.bad_content
        )
        return _if_whole(files, result)

    def check_query(self, text: str) -> None:
        """Raise `InputError` for a text that cannot be searched for."""
        check_text(text, "the query", blank=False)
        model = self._model()
        if np.array_equal(*model.tokenize([text, ""])):
            raise InputError(f"the query {text[:40]!r} is empty to this model: use words")

    def embed_texts(self, texts: str | Iterable[str]) -> NDArray[np.float32]:
        """Return unit vectors, float32 [N, D]. Text past the model's context is cut off."""
        texts = text_list(texts)
        for text in texts:
            check_text(text, "a text", blank=True)
        encoder, count = self._current(), len(set(texts))
        progress = self._progress if count > PADDED_BATCH else Progress()
        with progress.stage("Encoding texts", count, "texts") as advance:
            return TextEncoder(encoder.model, encoder.runtimes).embed(texts, advance)

    def classify(
        self,
        paths: Paths,
        labels: str | Iterable[str],
        *,
        templates: str | Iterable[str] = DEFAULT_TEMPLATE,
        k: int = 5,
    ) -> Classifications:
        """Return each file's `k` best labels. Several templates are averaged for each label."""
        k = _checked_k(k)
        names, forms = list(dict.fromkeys(text_list(labels))), text_list(templates)
        prompts = self.embed_texts(label_prompts(names, forms))
        classes = unit_length(prompts.reshape(len(names), len(forms), -1).mean(axis=1))
        score = open_scorer(classes, k, self._current().runtimes.device_plan.scoring_gpu)

        def rank(frames: NDArray[np.float32], offsets: NDArray[np.int64]) -> list[list[LabelScore]]:
            scores, rows = (best.tolist() for best in score(frames, offsets))
            return [
                [LabelScore(names[row], value) for row, value in best]
                for best in map(zip, rows, scores)
            ]

        files = self._reduce(paths, rank)
        ranked = list(map(Classification, files.paths, files.values))
        return _if_whole(files, Classifications(ranked, files.failed, files.passed_over))

    def ask(
        self, path: PathLike, question: str, choices: str | Iterable[str], *, k: int = 5
    ) -> list[LabelScore]:
        """Return the `k` answers to a question about one file that fit it best."""
        k, answers = _checked_k(k), list(dict.fromkeys(text_list(choices)))
        if not answers:
            raise InputError("there are no answers to choose from")
        check_text(question, "the question", blank=False)
        for answer in answers:
            check_text(answer, "an answer", blank=False)
        video, encoder = self._embed_example(path_text(path)), self._current()
        texts = TextEncoder(encoder.model, encoder.runtimes, len(answers) >= _PACKED_ANSWERS)
        [vectors] = texts.embed_answers([QA_PROMPT.format(question=question, answer="")], answers)
        scores, rows = open_scorer(vectors, k)(video[None], np.arange(2))
        return list(map(LabelScore, (answers[row] for row in rows[0]), scores[0].tolist()))

    def caption(
        self,
        paths: Paths,
        model: PathLike = DEFAULT_CAPTIONER,
        prompt: str | None = None,
    ) -> Captions:
        """Write a sentence about each file. The last captioning model stays loaded."""
        if prompt is not None:
            check_text(prompt, "the prompt", blank=False)
        with self._files_lock:
            key = path_text(model), prompt
            if key not in self._captioners:
                self._captioners = {key: Captioner(key[0], self._request, self._progress, prompt)}
            frames = self._named_frames or DEFAULT_FRAMES
            return caption_files(path_list(paths), self._captioners[key], frames, self._progress)

    def _embed_query(self, folder: Path, text: str) -> NDArray[np.float32]:
        check_text(text, "the query", blank=False)
        with snapshot(folder) as reader:
            encoder = self._load(reader.settings())
        self.check_query(text)
        return TextEncoder(encoder.model, encoder.runtimes).embed_query(text)

    def _reduce(self, paths: Paths, reduce: Reduce[T], shard: str | None = None) -> Answers[T]:
        share = Shard.parse(shard) if shard else None
        with self._files_lock, snapshot_if_any(self.store) as reader:
            settings = _settings(reader)
            encoder = self._load(settings)
            listing = list_media(path_list(paths))
            return reduce_files(
                share.of(listing) if share else listing,
                reduce,
                preprocess=encoder.model.card.preprocess,
                recipe=encoder.recipe,
                sampling=self._sampling(settings, encoder),
                pipeline=encoder.pipeline,
                store=reader,
                progress=self._progress,
            )

    def _embed_example(self, path: str) -> NDArray[np.float32]:
        if os.path.isdir(path):
            raise MediaError(path, "it must be one file, not a folder")
        example = self.embed(path)
        if example.failed:
            raise MediaError(path, example.failed[0].reason)
        vector: NDArray[np.float32] = example.vectors[0]
        return vector

    def _model(self) -> Model:
        """For its tokenizer. Once it is loaded, this does not open the store."""
        return (self._encoder or self._current()).model

    def _current(self) -> _Encoder:
        with snapshot_if_any(self.store) as reader:
            return self._load(_settings(reader))

    def _load(self, settings: Settings | None) -> _Encoder:
        """Settle the model, and refuse it if the store was built with another."""
        with self._load_lock:
            preset = self._named_preset or cast(Preset, settings.preset if settings else "exact")
            if self._encoder is None or self._encoder.request.preset != preset:
                known = settings.card if settings else None
                name = self._named_model or (known.name if known else DEFAULT_MODEL)
                model = self._encoder.model if self._encoder else Model(name, self._progress, known)
                request = replace(self._request, preset=preset)
                runtimes = RuntimePool(request, model, self._progress)
                pipeline = self._runner(model, request, runtimes)
                self._encoder = _Encoder(model, request, runtimes, pipeline)
            encoder = self._encoder
        if settings and self.store:
            settings.check_space(encoder.model.card, self.store)
        return encoder

    def _runner(self, model: Model, request: Request, runtimes: RuntimePool) -> Runner:
        return Cluster(self._ray, [model.card], request) if self._ray else Pipeline([runtimes])

    def _sampling(self, settings: Settings | None, encoder: _Encoder) -> Sampling:
        frames = self._named_frames or (settings.frames if settings else DEFAULT_FRAMES)
        return Sampling(frames, fast=encoder.request.preset == "fast")

    def _need_store(self, verb: str) -> Path:
        if self.store is None:
            raise InputError(f"`{verb}` needs a store: use Engine(store=FOLDER)")
        return self.store


def _if_whole(files: Answers[Any], result: R) -> R:
    if not files.whole:
        raise Interrupted(result)
    return result


def _search_gpu(runtimes: RuntimePool) -> int | None:
    plan = runtimes.device_plan
    gpu = plan.backends[0].gpu
    return gpu.index if gpu and plan.search.name == "faiss-gpu" else None


def _settings(reader: Reader | None) -> Settings | None:
    return reader.settings() if reader else None


def _checked_vector(given: ArrayLike | None, width: int) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        length = np.linalg.norm(vector := np.asarray(given, np.float32))
    if vector.shape != (width,) or not 0 < length < math.inf:
        raise InputError(f"the query must be {width} finite numbers, and not all zero")
    return unit_length(vector[None])[0]  # type: ignore[no-any-return]


def _checked_k(k: int) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r}")
    return int(k)
