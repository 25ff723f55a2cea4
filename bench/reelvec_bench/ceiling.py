"""The ceiling: how fast this machine multiplies matrices at a precision. No encoder can pass it."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.exports import OnnxSession, export_image_tower
from reelvec.runtimes.selection import missing_module
from reelvec.system import usable_cores
from reelvec_bench.harness import race

# The CPU's ceiling is timed on a ViT-B's widest products. They go from narrow to wide and back,
# so that no large result has to be handed over.
_ROWS = 512
_NARROW = 768
_WIDE = 3072
_WEIGHT_SHAPES = [(_NARROW, _WIDE), (_WIDE, _NARROW)] * 3
_GPU_MATRIX_SIDE = 8192
_CALLS = 10  # in a timed run, on each core or on the GPU


class Ceiling(NamedTuple):
    """A rival that only multiplies matrices. One `run` does `operations` multiplies and adds."""

    operations: float
    run: Callable[[], object]


def find_ceiling(backend: Backend, scratch: Path) -> Ceiling:
    """Return the ceiling for a backend's device and precision, on the fastest library for it."""
    return _gpu_ceiling(backend) if backend.gpu else _cpu_ceiling(backend, scratch)


def _cpu_ceiling(backend: Backend, scratch: Path) -> Ceiling:
    cores = usable_cores()
    random = np.random.default_rng(0)
    weights = [
        random.standard_normal((inputs, outputs), np.float32) / inputs**0.5
        for inputs, outputs in _WEIGHT_SHAPES
    ]
    rows = random.standard_normal((1, _ROWS, _NARROW), np.float32)
    path = scratch / "product.onnx"
    _save_product_chain(weights, backend.is_int8, path)

    def repeat(multiply: Callable[[Any], object], threads: int) -> None:
        def call(_: int) -> None:
            multiply(rows)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call, range(_CALLS * cores)))

    libraries: dict[str, Callable[[], object]] = {}
    if backend.precision == "fp32":
        libraries["numpy"] = partial(repeat, partial(reduce, np.matmul, weights), threads=1)
    if backend.precision != "bf16":
        libraries["onnxruntime"] = partial(repeat, OnnxSession(path), threads=cores)
    if not missing_module("openvino"):
        from reelvec.runtimes._openvino import OpenVinoTower, count_streams

        streams = count_streams(cores)
        tower = OpenVinoTower(path, backend.precision, cores, streams)
        libraries["openvino"] = partial(repeat, tower, threads=streams)
    timings = race(libraries, repeats=2)
    fastest = min(timings, key=lambda name: min(timings[name].seconds))
    operations_per_call = 2 * _ROWS * _NARROW * _WIDE * len(weights)
    return Ceiling(operations_per_call * _CALLS * cores, libraries[fastest])


def _save_product_chain(weights: list[Any], in_int8: bool, path: Path) -> None:
    """Save an ONNX model that multiplies its input by each of `weights` in turn."""
    import onnx_ir as ir

    from reelvec_export.graphs import NodeWriter

    rows = ir.val("input", ir.DataType.FLOAT, [1, _ROWS, _NARROW])
    graph = ir.Graph([rows], [], nodes=[], opset_imports={"": 20}, name="products")
    writer = NodeWriter(graph, "product")
    step = writer.constant(1 / 32) if in_int8 else None
    for matrix in weights:
        if step:
            grid = (step, writer.constant(128, np.uint8))
            rows = writer.op("DequantizeLinear", writer.op("QuantizeLinear", rows, *grid), *grid)
            levels = writer.constant(np.sign(matrix), np.int8)
            weight = writer.op("DequantizeLinear", levels, step, writer.constant(0, np.int8))
        else:
            weight = writer.constant(matrix)
        rows = writer.op("MatMul", rows, weight)
    rows.dtype = ir.DataType.FLOAT
    graph.extend(writer.nodes)
    graph.outputs.append(rows)
    ir.save(ir.Model(graph, ir_version=10), path)


def _gpu_ceiling(backend: Backend) -> Ceiling:
    import torch

    assert backend.gpu
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(backend.precision, torch.float32)
    matrix = torch.randn(_GPU_MATRIX_SIDE, _GPU_MATRIX_SIDE, device=backend.gpu.device).to(dtype)

    def run() -> float:
        for _ in range(_CALLS):
            product = matrix @ matrix
        return float(product[0, 0])  # which waits for the device

    return Ceiling(2 * _GPU_MATRIX_SIDE**3 * _CALLS, run)


def export_operations(model: EmbeddingModel) -> float:
    """Count the multiplications and additions of an exported image tower, for one frame."""
    import onnx_ir as ir

    export = ir.load(export_image_tower(model, "fp32", Progress()))
    graph = export.graph
    products = [node for node in graph if node.op_type in ("MatMul", "Gemm", "Conv")]
    # Some shapes are known only when the graph runs.
    values = list(
        {value for node in products for value in (node.inputs[0], *node.outputs) if value}
    )
    graph.outputs.clear()
    graph.outputs.extend(values)
    size = model.card.preprocess
    frame = np.zeros((1, size.height, size.width, 3), np.uint8)
    with TemporaryDirectory() as folder:
        ir.save(export, Path(folder, "copy.onnx"), external_data="copy.data")
        arrays = OnnxSession(Path(folder, "copy.onnx"), quick_start=True).outputs({"input": frame})
    shapes: dict[Any, tuple[int, ...]] = {
        value: array.shape for value, array in zip(values, arrays, strict=True)
    }
    total = 0
    for node in products:
        inputs, weights = node.inputs[:2]
        if node.op_type == "Conv":
            assert weights and weights.shape
            inner_size = math.prod(weights.shape.numpy()[1:])
        else:
            inner_size = shapes[inputs][-1]
        total += 2 * math.prod(shapes[node.outputs[0]]) * inner_size
    return total
