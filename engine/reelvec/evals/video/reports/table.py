"""The report's lines as cells of text, for a terminal, for Markdown and for the page."""

import re
from collections.abc import Iterator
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
    return {title: _scores(group) for title, group in groups.items() if group}


def remarks(report: dict[str, Any]) -> list[str]:
    def each() -> Iterator[str]:
        for line in report["rows"]:
            idle = line["model"] and not (line["scored"] or line["problem"] or report["dry_run"])
            for remark in (line["problem"], *line["notes"], idle and "nothing was scored"):
                if remark and remark != "a sample":
                    yield f"{line['task']}: {remark}"

    return list(dict.fromkeys(each()))


def markdown(report: dict[str, Any]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))

    parts = ["# Zero-shot video results"]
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


def _found(lines: list[Line]) -> Table:
    table, total = [["Task", "Items", "With a video", "Estimate"]], 0.0
    for task, line in {line["task"]: line for line in lines}.items():
        seconds = line["estimated_seconds"]
        estimate = "" if seconds is None else duration(seconds)
        table.append([task, f"{line['listed']:,}", f"{line['found']:,}", estimate])
        total += seconds or 0
    return [*table, ["all, besides loading the models", "", "", duration(total)]]
