"""Ways to show the report that `evaluate` returns: as tables of text, a web page, and files."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.evals.attributes.official import OfficialResult, result_row
from reelvec.evals.attributes.scores import METRICS, Mistake
from reelvec.extract.output import encode_row
from reelvec.io.writing import load_template, replace_file

Grid = list[list[str]]  # a table's rows, of which the first is the header
_SCORE_NOTES = {
    "strict": "the headline",
    "paper": "the paper's cascade",
    "official": "for comparison only",
}
_SCORES_FILE = "scores.json"
_REPORT_FILES = (
    _SCORES_FILE,
    "scores.html",
    "mistakes.jsonl",
    "eval_results.jsonl",
    "eval_report.json",
)
_PLOTTED_BREAKDOWNS = ("image_count", "attribute_count", "category", "subtype")
_MAX_PLOTTED_GROUPS = 20
_MAX_ROWS_ON_PAGE = 200


def headline_table(report: dict[str, Any]) -> Grid:
    """Return the three scores and, if two runs were compared, the other's score and the lead."""
    recall = "recall of reviewed" if report["products"]["reviewed_only"] else "recall"
    grid = [["score, %", "precision", recall, "F1", ""]]
    for score_name, note in _SCORE_NOTES.items():
        grid.append([score_name, *_metric_cells(report[score_name]), note])
    if other_run := report.get("against"):
        grid.append(["other run", *_metric_cells(other_run["strict"]), "strict"])
        grid.append(["lead", *map(_lead_cell, other_run["lead"].values()), "paired"])
    return grid


def breakdown_table(report: dict[str, Any], by: str) -> Grid:
    """Return the strict score of each group in one breakdown, such as "category"."""
    groups = report["by"][by]
    other_groups = report["against"]["by"].get(by) if "against" in report else None
    header = [_as_words(by), "products", "gold", "predicted", "precision", "recall", "F1"]
    if other_groups:
        header.append("F1 lead")
    grid = [header]
    for name in _group_order(report, by):
        group = groups[name]
        counts = [str(group[field]) for field in ("products", "gold", "predicted")]
        row = [name, *counts, *_metric_cells(group)]
        if other_groups:
            other_f1 = other_groups[name]["f1"] if name in other_groups else 0
            row.append(f"{100 * (group['f1'] - other_f1):+.1f}")
        grid.append(row)
    return grid


def error_table(report: dict[str, Any]) -> Grid:
    """Return how many values have each type of error, the most common first."""
    counts = report["errors"]
    grid = [["error type", "values"]]
    for error in sorted(counts, key=counts.get, reverse=True):
        grid.append([_as_words(error), str(counts[error])])
    return grid


def remarks(report: dict[str, Any]) -> list[str]:
    """Return lines that say what the scores cover, and what may have lowered them."""
    products = report["products"]
    lines = [f"{products['gold']} products in the gold; intervals are 95%"]
    if reviewed := products["reviewed_only"]:
        lines.append(
            f"the gold of {reviewed} is from a review, so recall covers only what was reviewed: "
            "a value that the run missed counts only if the reviewer added it"
        )
    if failed := products["failed"]:
        lines.append(f"{failed} failed, and count against strict and paper recall")
    if missing := products["not_predicted"]:
        lines.append(f"{missing} have no row, and count against both too; see --only-predicted")
    if unknown := products["not_in_gold"]:
        lines.append(f"{unknown} rows are not in the gold; only official counts them")
    if report["strict"]["correct"] and not report["official"]["correct"]:
        lines.append("official counts only rows with a `cpv_schema` and the `status` success")
    judge = report["judge"]
    if not judge:
        lines.append("with no --judge, synonyms count as wrong")
    elif causes := judge["failed"]:
        share = f"{len(causes)} of {judge['cases']}"
        lines.append(f"the judge failed on {share} values, which count as wrong: {causes[0]}")
    return lines


def check_folder(out: Path) -> None:
    """Raise if a report would replace files that are not ours, such as the released scorer's."""
    scores_file = out / _SCORES_FILE
    holds_our_report = scores_file.is_file() and b'"strict":' in scores_file.read_bytes()[:100]
    if holds_our_report:
        return
    for name in _REPORT_FILES:
        if (out / name).exists():
            raise InputError(f"{out / name} is there, and is not our report: choose another folder")


def write_report(
    out: Path,
    report: dict[str, Any],
    mistakes: Sequence[Mistake],
    official_results: Sequence[OfficialResult],
    official_groups: dict[str, Any],
) -> None:
    """Write our scores, mistakes and page, and the files that the released scorer would write."""
    out.mkdir(parents=True, exist_ok=True)
    replace_file(out / _SCORES_FILE, [encode_row(report)])
    replace_file(out / "mistakes.jsonl", (encode_row(mistake._asdict()) for mistake in mistakes))

    replace_file(out / "eval_results.jsonl", map(encode_row, map(result_row, official_results)))
    totals = dict(report["official"])
    counts = {key: totals.pop(key) for key in ("method_stats", "error_breakdown")}
    replace_file(out / "eval_report.json", [encode_row(counts | {"metrics": {"overall": totals}})])
    for by, metrics in official_groups.items():
        replace_file(out / f"eval_report_by_{by}.json", [encode_row(counts | {"metrics": metrics})])

    replace_file(out / "scores.html", [_render_page(report, mistakes).encode(errors="replace")])


