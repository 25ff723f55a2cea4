"""The image tower on OpenVINO's CPU plug-in, from the ONNX export. Texts stay on ONNX Runtime."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes._onnxruntime import OnnxRuntime
from reelvec.runtimes._openvino_graph import count_tokens, keep_pooled_token, quantise_weights
from reelvec.runtimes._openvino_import import core
from reelvec.runtimes.base import Backend, Precision
from reelvec.runtimes.exports import export_image_tower

# With fewer tokens for each core the products wait for their weights; more only add to latency.
_CORE_TOKENS, _MAX_CORE_FRAMES = 384, 8
_INT8_GROUP = 128  # inputs that share a scale: one outlier spoils no more than these
# Two inferences at once in a process make OpenVINO 2026.5 give wrong vectors in silence, now and
# then: on streams of one model or on two models, with fixed shapes or asynchronous requests too.
_ALONE = threading.Lock()


def read_graph(path: Path, precision: Precision) -> Any:
    graph = core.read_model(path)
    keep_pooled_token(graph)
    if precision == "int8":
        quantise_weights(graph)
    return graph


class Tower:
    """A compiled graph on `threads` cores. Its vectors can be trusted only under `_ALONE`."""

    def __init__(self, graph: Any, precision: Precision, threads: int) -> None:
        if precision.upper() not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise ModelError(f"this CPU has no {precision} instructions")
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _INT8_GROUP if precision == "int8" else 0,
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # two programs would pin themselves to the same cores
        }
        self._request = core.compile_model(graph, "CPU", settings).create_infer_request()

    def __call__(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        vectors: NDArray[np.float32] = self._request.infer([batch])[0]
        return vectors


class OpenVinoRuntime:
    """One batch at a time, on all the cores."""

    concurrency = 1

    def __init__(self, backend: Backend, model: Model, cores: int, progress: Progress) -> None:
        self.batch_size = self._cores = cores  # until the tower is loaded
        self._precision, self._model, self._progress = backend.precision, model, progress
        self.encode_tokens = OnnxRuntime(model, cores, progress, backend.quick_start).encode_tokens
        self._tower: Tower | None = None

    def load_image_tower(self) -> None:
        if self._tower is None:
            path = export_image_tower(self._model, "fp32", self._progress)
            with _ALONE:
                self._tower = self._tower or self._compile(path)

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        self.load_image_tower()
        assert self._tower
        with _ALONE:
            return self._tower(np.concatenate(parts))

    def _compile(self, path: Path) -> Tower:
        try:
            graph = read_graph(path, self._precision)
            frames = min(math.ceil(_CORE_TOKENS / count_tokens(graph)), _MAX_CORE_FRAMES)
            self.batch_size = self._cores * frames
            return Tower(graph, self._precision, self._cores)
        except RuntimeError as error:
            raise ModelError(
                f"cannot load {path}: {first_line(error)}; run `reelvec export --force`"
            ) from error
