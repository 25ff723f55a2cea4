"""ONNX files: exporting a torch module as one, and hashing one together with its weights."""

import hashlib
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from reelvec_export import no_warnings
from reelvec_export.parity import FP32_TOLERANCE, HALF_TOLERANCE, check_parity

if TYPE_CHECKING:
    from torch.nn import Module

_OPSET = 20  # ONNX Runtime's CPU provider runs opset 23's fused attention no faster
_Run = Callable[[NDArray[Any]], NDArray[Any]]


def export_onnx(
    module: "Module",
    inputs: NDArray[Any],
    path: Path,
    load: Callable[[Path], _Run],
    original: "Module | None" = None,
) -> float:
    """Export a module of one batched input and one output, and check the file against torch.

    Args:
        module: What to export. The file takes any batch size.
        inputs: At least five rows. The graph is traced on two, and checked on the others, both
            as one batch and with the last row alone.
        path: Where to write the graph. Its weights go into a file beside it.
        load: Opens the file in a runtime, for the check.
        original: For a module in half precision, the fp32 module to check against.

    Returns:
        The largest relative error. If that is too large, `ParityError` is raised.
    """
    import torch

    # The exporter's notes are about its own internals.
    with no_warnings(), redirect_stdout(io.StringIO()):
        torch.onnx.export(
            module,
            (torch.from_numpy(inputs[:2]),),
            path,
            input_names=["input"],
            output_names=["vectors"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET,
            external_data=True,
            dynamo=True,
            verbose=False,
        )
    _move_cast_first(path)

    run = load(path)
    unseen = inputs[2:]
    reference = original or module
    with torch.inference_mode():
        want = reference(torch.from_numpy(unseen)).numpy()
    tolerance = HALF_TOLERANCE if original else FP32_TOLERANCE
    batch_error = check_parity(run(unseen), want, tolerance)
    single_error = check_parity(run(unseen[-1:]), want[-1:], tolerance)
    return max(batch_error, single_error)


def _move_cast_first(path: Path) -> None:
    """Rewrite a graph with a uint8 input so that only its Cast reads that input.

    TensorRT lets no other node read uint8, and the exporter takes the batch size from a Shape of
    the input. The Cast's output has the same shape.
    """
    model = onnx.load(path, load_external_data=False)
    if model.graph.input[0].type.tensor_type.elem_type != onnx.TensorProto.UINT8:
        return
    nodes = model.graph.node
    casts = [node for node in nodes if node.op_type == "Cast" and node.input[0] == "input"]
    if not casts:
        return
    cast_output = casts[0].output[0]
    for node in nodes:
        if node.op_type == "Shape" and node.input[0] == "input":
            node.input[0] = cast_output
    nodes.sort(key=lambda node: node.output[0] != cast_output)  # stable: only the Cast moves
    path.write_bytes(model.SerializeToString())


def onnx_digest(path: Path) -> str:
    """Hash a graph and its external weights. Raises `ValueError` or `OSError` for a bad file."""
    digest = hashlib.sha256()
    for file in (path, *_weight_files(path)):
        with file.open("rb") as data:
            digest.update(hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()


def _weight_files(path: Path) -> list[Path]:
    """Return the files that hold a graph's external weights, which must lie beside or below it."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        raise ValueError("it is not an ONNX file") from None
    tensors = list(graph.initializer)
    for node in graph.node:
        tensors += [attribute.t for attribute in node.attribute]
    names: set[str] = set()
    for tensor in tensors:
        names.update(entry.value for entry in tensor.external_data if entry.key == "location")
    files = [path.parent / name for name in sorted(names)]
    for file in files:
        if ".." in file.relative_to(path.parent).parts or not file.is_file():
            raise ValueError(f"its weights {file.name} are not in a file beside it")
    return files
