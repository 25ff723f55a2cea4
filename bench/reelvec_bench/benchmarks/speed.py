"""`reelvec bench speed`: how fast one model runs on this machine, and how exactly."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelvec.errors import ReelvecError
from reelvec.media.sampling import Sampling
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.precisions import CPU_BACKENDS
from reelvec.runtimes.selection import missing_module
from reelvec.system import installed_version, usable_cores
from reelvec_bench.ceiling import find_ceiling
from reelvec_bench.feeding import Feed
from reelvec_bench.harness import (
    Harness,
    Timing,
    peak_megabytes,
    percentiles_ms,
    race,
    reelvec_command,
    time_call,
    timings_to_json,
)
from reelvec_bench.report import ChartBar, ChartPanel, Figures, ReportTable
from reelvec_bench.workload import (
    PRESETS,
    Pixels,
    Vectors,
    Workload,
    WorkloadOptions,
    cosines,
    embed_all,
    encode_batches,
    open_reference,
)
from reelvec_export import ParityError

_DISTINCT_FRAMES = 16  # on which the image tower is timed
_LEAST_TEXT_CALLS = 20
_MEMORY_SAMPLE_SECONDS = 0.02  # sampling more often would slow the command that is timed
_LATENCY_HEADER = ("p50 ms", "p95 ms", "p99 ms", "calls", "lowest cosine to fp32")


class _SpeedSetup(NamedTuple):
    """The scenarios' inputs: the workload, and the batch sizes at which each tower is timed."""

    work: Workload
    batch_sizes: Sequence[int]


def run_speed(
    options: WorkloadOptions,
    names: Sequence[str],
    batch_sizes: Sequence[int],
    device: str,
    out: Path | None = None,
) -> Figures:
    with Harness(SCENARIOS, names, out) as harness:
        work = options.prepare(harness.scratch, device)
        harness.report["benchmark"] = "speed"
        harness.report |= options.describe(work, device=device, batches=list(batch_sizes))
        return harness.run(_SpeedSetup(work, sorted(set(batch_sizes))))


def _files_to_vectors(setup: _SpeedSetup) -> Figures:
    """Time each preset on all clips in one call for throughput, and on each alone for latency."""
    work = setup.work
    results: Figures = {}
    with ExitStack() as stack:
        engines = {preset: stack.enter_context(work.engine(preset)) for preset in PRESETS}
        backends = engines["exact"].plan.backends
        ceiling = find_ceiling(backends[0], work.scratch)
        rivals: dict[str, Callable[[], Any]] = {"ceiling": ceiling.run}
        for preset, engine in engines.items():
            rivals[preset] = partial(embed_all, engine, work.clips)
        timings = race(rivals, work.repeats)
        for preset, engine in engines.items():
            timing = timings[preset]
            latencies = [time_call(embed_all, engine, [clip]) for clip in work.clips]
            results[preset] = {
                "backend": engine.plan.backends[0].name,
                "seconds": timing.to_json(),
                "clips_per_second": round(len(work.clips) / timing.median, 3),
                **_latency_figures(latencies),
                **cosines(timing.output, work.reference_clip_vectors),
            }
    frame_rate = work.frame_count / timings["exact"].median
    ceiling_rate = len(backends) * ceiling.operations / timings["ceiling"].median
    share = frame_rate * work.frame_operations(backends[0]) / ceiling_rate
    results["exact"]["frames_per_second"] = round(frame_rate, 2)
    results["exact"]["share_of_ceiling"] = round(share, 3)
    return results


def _latency_figures(latencies: Sequence[float]) -> Figures:
    return {"calls": len(latencies), "latency_ms": percentiles_ms(latencies)}


