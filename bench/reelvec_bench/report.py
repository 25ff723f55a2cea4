"""A benchmark's report: its JSON file, its tables and chart, and what changed since an older one.

A report is a tree of dictionaries, saved as it is. Tables and charts are made from that tree
alone, so that a saved report can be shown again.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reelvec.errors import InputError
from reelvec.io.reading import reading

Figures = dict[str, Any]  # a report, or any dictionary within it

_OUR_COLOUR = "#0b6bcb"
_RIVAL_COLOUR = "#a9b4c0"
_RELATIVE_MARGIN = 0.1  # by which a time or a peak of memory must move to count as changed
_COSINE_MARGIN = 0.0005
_CONDITIONS = ("benchmark", "settings", "clips", "machine")  # on which two fair runs agree
_FREE_SETTINGS = ("repeats", "batches", "peers")  # they choose what is measured, and not its work


def save_report(report: Figures, path: Path) -> None:
    path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def read_report(path: Path, benchmark: str) -> Figures:
    """Read a saved report. Raises `InputError` if it is not one of `benchmark`."""
    with reading(path):
        report = json.loads(path.read_text("utf-8-sig"))
    if not isinstance(report, dict) or report.get("benchmark") != benchmark:
        raise InputError(f"{path} was not saved by `reelvec bench {benchmark}`")
    return report


def shown_name(model: str) -> str:
    """Return a model's name for a report. Reports get shared, so they hold no folder's path."""
    return Path(model).resolve().name if Path(model).is_dir() else model


class ReportTable(NamedTuple):
    """A table for the terminal, with lines of notes under it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @classmethod
    def of_figures(cls, title: str, figures: Mapping[str, object]) -> "ReportTable":
        """Return a table with a row for each named figure."""
        rows = [[name, str(value)] for name, value in figures.items()]
        return cls(title, ["measurement", "result"], rows)


class ChartBar(NamedTuple):
    """One bar of a chart. A line over it spans `runs`, which are its values in each repeat."""

    name: str
    value: float
    runs: list[float]
    note: str = ""
    is_ours: bool = True


class ChartPanel(NamedTuple):
    """The bars of one race, on one axis."""

    title: str
    unit: str
    bars: list[ChartBar]


def draw_chart(panels: list[ChartPanel], caption: str, path: Path) -> None:
    """Save the panels as one image, two to a row."""
    import matplotlib
    from matplotlib.figure import Figure

    columns = min(len(panels), 2)
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [1 + 0.24 * max(len(panel.bars) for panel in row) for row in rows]
    # A name's dollar signs are not mathematics, and a glyph that the font lacks is no fault.
    with (
        matplotlib.rc_context({"text.parse_math": False, "font.size": 9}),
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure((5.6 * columns, sum(heights) + 0.3), layout="constrained")
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for number, panel in enumerate(panels):
            row, column = divmod(number, columns)
            _draw_panel(figure.add_subplot(grid[row, column]), panel)
        figure.supxlabel(caption, fontsize=8, color="#555555")
        figure.savefig(path, dpi=110)


def _draw_panel(axes: Any, panel: ChartPanel) -> None:
    for row, bar in enumerate(panel.bars):
        axes.barh(row, bar.value, color=_OUR_COLOUR if bar.is_ours else _RIVAL_COLOUR)
        axes.hlines(row, min(bar.runs), max(bar.runs), "black", linewidth=1)
        axes.text(max(bar.runs), row, f"  {bar.value:.3g}  {bar.note}", va="center", fontsize=8)
    axes.set_yticks(range(len(panel.bars)), [bar.name for bar in panel.bars])
    axes.set_xlim(0, 1.4 * max(max(bar.runs) for bar in panel.bars))
    axes.set_xlabel(panel.unit)
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


class _Measured(NamedTuple):
    """A figure of a report, with the lowest and the highest of its repeats."""

    value: float
    lowest: float
    highest: float


_Keys = tuple[str, ...]  # that lead from the top of a report to one figure


def compare_reports(old: Figures, new: Figures) -> Figures:
    """Return which times, peaks of memory and cosines changed between two runs of a benchmark.

    A time has changed if its median moved by a tenth and the two runs' spreads do not meet.
    """
    before = dict(_comparable_figures(old))
    after = dict(_comparable_figures(new))
    in_both = [keys for keys in after if keys in before]
    # A scenario that the new run left out altogether was not asked for, and is not missed.
    lost = [keys for keys in before if keys not in after and keys[0] in new]
    changes: Figures = {
        "compared": len(in_both),
        "runs_differ_in": [
            key for key in _CONDITIONS if _condition(old, key) != _condition(new, key)
        ],
        "not_measured": [" / ".join(keys) for keys in lost],
        "regressions": [],
        "improvements": [],
    }
    for keys in in_both:
        judge = _cosine_change if "cosine" in keys[-1] else _cost_change
        if change := judge(before[keys], after[keys]):
            kind = "regressions" if change.is_worse else "improvements"
            changes[kind].append(f"{' / '.join(keys)}: {change.text}")
    return changes


def describe_changes(changes: Figures) -> Iterator[str]:
    """Yield the result of `compare_reports` as lines of text."""
    if conditions := changes["runs_differ_in"]:
        yield f"the two runs differ in their {' and '.join(conditions)}, which may be the cause"
    yield from (f"no longer measured: {name}" for name in changes["not_measured"])
    yield from (f"regression: {line}" for line in changes["regressions"])
    yield from (f"improvement: {line}" for line in changes["improvements"])
    yield f"{len(changes['regressions'])} of {changes['compared']} figures are worse than before"


class _FigureChange(NamedTuple):
    """A figure's move beyond its margin. `text` gives the old value and the new one."""

    is_worse: bool
    text: str


def _cosine_change(old: _Measured, new: _Measured) -> _FigureChange | None:
    if old.value - _COSINE_MARGIN <= new.value <= old.value + _COSINE_MARGIN:
        return None
    return _FigureChange(new.value < old.value, f"{old.value:.4f} to {new.value:.4f}")


def _cost_change(old: _Measured, new: _Measured) -> _FigureChange | None:
    """Judge a time or a peak of memory, of which less is better."""
    ratio = new.value / old.value
    is_worse = ratio > 1 + _RELATIVE_MARGIN and new.lowest > old.highest
    is_better = ratio < 1 / (1 + _RELATIVE_MARGIN) and new.highest < old.lowest
    if is_worse or is_better:
        return _FigureChange(is_worse, f"{old.value:g} to {new.value:g} ({ratio - 1:+.0%})")
    return None


def _condition(report: Figures, key: str) -> object:
    """Return one of a run's `_CONDITIONS`, without the settings in which fair runs may differ."""
    value = report.get(key)
    if key == "settings" and isinstance(value, dict):
        return {name: setting for name, setting in value.items() if name not in _FREE_SETTINGS}
    return value


def _comparable_figures(node: Any, keys: _Keys = ()) -> Iterator[tuple[_Keys, _Measured]]:
    """Yield each time, peak of memory and cosine in a report."""
    if isinstance(node, dict) and isinstance(node.get("runs"), list):
        median: Any = node.get("median")
        values = [median, *node["runs"]]
        if all(map(_is_positive_number, values)):
            yield keys, _Measured(median, min(values), max(values))
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _comparable_figures(child, (*keys, key))
    elif _is_positive_number(node) and keys[-1].endswith(("cosine", "megabytes")):
        yield keys, _Measured(node, node, node)


def _is_positive_number(value: object) -> bool:
    return isinstance(value, int | float) and value > 0
