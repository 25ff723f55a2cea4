"""ONNX files: exporting a torch module as one, and moving or hashing the weights beside it."""

import hashlib
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from reelvec_export import FP32_TOLERANCE, HALF_TOLERANCE, check_parity, no_warnings
from reelvec_export.graphs import keep_pooled_token, tidy

if TYPE_CHECKING:
    from torch.nn import Module

_OPSET = 20  # ONNX Runtime's CPU provider runs opset 23's fused attention no faster
_ALIGNMENT = 64  # bytes; that of the data in a .npy file
_COPY_BYTES = 1 << 24
_Run = Callable[[NDArray[Any]], NDArray[Any]]


def export_onnx(
    module: "Module",
    inputs: NDArray[Any],
    path: Path,
    load: Callable[[Path], _Run],
    original: "Module | None" = None,
    table_path: Path | None = None,
) -> float:
    """Export a module of one batched input and one output, and check the file against torch.

    Args:
        module: What to export. The file takes any batch size.
        inputs: At least five rows. The graph is traced on two, and checked on the others, both
            as one batch and with the last row alone.
        path: Where to write the graph. Its weights go into a file beside it.
        load: Opens the file in a runtime, for the check.
        original: For a module in half precision, the fp32 module to check against.
        table_path: A file beside `path` for the embedding table that the input indexes, as a .npy
            array. It is written only if there is such a table.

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
    _drop_unpooled_tokens(path)
    _move_cast_first(path)
    if table_path:
        _move_table(path, table_path)

    run = load(path)
    unseen = inputs[2:]
    reference = original or module
    with torch.inference_mode():
        want = reference(torch.from_numpy(unseen)).numpy()
    tolerance = HALF_TOLERANCE if original else FP32_TOLERANCE
    batch_error = check_parity(run(unseen), want, tolerance)
    single_error = check_parity(run(unseen[-1:]), want[-1:], tolerance)
    return max(batch_error, single_error)


def _drop_unpooled_tokens(path: Path) -> None:
    """Rewrite a graph with `keep_pooled_token`. Its weights stay in their file."""
    model = ir.load(path)
    keep_pooled_token(model.graph)
    tidy(model)
    ir.save(model, path)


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


def _move_table(path: Path, table_path: Path) -> None:
    """Move a graph's embedding table, if it has one, out of the file with its other weights."""
    model = onnx.load(path, load_external_data=False)
    table = _find_table(model.graph)
    if table is None:
        return
    weights_path = path.with_name(ExternalDataInfo(table).location)
    draft_path = weights_path.with_suffix(".draft")
    with weights_path.open("rb") as weights:
        with table_path.open("wb") as table_file:
            _write_npy_header(table, table_file)
            _append_tensor(table, weights, table_file, table_path.name)
        with draft_path.open("wb") as draft:
            for tensor in model.graph.initializer:
                if uses_external_data(tensor) and tensor.name != table.name:
                    _append_tensor(tensor, weights, draft, weights_path.name)
    draft_path.replace(weights_path)
    path.write_bytes(model.SerializeToString())


def write_graph_without_table(path: Path, target: Path) -> None:
    """Write a copy of a graph that is given its input's rows of the embedding table.

    The copy has a second input, "rows", and shares the other weights with the graph beside it.
    """
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    table = _find_table(graph)
    assert table
    for node in graph.node:
        if table.name in node.input:
            node.CopyFrom(onnx.helper.make_node("Identity", ["rows"], list(node.output)))
    rows = graph.input.add()
    rows.CopyFrom(graph.input[0])
    rows.name = "rows"
    rows.type.tensor_type.elem_type = table.data_type
    rows.type.tensor_type.shape.dim.add(dim_value=table.dims[1])
    graph.initializer.remove(table)
    target.write_bytes(model.SerializeToString())


def _find_table(graph: onnx.GraphProto) -> onnx.TensorProto | None:
    """Return the external tensor of which a graph reads only the rows that its input names."""
    ids = {"input"}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[0] in ids:
            ids.add(node.output[0])
    for tensor in filter(uses_external_data, graph.initializer):
        readers = [node for node in graph.node if tensor.name in node.input]
        if readers and all(_gathers_rows(node, ids) for node in readers):
            return tensor
    return None


def _gathers_rows(node: onnx.NodeProto, indices: set[str]) -> bool:
    """Say whether a node picks rows, by one of the values that are named in `indices`."""
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    return node.op_type == "Gather" and axis == 0 and node.input[1] in indices


def _write_npy_header(tensor: onnx.TensorProto, file: IO[bytes]) -> None:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(tensor.dims)}
    np.lib.format.write_array_header_1_0(file, header)


def _append_tensor(
    tensor: onnx.TensorProto, source: IO[bytes], target: IO[bytes], target_name: str
) -> None:
    """Copy an external tensor to the end of `target`, and make it point there."""
    place = ExternalDataInfo(tensor)
    assert place.length is not None
    padding = -target.tell() % _ALIGNMENT
    target.write(bytes(padding))
    new_place = {"location": target_name, "offset": target.tell(), "length": place.length}
    source.seek(place.offset or 0)
    for copied in range(0, place.length, _COPY_BYTES):
        target.write(source.read(min(_COPY_BYTES, place.length - copied)))
    del tensor.external_data[:]
    for key, value in new_place.items():
        tensor.external_data.add(key=key, value=str(value))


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