def _render_page(report: dict[str, Any], mistakes: Sequence[Mistake]) -> str:
    grids = {f"By {_as_words(by)}": breakdown_table(report, by) for by in report["by"]}
    grids["Wrong values"] = _wrong_value_table(mistakes)
    grids["Missed values"] = _missed_value_table(mistakes)
    plots = {}
    if find_spec("matplotlib"):
        for by in _PLOTTED_BREAKDOWNS:
            if by in report["by"]:
                plots[_as_words(by)] = _plot_as_data_url(report, by)
    return load_template("evals/attributes/page.html").render(
        headline=headline_table(report),
        remarks=remarks(report),
        errors=error_table(report),
        plots=plots,
        grids=grids,
        shown=_MAX_ROWS_ON_PAGE,
    )


def _wrong_value_table(mistakes: Sequence[Mistake]) -> Grid:
    grid = [["product", "property", "error", "predicted", "gold"]]
    for item_id, property_name, error, predicted, gold in mistakes:
        if predicted is not None:
            grid.append([item_id, property_name, error, predicted, ", ".join(gold)])
    return grid


def _missed_value_table(mistakes: Sequence[Mistake]) -> Grid:
    grid = [["product", "property", "error", "gold"]]
    for item_id, property_name, error, predicted, gold in mistakes:
        if predicted is None:
            grid.append([item_id, property_name, error, *gold])
    return grid


def _plot_as_data_url(report: dict[str, Any], by: str) -> str:
    """Plot the strict precision and recall of a breakdown's first groups, as an SVG."""
    import matplotlib
    from matplotlib.figure import Figure

    names = _group_order(report, by)[:_MAX_PLOTTED_GROUPS]
    tick_labels = ["".join(filter(str.isprintable, name))[:24] for name in names]
    svg = io.BytesIO()
    # Text stays text, for the browser's own fonts to draw the Chinese.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        figure = Figure((6, 1.4 + 0.38 * len(names)), layout="constrained")
        axes = figure.add_subplot(title=f"Strict, by {_as_words(by)}", xlim=(-2, 102), xlabel="%")
        _plot_run(axes, names, report["by"][by], is_other_run=False)
        if other_run := report.get("against"):
            _plot_run(axes, names, other_run["by"][by], is_other_run=True)
        axes.set_yticks(range(len(names)), tick_labels)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _plot_run(axes: Any, names: list[str], scores: dict[str, Any], *, is_other_run: bool) -> None:
    """Draw one run's precision and recall in the named groups, each as a point on its interval."""
    # The other run lacks a group that holds only values which this run predicted.
    positions = [position for position, name in enumerate(names) if name in scores]
    groups = [scores[names[position]] for position in positions]
    marker = "x" if is_other_run else "o"
    for metric_number, metric in enumerate(("precision", "recall")):
        label = f"other run's {metric}" if is_other_run else metric
        colour = f"C{metric_number}"
        line = 2 * metric_number + (1 if is_other_run else 0)  # of the four that a group has
        heights = [position + 0.14 * line - 0.2 for position in positions]
        intervals = [group["intervals"][metric] for group in groups]
        lows = [100 * low for low, _ in intervals]
        highs = [100 * high for _, high in intervals]
        axes.hlines(heights, lows, highs, colour, alpha=0.4)
        percentages = [100 * group[metric] for group in groups]
        axes.plot(percentages, heights, marker, color=colour, label=label)


def _group_order(report: dict[str, Any], by: str) -> list[str]:
    """Return a breakdown's groups: bands of counts in order, and others by their gold values."""
    groups = report["by"][by]
    if by.endswith("_count"):
        return list(groups)
    return sorted(groups, key=lambda name: groups[name]["gold"], reverse=True)


def _metric_cells(score: dict[str, Any]) -> list[str]:
    """Return precision, recall and F1 as percentages, with their intervals if they have any."""
    cells = []
    for metric in METRICS:
        cell = f"{100 * score[metric]:.1f}"
        if "intervals" in score:
            low, high = score["intervals"][metric]
            cell += f" ({100 * low:.0f}-{100 * high:.0f})"
        cells.append(cell)
    return cells


def _lead_cell(lead: dict[str, Any]) -> str:
    low, high = lead["interval"]
    return f"{100 * lead['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def _as_words(key: str) -> str:
    return key.replace("_", " ")