def _stages(setup: _SpeedSetup) -> Figures:
    """Time each side of `index` without the others, to find the one that binds on this machine.

    A side's seconds are those that it needs with all the cores or devices that it can use.
    """
    work = setup.work
    with work.engine() as engine:
        backends = engine.plan.backends
    runtime = work.image_tower(backends[0])
    pixels = work.pixels()
    encode = partial(
        encode_batches, runtime.encode_images, pixels, runtime.batch_size, runtime.concurrency
    )
    as_gpu = backends[0].gpu is not None
    feed = Feed(work.model, work.clips, Sampling(work.frames), work.scratch, as_gpu=as_gpu)
    with closing(feed):
        feed()
        runtime.encode_images(pixels[: runtime.batch_size])
        rivals: dict[str, Callable[[], Any]] = {"feed": feed, "encode": encode}
        encoding = race(rivals, work.repeats, warm_up=False)["encode"]
    encoded_share = feed.frames / len(pixels)  # `index` takes more frames of a long video
    timings = {
        "decode": _scaled(feed.decoders, 1 / usable_cores()),
        "encode": _scaled(encoding, encoded_share / len(backends)),
        "batch and store": feed.parent,
    }
    total = sum(timing.median for timing in timings.values())
    return {
        "frames": feed.frames,
        "seconds": timings_to_json(timings),
        "shares": {stage: round(timing.median / total, 4) for stage, timing in timings.items()},
        "bottleneck": max(timings, key=lambda stage: timings[stage].median),
    }


def _scaled(timing: Timing[Any], factor: float) -> Timing[None]:
    return Timing([seconds * factor for seconds in timing.seconds], None)


class _TowerRival:
    """An image tower at one batch size, which notes how long each of its calls takes.

    The latency is under load: a run repeats frames until each of the tower's threads has a batch.
    """

    def __init__(self, backend: Backend, runtime: Runtime, pixels: Pixels, batch_size: int) -> None:
        self.name = f"{backend.name}, batch {batch_size}"
        self.backend = backend
        self.threads = runtime.concurrency
        self.latencies_by_run: list[list[float]] = []
        self._runtime = runtime
        self._pixels = pixels
        self._batch_size = batch_size

    def __call__(self) -> Vectors:
        self.latencies_by_run.append([])
        frames_at_once = self._batch_size * self.threads
        frame_count = frames_at_once * math.ceil(len(self._pixels) / frames_at_once)
        rows = np.arange(frame_count) % len(self._pixels)
        return encode_batches(self._encode, rows, self._batch_size, self.threads)

    def _encode(self, rows: Any) -> Vectors:
        batch = self._pixels[rows]
        start = time.perf_counter()
        vectors = self._runtime.encode_images(batch)
        self.latencies_by_run[-1].append(time.perf_counter() - start)
        return vectors


