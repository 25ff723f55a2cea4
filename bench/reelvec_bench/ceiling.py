"""How fast this machine multiplies matrices, which no encoder can pass."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.onnx_runtime import export_towers
from reelvec.runtimes.selection import missing_module
from reelvec.system import usable_cores
from reelvec_bench.measure import race

# A ViT-B's widest products, there and back, so that no large result has to be handed over.
_ROWS, _NARROW, _WIDE, _PAIRS = 512, 768, 3072, 3
CALLS = 10  # on each core, in a timed run


@dataclass(frozen=True)
class Products:
    """Calling it does `operations` multiplications and additions."""

    library: str
    operations: float
    run: Callable[[], object]


def fastest_products(backend: Backend, scratch: Path) -> Products:
    """Of the libraries that have the backend's precision, return that which is fastest here."""
    if backend.gpu:
        return _on_gpu(backend)
    random, shapes = np.random.default_rng(0), [(_NARROW, _WIDE), (_WIDE, _NARROW)] * _PAIRS
    weights = [random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    rows, cores = random.standard_normal((1, _ROWS, _NARROW), np.float32), usable_cores()
    path, size = _save_products(weights, scratch), 2 * _ROWS * _NARROW * _WIDE * len(shapes) * CALLS

    def repeat(product: Callable[[Any], object], lanes: int) -> None:
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(lambda _: product(rows) is None, range(CALLS * cores)))

    ways: dict[str, Callable[[], object]] = {}
    if backend.precision == "fp32":
        from reelvec.runtimes.onnx_runtime import OnnxSession

        ways["numpy"] = partial(repeat, lambda left: reduce(np.matmul, weights, left), 1)
        ways["onnxruntime"] = partial(repeat, OnnxSession(path), cores)
    if not missing_module("openvino"):
        from reelvec.runtimes._openvino import OpenVinoTower, read_graph

        tower = OpenVinoTower(read_graph(path, backend.precision), backend.precision, cores)
        ways["openvino"] = partial(repeat, tower, 1)
    timings = race(ways, 2)
    best = min(timings, key=lambda name: min(timings[name].seconds))
    return Products(best, size * cores, ways[best])


def frame_operations(model: Model, backend: Backend) -> float:
    """Count what the backend really computes for a frame: work that it leaves out is no credit."""
    operations = model.load().frame_operations()
    if backend.runtime != "openvino":
        return operations
    from reelvec.runtimes._openvino import core, read_graph

    path = export_towers(model, Progress()) / "image.onnx"
    whole, ours = core.read_model(path), read_graph(path, "fp32")
    return operations - _linear_operations(whole) + _linear_operations(ours)


def _linear_operations(graph: Any) -> float:
    """Count the products with weights, less their batch's dimension."""
    total = 0.0
    for node in graph.get_ops():
        if node.get_type_name() == "MatMul" and len(node.input(1).get_partial_shape()) == 2:
            sizes = [*node.output(0).get_partial_shape(), node.input(0).get_partial_shape()[-1]]
            total += 2 * float(np.prod([size.get_length() for size in sizes if size.is_static]))
    return total


def _save_products(weights: list[Any], folder: Path) -> Path:
    import onnx
    from onnx import helper

    names = ["input", *(f"product{number}" for number in range(len(weights)))]
    left, out = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, _ROWS, _NARROW])
        for name in (names[0], names[-1])
    )
    nodes = [helper.make_node("MatMul", [a, f"{b}-weights"], [b]) for a, b in pairwise(names)]
    rights = list(map(onnx.numpy_helper.from_array, weights, (f"{n}-weights" for n in names[1:])))
    graph = helper.make_graph(nodes, "products", [left], [out], rights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(model, path := folder / "product.onnx")
    return path


def _on_gpu(backend: Backend) -> Products:
    import torch

    assert backend.gpu
    kind = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(backend.precision, torch.float32)
    side = 256 if backend.gpu.index is None else 8192
    matrix = torch.randn(side, side, device=backend.gpu.device).to(kind)

    def run() -> float:
        for _ in range(CALLS):
            product = matrix @ matrix
        return float(product[0, 0])  # which waits for the device

    return Products("torch", 2 * side**3 * CALLS, run)
