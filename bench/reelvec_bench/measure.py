"""Timers and the memory gauge."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Generic, TypeVar

import numpy as np
import psutil

from reelvec.errors import ReelvecError

T = TypeVar("T")


@dataclass(frozen=True)
class Timing(Generic[T]):
    seconds: list[float]
    result: T  # of the last run

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def to_json(self) -> dict[str, object]:
        return {"median": round(self.median, 6), "runs": [round(s, 6) for s in self.seconds]}


def race(
    rivals: Mapping[str, Callable[[], T]],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
    warm_up: bool = True,
) -> dict[str, Timing[T]]:
    """Warm each rival up, then time them in turns, so that a machine's drift hits all alike."""
    results = {name: run() for name, run in rivals.items() if warm_up}
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for lap in range(repeats):
        for name in list(rivals)[:: -1 if lap % 2 else 1]:
            start = clock()
            results[name] = rivals[name]()
            seconds[name].append(clock() - start)
    return {name: Timing(seconds[name], results[name]) for name in rivals}


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    figures = [np.mean(seconds), *np.percentile(seconds, [50, 95, 99])]
    return {
        n: round(1000 * float(s), 2)
        for n, s in zip(("mean", "p50", "p95", "p99"), figures, strict=True)
    }


def run_command(command: Sequence[str]) -> str:
    """Return a command's stdout."""
    done = subprocess.run(command, capture_output=True, check=False)
    _check(command, done.returncode, done.stderr)
    return done.stdout.decode(errors="surrogateescape")


def peak_megabytes(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    sample_seconds: float = 0.002,
) -> float:
    """Return the largest sum of resident memory over a command and its children, in 10^6 bytes."""
    with TemporaryFile() as log:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=environment)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                # Until its exec, a child is a view of its parent's pages, and would count twice.
                children = [c for c in process.children() if c.cmdline() != process.cmdline()]
                peak = max(peak, sum(member.memory_info().rss for member in [process, *children]))
            time.sleep(sample_seconds)
        log.seek(0)
        _check(command, process.returncode, log.read())
    return round(peak / 1e6, 1)


def _check(command: Sequence[str], status: int | None, stderr: bytes) -> None:
    if status:
        cause = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ReelvecError(f"`{' '.join(command)}` failed: {cause}")
