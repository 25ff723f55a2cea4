"""Draw a saved run: a panel of bars for each race, with the spread of its repeats."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_OURS, _OTHERS = "#0b6bcb", "#a9b4c0"


class Bar(NamedTuple):
    name: str
    value: float
    runs: list[float]
    note: str = ""
    is_ours: bool = True


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    bars: list[Bar]


def draw(panels: list[Panel], caption: str, path: Path) -> None:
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
        for place, panel in enumerate(panels):
            axes = figure.add_subplot(grid[divmod(place, columns)])
            for row, bar in enumerate(panel.bars):
                low, high = min(bar.runs), max(bar.runs)
                axes.barh(row, bar.value, color=_OURS if bar.is_ours else _OTHERS)
                axes.hlines(row, low, high, "black", linewidth=1)
                axes.text(high, row, f"  {bar.value:.3g}  {bar.note}", va="center", fontsize=8)
            axes.set_yticks(range(len(panel.bars)), [bar.name for bar in panel.bars])
            axes.set_xlim(0, 1.4 * max(max(bar.runs) for bar in panel.bars))
            axes.set_xlabel(panel.unit)
            axes.set_title(panel.title, loc="left", fontweight="bold")
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel(caption, fontsize=8, color="#555555")
        figure.savefig(path, dpi=110)
