"""Write a score's report: our own files, a page with plots, and the released scorer's files."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.evals.attributes.official import Result
from reelvec.evals.attributes.official_files import result_row
from reelvec.evals.attributes.scores import METRICS
from reelvec.evals.attributes.tally import Mistake
from reelvec.extract.output import encode_row
from reelvec.io.writing import load_template, replace_file

_OURS = "scores.json"
_NAMES = (_OURS, "scores.html", "mistakes.jsonl", "eval_results.jsonl", "eval_report.json")
_PLOTTED = ("image_count", "attribute_count", "category", "subtype")
_SHOWN_ROWS = 200


def check_folder(out: Path) -> None:
    """An earlier report is replaced; anyone else's files, such as the scorer's own, are not."""
    is_report = (out / _OURS).is_file() and b'"strict":' in (out / _OURS).read_bytes()[:100]
    if not is_report and (taken := next((n for n in _NAMES if (out / n).exists()), None)):
        raise InputError(f"{out / taken} is there, and is not our report: choose another folder")


def write_report(
    out: Path,
    report: dict[str, Any],
    wrong: Sequence[Mistake],
    results: Sequence[Result],
    by_group: dict[str, Any],
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    totals = dict(report["official"])
    shared = {key: totals.pop(key) for key in ("method_stats", "error_breakdown")}
    replace_file(out / _OURS, [encode_row(report)])
    replace_file(out / "mistakes.jsonl", (encode_row(mistake._asdict()) for mistake in wrong))
    replace_file(out / "eval_results.jsonl", (encode_row(result_row(r)) for r in results))
    replace_file(out / "eval_report.json", [encode_row(shared | {"metrics": {"overall": totals}})])
    for by, metrics in by_group.items():
        replace_file(out / f"eval_report_by_{by}.json", [encode_row(shared | {"metrics": metrics})])
    replace_file(out / "scores.html", [_page(report, wrong).encode(errors="replace")])


def _page(report: dict[str, Any], wrong: Sequence[Mistake]) -> str:
    examples = [[*mistake[:4], ", ".join(mistake.gold)] for mistake in wrong]
    grids = {f"By {by.replace('_', ' ')}": breakdown_table(report, by) for by in report["by"]}
    grids["Wrong values"] = [["product", "property", "error", "predicted", "gold"], *examples]
    plotted = [by for by in _PLOTTED if by in report["by"]] if find_spec("matplotlib") else []
    return load_template("evals/attributes/page.html").render(
        headline=headline_table(report),
        remarks=remarks(report),
        errors=error_table(report),
        plots={by.replace("_", " "): _plot(report, by) for by in plotted},
        grids=grids,
        shown=_SHOWN_ROWS,
    )


def _plot(report: dict[str, Any], by: str) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    names = [row[0] for row in breakdown_table(report, by)[1:21]]
    runs = {"": report, "other run's ": report.get("against")}
    # Text stays text, for the browser's own fonts to draw the Chinese.
    style = {"text.parse_math": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((6, 1.4 + 0.38 * len(names)), layout="constrained")
        axes = figure.add_subplot(
            title=f"Strict, by {by.replace('_', ' ')}", xlim=(-2, 102), xlabel="%"
        )
        for row, (label, run) in enumerate((label, run) for label, run in runs.items() if run):
            for column, metric in enumerate(("precision", "recall")):
                groups = [run["by"][by][name] for name in names]
                ys = [place + 0.14 * (2 * column + row) - 0.2 for place in range(len(names))]
                lows, highs = (
                    [100 * g["intervals"][metric][end] for g in groups] for end in (0, 1)
                )
                axes.hlines(ys, lows, highs, f"C{column}", alpha=0.4)
                xs = [100 * group[metric] for group in groups]
                axes.plot(xs, ys, "ox"[row], color=f"C{column}", label=label + metric)
        axes.set_yticks(
            range(len(names)), ["".join(filter(str.isprintable, n))[:24] for n in names]
        )
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()


# MERGED: A score's report as tables of text, for the terminal and the page.

Grid = list[list[str]]  # the first row is the header
_WAYS = {
    "strict": "the headline",
    "paper": "the paper's cascade",
    "official": "for comparison only",
}


def headline_table(report: dict[str, Any]) -> Grid:
    grid = [["score, %", "precision", "recall", "F1", ""]]
    grid += [[way, *_figures(report[way]), about] for way, about in _WAYS.items()]
    if against := report.get("against"):
        leads = [
            "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * n for n in (own["difference"], *own["interval"]))
            )
            for own in against["lead"].values()
        ]
        grid += [["other run", *_figures(against["strict"]), "strict"], ["lead", *leads, "paired"]]
    return grid


def remarks(report: dict[str, Any]) -> list[str]:
    products, judge = report["products"], report["judge"]
    lines = [f"{products['gold']} products in the gold; intervals are 95%"]
    if products["failed"]:
        lines.append(f"{products['failed']} failed, and count against strict and paper recall")
    if missing := products["not_predicted"]:
        lines.append(f"{missing} have no row, and count against both too; see --only-predicted")
    if products["not_in_gold"]:
        lines.append(
            f"{products['not_in_gold']} rows are not in the gold; only official counts them"
        )
    if report["strict"]["correct"] and not report["official"]["correct"]:
        lines.append("official counts only rows with a `cpv_schema` and the `status` success")
    if not judge:
        lines.append("with no --judge, synonyms count as wrong")
    elif judge["failed"]:
        count, cause = len(judge["failed"]), judge["failed"][0]
        lines.append(
            f"the judge failed on {count} of {judge['cases']} values, which count as wrong: {cause}"
        )
    return lines


def breakdown_table(report: dict[str, Any], by: str) -> Grid:
    groups, other = report["by"][by], report.get("against", {}).get("by", {}).get(by)
    names = (
        list(groups) if by.endswith("_count") else sorted(groups, key=lambda n: -groups[n]["gold"])
    )
    grid = [[by.replace("_", " "), "products", "gold", "predicted", "precision", "recall", "F1"]]
    grid[0] += ["F1 lead"] if other else []
    for name in names:
        own = groups[name]
        grid.append(
            [name, *(str(own[n]) for n in ("products", "gold", "predicted")), *_figures(own)]
        )
        if other:
            grid[-1].append(f"{100 * (own['f1'] - other.get(name, {}).get('f1', 0)):+.1f}")
    return grid


def error_table(report: dict[str, Any]) -> Grid:
    counts = sorted(report["errors"].items(), key=lambda item: -item[1])
    return [["error type", "values"], *([kind.replace("_", " "), str(n)] for kind, n in counts)]


def _figures(scores: dict[str, Any]) -> list[str]:
    intervals = scores.get("intervals", {})
    return [
        f"{100 * scores[metric]:.1f}"
        + (
            ""
            if metric not in intervals
            else " ({:.0f}-{:.0f})".format(*(100 * n for n in intervals[metric]))
        )
        for metric in METRICS
    ]
