"""The harness that runs every benchmark, and the timers and gauges that measure for it.

A benchmark is a set of named scenarios. A scenario is a function that takes the benchmark's setup,
such as a model and some clips, and returns its figures as JSON. Most scenarios hold a `race`
between rivals, which are different ways to do the same work.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkdtemp
from typing import Any, Generic, Self, TypeVar

import numpy as np
import psutil

from reelvec.errors import ReelvecError
from reelvec.progress import Progress
from reelvec.runtimes.selection import check_option
from reelvec.system import describe_machine
from reelvec_bench.report import Figures, save_report

SetupT = TypeVar("SetupT")
OutputT = TypeVar("OutputT")


class Harness(Generic[SetupT]):
    """One run of a benchmark: its chosen scenarios, its scratch folder and its report.

    With no `names`, every scenario is chosen. `scratch` exists within a `with` block. `report`
    starts as a description of the machine, to which a benchmark adds its settings. It is saved
    to `out` after each scenario, so that a run that is cut short keeps what it has measured.
    """

    def __init__(
        self,
        scenarios: Mapping[str, Callable[[SetupT], object]],
        names: Sequence[str],
        out: Path | None,
    ) -> None:
        for name in names:
            check_option("scenario", name, tuple(scenarios))
        self._scenarios = {name: scenarios[name] for name in names or scenarios}
        self._out = out
        self.report: Figures = describe_machine()

    def __enter__(self) -> Self:
        self._folder = TemporaryDirectory(prefix="reelvec-bench-")
        self.scratch = Path(self._folder.name)
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def run(self, setup: SetupT, section: str | None = None) -> Figures:
        """Run the scenarios, and return the report with each one's figures under its name.

        The names are keys of the report itself, or else of its entry `section`.
        """
        results = self.report.setdefault(section, {}) if section else self.report
        progress = Progress(visible=True)
        with progress.stage("Measuring", len(self._scenarios), "scenarios") as advance:
            for name, scenario in self._scenarios.items():
                results[name] = scenario(setup)
                if self._out:
                    save_report(self.report, self._out)
                advance(1)
        return self.report


def new_folder(scratch: Path) -> Path:
    """Make an empty folder with a name of its own inside `scratch`."""
    return Path(mkdtemp(dir=scratch))


@dataclass(frozen=True)
class Timing(Generic[OutputT]):
    """The seconds that each timed run of one rival took, and what its last run returned."""

    seconds: list[float]
    output: OutputT

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def to_json(self) -> Figures:
        return {"median": round(self.median, 6), "runs": [round(run, 6) for run in self.seconds]}


def timings_to_json(timings: Mapping[str, Timing[Any]]) -> Figures:
    return {name: timing.to_json() for name, timing in timings.items()}


def race(
    rivals: Mapping[str, Callable[[], OutputT]],
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
    warm_up: bool = True,
) -> dict[str, Timing[OutputT]]:
    """Warm each rival up, and then time each `repeats` times.

    The rivals take turns, in alternating order, so that a machine's drift hits all alike.
    """
    outputs = {name: run() for name, run in rivals.items()} if warm_up else {}
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals)
    for _ in range(repeats):
        for name in order:
            start = clock()
            outputs[name] = rivals[name]()
            seconds[name].append(clock() - start)
        order.reverse()
    return {name: Timing(seconds[name], outputs[name]) for name in rivals}


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Call a function once, and return the seconds that it took."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    """Return the mean, p50, p95 and p99 of some durations, in milliseconds."""
    p50, p95, p99 = np.percentile(seconds, [50, 95, 99])
    figures = {"mean": np.mean(seconds), "p50": p50, "p95": p95, "p99": p99}
    return {name: round(1000 * float(value), 2) for name, value in figures.items()}


def python_command(*arguments: object) -> list[str]:
    """Return a command that runs this Python, with no working folder on its import path."""
    return [sys.executable, "-P", *map(str, arguments)]


def reelvec_command(*arguments: object) -> list[str]:
    return python_command("-m", "reelvec", *arguments)


def run_command(command: Sequence[str]) -> str:
    """Run a command and return its stdout. Raises `ReelvecError` if it fails."""
    done = subprocess.run(command, capture_output=True, check=False)
    _check_status(command, done.returncode, done.stderr)
    return done.stdout.decode(errors="surrogateescape")


def peak_megabytes(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    sample_seconds: float = 0.002,
) -> float:
    """Run a command, and return the peak resident memory of it and its children, in 10^6 bytes."""
    with TemporaryFile() as log:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=environment)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, _resident_bytes(process))
            time.sleep(sample_seconds)
        log.seek(0)
        _check_status(command, process.returncode, log.read())
    return round(peak / 1e6, 1)


def _resident_bytes(process: psutil.Process) -> int:
    # Until its exec, a child is a view of its parent's pages, and would count twice.
    children = [child for child in process.children() if child.cmdline() != process.cmdline()]
    return sum(member.memory_info().rss for member in [process, *children])


def _check_status(command: Sequence[str], status: int | None, stderr: bytes) -> None:
    if status:
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ReelvecError(f"`{' '.join(command)}` failed: {last_line}")