def _image_towers(setup: _SpeedSetup) -> Figures:
    """Time the image tower alone, by runtime, precision and batch size."""
    work = setup.work
    stride = max(1, work.frame_count // _DISTINCT_FRAMES)
    pixels = work.pixels()[::stride][:_DISTINCT_FRAMES]
    runtimes, absent = _open_image_towers(work)
    towers = [
        _TowerRival(backend, runtime, pixels, size)
        for backend, runtime in runtimes.items()
        for size in setup.batch_sizes
    ]
    by_precision: dict[str, Backend] = {backend.precision: backend for backend in runtimes}
    ceilings = {name: find_ceiling(backend, work.scratch) for name, backend in by_precision.items()}
    rivals: dict[str, Callable[[], Any]] = {tower.name: tower for tower in towers}
    rivals |= {precision: ceiling.run for precision, ceiling in ceilings.items()}
    timings = race(rivals, work.repeats)

    ceiling_rates = {name: ceilings[name].operations / timings[name].median for name in ceilings}
    operations = {backend: work.frame_operations(backend) for backend in runtimes}
    reference = work.reference_frame_vectors(pixels)
    results = {}
    for tower in towers:
        timing = timings[tower.name]
        frame_rate = len(timing.output) / timing.median
        share = frame_rate * operations[tower.backend] / ceiling_rates[tower.backend.precision]
        _warm_up, *timed_runs = tower.latencies_by_run
        results[tower.name] = {
            "frames": len(timing.output),
            "seconds": timing.to_json(),
            "frames_per_second": round(frame_rate, 2),
            "lanes": tower.threads,
            **_latency_figures([seconds for run in timed_runs for seconds in run]),
            "share_of_ceiling": round(share, 3),
            **cosines(timing.output[: len(reference)], reference),
        }
    gflops = {precision: round(rate / 1e9, 1) for precision, rate in ceiling_rates.items()}
    return {"ceiling_gflops": gflops, "backends": results, "absent": absent}


def _open_image_towers(work: Workload) -> tuple[dict[Backend, Runtime], dict[str, str]]:
    """Return the backends that run here, and by name why each other one does not."""
    runtimes = {}
    absent = {}
    for backend in _installed_backends(work):
        try:
            runtimes[backend] = work.image_tower(backend)
        except (ReelvecError, ParityError) as error:
            absent[backend.name] = str(error)
    return runtimes, absent


def _installed_backends(work: Workload) -> list[Backend]:
    """List the backends on the workload's device, with any runtime and precision that it names."""
    with work.engine() as engine:
        gpu = engine.plan.backends[0].gpu
    if gpu:
        backends = [
            Backend("torch", "fp32", gpu),
            Backend("torch", "fp16", gpu),
            Backend("torch", "bf16", gpu),
            Backend("torch-compile", "fp16", gpu),
            Backend("tensorrt", "fp16", gpu),
        ]
        if installed_version("onnxruntime-gpu"):
            backends.append(Backend("onnxruntime", "fp16", gpu))
    else:
        backends = [Backend("torch"), Backend("onnxruntime"), *CPU_BACKENDS]
    return [
        backend
        for backend in backends
        if work.runtime in ("auto", backend.runtime)
        and backend.has_precision(work.precision)
        and not missing_module(backend.runtime)
    ]


def _text_tower(setup: _SpeedSetup) -> Figures:
    """Time `Engine.embed_texts` by batch size, tokenizer included, one call at a time."""
    work = setup.work
    texts = [f"a video of thing number {number}" for number in range(max(setup.batch_sizes))]
    reference = open_reference(work.model).encode_tokens(work.model.tokenize(texts))
    sizes = {f"batch {size}": size for size in setup.batch_sizes}
    with work.engine() as engine:
        rivals = {name: partial(engine.embed_texts, texts[:size]) for name, size in sizes.items()}
        timings = race(rivals, max(work.repeats, _LEAST_TEXT_CALLS))
    return {
        name: {
            "seconds": timing.to_json(),
            "texts_per_second": round(sizes[name] / timing.median, 1),
            **_latency_figures(timing.seconds),
            **cosines(timing.output, reference[: sizes[name]]),
        }
        for name, timing in timings.items()
    }


def _start_from_shell(setup: _SpeedSetup) -> Figures:
    """Time `reelvec embed` on one clip. A cold start has the weights on disk, and no export."""
    work = setup.work
    assert work.model.card  # reading it downloads the weights, off the clock
    out = work.scratch / "start.npz"
    command = reelvec_command("embed", *work.command_options(), "-o", out, "--", work.clips[0])
    environment = os.environ | {"REELVEC_CACHE": str(work.scratch / "cold-cache")}

    def measure(runs: int) -> Figures:
        seconds = []
        peaks = []
        for _ in range(runs):
            start = time.perf_counter()
            peaks.append(peak_megabytes(command, environment, _MEMORY_SAMPLE_SECONDS))
            seconds.append(time.perf_counter() - start)
        return {"seconds": Timing(seconds, None).to_json(), "peak_megabytes": max(peaks)}

    return {"cold": measure(runs=1), "warm": measure(runs=work.repeats)}


SCENARIOS = {
    "files": _files_to_vectors,
    "stages": _stages,
    "images": _image_towers,
    "texts": _text_tower,
    "start": _start_from_shell,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    if presets := report.get("files"):
        rows = [
            [f"{preset}, on {figures['backend']}", *_speed_cells(figures, "clips")]
            for preset, figures in presets.items()
        ]
        note = (
            "exact: {frames_per_second} frames/s, "
            "{share_of_ceiling:.0%} of the matrix-product ceiling"
        ).format(**presets["exact"])
        yield ReportTable("Files to vectors", ["preset", "clips/s", *_LATENCY_HEADER], rows, [note])
    if stages := report.get("stages"):
        rows = [
            [stage, f"{timing['median']:.3f}", f"{stages['shares'][stage]:.1%}"]
            for stage, timing in stages["seconds"].items()
        ]
        bottleneck = stages["bottleneck"]
        rate = stages["frames"] / stages["seconds"][bottleneck]["median"]
        note = f"the bottleneck is: {bottleneck}, which allows {rate:,.1f} frames/s"
        yield ReportTable("Stages", ["stage", "seconds", "share"], rows, [note])
    if images := report.get("images"):
        rows = [
            [name, *_speed_cells(figures, "frames"), f"{figures['share_of_ceiling']:.0%}"]
            for name, figures in images["backends"].items()
        ]
        rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in images["ceiling_gflops"].items())
        notes = [f"the ceiling, in GFLOP/s: {rates}"]
        notes += [f"{name} did not run: {why}" for name, why in images["absent"].items()]
        header = ["backend", "frames/s", *_LATENCY_HEADER, "of ceiling"]
        yield ReportTable("Image tower", header, rows, notes)
    if texts := report.get("texts"):
        rows = [[name, *_speed_cells(figures, "texts")] for name, figures in texts.items()]
        yield ReportTable("Text tower", ["", "texts/s", *_LATENCY_HEADER], rows)
    if starts := report.get("start"):
        rows = [
            [cache, f"{figures['seconds']['median']:.2f}", f"{figures['peak_megabytes']:,.0f}"]
            for cache, figures in starts.items()
        ]
        yield ReportTable("One clip, from a shell", ["cache", "seconds", "peak MB"], rows)


def _speed_cells(figures: Figures, unit: str) -> list[str]:
    """Return the rate in `unit` a second, and then the cells under `_LATENCY_HEADER`."""
    rate = figures[f"{unit}_per_second"]
    latencies = [f"{figures['latency_ms'][name]:,.1f}" for name in ("p50", "p95", "p99")]
    return [f"{rate:,.2f}", *latencies, str(figures["calls"]), f"{figures['lowest_cosine']:.5f}"]


def panels(report: Figures) -> Iterator[ChartPanel]:
    if presets := report.get("files"):
        yield _speed_panel("Files to vectors", presets, "clips")
    if stages := report.get("stages"):
        timings = stages["seconds"].items()
        bars = [ChartBar(stage, timing["median"], timing["runs"]) for stage, timing in timings]
        yield ChartPanel("Stages", "seconds", bars)
    if backends := report.get("images", {}).get("backends"):
        yield _speed_panel("Image tower", backends, "frames")
        latencies = {name: figures["latency_ms"] for name, figures in backends.items()}
        bars = [ChartBar(name, ms["p50"], [ms["p50"], ms["p99"]]) for name, ms in latencies.items()]
        yield ChartPanel("Image tower's latency", "ms a batch: p50, and a line to p99", bars)
    if texts := report.get("texts"):
        yield _speed_panel("Text tower", texts, "texts")


def _speed_panel(title: str, results: Figures, unit: str) -> ChartPanel:
    bars = []
    for name, figures in results.items():
        rate = figures[f"{unit}_per_second"]
        timing = figures["seconds"]
        rates = [rate * timing["median"] / seconds for seconds in timing["runs"]]
        bars.append(ChartBar(name, rate, rates, f"cos {figures['lowest_cosine']:.4f}"))
    return ChartPanel(title, f"{unit}/s", bars)
