"""A run of `reelvec bench peers` as tables and charts."""

from collections.abc import Iterator
from typing import Any

from reelvec_bench.charts import Bar, Panel
from reelvec_bench.peers.embedding import LOSSY_PEER
from reelvec_bench.running import Table

Result = dict[str, Any]


def tables(report: Result) -> Iterator[Table]:
    if result := report.get("reading"):
        names = ["reelvec", *result["versions"]]
        rows = [
            [
                kind,
                *(_median(each["cpu_seconds"].get(name)) for name in names),
                _times(each["speedup_over_best"]),
            ]
            for kind, each in result["files"].items()
        ]
        grid, notes = [["file", *names, "our lead"], *rows], _left_out(result)
        for kind, each in result["files"].items():
            for name, levels in each["mean_pixel_difference"].items():
                if levels is None or levels > 1:
                    notes.append(f"{kind}: {name} gives other pixels ({levels or 'in size'})")
        yield Table("Reading frames, in CPU seconds", grid, notes)
    if result := report.get("files"):
        for title, race in result["races"].items():
            rows = [
                [name, f"{each['frames_per_second']:.1f}", _cosine(each)]
                for name, each in race["rivals"].items()
            ]
            lead, share = _times(race["speedup_over_best_fp32"]), race["share_of_ceiling"]
            notes = [f"{lead} the best peer in fp32, and {share:.1%} of the ceiling"]
            grid = [["", "frames/s", "mean cosine to ours"], *rows]
            yield Table(title, grid, notes + _left_out(race) + _left_out(result))
    if result := report.get("fast"):
        rows = [[n, _times(e["speedup"]), _cosine(e)] for n, e in result["rivals"].items()]
        counts = result["frames"]
        notes = [f"exact encodes {counts['exact']} frames, and the others {counts['fast']}"]
        grid = [["", "speed", "mean cosine to exact"], *rows]
        yield Table(f"The preset fast, on {result['backend']}", grid, notes + _left_out(result))
    if result := report.get("accuracy"):
        rows = [[name, f"{top:.1%}"] for name, top in result.get("top1", {}).items()]
        notes = _left_out(result) or [f"{result['clips']} clips; mean cosine {_cosine(result)}"]
        yield Table("Accuracy", [["preset", "top-1"], *rows], notes)
    if result := report.get("talk"):
        rows = [
            [name, _median(e["seconds"]), str(e["frames_encoded"]), ", ".join(e["missed"]) or "-"]
            for name, e in ((name, result[name]) for name in ("exact", "fast"))
        ]
        grid = [["preset", "seconds to index", "frames encoded", "not found"], *rows]
        notes = [f"fast is {_times(result['speedup'])} exact"]
        notes += [f"the event was sought by {result['event_sought_by']}"]
        yield Table("Ten slides and an event", grid, notes)
    if result := report.get("scaling"):
        rows = [
            [name, *map(_median, each["seconds"].values()), _times(each["growth"])]
            for name, each in result.items()
        ]
        counts = [f"{count} files" for count in result["index"]["seconds"]]
        yield Table("Growth, in seconds", [["", *counts, "growth"], *rows])


def panels(report: Result) -> Iterator[Panel]:
    for title, race in report.get("files", {}).get("races", {}).items():
        bars = [
            Bar(
                name,
                each["frames_per_second"],
                [race["frames"] / run for run in each["seconds"]["runs"]],
                "not fp32" if name == LOSSY_PEER else "",
                name == "reelvec",
            )
            for name, each in race["rivals"].items()
        ]
        yield Panel(title, "frames/s, from files to vectors", sorted(bars, key=lambda b: -b.value))
    if result := report.get("reading"):
        bars = [
            Bar(kind, lead, [lead])
            for kind, each in result["files"].items()
            if (lead := each["speedup_over_best"])
        ]
        if bars:
            yield Panel("Reading frames", "speed against the faster of torchcodec and decord", bars)
    if result := report.get("fast"):
        base, bars = result["rivals"]["exact"]["seconds"]["median"], []
        for name, each in result["rivals"].items():
            is_ours, runs = name in ("exact", "fast"), each["seconds"]["runs"]
            label = f"reelvec, {name}" if is_ours else f"{name},\nfast's frame count"
            note = f"cos {_cosine(each)}"
            bars.append(Bar(label, each["speedup"], [base / run for run in runs], note, is_ours))
        yield Panel("--preset fast, short clips", "speed against the default", bars)


def _left_out(result: Result) -> list[str]:
    reasons = result.get("absent", {}) | result.get("failed", {})
    return [f"{name} did not run: {why}" for name, why in reasons.items()]


def _median(timing: Result | None) -> str:
    return f"{timing['median']:.3f}" if timing else "fails"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def _cosine(result: Result) -> str:
    return f"{result['mean_cosine']:.4f}" if "mean_cosine" in result else "-"
