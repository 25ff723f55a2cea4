"""Exact frame reading against torchcodec and decord, in CPU time, with one thread each."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reelvec.media.reader import read_frames
from reelvec_bench.measure import race
from reelvec_bench.peers.process import Field, PeerError

DECODERS = {
    "torchcodec, exact": ("Torchcodec", "exact"),
    "torchcodec, approximate": ("Torchcodec", "approximate"),
    "decord": ("Decord",),
}
_MORE_REPEATS = 3  # these runs are short, and some of their margins narrow


def race_decoders(
    field: Field, files: Mapping[str, list[str]], count: int, repeats: int, scratch: Path
) -> dict[str, Any]:
    def clock() -> float:
        return time.process_time() + sum(peer.cpu_seconds for peer in field.peers.values())

    def ours(paths: list[str]) -> None:
        for path in paths:
            read_frames(path, count)

    results, kept = {}, scratch / "frames.npy"
    for kind, paths in files.items():
        rivals: dict[str, Callable[[], object]] = {"reelvec": partial(ours, paths)}
        want, failed = read_frames(paths[-1], count).pixels, {}
        differences: dict[str, float | None] = {}
        for name, peer in field.peers.items():
            try:
                peer("read", paths, count, str(kept))
            except PeerError as error:
                failed[name] = str(error).replace(str(scratch), "")
                continue
            rivals[name], got = partial(peer, "read", paths, count), np.load(kept)
            differences[name] = None
            if got.shape == want.shape:
                differences[name] = round(float(np.abs(want.astype(np.int16) - got).mean()), 3)
        timings = race(rivals, _MORE_REPEATS * repeats, clock)
        best = min((t.median for name, t in timings.items() if name != "reelvec"), default=None)
        results[kind] = {
            "cpu_seconds": {name: timing.to_json() for name, timing in timings.items()},
            "speedup_over_best": best and round(best / timings["reelvec"].median, 3),
            "mean_pixel_difference": differences,
            "failed": failed,
        }
    return {"files": results, "versions": field.versions, "absent": field.absent}
