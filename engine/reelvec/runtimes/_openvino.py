"""The image tower on OpenVINO's CPU plug-in, from the ONNX export. Texts stay on ONNX Runtime."""

import math
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes._onnxruntime import OnnxRuntime
from reelvec.runtimes._openvino_graph import count_tokens, keep_pooled_token, quantise_weights
from reelvec.runtimes._openvino_import import openvino
from reelvec.runtimes.base import Backend, Precision
from reelvec.runtimes.exports import export_towers

# With fewer tokens in a batch the products wait for their weights; more only add to latency.
_BATCH_TOKENS = {"fp32": 192, "bf16": 384, "int8": 192}
_MAX_BATCH = 8
_INT8_GROUP = 128  # inputs that share a scale: one outlier spoils no more than these


def read_graph(path: Path, precision: Precision) -> Any:
    graph = openvino.Core().read_model(path)
    keep_pooled_token(graph)
    if precision == "int8":
        quantise_weights(graph)
    return graph


class Tower:
    """A compiled graph that `lanes` threads may call at once, each on one core.

    Its shape is fixed, and short batches are padded. With a free batch size and several streams,
    OpenVINO 2026.5 now and then leaves one stream giving wrong vectors for one size, in silence.
    """

    def __init__(self, graph: Any, precision: Precision, lanes: int, batch_size: int = 1) -> None:
        shape = graph.input(0).get_partial_shape()
        self._shape = [batch_size, *(size.get_length() for size in list(shape)[1:])]
        graph.reshape(self._shape)
        core = openvino.Core()
        if precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise ModelError(f"this CPU has no {precision} instructions")
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP if precision == "int8" else 0,
            "NUM_STREAMS": lanes,
            "INFERENCE_NUM_THREADS": lanes,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # two programs would pin themselves to the same cores
        }
        self._compiled = core.compile_model(graph, "CPU", settings)
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(lanes):
            self._idle.put(self._compiled.create_infer_request())

    def __call__(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        request, size = self._idle.get(), self._shape[0]
        try:
            batches = (
                np.resize(rows[at : at + size], self._shape) for at in range(0, len(rows), size)
            )
            return np.concatenate([request.infer([batch])[0] for batch in batches])[: len(rows)]
        finally:
            self._idle.put(request)


class OpenVinoRuntime:
    def __init__(self, backend: Backend, model: Model, cores: int, progress: Progress) -> None:
        self.lanes, self.batch_size = cores, 1  # until the tower is loaded
        self._asked_size = backend.batch_size
        self._precision, self._model, self._progress = backend.precision, model, progress
        self.encode_tokens = OnnxRuntime(model, cores, progress, backend.quick_start).encode_tokens
        self._tower: Tower | None = None
        self._lock = threading.Lock()

    def load_image_tower(self) -> None:
        with self._lock:
            self._tower = self._tower or self._load()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        self.load_image_tower()
        assert self._tower
        return self._tower(np.concatenate(parts))

    def _load(self) -> Tower:
        path = export_towers(self._model, self._progress) / "image.onnx"
        try:
            graph = read_graph(path, self._precision)
            best = min(math.ceil(_BATCH_TOKENS[self._precision] / count_tokens(graph)), _MAX_BATCH)
            self.batch_size = self._asked_size or best
            return Tower(graph, self._precision, self.lanes, self.batch_size)
        except RuntimeError as error:
            raise ModelError(
                f"cannot load {path}: {first_line(error)}; run `reelvec export --force`"
            ) from error
