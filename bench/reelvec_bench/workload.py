"""The workload of `bench speed`, `peers` and `embed`: a model and some clips to embed with it.

A way of doing that work is held against two yardsticks. Its vectors are compared with the
reference, which is the model's own torch code in fp32. Its speed is compared with the ceiling,
which is how fast this machine multiplies matrices, and which no encoder can pass.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.media import check_frame_count
from reelvec.media.reader import open_media
from reelvec.media.sampling import Sampling
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import Preset, RuntimeName, missing_module
from reelvec.system import usable_cores
from reelvec_bench.fixtures.footage import short_clips
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.harness import race
from reelvec_bench.report import Figures, shown_name
from reelvec_kernels import unit_length

Pixels = NDArray[np.uint8]
Vectors = NDArray[np.float32]
PRESETS: tuple[Preset, ...] = get_args(Preset)

_REFERENCE_BATCH = 8
# The CPU's ceiling is timed on a ViT-B's widest products. They go from narrow to wide and back,
# so that no large result has to be handed over.
_ROWS = 512
_NARROW = 768
_WIDE = 3072
_WEIGHT_SHAPES = [(_NARROW, _WIDE), (_WIDE, _NARROW)] * 3
_GPU_MATRIX_SIDE = 8192
_CALLS = 10  # in a timed run, on each core or on the GPU


@dataclass(frozen=True)
class WorkloadOptions:
    """What the user asked for: `clips` videos from `paths`, or generated ones if there are none."""

    paths: list[str]
    clips: int
    repeats: int
    model: str
    frames: int
    runtime: RuntimeName

    def prepare(self, scratch: Path, device: str = "cpu") -> "Workload":
        """Choose or generate the clips, and return the workload."""
        check_frame_count(self.frames)
        quieten_transformers()
        clips = short_clips(self.paths, self.clips, scratch)
        return Workload(self.model, clips, self.frames, device, self.runtime, self.repeats, scratch)

    def describe(self, work: "Workload", **more_settings: object) -> Figures:
        """Return a report's `settings` and `clips`. Reports get shared, so they name no folder."""
        settings = asdict(self) | {"model": shown_name(self.model)} | more_settings
        del settings["paths"]
        names = [Path(clip).name for clip in work.clips]
        return {"settings": settings, "clips": names if self.paths else "generated"}


class _SampledClip(NamedTuple):
    """One clip's sampled frames. A short clip's samples can repeat a frame, which is held once."""

    pixels: Pixels  # [N, H, W, 3]: the distinct sampled frames, at the model's size
    picks: NDArray[np.intp]  # for each sample, its frame's row in `pixels`


@dataclass(frozen=True)
class Workload:
    """A model, the clips that it embeds at `frames` frames each, and how often that is timed."""

    model_name: str
    clips: list[str]
    frames: int
    device: str
    runtime: RuntimeName
    repeats: int
    scratch: Path

    @cached_property
    def model(self) -> EmbeddingModel:
        return EmbeddingModel(self.model_name, Progress())

    def engine(self, preset: Preset = "exact", store: Path | None = None) -> Engine:
        return Engine(
            store,
            model=self.model_name,
            frames=self.frames,
            preset=preset,
            device=self.device,
            runtime=self.runtime,
        )

    def command_options(self) -> list[str]:
        """Return the options that make a `reelvec` command use the same engine as `engine`."""
        return [
            *("--model", self.model_name),
            *("--frames", str(self.frames)),
            *("--device", self.device),
            *("--runtime", self.runtime),
        ]

    def image_tower(self, backend: Backend) -> Runtime:
        """Return the model on one backend, with its image tower loaded and its batch size set."""
        runtime = open_runtime(backend, self.model, usable_cores(), Progress())
        runtime.load_image_tower()
        return runtime

    def pixels(self) -> Pixels:
        """Return the distinct sampled frames of all clips, [N, H, W, 3], at the model's size."""
        return np.concatenate([clip.pixels for clip in self._sampled_clips])

    @property
    def frame_count(self) -> int:
        """How many distinct frames the preset exact encodes."""
        return sum(len(clip.pixels) for clip in self._sampled_clips)

    @cached_property
    def _sampled_clips(self) -> list[_SampledClip]:
        sampled = []
        for clip in self.clips:
            with open_media(clip) as media:
                [window] = Sampling(self.frames).windows(media.timeline)
                times_us, picks = np.unique(window.times_us, return_inverse=True)
                pictures = media.pictures(times_us.tolist())
                resized = [self.model.card.preprocess.apply(picture) for picture in pictures]
                sampled.append(_SampledClip(np.stack(resized), picks))
        return sampled

    def reference_frame_vectors(self, pixels: Pixels) -> Vectors:
        reference = open_reference(self.model)
        batches = split_batches(pixels, _REFERENCE_BATCH)
        return np.concatenate([reference.encode_images(batch) for batch in batches])

    @cached_property
    def reference_clip_vectors(self) -> Vectors:
        """The mean of each clip's reference frame vectors, [clips, D], not at unit length."""
        means = []
        for clip in self._sampled_clips:
            means.append(self.reference_frame_vectors(clip.pixels)[clip.picks].mean(axis=0))
        return np.stack(means)

    def frame_operations(self, backend: Backend) -> float:
        """Count what a backend really computes for a frame. Work that it skips is no credit."""
        operations = self.model.load().frame_operations()
        if backend.runtime != "openvino":
            return operations
        from reelvec.runtimes._openvino import core, read_graph
        from reelvec.runtimes.onnx_runtime import export_towers

        path = export_towers(self.model, Progress()) / "image.onnx"
        as_exported = _linear_operations(core.read_model(path))
        as_run = _linear_operations(read_graph(path, "fp32"))
        return operations - as_exported + as_run


