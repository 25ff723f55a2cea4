"""The OpenVINO backend, which runs the image tower on a CPU."""

import math
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Precision
from reelvec.runtimes.exports import unloadable_export
from reelvec.runtimes.onnx_runtime import OnnxRuntime
from reelvec.runtimes.quantised import cpu_image_graph

if TYPE_CHECKING:
    from openvino import Model as Graph

# Importing OpenVINO reports to Intel, unless it finds its telemetry package missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino: Any = import_module("openvino")
core = openvino.Core()  # one, and kept: its plug-in and threads then stay loaded

# With fewer tokens for each core the products wait for their weights; more only add to latency.
_TOKENS_PER_CORE = 384
_MAX_FRAMES_PER_CORE = 8
_MAX_STREAMS = 4  # with more, a lone photo would have too small a share of the cores
_LAYER_NORM = "MVN"  # mean-variance normalisation


class _Turns:
    """Lets inferences run side by side, and work that generates kernels run alone.

    OpenVINO 2026.5 generates kernels when it compiles a graph, and when a stream first meets a
    shape. If two threads of a process do that at once, it now and then gives wrong vectors from
    then on, in silence.
    """

    def __init__(self) -> None:
        self._door = threading.Lock()  # held while one waits to be alone, so that it gets its turn
        self._change = threading.Condition()
        self._running = 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._change:
                self._change.wait_for(lambda: not self._running)
            yield

    @contextmanager
    def beside_others(self) -> Iterator[None]:
        with self._door, self._change:
            self._running += 1
        try:
            yield
        finally:
            with self._change:
                self._running -= 1
                self._change.notify()


_TURNS = _Turns()


class OpenVinoTower:
    """A graph that is compiled for some cores, which its streams share. Threads may call it.

    OpenVINO ties a stream to the thread that calls it. So each stream has a thread of its own here,
    which knows the shapes that the stream has met.
    """

    def __init__(self, path: Path, precision: Precision, cores: int) -> None:
        has_bf16 = precision.endswith("bf16")
        if has_bf16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise ModelError("this CPU has no bf16 instructions")
        self.streams = max(count for count in range(1, _MAX_STREAMS + 1) if cores % count == 0)
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": self.streams,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # two programs would pin themselves to the same cores
        }
        with _TURNS.alone():
            graph = core.read_model(path)
            self.tokens = _count_tokens(graph)
            self._compiled = core.compile_model(graph, "CPU", settings)
        self._threads = ThreadPoolExecutor(self.streams)
        self._stream = threading.local()

    def __call__(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        return self._threads.submit(self._infer, batch).result()

    def _infer(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        stream = self._stream
        if not hasattr(stream, "request"):
            with _TURNS.alone():
                stream.request = self._compiled.create_infer_request()
                stream.shapes = set()
        with _TURNS.beside_others() if batch.shape in stream.shapes else _TURNS.alone():
            vectors: NDArray[np.float32] = stream.request.infer([batch])[0]
        stream.shapes.add(batch.shape)
        return vectors


class OpenVinoRuntime:
    """The `Runtime` that encodes a small batch of frames on each stream. Its texts have fp32."""

    def __init__(
        self, backend: Backend, model: EmbeddingModel, cores: int, progress: Progress
    ) -> None:
        self.batch_size = 1  # until the tower is loaded
        self.concurrency = 1
        self._backend = backend
        self._cores = cores
        self._model = model
        self._progress = progress
        self._tower: OpenVinoTower | None = None
        self._lock = threading.Lock()
        self._text_runtime = OnnxRuntime(Backend("onnxruntime"), model, cores, progress)

    def load_image_tower(self) -> None:
        with self._lock:
            if self._tower is None:
                self._tower = self._compile()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        self.load_image_tower()
        assert self._tower
        return self._tower(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._text_runtime.encode_tokens(ids)

    def _compile(self) -> OpenVinoTower:
        """Compile the export, and fit the batch size to the number of tokens in a frame."""
        path = cpu_image_graph(self._model, self._backend, self._progress)
        try:
            tower = OpenVinoTower(path, self._backend.precision, self._cores)
        except RuntimeError as error:
            raise unloadable_export(path, error) from error
        frames_per_core = min(math.ceil(_TOKENS_PER_CORE / tower.tokens), _MAX_FRAMES_PER_CORE)
        self.batch_size = frames_per_core * self._cores // tower.streams
        self.concurrency = tower.streams
        return tower


def _count_tokens(graph: "Graph") -> int:
    """Return how many tokens a frame becomes, or 1 for a tower that is no transformer."""
    for node in graph.get_ordered_ops():
        shape = node.output(0).get_partial_shape()
        if node.get_type_name() == _LAYER_NORM and shape.rank == 3:
            _, tokens, _ = shape
            return int(max(tokens.get_min_length(), 1))
    return 1
