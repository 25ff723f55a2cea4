"""A torch module of one batched input and one output to an ONNX file."""

import hashlib
import io
import logging
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from reelvec_export.parity import FP32_TOLERANCE, HALF_TOLERANCE, check_parity

OPSET = 20  # ONNX Runtime's CPU provider runs opset 23's fused attention no faster
Run = Callable[[NDArray[Any]], NDArray[Any]]


def export_onnx(
    module: Any,
    inputs: NDArray[Any],
    path: Path,
    load: Callable[[Path], Run],
    full: Any | None = None,
) -> float:
    """Write `path` with a dynamic batch and its weights beside it; return its error against torch.

    `inputs` needs at least five rows: the graph is traced on two and checked, through `load`, on
    others and at other batch sizes. A half-precision module is checked against `full`, its fp32
    original. Raises `ParityError` if the check fails.
    """
    import torch

    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the exporter's notes are about its own internals
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            torch.onnx.export(
                module,
                (torch.from_numpy(inputs[:2]),),
                path,
                input_names=["input"],
                output_names=["vectors"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                external_data=True,
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(level)
    _cast_first(path)
    run = load(path)
    with torch.inference_mode():
        want = (full or module)(torch.from_numpy(inputs[2:])).numpy()
    tolerance = HALF_TOLERANCE if full else FP32_TOLERANCE
    return max(check_parity(run(inputs[2:][n:]), want[n:], tolerance) for n in (0, -1))


def _cast_first(path: Path) -> None:
    """TensorRT lets only a Cast read uint8, and the exporter reads the batch size off the input."""
    model = onnx.load(path, load_external_data=False)
    nodes = model.graph.node
    cast = next((n for n in nodes if n.op_type == "Cast" and n.input[0] == "input"), None)
    if cast is None or model.graph.input[0].type.tensor_type.elem_type != onnx.TensorProto.UINT8:
        return
    for node in nodes:
        if node.op_type == "Shape" and node.input[0] == "input":
            node.input[0] = cast.output[0]
    nodes.sort(key=lambda node: node.output[0] != cast.output[0])
    path.write_bytes(model.SerializeToString())


# MERGED: The identity of an ONNX model, whose weights may lie in files beside it.


def onnx_digest(path: Path) -> str:
    """Hash the graph and its external weights. Raises `ValueError` or `OSError` for a bad file."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        raise ValueError("it is not an ONNX file") from None
    tensors = [*graph.initializer, *(item.t for node in graph.node for item in node.attribute)]
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    digest = hashlib.sha256()
    for file in (path, *(path.parent / name for name in sorted(names))):
        if file != path and (".." in file.relative_to(path.parent).parts or not file.is_file()):
            raise ValueError(f"its weights {file.name} are not in a file beside it")
        with file.open("rb") as data:
            digest.update(hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()
