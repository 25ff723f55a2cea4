"""A report's two HTML pages: the results with their charts, and the worst misses.

Neither has a script or fetches anything. The results page is for sharing, so it shows no frame and
no text of any video. That is why the misses have a page of their own.
"""

import base64
import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from heapq import nlargest
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from reelvec.errors import MediaError
from reelvec.evals.video.metrics import Prediction
from reelvec.evals.video.report import ReportLine, SuiteReport
from reelvec.evals.video.report_tables import (
    TextTable,
    format_duration,
    format_score,
    has_several_frame_counts,
    metric_title,
    remarks,
    sections,
    verdicts,
)
from reelvec.evals.video.runner import TaskResult
from reelvec.evals.video.tasks import PAPER_TITLE, TASKS, paper_figures
from reelvec.io.writing import load_template
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTS_PER_ROW = 4
_MISSES_PER_MODEL = 4  # on each task
_THUMBNAIL = FrameRequest((Sampling(1),), Preprocess(160, 160, 160, False, "bilinear", (), ()))


def render_results_page(report: SuiteReport) -> str:
    page: str = load_template("evals/video/report_page.html").render(
        report=report,
        verdicts=verdicts(report),
        sections=sections(report),
        remarks=remarks(report),
        duration=format_duration,
        charts=_draw_charts(report.rows),
        paper_title=PAPER_TITLE,
        paper_tables=_paper_tables(report.rows),
    )
    return page


def _paper_tables(lines: Sequence[ReportLine]) -> list[TextTable]:
    """Return the paper's figures for the scored tasks: dual encoders and captioners apart."""
    tables: dict[tuple[str, ...], TextTable] = {}  # by the models in their columns
    for task in dict.fromkeys(line.task for line in lines if line.scored and line.task in TASKS):
        figures = paper_figures(task)
        table = tables.setdefault(tuple(figures), [["Task", "Metric", *figures]])
        first_models_metrics = next(iter(figures.values()))
        for metric in first_models_metrics:
            cells = [format_score(metric, values.get(metric)) for values in figures.values()]
            table.append([task, metric_title(metric), *cells])
    return list(tables.values())


def _draw_charts(lines: Sequence[ReportLine]) -> dict[str, str]:
    """Return each chart by its title, as SVG in base64."""
    try:
        import matplotlib
    except ImportError:  # it comes with the cpu and the gpu extra
        return {}
    plain = [line for line in lines if line.scored and not line.option]
    with_cost = [line for line in plain if line.gflops_per_video]
    charts = {}
    # A name's dollar signs are not mathematics, and the browser's own fonts draw its letters.
    with (
        matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}),
        warnings.catch_warnings(action="ignore"),
    ):
        if has_several_frame_counts(plain):
            charts["Score by frame count"] = _draw_chart(plain, "frames", "frames")
        if with_cost:
            chart = _draw_chart(with_cost, "gflops_per_video", "GFLOPs a video")
            charts["Cost beside accuracy"] = chart
    return charts


def _draw_chart(lines: Sequence[ReportLine], x_field: str, x_label: str) -> str:
    """Draw a small plot for each task, of the headline metric against one field of the lines."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(line.task for line in lines))
    models = list(dict.fromkeys(str(line.model) for line in lines))
    columns = min(len(tasks), _PLOTS_PER_ROW)
    rows = math.ceil(len(tasks) / _PLOTS_PER_ROW)
    legend_height = 0.25 * len(models)  # all sizes are in inches
    width = max(3.2 * columns, 5)
    height = 2.8 * rows + legend_height
    figure = Figure((width, height))

    curves = {}  # one of each model's, for the legend
    for position, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_xlabel(x_label)
        task_lines = [line for line in lines if line.task == task]
        curves.update(_plot_task(axes, task_lines, models, x_field))

    figure.subplots_adjust(
        left=0.7 / width,
        bottom=(0.7 + legend_height) / height,
        right=0.98,
        top=1 - 0.35 / height,
        wspace=0.35,
        hspace=0.5,
    )
    figure.legend(curves.values(), list(map(_printable, curves)), loc="lower left", frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _plot_task(
    axes: "Axes", lines: Sequence[ReportLine], models: Sequence[str], x_field: str
) -> dict[str, Any]:
    """Plot one task's scores with their intervals, and return each model's curve."""
    first_line = lines[0]
    metric = first_line.headline
    curves = {}
    for number, model in enumerate(models):
        points = [line for line in lines if line.model == model]
        if not points:
            continue
        colour = f"C{number % 10}"
        xs = [getattr(line, x_field) for line in points]
        percent = [100 * line.metrics[metric] for line in points]
        intervals = [line.intervals[metric] for line in points]
        lows = [100 * low for low, _ in intervals]
        highs = [100 * high for _, high in intervals]
        axes.vlines(xs, lows, highs, colour, alpha=0.4)
        [curves[model]] = axes.plot(xs, percent, "o-", color=colour)

    title = _printable(first_line.task)
    if not first_line.complete:
        title += " (partial)"
    axes.set(title=title, ylabel=f"{metric_title(metric)}, %")
    axes.locator_params(nbins=4)
    axes.spines[["top", "right"]].set_visible(False)
    return curves


def _printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))


class _Miss(NamedTuple):
    """A wrong prediction, and the file of its video."""

    prediction: Prediction
    path: str


def render_misses_page(
    results: Sequence[TaskResult],
    model_name: Callable[[str], str],
    while_budget_lasts: Callable[[Iterable[str]], Iterable[str]],
) -> str:
    """Show each model's worst misses on each task, with a frame of as many as time allows."""
    groups: dict[str, list[_Miss]] = defaultdict(list)  # by title
    paths = []
    for result in results:
        spec = result.spec
        for variant, scored in result.variants.items():
            if variant.option or variant.frames != spec.samplings[-1].frames:
                continue
            title = f"{spec.task.name}, {model_name(variant.model)}"
            for prediction in _worst(scored.predictions):
                path = spec.path(prediction.item)
                groups[title].append(_Miss(prediction, path))
                paths.append(path)

    with closing(Decoder()) as decoder:
        affordable_paths = while_budget_lasts(dict.fromkeys(paths))
        thumbnails = {path: _thumbnail(decoder, path) for path in affordable_paths}
    template = load_template("evals/video/misses_page.html")
    page: str = template.render(groups=groups, thumbnails=thumbnails)
    return page


def _worst(predictions: Sequence[Prediction]) -> list[Prediction]:
    wrong = (each for each in predictions if each.value is not None and each.rank != 1)
    return nlargest(_MISSES_PER_MODEL, wrong, key=lambda prediction: prediction.loss)


def _thumbnail(decoder: Decoder, path: str) -> str:
    """Return a video's middle frame as a JPEG in base64, or nothing if it cannot be read."""
    try:
        [chunk] = decoder.decode(path, stamp_file(path), {"thumbnail": _THUMBNAIL}).chunks
    except MediaError:
        return ""
    jpeg = io.BytesIO()
    Image.fromarray(chunk.pixels[0]).save(jpeg, "JPEG")
    return base64.b64encode(jpeg.getvalue()).decode()
