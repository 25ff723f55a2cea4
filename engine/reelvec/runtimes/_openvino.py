"""OpenVINO with no telemetry. Its import reports to Intel, unless it finds this package missing."""

import math
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend, Precision
from reelvec.runtimes.onnx_runtime import OnnxRuntime, export_image_tower

if TYPE_CHECKING:
    from openvino import Node, Output

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino: Any = import_module("openvino")
core = openvino.Core()  # one, and kept: its plug-in and threads then stay loaded


# MERGED: Rewrites of an image tower's OpenVINO graph. Only `quantise_weights` changes its vectors.

op = openvino.opset13
_ELEMENTWISE = {"Add", "Multiply", "Sigmoid", "Gelu", "Swish", "Relu"}


def count_tokens(graph: Any) -> int:
    """Return how many tokens a frame becomes, or 1 for a tower that is no transformer."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MVN" and _has_tokens(node.output(0)):
            return int(max(node.output(0).get_partial_shape()[1].get_min_length(), 1))
    return 1


def keep_pooled_token(graph: Any) -> None:
    """CLIP pools its first token, so after the last attention the others need no computing."""
    region: set[int] = set()
    members = []
    for node in reversed(graph.get_ordered_ops()):
        readers = [use.get_node() for out in node.outputs() for use in out.get_target_inputs()]
        is_inside = all(reader.get_instance_id() in region for reader in readers)
        if _takes_first_token(node) or (readers and is_inside and _is_by_token(node)):
            region.add(node.get_instance_id())
            members.append(node)
    for node in members:
        for port in node.inputs():
            source = port.get_source_output()
            if _has_tokens(source) and source.get_node().get_instance_id() not in region:
                port.replace_source_output(op.slice(source, [0], [1], [1], [1]).output(0))
    graph.validate_nodes_and_infer_types()


def quantise_weights(graph: Any) -> None:
    """Give each linear layer 8-bit weights. OpenVINO then quantises its inputs as they come."""
    for node in graph.get_ops():
        weights = _constant(node, 1) if node.get_type_name() == "MatMul" else None
        if weights is None or weights.ndim != 2 or node.get_attributes()["transpose_a"]:
            continue
        rows = weights if node.get_attributes()["transpose_b"] else weights.T
        step = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12) / 127
        levels = np.ascontiguousarray(np.rint(rows / step) + 128, np.uint8)
        zero = op.convert(op.constant(np.full(step.shape, 128, np.uint8)), "f32")
        restored = op.multiply(op.subtract(op.convert(op.constant(levels), "f32"), zero), step)
        node.output(0).replace(op.matmul(node.input_value(0), restored, False, True).output(0))


def _takes_first_token(node: "Node") -> bool:
    if node.get_type_name() != "Gather" or not _has_tokens(node.input_value(0)):
        return False
    return np.array_equal(_constant(node, 1), 0) and np.array_equal(_constant(node, 2), 1)


def _is_by_token(node: "Node") -> bool:
    """Say whether each token of the output comes from that token of the inputs alone."""
    kind = node.get_type_name()
    if not _has_tokens(node.output(0)):
        return False
    if kind == "MatMul":
        return _rank(node.input_value(1)) == 2 and not node.get_attributes()["transpose_a"]
    if kind == "MVN":
        axes = _constant(node, 1)
        return axes is not None and axes.ravel().tolist() in ([-1], [2])
    return kind in _ELEMENTWISE and all(_rank(source) != 2 for source in node.input_values())


def _has_tokens(value: "Output") -> bool:
    return _rank(value) == 3


def _rank(value: "Output") -> int | None:
    rank = value.get_partial_shape().rank
    return rank.get_length() if rank.is_static else None


def _constant(node: "Node", place: int) -> Any:
    source = node.input_value(place).get_node()
    return source.data if source.get_type_name() == "Constant" else None


# MERGED: The image tower on OpenVINO, from the ONNX export. Texts stay on ONNX Runtime.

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


class OpenVinoTower:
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
        self._tower: OpenVinoTower | None = None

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

    def _compile(self, path: Path) -> OpenVinoTower:
        try:
            graph = read_graph(path, self._precision)
            frames = min(math.ceil(_CORE_TOKENS / count_tokens(graph)), _MAX_CORE_FRAMES)
            self.batch_size = self._cores * frames
            return OpenVinoTower(graph, self._precision, self._cores)
        except RuntimeError as error:
            raise ModelError(
                f"cannot load {path}: {first_line(error)}; run `reelvec export --force`"
            ) from error
