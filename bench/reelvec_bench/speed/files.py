"""Whole files: to vectors by each preset, stage by stage, and from a shell."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.reader import open_media
from reelvec.media.sampling import Sampling, distinct_times
from reelvec.media.video import Video
from reelvec.progress import Progress
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import Preset
from reelvec.store.writer import open_writer
from reelvec.system import usable_cores
from reelvec_bench.ceiling import fastest_products, frame_operations
from reelvec_bench.measure import Timing, peak_megabytes, percentiles_ms, race
from reelvec_bench.workload import Workload, batches, cosines, embed_all

_WATCH_SECONDS = 0.02  # looking at memory more often would slow the command that is timed


def presets(work: Workload, repeats: int, scratch: Path) -> dict[str, Any]:
    """All clips in one call for throughput, and then one in each for latency."""
    with ExitStack() as stack:
        engines = {name: stack.enter_context(work.engine(name)) for name in get_args(Preset)}
        backends = engines["exact"].plan.backends
        ceiling = fastest_products(backends[0], scratch)
        rivals: dict[str, Callable[[], Any]] = {"ceiling": ceiling.run}
        for name, engine in engines.items():
            rivals[name] = partial(embed_all, engine, work.clips)
        timings, results = race(rivals, repeats), {}
        for name, engine in engines.items():
            alone = [_timed(partial(embed_all, engine, [clip])) for clip in work.clips]
            results[name] = {
                "backend": engine.plan.backends[0].name,
                "seconds": timings[name].to_json(),
                "clips_per_second": round(len(work.clips) / timings[name].median, 3),
                "calls": len(alone),
                "latency_ms": percentiles_ms(alone),
                **cosines(timings[name].result, work.reference_vectors),
            }
    rate = work.frame_count / timings["exact"].median
    limit = len(backends) * ceiling.operations / timings["ceiling"].median
    share = rate * frame_operations(work.model, backends[0]) / limit
    results["exact"] |= {"frames_per_second": round(rate, 2), "share_of_ceiling": round(share, 3)}
    return results


def stages(work: Workload, repeats: int, scratch: Path) -> dict[str, Any]:
    """Each stage of `index` alone. Those that run on every core count for their share of one."""
    with work.engine() as engine:
        backends = engine.plan.backends
    runtime = open_runtime(backends[0], work.model, usable_cores(), Progress())
    runtime.load_image_tower()
    pixels = np.concatenate([own for own, _ in work.sampled])
    laps: list[Counter[str]] = []

    @contextmanager
    def stage(name: str, ways: int = usable_cores()) -> Iterator[None]:
        start = time.perf_counter()
        yield
        laps[-1][name] += (time.perf_counter() - start) / ways  # type: ignore[assignment]

    with closing(Decoder()) as decoder, ThreadPoolExecutor(runtime.concurrency) as pool:
        for lap in range(repeats + 1):
            laps.append(Counter())
            windows = {}
            for clip in work.clips:
                with stage("hash"):
                    digest = decoder.digest(clip, stamp_file(clip))
                windows[digest] = _read(work, clip, stage)
            with stage("encode", len(backends)):
                parts = batches(pixels if lap else pixels[:1], runtime.batch_size)
                vector = np.concatenate(list(pool.map(runtime.encode_images, parts)))[0]
            with open_writer(scratch / f"stages-{lap}") as store, stage("pool and store", 1):
                for digest, own in windows.items():
                    with store.transaction():
                        times_us = distinct_times(own)
                        vectors = [vector] * len(times_us)
                        store.add_frames(digest, "bench", "bench", times_us, vectors)
                        store.add_sampling(digest, "bench", work.frames, own)
    timings = {name: Timing([lap[name] for lap in laps[1:]], None) for name in laps[0]}
    total = sum(timing.median for timing in timings.values())
    return {
        "seconds": {name: timing.to_json() for name, timing in timings.items()},
        "shares": {name: round(timing.median / total, 4) for name, timing in timings.items()},
        "bottleneck": max(timings, key=lambda name: timings[name].median),
    }


def starts(work: Workload, repeats: int, scratch: Path) -> dict[str, Any]:
    """`reelvec embed` on one clip. Cold is with nothing exported yet, and the weights on disk."""
    _ = work.model.card  # downloads
    options = ["--model", work.model_name, "--device", work.device, "--runtime", work.runtime]
    options += ["--frames", str(work.frames), "-o", str(scratch / "start.npz")]
    command = [sys.executable, "-P", "-m", "reelvec", "embed", *options, "--", work.clips[0]]
    environment = os.environ | {"REELVEC_CACHE": str(scratch / "cold-cache")}
    results = {}
    for name, runs in (("cold", 1), ("warm", repeats)):
        peaks: list[float] = []

        def run(peaks: list[float] = peaks) -> None:
            peaks.append(peak_megabytes(command, environment, _WATCH_SECONDS))

        seconds = Timing([_timed(run) for _ in range(runs)], None)
        results[name] = {"seconds": seconds.to_json(), "peak_megabytes": max(peaks)}
    return results


def _read(work: Workload, clip: str, stage: Callable[[str], Any]) -> Any:
    with ExitStack() as stack:
        with stage("open and scan"):
            media = stack.enter_context(open_media(clip))
            windows = Sampling(work.frames).windows(media.timeline)
        times = distinct_times(windows)
        frames: Any = media.frames_at(times) if isinstance(media, Video) else media.pictures(times)
        for _ in times:
            with stage("decode"):
                frame = next(frames)
            with stage("convert colours"):
                picture = media.painter.paint(frame) if isinstance(media, Video) else frame
            with stage("resize"):
                work.model.card.preprocess.apply(picture)
    return windows


def _timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
