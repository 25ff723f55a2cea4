"""A score's report as tables of text, for the terminal and the page."""

from typing import Any

from reelvec.evals.attributes.breakdown import METRICS

Grid = list[list[str]]  # the first row is the header
_WAYS = {
    "strict": "the headline",
    "paper": "the paper's cascade",
    "official": "for comparison only",
}


def headline(report: dict[str, Any]) -> Grid:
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


def breakdown(report: dict[str, Any], by: str) -> Grid:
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


def errors(report: dict[str, Any]) -> Grid:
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
