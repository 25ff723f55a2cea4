"""The OpenVINO backend, which runs the image tower on a CPU. Texts stay on ONNX Runtime.

It starts from the fp32 ONNX export, and rewrites that graph in two ways. `_keep_pooled_token`
drops work whose result is never read. `_quantise_weights`, for int8, changes the vectors a little.
"""

import math
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Precision
from reelvec.runtimes.onnx_runtime import OnnxRuntime, export_image_tower, unloadable_export

if TYPE_CHECKING:
    from openvino import Model as Graph
    from openvino import Node, Output

# Importing OpenVINO reports to Intel, unless it finds its telemetry package missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino: Any = import_module("openvino")
core = openvino.Core()  # one, and kept: its plug-in and threads then stay loaded
_ops = openvino.opset13

# With fewer tokens for each core the products wait for their weights; more only add to latency.
_TOKENS_PER_CORE = 384
_MAX_FRAMES_PER_CORE = 8
_INT8_GROUP = 128  # inputs that share a scale: one outlier spoils no more than these
_INT8_ZERO = 128  # the level of an unsigned weight that stands for 0
_ELEMENTWISE = {"Add", "Multiply", "Sigmoid", "Gelu", "Swish", "Relu"}
_LAYER_NORM = "MVN"  # mean-variance normalisation
# Two inferences at once in a process make OpenVINO 2026.5 give wrong vectors in silence, now and
# then: on streams of one model or on two models, with fixed shapes or asynchronous requests too.
_INFERENCE_LOCK = threading.Lock()


