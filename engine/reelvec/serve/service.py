"""The engine as the routes see it: each kind of work waits in a queue of its own.

So a text never waits behind a video, and a search never waits behind a thumbnail.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.sampling import MICROSECONDS
from reelvec.pipeline.files import FileRunner
from reelvec.results import Embeddings, Hit, Item, Scene
from reelvec.search.searcher import best_frame_seconds
from reelvec.serve import ServerSettings
from reelvec.serve.batching import BatchingQueue
from reelvec.serve.middleware import ServerMetrics
from reelvec.serve.protocol import ApiError, Upload
from reelvec.serve.writes import Write, Written, apply_writes
from reelvec.store.filters import NO_FILTER, passing_windows
from reelvec.store.reader import StoreReader, snapshot
from reelvec.system import usable_cores

T = TypeVar("T")
Vector = NDArray[np.float32]
_TEXT_BATCH_ON_CPU = 8  # small, since a query may have to wait for one batch
_TEXT_BATCH_ON_GPU = 128
_WRITE_BATCH = 32  # large, since the encoder idles while a batch starts and ends
_MAX_WAITING_CALLS = 256
_MAX_BACKGROUND_THREADS = 8
_SAMPLED_SCENES = 256  # from which a query's score for an unrelated scene is estimated
_UNRELATED_QUANTILE = 0.25  # below the median, since half of a small store may match
_MATCH_SHARE = 2 / 3  # of the way from that score to the best hit's


class EmbeddedInput(NamedTuple):
    """The unit vector of a text or a file. For a text, `tokens` is how many the model read."""

    vector: Vector
    tokens: int = 0


class ScoredScene(NamedTuple):
    """A scene of a file, with its cosine to a query. `seconds` is the time of its best frame."""

    score: float
    seconds: float
    start_seconds: float
    end_seconds: float


class Service:
    """An engine behind its queues. A call raises `QueueFull` if its queue has no room.

    Attributes:
        card: The card of the model that is served.
        model_name: What the API calls that model. For a local one, it is only the folder's name.
        texts: The queue of texts to embed. Search queries go first in it.
        files: The queue of uploads to embed or classify.
        examples: The queue of uploads to search by.
        scenes: The queue of uploads to cut into scenes.
        writes: The queue of changes to the store.
    """

    def __init__(self, engine: Engine, settings: ServerSettings, metrics: ServerMetrics) -> None:
        self._engine = engine
        self._loader = engine.loader
        self._metrics = metrics
        encoder = self._loader.current()
        self.card = encoder.card
        name = self.card.name
        self.model_name = os.path.basename(name) if os.path.isabs(name) else name
        # A runner does one run at a time. With a second one on the same loaded model, a search by
        # example does not wait for a batch of files.
        self._example_runner = FileRunner(self._loader, engine.ray)
        self._thread_state = threading.local()
        self._decoders: list[Decoder] = []
        self._queues: list[BatchingQueue[Any, Any]] = []

        cores = usable_cores()
        is_on_gpu = encoder.plan.backends[0].gpu is not None
        self.texts: BatchingQueue[str, EmbeddedInput] = self._open_queue(
            "texts",
            self._embed_texts,
            settings.text_queue,
            batch_size=_TEXT_BATCH_ON_GPU if is_on_gpu else _TEXT_BATCH_ON_CPU,
        )
        self.files: BatchingQueue[Upload, EmbeddedInput] = self._open_queue(
            "files",
            partial(_embed_uploads, engine.embed),
            settings.file_queue,
            batch_size=2 * cores,
            background=True,
        )
        self.examples: BatchingQueue[Upload, EmbeddedInput] = self._open_queue(
            "examples",
            partial(_embed_uploads, self._example_runner.embed),
            settings.file_queue,
            batch_size=cores,
            # OpenVINO's threads serve both kinds of file, at the priority of whichever starts them.
            background=any(name.startswith("openvino") for name in encoder.plan.image_backends),
        )
        self.scenes: BatchingQueue[Upload, list[Scene]] = self._open_queue(
            "scenes", self._cut_scenes, settings.file_queue, background=True
        )
        self.writes: BatchingQueue[Write, Written] = self._open_queue(
            "writes",
            partial(apply_writes, engine),
            settings.file_queue,
            batch_size=_WRITE_BATCH,
            background=True,
        )
        self._search_calls = self._open_queue("searches", _call_each, _MAX_WAITING_CALLS)
        self._background_calls = self._open_queue(
            "views",
            _call_each,
            _MAX_WAITING_CALLS,
            threads=min(cores, _MAX_BACKGROUND_THREADS),
            background=True,
        )

    def close(self) -> None:
        for queue in self._queues:
            queue.close()
        for decoder in self._decoders:
            decoder.close()
        self._example_runner.close()

    def require_store(self) -> Path:
        """Return the store's folder, or raise a 404 if the server has none."""
        if self._engine.store is None:
            raise ApiError(404, "this server has no store: start it with --store")
        return self._engine.store

    def check_health(self) -> None:
        """Raise if the store cannot be read, or has been replaced by one of another model."""
        if self._engine.store:
            with snapshot(self._engine.store) as reader:
                self._loader.for_settings(reader.settings())

    async def embed_query(self, text: str) -> Vector:
        """Return a search text's vector, ahead of any other texts that wait."""
        self._loader.latest().check_query(text)
        [embedded] = await self.texts.run([text], urgent=True)
        return embedded.vector

    async def search(self, **options: Any) -> list[Hit]:
        """Return the hits of `Engine.search`."""
        return await self.on_search_thread(partial(self._engine.search, **options))

    async def item(self, id: str) -> Item | None:
        """Return `Engine.item`. It waits for no write."""
        self.require_store()
        return await self.on_search_thread(partial(self._engine.item, id))

    async def other_scenes(
        self, hits: list[Hit], query: Vector, best_score: float, min_score: float, count: int
    ) -> list[list[ScoredScene]]:
        """Return, for each hit, the `count` best of its file's other scenes that match a query.

        `query` has unit length, and `best_score` is the score of the search's very first hit.
        """

        def read_scenes() -> list[list[ScoredScene]]:
            with snapshot(self.require_store()) as reader:
                least_score = max(min_score, _least_matching_score(reader, query, best_score))
                return [_other_scenes(reader, hit, query, least_score, count) for hit in hits]

        return await self.on_search_thread(read_scenes)

    async def on_search_thread(self, function: Callable[[], T]) -> T:
        """Call a function on the thread that runs searches. It is for quick reads of the store."""
        [result] = await self._search_calls.run([function])
        return cast(T, result)

    async def in_background(self, function: Callable[[], T]) -> T:
        """Call a function on a thread of low priority, where it holds no search up."""
        [result] = await self._background_calls.run([function])
        return cast(T, result)

    async def with_decoder(self, function: Callable[[Decoder], T]) -> T:
        """Call a function in the background, and lend it that thread's decoder process."""
        return await self.in_background(lambda: function(self._decoder_of_this_thread()))

    def _open_queue(
        self, name: str, process_batch: Callable[[list[Any]], Any], capacity: int, **options: Any
    ) -> BatchingQueue[Any, Any]:
        """Start a queue that reports to the metrics, and that `close` will close."""
        queue = BatchingQueue[Any, Any](
            name, process_batch, capacity, on_batch=self._metrics.count_batch, **options
        )
        self._metrics.queue_depth.labels(name).set_function(lambda: len(queue))
        self._queues.append(queue)
        return queue

    def _decoder_of_this_thread(self) -> Decoder:
        decoder: Decoder | None = getattr(self._thread_state, "decoder", None)
        if decoder is None:
            decoder = self._thread_state.decoder = Decoder()
            self._decoders.append(decoder)
        return decoder

    def _cut_scenes(self, uploads: list[Upload]) -> list[list[Scene]]:
        [upload] = uploads
        try:
            return [self._engine.scenes(upload.path)]
        except MediaError as error:
            raise upload.relabel(error) from None

    def _embed_texts(self, texts: list[str]) -> list[EmbeddedInput]:
        encoder = self._loader.current()
        return list(map(EmbeddedInput, encoder.embed_texts(texts), encoder.count_tokens(texts)))


