"""A report in words: its tables, its verdicts and its remarks.

The terminal, the Markdown file and the HTML page all show these. `sections`, `verdicts` and
`remarks` make them, from a `SuiteReport` or from the plain data that `evaluate` returns.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from reelvec.evals.video.report import SAMPLE_NOTE, Comparison, ReportLine, SuiteReport

TextTable = list[list[str]]  # rows of cells, the header first
_AnyReport = SuiteReport | Mapping[str, Any]
_METRIC_TITLES = {
    "accuracy_in_vocabulary": "in vocabulary",
    "top5": "top-5",
    "r1": "R@1",
    "r5": "R@5",
    "r10": "R@10",
    "median_rank": "median rank",
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "bleu3": "BLEU-3",
    "bleu4": "BLEU-4",
    "b4": "B-4",
    "meteor": "METEOR",
    "cider": "CIDEr",
}


def sections(report: _AnyReport) -> dict[str, TextTable]:
    """Return the tables by title. Scores under an option have a table of their own."""
    report = _typed(report)
    if report.dry_run:
        return {"Found": _dry_run_table(report.rows)}
    plain = [line for line in report.rows if line.scored and not line.option]
    with_options = [line for line in report.rows if line.scored and line.option]
    tables = {}
    if plain:
        tables["Scores, in percent"] = _score_table(plain)
    if with_options:
        tables["With options that are not the paper's"] = _score_table(with_options)
    if report.comparisons:
        tables["Differences on the same items, in points"] = _difference_table(report.comparisons)
    return tables


def verdicts(report: _AnyReport) -> list[str]:
    """Return, for each two models that were compared, the sentences that say which is better."""
    comparisons = _typed(report).comparisons
    with_frames = has_several_frame_counts(comparisons)
    by_pair = groupby(comparisons, lambda comparison: (_contender(comparison), comparison.rival))
    return [_verdict(model, rival, list(group), with_frames) for (model, rival), group in by_pair]


def remarks(report: _AnyReport) -> list[str]:
    """Return the problems and notes of all the lines, once each and with their task's name."""
    report = _typed(report)
    # A dry run, or a run with nothing else to show, says of each dataset where to get it.
    # Any other names the datasets that are not there in one last remark.
    absent_tasks = []
    texts = []
    for line in report.rows:
        if report.has_scores and not line.listed and line.problem not in report.damaged:
            absent_tasks.append(line.task)
        else:
            texts += [f"{line.task}: {remark}" for remark in _remarks_on(line, report)]
    if absent_tasks:
        tasks = ", ".join(dict.fromkeys(absent_tasks))
        texts.append(f"{tasks}: not run, for want of files that --dry-run names")
    return list(dict.fromkeys(texts))


def render_markdown(report: SuiteReport) -> str:
    paragraphs = ["# Zero-shot video results"]
    paragraphs += [_escape_markdown(verdict) for verdict in verdicts(report)]
    for title, table in sections(report).items():
        paragraphs += [f"## {title}", _markdown_table(table)]
    paragraphs.append("\n".join(f"- {_escape_markdown(remark)}" for remark in remarks(report)))
    return "\n\n".join(paragraphs).strip() + "\n"


def format_score(metric: str, value: float | None) -> str:
    """Return a fraction in percent, a median rank as it is, and None as an empty cell."""
    if value is None:
        return ""
    return f"{value:g}" if metric == "median_rank" else f"{100 * value:.1f}"


def metric_title(metric: str) -> str:
    return _METRIC_TITLES.get(metric, metric)


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def has_several_frame_counts(lines: Sequence[ReportLine | Comparison]) -> bool:
    """Say whether any one task appears with more than one frame count."""
    tasks = {line.task for line in lines}
    return len({(line.task, line.frames) for line in lines}) > len(tasks)


def _typed(report: _AnyReport) -> SuiteReport:
    return report if isinstance(report, SuiteReport) else SuiteReport.from_dict(report)


def _score_table(lines: Sequence[ReportLine]) -> TextTable:
    header = [
        "Task",
        "Model",
        "Frames",
        "Scored",
        "Score",
        "95%",
        "Chance",
        "Majority",
        "Paper",
        "Also",
    ]
    return [header, *map(_score_row, lines)]