class OpenVinoTower:
    """A graph that is compiled for `threads` cores. Trust it only under `_INFERENCE_LOCK`."""

    def __init__(self, graph: "Graph", precision: Precision, threads: int) -> None:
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
    """The `Runtime` that encodes one batch of frames at a time, on all the cores."""

    concurrency = 1

    def __init__(
        self, backend: Backend, model: EmbeddingModel, cores: int, progress: Progress
    ) -> None:
        self.batch_size = cores  # until the tower is loaded
        self._cores = cores
        self._precision = backend.precision
        self._model = model
        self._progress = progress
        self._tower: OpenVinoTower | None = None
        self._text_runtime = OnnxRuntime(model, cores, progress, backend.quick_start)

    def load_image_tower(self) -> None:
        if self._tower is not None:
            return
        path = export_image_tower(self._model, "fp32", self._progress)
        with _INFERENCE_LOCK:
            if self._tower is None:  # or another thread was sooner
                self._tower = self._compile(path)

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        self.load_image_tower()
        assert self._tower
        with _INFERENCE_LOCK:
            return self._tower(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._text_runtime.encode_tokens(ids)

    def _compile(self, path: Path) -> OpenVinoTower:
        """Compile the export, and fit the batch size to the number of tokens in a frame."""
        try:
            graph = read_graph(path, self._precision)
            frames_per_core = math.ceil(_TOKENS_PER_CORE / _count_tokens(graph))
            self.batch_size = self._cores * min(frames_per_core, _MAX_FRAMES_PER_CORE)
            return OpenVinoTower(graph, self._precision, self._cores)
        except RuntimeError as error:
            raise unloadable_export(path, error) from error


def read_graph(path: Path, precision: Precision) -> "Graph":
    """Read an ONNX file, and rewrite its graph for speed at a precision."""
    graph = core.read_model(path)
    _keep_pooled_token(graph)
    if precision == "int8":
        _quantise_weights(graph)
    return graph


def _count_tokens(graph: "Graph") -> int:
    """Return how many tokens a frame becomes, or 1 for a tower that is no transformer."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == _LAYER_NORM and _has_tokens(node.output(0)):
            _, tokens, _ = node.output(0).get_partial_shape()
            return int(max(tokens.get_min_length(), 1))
    return 1


def _keep_pooled_token(graph: "Graph") -> None:
    """Compute only the first token after the last attention, since CLIP pools no other.

    The nodes that serve nothing but that token are found first. Then every tensor of tokens that
    enters them from outside is sliced down to it.
    """
    tail = _nodes_for_first_token(graph)
    for node in tail.values():
        for port in node.inputs():
            source = port.get_source_output()
            if _has_tokens(source) and source.get_node().get_instance_id() not in tail:
                first_token = _ops.slice(source, start=[0], stop=[1], step=[1], axes=[1])
                port.replace_source_output(first_token.output(0))
    graph.validate_nodes_and_infer_types()


def _nodes_for_first_token(graph: "Graph") -> dict[int, "Node"]:
    """Return, by id, the nodes of whose output only the first token is ever read."""
    tail: dict[int, Node] = {}
    for node in reversed(graph.get_ordered_ops()):
        readers = _reader_ids(node)
        feeds_only_tail = bool(readers) and all(reader in tail for reader in readers)
        if _takes_first_token(node) or (feeds_only_tail and _works_token_by_token(node)):
            tail[node.get_instance_id()] = node
    return tail


def _reader_ids(node: "Node") -> list[int]:
    ports = [port for output in node.outputs() for port in output.get_target_inputs()]
    return [port.get_node().get_instance_id() for port in ports]


def _takes_first_token(node: "Node") -> bool:
    if node.get_type_name() != "Gather" or not _has_tokens(node.input_value(0)):
        return False
    index = _constant_input(node, 1)
    axis = _constant_input(node, 2)
    return np.array_equal(index, 0) and np.array_equal(axis, 1)


def _works_token_by_token(node: "Node") -> bool:
    """Say whether each token of the output comes from that token of the inputs alone."""
    kind = node.get_type_name()
    if not _has_tokens(node.output(0)):
        return False
    if kind == "MatMul":
        return _rank(node.input_value(1)) == 2 and not node.get_attributes()["transpose_a"]
    if kind == _LAYER_NORM:
        axes = _constant_input(node, 1)
        return axes is not None and axes.ravel().tolist() in ([-1], [2])
    return kind in _ELEMENTWISE and all(_rank(source) != 2 for source in node.input_values())


def _quantise_weights(graph: "Graph") -> None:
    """Give each linear layer 8-bit weights. OpenVINO then quantises its inputs as they come."""
    for node in graph.get_ops():
        if node.get_type_name() != "MatMul":
            continue
        weights = _constant_input(node, 1)
        attributes = node.get_attributes()
        if weights is None or weights.ndim != 2 or attributes["transpose_a"]:
            continue
        rows = weights if attributes["transpose_b"] else weights.T  # one for each output
        product = _ops.matmul(
            node.input_value(0), _as_int8(rows), transpose_a=False, transpose_b=True
        )
        node.output(0).replace(product.output(0))


def _as_int8(rows: NDArray[np.float32]) -> "Node":
    """Return the nodes that restore a matrix from 8-bit levels, with one scale for each row."""
    scales = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12) / 127
    levels = np.ascontiguousarray(np.rint(rows / scales) + _INT8_ZERO, np.uint8)
    zeros = np.full(scales.shape, _INT8_ZERO, np.uint8)
    centred = _ops.subtract(
        _ops.convert(_ops.constant(levels), "f32"), _ops.convert(_ops.constant(zeros), "f32")
    )
    return _ops.multiply(centred, scales)


def _has_tokens(value: "Output") -> bool:
    """Say whether a tensor has the three axes [frames, tokens, width]."""
    return _rank(value) == 3


def _rank(value: "Output") -> int | None:
    rank = value.get_partial_shape().rank
    return rank.get_length() if rank.is_static else None


def _constant_input(node: "Node", position: int) -> Any:
    """Return one of a node's inputs as an array, or None if it is not a constant."""
    source = node.input_value(position).get_node()
    return source.data if source.get_type_name() == "Constant" else None