def _least_matching_score(reader: StoreReader, query: Vector, best_score: float) -> float:
    """Return the score from which a scene counts as matching a query.

    No fixed cosine would do: under SigLIP2 a text's match scores about 0.13, and a scene that is
    unrelated to an image 0.68. So the bound lies between an unrelated scene's score and the best.
    """
    spread_ids = np.linspace(1, reader.newest_window(), _SAMPLED_SCENES).astype(int)
    sample = passing_windows(reader, NO_FILTER, np.unique(spread_ids).tolist())
    scores = [float(window.vector @ query) for window in sample] or [0.0]
    unrelated_score = float(np.quantile(scores, _UNRELATED_QUANTILE))
    return unrelated_score + _MATCH_SHARE * (best_score - unrelated_score)


def _other_scenes(
    reader: StoreReader, hit: Hit, query: Vector, least_score: float, count: int
) -> list[ScoredScene]:
    """Return the best scenes of a hit's file that reach a score, less the hit's own, best first."""
    hit_start_us = round(hit.start_seconds * MICROSECONDS)
    others = [window for window in reader.item_windows(hit.id) if window.start_us != hit_start_us]
    matching = [window for window in others if window.vector @ query >= least_score]
    matching.sort(key=lambda window: window.vector @ query, reverse=True)
    best = matching[:count]
    seconds = best_frame_seconds(reader, best, query)
    return [
        ScoredScene(
            score=float(window.vector @ query),
            seconds=seconds[window.id],
            start_seconds=window.start_us / MICROSECONDS,
            end_seconds=window.end_us / MICROSECONDS,
        )
        for window in best
    ]


def _embed_uploads(
    embed: Callable[[list[str]], Embeddings], uploads: list[Upload]
) -> list[EmbeddedInput | MediaError]:
    """Return each upload's vector, or an error that names it by its label and not by its path."""
    embeddings = embed([upload.path for upload in uploads])
    vectors = dict(zip(embeddings.paths, embeddings.vectors, strict=True))
    reasons = {failure.path: failure.reason for failure in embeddings.failed}
    results: list[EmbeddedInput | MediaError] = []
    for upload in uploads:
        path = upload.path
        if path in vectors:
            results.append(EmbeddedInput(vectors[path]))
        else:
            error = MediaError(path, reasons[path], lasting=path in embeddings.bad_content)
            results.append(upload.relabel(error))
    return results


def _call_each(functions: list[Callable[[], Any]]) -> list[Any]:
    return [function() for function in functions]