def _score_row(line: ReportLine) -> list[str]:
    def titled_score(metric: str) -> str:
        return f"{metric_title(metric)} {format_score(metric, line.metrics[metric])}"

    headline = line.headline
    scored = f"{line.scored:,} of {line.listed:,}"
    if not line.complete:
        scored += " (partial)"
    return [
        _with_option(line.task, line.option),
        str(line.model),
        str(line.frames),
        scored,
        titled_score(headline),
        "-".join(format_score(headline, bound) for bound in line.intervals[headline]),
        format_score(headline, line.baselines["chance"].get(headline)),
        format_score(headline, line.baselines["majority"].get(headline)),
        format_score(headline, (line.paper or {}).get(headline)),
        ", ".join(titled_score(metric) for metric in line.metrics if metric != headline),
    ]


def _difference_table(comparisons: Sequence[Comparison]) -> TextTable:
    header = ["Task", "Model", "Rival", "Frames", "Videos", "Difference", "95%", "p", "Better"]
    return [header, *map(_difference_row, comparisons)]


def _difference_row(comparison: Comparison) -> list[str]:
    p_value = comparison.adjusted_p_value
    return [
        comparison.task,
        _contender(comparison),
        comparison.rival,
        str(comparison.frames or ""),
        f"{comparison.videos:,}",
        f"{metric_title(comparison.metric)} {100 * comparison.difference:+.1f}",
        " to ".join(f"{100 * bound:+.1f}" for bound in comparison.interval),
        "<0.01" if p_value < 0.01 else f"{p_value:.3f}",
        _winner(comparison) or "not clear",
    ]


def _dry_run_table(lines: Sequence[ReportLine]) -> TextTable:
    table = [["Task", "Items", "With a video", "Estimate"]]
    total_seconds = 0.0
    one_line_per_task = {line.task: line for line in lines}
    for line in one_line_per_task.values():
        seconds = line.estimated_seconds
        estimate = "" if seconds is None else format_duration(seconds)
        table.append([line.task, f"{line.listed:,}", f"{line.found:,}", estimate])
        total_seconds += seconds or 0
    table.append(["all, besides loading the models", "", "", format_duration(total_seconds)])
    return table


def _verdict(model: str, rival: str, comparisons: list[Comparison], with_frames: bool) -> str:
    tasks_by_winner: dict[str | None, list[str]] = {model: [], rival: [], None: []}
    for comparison in comparisons:
        task = comparison.task
        if with_frames and comparison.frames:
            task += f" at {comparison.frames} frames"
        tasks_by_winner[_winner(comparison)].append(task)

    sentences = []
    for winner, loser in ((model, rival), (rival, model)):
        if won := tasks_by_winner[winner]:
            sentences.append(f"{winner} is better than {loser} on {', '.join(won)}.")
    if undecided := tasks_by_winner[None]:
        between = "" if sentences else f" between {model} and {rival}"
        sentences.append(f"There is no clear difference{between} on {', '.join(undecided)}.")
    return " ".join(sentences)


def _winner(comparison: Comparison) -> str | None:
    if not comparison.is_clear:
        return None
    return _contender(comparison) if comparison.difference > 0 else comparison.rival


def _contender(comparison: Comparison) -> str:
    return _with_option(comparison.model, comparison.option)


def _with_option(name: str, option: str | None) -> str:
    return f"{name} + {option}" if option else name


def _remarks_on(line: ReportLine, report: SuiteReport) -> Iterator[str]:
    if line.problem:
        yield line.problem
    yield from (note for note in line.notes if note != SAMPLE_NOTE)  # the table shows that one
    could_have_scores = line.model and not line.problem and not report.dry_run
    if could_have_scores and not line.scored:
        why = " within the budget" if report.budget_seconds else ""
        yield f"nothing was scored{why}"


def _markdown_table(table: TextTable) -> str:
    header, *body = table
    rows = [header, ["---"] * len(header)]
    rows += [list(map(_escape_markdown, row)) for row in body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", one_line)
