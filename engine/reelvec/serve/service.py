"""The engine behind its queues. Texts have a thread of their own, so none waits behind a video."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.pipeline.files import FileRunner
from reelvec.serve import ServerSettings
from reelvec.serve.errors import Refusal
from reelvec.serve.lanes import Lane
from reelvec.serve.metrics import Metrics
from reelvec.system import usable_cores

T = TypeVar("T")
Vector = NDArray[np.float32]
_TEXT_BATCH = {"cpu": 8, "cuda": 128}  # a query may have to wait for one
_WAITING_JOBS = 256


class Upload(NamedTuple):
    path: str  # of a temporary file
    label: str  # what an error calls it


class Embedded(NamedTuple):
    vector: Vector
    tokens: int = 0


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings, metrics: Metrics) -> None:
        self.engine, self.card = engine, engine.card
        name = self.card.name
        self.model_name = os.path.basename(name) if os.path.isabs(name) else name
        self._example_runner = FileRunner(engine.loader, engine.ray)  # so none waits for a batch
        self._own = threading.local()
        self._decoders: list[Decoder] = []
        on_gpu, cores = engine.plan.backends[0].gpu is not None, usable_cores()
        lane = partial(Lane[Any, Any], on_batch=metrics.count_batch)
        batch_size = _TEXT_BATCH["cuda" if on_gpu else "cpu"]
        self.texts = lane("texts", self._embed_texts, settings.text_queue, batch_size)
        files = partial(_embed_files, engine)
        self.files = lane("files", files, settings.file_queue, 2 * cores, background=True)
        examples = partial(_embed_files, self._example_runner)
        # OpenVINO's threads serve both lanes, at the priority of whichever starts them.
        is_shared = engine.plan.runtime.name == "openvino"
        self.examples = lane("examples", examples, settings.file_queue, cores, background=is_shared)
        self._searches = lane("searches", _call_each, _WAITING_JOBS)
        self._views = lane(
            "views", _call_each, _WAITING_JOBS, threads=min(cores, 8), background=True
        )
        self._lanes = self.texts, self.files, self.examples, self._searches, self._views
        for own in self._lanes:
            metrics.waiting.labels(own.name).set_function(own.__len__)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        for decoder in self._decoders:
            decoder.close()
        self._example_runner.close()

    def need_store(self) -> Path:
        if self.engine.store is None:
            raise Refusal(404, "this server has no store: start it with --store")
        return self.engine.store

    async def with_store(self, job: Callable[[], T]) -> T:
        [result] = await self._searches.run([job])
        return result  # type: ignore[no-any-return]

    async def in_background(self, job: Callable[[], T]) -> T:
        [result] = await self._views.run([job])
        return result  # type: ignore[no-any-return]

    async def with_decoder(self, job: Callable[[Decoder], T]) -> T:
        def run() -> T:
            if not hasattr(self._own, "decoder"):
                self._own.decoder = Decoder()
                self._decoders.append(self._own.decoder)
            return job(self._own.decoder)

        return await self.in_background(run)

    def _embed_texts(self, texts: list[str]) -> list[Embedded]:
        encoder = self.engine.loader.current()
        return list(map(Embedded, encoder.embed_texts(texts), encoder.count_tokens(texts)))


def _embed_files(
    runner: Engine | FileRunner, uploads: list[Upload]
) -> Sequence[Embedded | Exception]:
    result = runner.embed([upload.path for upload in uploads])
    vectors = dict(zip(result.paths, result.vectors, strict=True))
    reasons = {failure.path: failure.reason for failure in result.failed}
    return [
        Embedded(vectors[path])
        if path in vectors
        else MediaError(label, reasons[path].replace(path, label), path in result.bad_content)
        for path, label in uploads
    ]


def _call_each(jobs: list[Callable[[], Any]]) -> list[Any]:
    return [job() for job in jobs]
