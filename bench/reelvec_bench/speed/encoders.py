"""The towers alone, by runtime, precision and batch size."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reelvec.errors import ReelvecError
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend, Precision, Runtime
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import LOSSY_PRECISIONS, missing_module
from reelvec.system import installed_version, usable_cores
from reelvec_bench.ceiling import fastest_products, frame_operations
from reelvec_bench.measure import Timing, percentiles_ms, race
from reelvec_bench.workload import Vectors, Workload, batches, cosines
from reelvec_export.parity import ParityError

_DISTINCT_FRAMES = 16
_TEXT_CALLS = 20


def image_towers(
    work: Workload, sizes: Sequence[int], repeats: int, scratch: Path
) -> dict[str, Any]:
    """A runtime's lanes each take batches at once, as they do under the pipeline."""
    pixels = np.concatenate([own for own, _ in work.sampled])
    pixels = pixels[:: max(1, len(pixels) // _DISTINCT_FRAMES)][:_DISTINCT_FRAMES]
    runtimes, absent = _open_all(work)
    latencies: dict[str, list[float]] = defaultdict(list)

    def encode(name: str, runtime: Runtime, size: int) -> Vectors:
        def call(rows: Any) -> Vectors:
            batch, start = pixels[rows], time.perf_counter()
            vectors = runtime.encode_images(batch)
            latencies[name].append(time.perf_counter() - start)
            return vectors

        step = size * runtime.concurrency
        rows = np.arange(-(-len(pixels) // step) * step) % len(pixels)
        with ThreadPoolExecutor(runtime.concurrency) as pool:
            return np.concatenate(list(pool.map(call, batches(rows, size))))

    cases = {f"{b.name}, batch {size}": (b, size) for b in runtimes for size in sizes}
    rivals: dict[str, Any] = {n: partial(encode, n, runtimes[b], s) for n, (b, s) in cases.items()}
    kinds = {backend.precision: backend for backend in runtimes}
    ceilings = {kind: fastest_products(backend, scratch) for kind, backend in kinds.items()}
    rivals |= {kind: each.run for kind, each in ceilings.items()}
    timings: dict[str, Timing[Any]] = race(rivals, repeats)
    rates = {kind: each.operations / timings[kind].median for kind, each in ceilings.items()}
    want, results = work.reference(pixels), {}
    operations = {backend: frame_operations(work.model, backend) for backend in runtimes}
    for name, (backend, _) in cases.items():
        timing, calls = timings[name], latencies[name]
        timed, rate = calls[len(calls) // (repeats + 1) :], len(timing.result) / timing.median
        results[name] = {
            "frames": len(timing.result),
            "seconds": timing.to_json(),
            "frames_per_second": round(rate, 2),
            "lanes": runtimes[backend].concurrency,
            "calls": len(timed),
            "latency_ms": percentiles_ms(timed),
            "share_of_ceiling": round(rate * operations[backend] / rates[backend.precision], 3),
            **cosines(timing.result[: len(want)], want),
        }
    gflops = {kind: round(rate / 1e9, 1) for kind, rate in rates.items()}
    return {"ceiling_gflops": gflops, "backends": results, "absent": absent}


def text_tower(work: Workload, sizes: Sequence[int], repeats: int) -> dict[str, Any]:
    """Through `Engine.embed_texts`, tokenizer included, one call at a time."""
    texts = [f"a video of thing number {number}" for number in range(max(sizes))]
    reference = open_runtime(Backend("torch"), work.model, usable_cores(), Progress())
    want = reference.encode_tokens(work.model.tokenize(texts))
    with work.engine() as engine:
        rivals = {str(size): partial(engine.embed_texts, texts[:size]) for size in sizes}
        timings = race(rivals, max(repeats, _TEXT_CALLS))
    return {
        f"batch {size}": {
            "seconds": timing.to_json(),
            "texts_per_second": round(int(size) / timing.median, 1),
            "calls": len(timing.seconds),
            "latency_ms": percentiles_ms(timing.seconds),
            **cosines(timing.result, want[: int(size)]),
        }
        for size, timing in timings.items()
    }


def _open_all(work: Workload) -> tuple[dict[Backend, Runtime], dict[str, str]]:
    """Return the backends that run here, and why the others do not."""
    runtimes, absent = {}, {}
    for backend in _backends(work):
        try:
            runtime = open_runtime(backend, work.model, usable_cores(), Progress())
            runtime.load_image_tower()
            runtimes[backend] = runtime
        except (ReelvecError, ParityError) as error:
            absent[backend.name] = str(error)
    return runtimes, absent


def _backends(work: Workload) -> list[Backend]:
    with work.engine() as engine:
        gpu = engine.plan.backends[0].gpu
    kinds: dict[str, tuple[Precision, ...]]
    if gpu:
        kinds = {"torch": ("fp32", "fp16", "bf16"), "torch-compile": ("fp16",)}
        kinds["tensorrt"] = ("fp16",)
        kinds["onnxruntime"] = ("fp16",) if installed_version("onnxruntime-gpu") else ()
    else:
        kinds = {
            "torch": ("fp32",),
            "onnxruntime": ("fp32",),
            "openvino": ("fp32", *LOSSY_PRECISIONS),
        }
    return [
        Backend(runtime, precision, gpu)
        for runtime, precisions in kinds.items()
        for precision in precisions
        if work.runtime in ("auto", runtime) and not missing_module(runtime)
    ]
