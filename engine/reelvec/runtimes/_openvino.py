"""The OpenVINO backend, which runs on a CPU: the image tower, and the text tower in eight bits."""

import math
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.models.model import CacheError, EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Precision, Unsupported
from reelvec.runtimes.exports import unloadable_export
from reelvec.runtimes.quantised import cpu_image_graph
from reelvec.runtimes.text_tower import ExportedTextTower, TextGraph
from reelvec.system import cpu_name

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


class _Stream:
    """A stream's request, and the shapes that it has met."""

    def __init__(self) -> None:
        self.request: Any = None
        self.shapes: set[tuple[int, ...]] = set()


class _ThreadStream(_Stream, threading.local):
    """The stream of whichever thread looks at it."""


class OpenVinoTower:
    """A graph that is compiled for some cores, which its streams share. Threads may call it.

    OpenVINO ties a stream to the thread that calls it. So if there are several streams, each has a
    thread of its own here.
    """

    def __init__(self, path: Path, precision: Precision, cores: int, streams: int) -> None:
        has_bf16 = precision.endswith("bf16")
        if has_bf16 and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise Unsupported("this CPU has no bf16 instructions")
        self._settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # two programs would pin themselves to the same cores
        }
        self._compiled = self._load(path, precision)
        self._streams = streams
        self._lock = threading.Lock()
        self._only_stream = _Stream()
        self._threads: dict[int, ThreadPoolExecutor] = {}  # by process, as a fork has none of them
        self._thread_stream = _ThreadStream()

    def __call__(self, *inputs: NDArray[Any]) -> NDArray[np.float32]:
        with self._lock:
            if self._streams == 1:
                return self._infer(self._only_stream, inputs)
            threads = self._threads.setdefault(os.getpid(), ThreadPoolExecutor(self._streams))
        return threads.submit(self._infer, self._thread_stream, inputs).result()

    def count_tokens(self) -> int:
        """Return how many tokens an item becomes, or 1 for a tower that is no transformer."""
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            shape = node.output(0).get_partial_shape()
            if node.get_rt_info()["layerType"] == _LAYER_NORM and shape.rank == 3:
                _, tokens, _ = shape
                return int(max(tokens.get_min_length(), 1))
        return 1

    def _load(self, path: Path, precision: Precision) -> Any:
        with _TURNS.alone():
            return core.compile_model(core.read_model(path), "CPU", self._settings)

    def _infer(self, stream: _Stream, inputs: tuple[NDArray[Any], ...]) -> NDArray[np.float32]:
        if stream.request is None:
            with _TURNS.alone():
                stream.request = self._compiled.create_infer_request()
        shape = inputs[0].shape
        with _TURNS.beside_others() if shape in stream.shapes else _TURNS.alone():
            vectors: NDArray[np.float32] = stream.request.infer(list(inputs))[0]
        stream.shapes.add(shape)
        return vectors


class _KeptTower(OpenVinoTower):
    """A tower of the model cache whose compiled form is kept there too.

    In eight bits, compiling takes seven times as long as loading that form.
    """

    def _load(self, path: Path, precision: Precision) -> Any:
        compile_graph = partial(super()._load, path, precision)

        def build(folder: Path) -> None:
            (folder / "tower.blob").write_bytes(compile_graph().export_model().getbuffer())

        key = digest_of([path.parent.name, precision, openvino.__version__, cpu_name()])
        try:
            blob = cached_folder("compiled", key, build) / "tower.blob"
        except CacheError:
            return compile_graph()
        self._blob = np.memmap(blob, mode="c")  # OpenVINO reads its weights from here for good
        tensor = openvino.Tensor(self._blob, shared_memory=True)
        with _TURNS.alone():
            return core.import_model(tensor, "CPU", self._settings)


def count_streams(cores: int) -> int:
    """Return how many batches of frames to encode at once, each on an equal share of the cores."""
    return max(count for count in range(1, _MAX_STREAMS + 1) if cores % count == 0)


class OpenVinoRuntime:
    """The `Runtime` that encodes a small batch of frames on each stream, and texts on all cores."""

    def __init__(
        self, backend: Backend, model: EmbeddingModel, cores: int, progress: Progress
    ) -> None:
        self.batch_size = 1  # until the image tower is loaded
        self.concurrency = count_streams(cores)
        self._backend = backend
        self._cores = cores
        self._model = model
        self._progress = progress
        self._image_tower: OpenVinoTower | None = None
        self._text_tower = ExportedTextTower(model, backend.is_int8, self._load_text, progress)
        self._lock = threading.Lock()

    def load_image_tower(self) -> None:
        """Load the tower, and fit the batch size to the number of tokens in a frame."""
        with self._lock:
            if self._image_tower is None:
                path = cpu_image_graph(self._model, self._backend, self._progress)
                tower = self._open(path, self.concurrency)
                frames_per_core = math.ceil(_TOKENS_PER_CORE / tower.count_tokens())
                cores_per_stream = self._cores // self.concurrency
                self.batch_size = min(frames_per_core, _MAX_FRAMES_PER_CORE) * cores_per_stream
                self._image_tower = tower

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        self.load_image_tower()
        assert self._image_tower
        return self._image_tower(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._text_tower(ids)

    def _load_text(self, path: Path) -> TextGraph:
        tower = self._open(path, streams=1)
        return lambda feed: tower(*feed.values())

    def _open(self, path: Path, streams: int) -> OpenVinoTower:
        kind = _KeptTower if self._backend.is_int8 else OpenVinoTower
        try:
            return kind(path, self._backend.precision, self._cores, streams)
        except RuntimeError as error:
            raise unloadable_export(path, error) from error
