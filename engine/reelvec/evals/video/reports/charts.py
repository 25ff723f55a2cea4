"""The page's charts, as SVG: a small one for each task."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from reelvec.evals.video.report_tables import Line, metric_name

_PER_ROW = 4


def draw_charts(lines: list[Line]) -> dict[str, bytes]:
    plain = [line for line in lines if line["scored"] and not line["option"]]
    costed = [line for line in plain if line["gflops_per_video"]]
    charts = {}
    # A name's dollar signs are not mathematics, and the browser's own fonts draw its letters.
    with (
        matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}),
        warnings.catch_warnings(action="ignore"),
    ):
        if len({(line["task"], line["frames"]) for line in plain}) > len(
            {n["task"] for n in plain}
        ):
            charts["Score by frame count"] = _draw(plain, "frames", "frames")
        if costed:
            charts["Cost beside accuracy"] = _draw(costed, "gflops_per_video", "GFLOPs a video")
    return charts


def _draw(lines: list[Line], along: str, label: str) -> bytes:
    tasks = list(dict.fromkeys(line["task"] for line in lines))
    models = list(dict.fromkeys(line["model"] for line in lines))
    columns, rows = min(len(tasks), _PER_ROW), -(-len(tasks) // _PER_ROW)
    width, height = max(3.2 * columns, 5), 2.8 * rows + 0.25 * len(models)
    figure = Figure((width, height))
    handles: dict[str, Any] = {}
    for place, task in enumerate(tasks, 1):
        axes, own = (
            figure.add_subplot(rows, columns, place),
            [n for n in lines if n["task"] == task],
        )
        metric = own[0]["headline"]
        for number, model in enumerate(models):
            if points := [line for line in own if line["model"] == model]:
                xs, colour = [line[along] for line in points], f"C{number % 10}"
                lows, highs = (
                    [100 * n["intervals"][metric][end] for n in points] for end in (0, 1)
                )
                axes.vlines(xs, lows, highs, colour, alpha=0.4)
                ys = [100 * line["metrics"][metric] for line in points]
                [handles[model]] = axes.plot(xs, ys, "o-", color=colour)
        title = _legible(task) + ("" if own[0]["complete"] else " (partial)")
        axes.set(title=title, xlabel=label, ylabel=f"{metric_name(metric)}, %")
        axes.locator_params(nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    bottom = (0.7 + 0.25 * len(models)) / height
    figure.subplots_adjust(0.7 / width, bottom, 0.98, 1 - 0.35 / height, wspace=0.35, hspace=0.5)
    figure.legend(handles.values(), list(map(_legible, handles)), loc="lower left", frameon=False)
    data = io.BytesIO()
    figure.savefig(data, format="svg", metadata={"Date": None})
    return data.getvalue()


def _legible(name: str) -> str:
    return "".join(filter(str.isprintable, name))
