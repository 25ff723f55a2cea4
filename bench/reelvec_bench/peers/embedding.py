"""Files to vectors against scripts on other runtimes, and against a whole tool."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reelvec.system import usable_cores
from reelvec_bench.ceiling import fastest_products, frame_operations
from reelvec_bench.measure import Timing, race
from reelvec_bench.peers.process import Field, Peer, PeerError
from reelvec_bench.workload import Vectors, Workload, cosines, embed_all

LOSSY_PEER = "openvino, bf16"
_FAR_BEHIND = 1.5  # of our time in a first heat: if it is not the best, that is its only run


def encoders(model: str) -> dict[str, tuple[Any, ...]]:
    given = model, usable_cores()
    return {
        "transformers": ("Transformers", *given),
        "open_clip": ("OpenClip", *given),
        "torch.compile": ("Compiled", *given),
        "openvino, fp32": ("OpenVino", *given, "f32"),
        LOSSY_PEER: ("OpenVino", *given, "bf16"),
        "pixeltable": ("Pixeltable", *given),
    }


def race_files(field: Field, work: Workload, repeats: int, scratch: Path) -> dict[str, Any]:
    """Every model is loaded before the clock starts."""
    counts = [work.frames] * len(work.clips)
    rivals, settings, failed = entrants(field, work.clips, counts)
    with work.engine() as engine:
        backend = engine.plan.backends[0]
        ceiling = fastest_products(backend, scratch)
        want = embed_all(engine, work.clips)
        rivals = {"reelvec": partial(embed_all, engine, work.clips), **rivals}
        heat: dict[str, Timing[Any]] = {}
        for name, run in rivals.items():
            try:
                heat |= race({name: run}, 1, warm_up=False)
            except PeerError as error:
                failed[name] = str(error)
        others = [t.median for name, t in heat.items() if name not in ("reelvec", LOSSY_PEER)]
        cutoff = max(_FAR_BEHIND * heat["reelvec"].median, min(others, default=0))
        close = {name: rivals[name] for name, timing in heat.items() if timing.median <= cutoff}
        timings = heat | race({"ceiling": ceiling.run, **close}, repeats, warm_up=False)
    limit, seconds = ceiling.operations / timings.pop("ceiling").median, timings["reelvec"].median
    exact = [t.median for name, t in timings.items() if name not in ("reelvec", LOSSY_PEER)]
    done = work.frame_count * frame_operations(work.model, backend)
    return {
        "frames": sum(counts),
        "backend": backend.name,
        "rivals": {n: result(t, sum(counts), want, settings.get(n)) for n, t in timings.items()},
        "speedup_over_best_fp32": round(min(exact) / seconds, 3) if exact else None,
        "ceiling_gflops": round(limit / 1e9, 1),
        "share_of_ceiling": round(done / seconds / limit, 3),
        "failed": failed,
    }


def entrants(
    field: Field, clips: list[str], counts: list[int]
) -> tuple[dict[str, Callable[[], Any]], dict[str, list[int]], dict[str, str]]:
    """Return each peer warmed up and at its best setting, that setting, and those that failed."""
    rivals: dict[str, Callable[[], Any]] = {}
    settings, failed, few = {}, {}, usable_cores()
    for name, peer in field.peers.items():
        try:
            settings[name] = _best_setting(peer, clips[:few], counts[:few])
            sizes = sorted({count % settings[name][1] for count in counts} - {0})
            for size in sizes:  # a last batch of a new size would be compiled on the clock
                peer("embed", clips[:1], [size], settings[name])
            rivals[name] = partial(peer, "embed", clips, counts, settings[name])
        except PeerError as error:
            failed[name] = str(error)
    return rivals, settings, failed


def result(
    timing: Timing[Any], frames: int, want: Vectors, setting: list[int] | None = None
) -> dict[str, Any]:
    rate = round(frames / timing.median, 2)
    fields = {"seconds": timing.to_json(), "frames_per_second": rate}
    if setting:
        fields["setting"] = dict(zip(("lanes", "batch"), setting, strict=True))
    if timing.result is not None:
        fields |= cosines(np.asarray(timing.result, np.float32), want)
    return fields


def _best_setting(peer: Peer, clips: list[str], counts: list[int]) -> list[int]:
    def seconds(setting: list[int]) -> float:
        peer("embed", clips, [min(count, setting[1]) for count in counts], setting)
        start = time.perf_counter()
        peer("embed", clips, counts, setting)
        return time.perf_counter() - start

    return min(peer("settings"), key=seconds)  # type: ignore[no-any-return]
