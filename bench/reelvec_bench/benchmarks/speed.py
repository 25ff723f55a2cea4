"""`reelvec bench speed`: how fast one model runs on this machine, and how exactly."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelvec.errors import ReelvecError
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.reader import open_media
from reelvec.media.sampling import Sampling, Window, distinct_times
from reelvec.media.video import Video
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.precisions import CPU_BACKENDS
from reelvec.runtimes.selection import missing_module
from reelvec.store.writer import open_writer
from reelvec.system import installed_version, usable_cores
from reelvec_bench.ceiling import find_ceiling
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
    split_batches,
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


class _StageClock:
    """The seconds that one pass over the clips spends in each stage of `index`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._cores = usable_cores()

    @contextmanager
    def stage(self, name: str, workers: int | None = None) -> Iterator[None]:
        """Time work that `index` shares among `workers`, by default one on each core."""
        start = time.perf_counter()
        yield
        self.seconds[name] += (time.perf_counter() - start) / (workers or self._cores)


def _stages(setup: _SpeedSetup) -> Figures:
    """Time each stage of `index` alone, to find the bottleneck."""
    work = setup.work
    with work.engine() as engine:
        backends = engine.plan.backends
    runtime = work.image_tower(backends[0])
    pixels = work.pixels()
    with closing(Decoder()) as decoder, ThreadPoolExecutor(runtime.concurrency) as pool:

        def time_pass(number: int, frames: Pixels) -> dict[str, float]:
            clock = _StageClock()
            windows = {}
            for clip in work.clips:
                with clock.stage("hash"):
                    digest = decoder.digest(clip, stamp_file(clip))
                windows[digest] = _time_reading(work, clip, clock)
            with clock.stage("encode", workers=len(backends)):
                batches = split_batches(frames, runtime.batch_size)
                vectors = np.concatenate(list(pool.map(runtime.encode_images, batches)))
            _time_storing(work, work.scratch / f"stages-{number}", windows, vectors[0], clock)
            return clock.seconds

        warm_up = time_pass(0, pixels[:1])
        passes = [time_pass(1 + number, pixels) for number in range(work.repeats)]
    timings = {stage: Timing([seconds[stage] for seconds in passes], None) for stage in warm_up}
    total = sum(timing.median for timing in timings.values())
    return {
        "seconds": timings_to_json(timings),
        "shares": {stage: round(timing.median / total, 4) for stage, timing in timings.items()},
        "bottleneck": max(timings, key=lambda stage: timings[stage].median),
    }


def _time_reading(work: Workload, clip: str, clock: _StageClock) -> list[Window]:
    """Read a clip's sampled frames one stage at a time, and return its windows."""
    with ExitStack() as stack:
        with clock.stage("open and scan"):
            media = stack.enter_context(open_media(clip))
            windows = Sampling(work.frames).windows(media.timeline)
        times_us = distinct_times(windows)
        video = media if isinstance(media, Video) else None  # others decode and convert at once
        frames: Any = video.frames_at(times_us) if video else media.pictures(times_us)
        for _ in times_us:
            with clock.stage("decode"):
                frame = next(frames)
            with clock.stage("convert colours"):
                picture = video.painter.paint(frame) if video else frame
            with clock.stage("resize"):
                work.model.card.preprocess.apply(picture)
    return windows


def _time_storing(
    work: Workload,
    store: Path,
    windows_by_digest: dict[bytes, list[Window]],
    vector: Vectors,
    clock: _StageClock,
) -> None:
    """Commit each clip to a new store, with `vector` standing for every frame."""
    with open_writer(store) as writer, clock.stage("pool and store", workers=1):
        for digest, windows in windows_by_digest.items():
            with writer.transaction():
                times_us = distinct_times(windows)
                writer.add_frames(digest, "bench", "bench", times_us, [vector] * len(times_us))
                writer.add_scenes(digest, "bench", work.frames, windows)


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
        note = f"the bottleneck is: {stages['bottleneck']}"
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