def embed_all(engine: Engine, clips: Sequence[str]) -> Vectors:
    """Return a vector for every clip, or raise for the first that fails."""
    result = engine.embed(clips)
    if result.failed:
        raise ReelvecError(f"{result.failed[0].path}: {result.failed[0].reason}")
    return result.vectors


def split_batches(rows: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return np.split(rows, range(size, len(rows), size))


def encode_batches(
    encode: Callable[[Any], Any], rows: NDArray[Any], size: int, threads: int
) -> Vectors:
    """Encode `rows` in batches of `size`, several batches at once as under the pipeline."""
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(encode, split_batches(rows, size))))


def open_reference(model: EmbeddingModel) -> Runtime:
    """Return the runtime that others' vectors are held against: torch, in fp32 on the CPU."""
    return open_runtime(Backend("torch"), model, usable_cores(), Progress())


def cosines(vectors: Vectors, reference: Vectors) -> dict[str, float]:
    """Return the mean and the lowest cosine between the rows of two [N, D] arrays."""
    by_row = (unit_length(vectors) * unit_length(reference)).sum(axis=1).clip(max=1)
    return {
        "mean_cosine": round(float(by_row.mean()), 5),
        "lowest_cosine": round(float(by_row.min()), 5),
    }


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
    path = _save_product_chain(weights, scratch / "product.onnx")

    def repeat(multiply: Callable[[Any], object], threads: int) -> None:
        def call(_: int) -> None:
            multiply(rows)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(call, range(_CALLS * cores)))

    libraries: dict[str, Callable[[], object]] = {}
    if backend.precision == "fp32":
        from reelvec.runtimes.onnx_runtime import OnnxSession

        libraries["numpy"] = partial(repeat, partial(reduce, np.matmul, weights), threads=1)
        libraries["onnxruntime"] = partial(repeat, OnnxSession(path), threads=cores)
    if not missing_module("openvino"):
        from reelvec.runtimes._openvino import OpenVinoTower, read_graph

        tower = OpenVinoTower(read_graph(path, backend.precision), backend.precision, cores)
        libraries["openvino"] = partial(repeat, tower, threads=1)
    timings = race(libraries, repeats=2)
    fastest = min(timings, key=lambda name: min(timings[name].seconds))
    operations_per_call = 2 * _ROWS * _NARROW * _WIDE * len(weights)
    return Ceiling(operations_per_call * _CALLS * cores, libraries[fastest])


def _save_product_chain(weights: list[Any], path: Path) -> Path:
    """Save an ONNX model that multiplies its input by each of `weights` in turn."""
    import onnx
    from onnx import helper, numpy_helper

    nodes = []
    initializers = []
    latest = "input"
    for number, matrix in enumerate(weights):
        product = f"product{number}"
        initializers.append(numpy_helper.from_array(matrix, f"{product}-weights"))
        nodes.append(helper.make_node("MatMul", [latest, f"{product}-weights"], [product]))
        latest = product
    shape = [1, _ROWS, _NARROW]
    inputs = [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(latest, onnx.TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "products", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(model, path)
    return path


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


def _linear_operations(graph: Any) -> float:
    """Count the operations, for one frame, of an OpenVINO graph's products with weights."""
    total = 0.0
    for node in graph.get_ops():
        if node.get_type_name() == "MatMul" and len(node.input(1).get_partial_shape()) == 2:
            inner_size = node.input(0).get_partial_shape()[-1]
            sizes = [*node.output(0).get_partial_shape(), inner_size]
            lengths = [size.get_length() for size in sizes if size.is_static]  # all but the batch
            total += 2 * float(np.prod(lengths))
    return total
