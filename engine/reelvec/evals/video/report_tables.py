"""The report's lines as cells of text, for a terminal, for Markdown and for the page."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

Line = dict[str, Any]
Table = list[list[str]]  # the header first
_METRIC_NAMES = (
    {
        "accuracy_in_vocabulary": "in vocabulary",
        "top5": "top-5",
        "median_rank": "median rank",
        "b4": "B-4",
        "meteor": "METEOR",
        "cider": "CIDEr",
    }
    | {f"r{k}": f"R@{k}" for k in (1, 5, 10)}
    | {f"bleu{n}": f"BLEU-{n}" for n in range(1, 5)}
)


def sections(report: dict[str, Any]) -> dict[str, Table]:
    """Scores under an option are kept apart from those of the paper's method."""
    lines = report["rows"]
    if report["dry_run"]:
        return {"Found": _found(lines)}
    scored = [line for line in lines if line["scored"]]
    groups = {
        "Scores, in percent": [line for line in scored if not line["option"]],
        "With options that are not the paper's": [line for line in scored if line["option"]],
    }
    tables = {title: _scores(group) for title, group in groups.items() if group}
    if report["comparisons"]:
        tables["Differences on the same items, in points"] = _differences(report["comparisons"])
    return tables


def verdicts(report: dict[str, Any]) -> list[str]:
    """Return a sentence for each two models that met."""
    several = len({(n["task"], n["frames"]) for n in report["comparisons"]}) > len(
        {n["task"] for n in report["comparisons"]}
    )
    sentences = []
    for pair, group in groupby(report["comparisons"], lambda n: (_contender(n), n["rival"])):
        tasks: dict[str | None, list[str]] = {name: [] for name in (*pair, None)}
        for line in group:
            frames = f" at {line['frames']} frames" if several and line["frames"] else ""
            tasks[_better(line)].append(line["task"] + frames)
        wins = [
            f"{name} is better than {other} on {', '.join(tasks[name])}."
            for name, other in (pair, pair[::-1])
            if tasks[name]
        ]
        between = "" if wins else f" between {pair[0]} and {pair[1]}"
        unclear = f"There is no clear difference{between} on {', '.join(tasks[None])}."
        sentences.append(" ".join(wins + [unclear] * bool(tasks[None])))
    return sentences


def remarks(report: dict[str, Any]) -> list[str]:
    why = " within the budget" if report["budget_seconds"] else ""
    # A dry run, or one with nothing else to show, says of each dataset where to get it.
    is_brief = any(line["scored"] for line in report["rows"])
    absent = dict.fromkeys(
        line["task"]
        for line in report["rows"]
        if is_brief and not line["listed"] and line["problem"] not in report["damaged"]
    )

    def each() -> Iterator[str]:
        for line in (line for line in report["rows"] if line["task"] not in absent):
            idle = line["model"] and not (line["scored"] or line["problem"] or report["dry_run"])
            for remark in (line["problem"], *line["notes"], idle and f"nothing was scored{why}"):
                if remark and remark != "a sample":
                    yield f"{line['task']}: {remark}"
        if absent:
            yield f"{', '.join(absent)}: not run, for want of files that --dry-run names"

    return list(dict.fromkeys(each()))


def markdown(report: dict[str, Any]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))

    parts = ["# Zero-shot video results", *map(escaped, verdicts(report))]
    for title, (header, *rows) in sections(report).items():
        table = [header, ["---"] * len(header), *([escaped(cell) for cell in row] for row in rows)]
        parts += [f"## {title}", "\n".join(f"| {' | '.join(row)} |" for row in table)]
    parts.append("\n".join(f"- {escaped(remark)}" for remark in remarks(report)))
    return "\n\n".join(parts).strip() + "\n"


def figure(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:g}" if metric == "median_rank" else f"{100 * value:.1f}"


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _scores(lines: list[Line]) -> Table:
    table = [
        ["Task", "Model", "Frames", "Scored", "Score", "95%", "Chance", "Majority", "Paper", "Also"]
    ]
    for line in lines:
        metric, values = line["headline"], line["metrics"]
        others = (f"{metric_name(m)} {figure(m, v)}" for m, v in values.items() if m != metric)
        table.append(
            [
                line["task"] + (f" + {line['option']}" if line["option"] else ""),
                line["model"],
                str(line["frames"]),
                f"{line['scored']:,} of {line['listed']:,}"
                + ("" if line["complete"] else " (partial)"),
                f"{metric_name(metric)} {figure(metric, values[metric])}",
                "-".join(figure(metric, bound) for bound in line["intervals"][metric]),
                *(figure(metric, baseline.get(metric)) for baseline in line["baselines"].values()),
                figure(metric, (line["paper"] or {}).get(metric)),
                ", ".join(others),
            ]
        )
    return table


def _differences(lines: list[Line]) -> Table:
    table = [["Task", "Model", "Rival", "Frames", "Videos", "Difference", "95%", "p", "Better"]]
    for line in lines:
        p_value = line["adjusted_p_value"]
        table.append(
            [
                line["task"],
                _contender(line),
                line["rival"],
                str(line["frames"] or ""),
                f"{line['videos']:,}",
                f"{metric_name(line['metric'])} {100 * line['difference']:+.1f}",
                " to ".join(f"{100 * bound:+.1f}" for bound in line["interval"]),
                "<0.01" if p_value < 0.01 else f"{p_value:.3f}",
                _better(line) or "not clear",
            ]
        )
    return table


def _contender(line: Line) -> str:
    return str(line["model"]) + (f" + {line['option']}" if line["option"] else "")


def _better(line: Line) -> str | None:
    if not line["is_clear"]:
        return None
    return _contender(line) if line["difference"] > 0 else str(line["rival"])


def _found(lines: list[Line]) -> Table:
    table, total = [["Task", "Items", "With a video", "Estimate"]], 0.0
    for task, line in {line["task"]: line for line in lines}.items():
        seconds = line["estimated_seconds"]
        estimate = "" if seconds is None else duration(seconds)
        table.append([task, f"{line['listed']:,}", f"{line['found']:,}", estimate])
        total += seconds or 0
    return [*table, ["all, besides loading the models", "", "", duration(total)]]
