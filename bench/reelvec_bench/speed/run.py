"""Run the scenarios of `reelvec bench`, and put their results into tables and charts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelvec_bench.charts import Bar, Panel
from reelvec_bench.running import Table, run_on_clips
from reelvec_bench.settings import SPEED_SCENARIOS, Settings
from reelvec_bench.speed import encoders, files
from reelvec_bench.workload import Workload

Result = dict[str, Any]
_LATENCY = ("p50 ms", "p95 ms", "p99 ms", "calls", "lowest cosine to fp32")


@dataclass(frozen=True)
class _Bench:
    work: Workload
    repeats: int
    sizes: Sequence[int]
    scratch: Path

    def files(self) -> Result:
        return files.presets(self.work, self.repeats, self.scratch)

    def stages(self) -> Result:
        return files.stages(self.work, self.repeats, self.scratch)

    def images(self) -> Result:
        return encoders.image_towers(self.work, self.sizes, self.repeats, self.scratch)

    def texts(self) -> Result:
        return encoders.text_tower(self.work, self.sizes, self.repeats)

    def start(self) -> Result:
        return files.starts(self.work, self.repeats, self.scratch)


def run_speed(
    settings: Settings, names: Sequence[str], sizes: Sequence[int], device: str
) -> Result:
    def make(clips: list[str], scratch: Path) -> _Bench:
        work = Workload(settings.model, clips, settings.frames, device, settings.runtime)
        return _Bench(work, settings.repeats, sorted(set(sizes)), scratch)

    more = {"device": device, "batches": list(sizes)}
    return run_on_clips("speed", SPEED_SCENARIOS, names, settings, more, make)


def tables(report: Result) -> Iterator[Table]:
    if result := report.get("files"):
        rows = [[f"{n}, on {r['backend']}", *_row(r, "clips")] for n, r in result.items()]
        exact = result["exact"]
        note = f"exact: {exact['frames_per_second']} frames/s, {exact['share_of_ceiling']:.0%}"
        notes = [f"{note} of the matrix-product ceiling"]
        yield Table("Files to vectors", [["preset", "clips/s", *_LATENCY], *rows], notes)
    if result := report.get("stages"):
        rows = [
            [name, f"{timing['median']:.3f}", f"{result['shares'][name]:.1%}"]
            for name, timing in result["seconds"].items()
        ]
        notes = [f"the bottleneck is: {result['bottleneck']}"]
        yield Table("Stages", [["stage", "seconds", "share"], *rows], notes)
    if result := report.get("images"):
        rows = [
            [name, *_row(each, "frames"), f"{each['share_of_ceiling']:.0%}"]
            for name, each in result["backends"].items()
        ]
        rates = ", ".join(f"{kind} {rate:,.0f}" for kind, rate in result["ceiling_gflops"].items())
        notes = [f"the ceiling, in GFLOP/s: {rates}"]
        notes += [f"{name} did not run: {why}" for name, why in result["absent"].items()]
        yield Table("Image tower", [["backend", "frames/s", *_LATENCY, "of ceiling"], *rows], notes)
    if result := report.get("texts"):
        rows = [[name, *_row(each, "texts")] for name, each in result.items()]
        yield Table("Text tower", [["", "texts/s", *_LATENCY], *rows])
    if result := report.get("start"):
        rows = [
            [name, f"{each['seconds']['median']:.2f}", f"{each['peak_megabytes']:,.0f}"]
            for name, each in result.items()
        ]
        yield Table("One clip, from a shell", [["cache", "seconds", "peak MB"], *rows])


def panels(report: Result) -> Iterator[Panel]:
    if result := report.get("files"):
        yield Panel("Files to vectors", "clips/s", _bars(result, "clips"))
    if result := report.get("stages"):
        bars = [Bar(name, t["median"], t["runs"]) for name, t in result["seconds"].items()]
        yield Panel("Stages", "seconds", bars)
    if (result := report.get("images")) and (backends := result["backends"]):
        yield Panel("Image tower", "frames/s", _bars(backends, "frames"))
        times = {name: each["latency_ms"] for name, each in backends.items()}
        bars = [Bar(name, own["p50"], [own["p50"], own["p99"]]) for name, own in times.items()]
        yield Panel("Image tower's latency", "ms a batch: p50, and a line to p99", bars)
    if result := report.get("texts"):
        yield Panel("Text tower", "texts/s", _bars(result, "texts"))


def _row(result: Result, unit: str) -> list[str]:
    times = [f"{result['latency_ms'][name]:,.1f}" for name in ("p50", "p95", "p99")]
    rate = f"{result[f'{unit}_per_second']:,.2f}"
    return [rate, *times, str(result["calls"]), f"{result['lowest_cosine']:.5f}"]


def _bars(results: Result, unit: str) -> list[Bar]:
    bars = []
    for name, each in results.items():
        rate, seconds = each[f"{unit}_per_second"], each["seconds"]
        runs = [rate * seconds["median"] / run for run in seconds["runs"]]
        bars.append(Bar(name, rate, runs, f"cos {each['lowest_cosine']:.4f}"))
    return bars
