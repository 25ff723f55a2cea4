"""The public `Engine`: a model, its backends and, if wanted, a store."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from reelvec.embedding import embed_files
from reelvec.errors import InputError, MediaError, ModelError
from reelvec.indexing import IndexRun
from reelvec.media.limits import check_frame_count
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models.model import Model
from reelvec.models.names import DEFAULT_MODEL, canonical_name
from reelvec.pipeline import Pipeline
from reelvec.progress import Progress
from reelvec.prompts import DEFAULT_TEMPLATE, check_text, label_prompts
from reelvec.results import (
    Classification,
    Classifications,
    Embeddings,
    Hit,
    IndexReport,
    Interrupted,
    LabelScore,
)
from reelvec.runtimes.base import Runtime
from reelvec.runtimes.plan import DeviceName, RuntimeName, check_option, make_plan, open_runtime
from reelvec.search.searcher import Searcher
from reelvec.store.reader import Reader, Settings, snapshot, snapshot_if_any
from reelvec.store.writer import open_writer
from reelvec_kernels import top_k, unit_length

PathLike = str | os.PathLike[str]
Preset = Literal["exact"]
_TEXTS_PER_BATCH = 16


@dataclass(frozen=True)
class _Encoder:
    model: Model
    runtime: Callable[[], Runtime]
    pipeline: Pipeline


class Engine:
    """Embeds, indexes, searches and classifies videos and images.

    `model` and `frames`, when left out, come from the store, or else are the defaults. Nothing is
    loaded until it is needed. Threads may share an engine; its runs over files take turns.
    """

    def __init__(
        self,
        store: PathLike | None = None,
        *,
        model: PathLike | None = None,
        frames: int | None = None,
        preset: Preset | None = None,
        device: DeviceName = "auto",
        runtime: RuntimeName = "auto",
        progress: bool = False,
    ) -> None:
        if frames is not None:
            check_frame_count(frames)
        check_option("preset", preset or "exact", get_args(Preset))
        self.plan = make_plan(device, runtime)
        self.store = None if store is None else Path(os.path.abspath(os.path.expanduser(store)))
        self._named_model = None if model is None else canonical_name(model)
        self._named_frames = frames
        self._progress = Progress(progress)
        self._searcher = Searcher(self.plan.search.name)
        self._encoder: _Encoder | None = None
        self._files_lock, self._search_lock, self._load_lock = (threading.Lock() for _ in range(3))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the decoder processes and free the model. They come back if the engine is used."""
        with self._files_lock, self._load_lock:
            if self._encoder:
                self._encoder.pipeline.close()
            self._encoder = None

    def index(self, paths: PathLike | Iterable[PathLike]) -> IndexReport:
        """Add new and changed files to the store, and drop those gone from the given folders.

        Bad files are listed in the report. Work is saved as it is done.
        """
        folder = self._need_store("index")
        with self._files_lock:
            with snapshot_if_any(folder) as reader:
                if reader is None:
                    _ = self._load(None).model.card  # an unknown model leaves no empty store
            with open_writer(folder) as writer:
                settings = writer.settings()
                encoder, resample = self._load(settings), self._named_frames is not None
                card, frames = encoder.model.card, self._frames(settings)
                run = IndexRun(writer, card, frames, resample, self.plan.backend)
                return run.run(_names(paths), encoder.pipeline, self._progress)

    def search(
        self,
        text: str | None = None,
        k: int = 10,
        *,
        like: PathLike | None = None,
        moments: bool = False,
    ) -> list[Hit]:
        """Return the `k` files that best match a text, or the video or image `like`, best first.

        Each file appears once, at its best window. With `moments`, every window may be a hit.
        """
        folder = self._need_store("search")
        _check_k(k)
        if (text is None) == (like is None):
            raise InputError("give either a text to search for or a file to be like")
        if text is not None:
            check_text(text, "the query", blank=False)
        with snapshot(folder) as reader:
            encoder = self._load(reader.settings())
        if text is not None:
            if np.array_equal(*encoder.model.tokenize([text, ""])):
                raise InputError(f"the query {text[:40]!r} is empty to this model: use words")
            query = self._embed_texts(encoder, [text])[0]
        else:
            query = self._embed_example(os.fspath(like or ""))
        with self._search_lock, snapshot(folder) as reader:
            self._load(reader.settings())
            return self._searcher.search(reader, query, k, moments)

    def embed(self, paths: PathLike | Iterable[PathLike]) -> Embeddings:
        """Return a unit vector for each file, however long. Folders are searched for media."""
        with self._files_lock, snapshot_if_any(self.store) as reader:
            settings = _settings(reader)
            encoder, frames = self._load(settings), self._frames(settings)
            card, pipeline = encoder.model.card, encoder.pipeline
            return embed_files(_names(paths), card, frames, pipeline, reader, self._progress)

    def embed_texts(self, texts: str | Iterable[str]) -> NDArray[np.float32]:
        """Return unit vectors, float32 [N, D]. Text past the model's context is cut off."""
        texts = _strings(texts)
        for text in texts:
            check_text(text, "a text", blank=True)
        with snapshot_if_any(self.store) as reader:
            encoder = self._load(_settings(reader))
        return self._embed_texts(encoder, texts)

    def classify(
        self,
        paths: PathLike | Iterable[PathLike],
        labels: Iterable[str],
        *,
        templates: str | Iterable[str] = DEFAULT_TEMPLATE,
        k: int = 5,
    ) -> Classifications:
        """Return each file's `k` best labels. Several templates are averaged for each label."""
        _check_k(k)
        names, forms = list(dict.fromkeys(_strings(labels))), _strings(templates)
        prompts = self.embed_texts(label_prompts(names, forms))
        classes = unit_length(prompts.reshape(len(names), len(forms), -1).mean(axis=1))

        def score(files: Embeddings) -> Classifications:
            scores, rows = (best.tolist() for best in top_k(files.vectors, classes, k))
            ranked = [
                Classification(path, [LabelScore(names[row], value) for row, value in best])
                for path, best in zip(files.paths, map(zip, rows, scores), strict=True)
            ]
            return Classifications(ranked, files.failed)

        try:
            return score(self.embed(paths))
        except Interrupted as stop:
            assert isinstance(stop.finished, Embeddings)
            raise Interrupted(score(stop.finished)) from None

    def _embed_texts(self, encoder: _Encoder, texts: list[str]) -> NDArray[np.float32]:
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        distinct = list(rows)
        vectors = np.empty((len(distinct), encoder.model.card.dimension), np.float32)
        progress = self._progress if len(distinct) > _TEXTS_PER_BATCH else Progress()
        with progress.stage("Encoding texts", len(distinct), "texts") as advance:
            for start in range(0, len(distinct), _TEXTS_PER_BATCH):
                ids = encoder.model.tokenize(distinct[start : start + _TEXTS_PER_BATCH])
                vectors[start : start + len(ids)] = encoder.runtime().encode_tokens(ids)
                advance(len(ids))
        if not np.isfinite(vectors).all():
            raise ModelError(f"model {encoder.model.name!r} gave a text vector that is not finite")
        return unit_length(vectors)[[rows[text] for text in texts]]

    def _embed_example(self, path: str) -> NDArray[np.float32]:
        if os.path.isdir(path):
            raise MediaError(path, "the example must be one file, not a folder")
        example = self.embed(path)
        if example.failed:
            raise MediaError(path, example.failed[0].reason)
        vector: NDArray[np.float32] = example.vectors[0]
        return vector

    def _load(self, settings: Settings | None) -> _Encoder:
        """Settle the model, and refuse it if the store was built with another."""
        with self._load_lock:
            if self._encoder is None:
                known = settings.card if settings else None
                name = self._named_model or (known.name if known else DEFAULT_MODEL)
                model = Model(name, self._progress, known)
                runtime = cache(partial(open_runtime, self.plan, model, self._progress))
                self._encoder = _Encoder(model, runtime, Pipeline(runtime, self.plan.cores))
            encoder = self._encoder
        if settings and self.store:
            settings.check_space(encoder.model.card, self.store)
        return encoder

    def _frames(self, settings: Settings | None) -> int:
        return self._named_frames or (settings.frames if settings else DEFAULT_FRAMES)

    def _need_store(self, verb: str) -> Path:
        if self.store is None:
            raise InputError(f"`{verb}` needs a store: use Engine(store=FOLDER)")
        return self.store


def _settings(reader: Reader | None) -> Settings | None:
    return reader.settings() if reader else None


def _names(paths: PathLike | Iterable[PathLike]) -> list[str]:
    names = [os.fsdecode(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if "" in names:  # as from an unset shell variable; it would resolve to the working folder
        raise InputError("a path is empty")
    return names


def _strings(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _check_k(k: int) -> None:
    if k < 1:
        raise InputError(f"k must be at least 1, not {k}")
