"""A report's folder: what its six files hold, and how they get there safely.

The files are for sharing, so they say nothing of where things lie on this machine. The folder never
holds parts of two reports, even after a kill, and no earlier report is lost.
"""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from reelvec.errors import InputError, ReelvecError
from reelvec.evals.video.datasets.annotations import shortest_distinct_names
from reelvec.evals.video.report import ReportLine, SuiteReport
from reelvec.evals.video.report_pages import render_misses_page, render_results_page
from reelvec.evals.video.report_tables import render_markdown
from reelvec.evals.video.runner import TaskResult
from reelvec.evals.video.suite import Suite
from reelvec.io.writing import check_writable, replace_file
from reelvec.models.names import checkpoint_file
from reelvec.results import Failure
from reelvec.system import cache_folder

# This file is the first to go and the last to come, so a folder that has it holds a whole report.
_RESULTS_FILE = "results.json"
REPORT_FILES = (
    _RESULTS_FILE,
    "report.html",
    "misses.html",
    "results.csv",
    "results.md",
    "predictions.jsonl",
)
_DRAFT_FOLDER = ".reelvec-draft"  # while it is there, the files beside it are ours, whole or not

_CSV_LINE_COLUMNS = ("task", "model", "frames", "option", "listed", "scored", "complete")
_CSV_METRIC_COLUMNS = ("metric", "value", "low", "high", "chance", "majority", "paper", "notes")
_FORMULA_STARTS = tuple("=+-@\t\r")
_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel garbles names

# The folders of an absolute path in a message. Only quotes show where one with spaces ends.
_FOLDERS_OF_PATH = re.compile(r"""(?<=['"])/[^'"\n]*/|(?<![^\s'"(\[=:])/(?:[^\s'"/]+/)+""")


class SavedReport(NamedTuple):
    """What `save_report` did: whether it wrote the files, and what became of the last report."""

    saved: bool
    earlier: str | None  # the folder to which the report that was there has moved


def check_report_folder(out: Path) -> None:
    """Raise, before the work, if saving would fail or would replace anyone else's files."""
    results_file = out / _RESULTS_FILE
    if results_file.is_file():
        is_ours = b'"reelvec":' in results_file.read_bytes()
    else:
        is_ours = (out / _DRAFT_FOLDER).is_dir()
    if not is_ours:
        for name in REPORT_FILES:
            if (out / name).exists():
                message = f"{out / name} is there, and is not a report: choose another folder"
                raise InputError(message)
    check_writable(results_file)


def save_report(
    out: Path,
    report: SuiteReport,
    results: Sequence[TaskResult],
    suite: Suite,
    while_budget_lasts: Callable[[Iterable[str]], Iterable[str]],
) -> SavedReport:
    """Write a report's files to `out`, unless it has no scores and would displace another."""
    if (out / _RESULTS_FILE).exists() and not report.has_scores:
        return SavedReport(saved=False, earlier=None)
    hider = PathHider(suite, results)
    report = hider.hide_in_report(report)
    files: dict[str, Iterable[str]] = {
        _RESULTS_FILE: [json.dumps(report.to_dict(), indent=2, allow_nan=False)],
        "report.html": [render_results_page(report)],
        "misses.html": [render_misses_page(results, hider.model_name, while_budget_lasts)],
        "results.csv": [_BYTE_ORDER_MARK, _render_csv(report.rows)],
        "results.md": [render_markdown(report)],
        "predictions.jsonl": _prediction_lines(results, hider),
    }
    earlier = publish_files(out, files)
    return SavedReport(saved=True, earlier=str(earlier) if earlier else None)


def publish_files(out: Path, files: Mapping[str, Iterable[str]]) -> Path | None:
    """Replace the report in a folder with these texts, and return where the old one has gone."""
    draft = out / _DRAFT_FOLDER
    try:
        with FileLock(out / ".reelvec.lock"):
            draft.mkdir(exist_ok=True)
            for name in REPORT_FILES:
                chunks = (text.encode(errors="backslashreplace") for text in files[name])
                replace_file(draft / name, chunks)
            earlier = _archive_report(out) if (out / _RESULTS_FILE).exists() else None
            for name in REPORT_FILES:
                (out / name).unlink(missing_ok=True)
            for name in reversed(REPORT_FILES):
                (draft / name).rename(out / name)
            shutil.rmtree(draft)
    except OSError as error:
        raise ReelvecError(f"cannot write the report to {out}: {error.strerror}") from error
    return earlier


def _archive_report(out: Path) -> Path:
    """Copy the folder's report to `earlier/N`, which appears whole or not at all."""
    copy = out / _DRAFT_FOLDER / "earlier"
    copy.mkdir(exist_ok=True)
    for name in REPORT_FILES:
        if (out / name).exists():
            with (out / name).open("rb") as file:
                replace_file(copy / name, file)
    archive = out / "earlier"
    archive.mkdir(exist_ok=True)
    number = next(number for number in count(1) if not (archive / str(number)).exists())
    return copy.rename(archive / str(number))


def _render_csv(lines: Sequence[ReportLine]) -> str:
    """Return a table with a row for each metric of each line."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_CSV_LINE_COLUMNS, *_CSV_METRIC_COLUMNS])
    for line in lines:
        for metric, value in line.metrics.items():
            cells = [
                *(getattr(line, column) for column in _CSV_LINE_COLUMNS),
                metric,
                value,
                *line.intervals[metric],
                line.baselines["chance"].get(metric),
                line.baselines["majority"].get(metric),
                (line.paper or {}).get(metric),
                "; ".join(line.notes),
            ]
            writer.writerow(map(_escape_formula, cells))
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Keep a name such as =A1 as text: a spreadsheet would run it."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _prediction_lines(results: Sequence[TaskResult], hider: "PathHider") -> Iterator[str]:
    for result in results:
        for variant, scored in result.variants.items():
            for prediction in scored.predictions:
                record = {
                    "task": result.spec.task.name,
                    "model": hider.model_name(variant.model),
                    "frames": variant.frames,
                    "option": variant.option,
                    "video": prediction.item.video,
                    "text": prediction.item.text,
                    "answer": prediction.item.answer,
                    "prediction": prediction.value,
                    "rank": prediction.rank,
                }
                yield json.dumps(record) + "\n"


class PathHider:
    """Replaces this machine's paths in a report with short names.

    A local model is named by as few of its path's last parts as tell it from the others, and a
    video by its dataset's name for it. In messages, known folders become words such as DATA.
    """

    def __init__(self, suite: Suite, results: Iterable[TaskResult]) -> None:
        model_paths = _local_model_paths(suite.models)
        self._model_names = _short_model_names(suite.models, model_paths)
        self._video_names = {}  # by path
        for result in results:
            for video, path in result.spec.data.paths.items():
                self._video_names[path] = video

        self._replacements = _folder_replacements(suite)
        for label, path in model_paths.items():
            self._replacements[label] = self._model_names[label]
            self._replacements[path] = self._model_names[label]
        # A name with no folder in it tells nothing, and may be a word of the message.
        known_paths = [text for text in self._replacements if "/" in text[:-1]]
        known_paths.sort(key=len, reverse=True)
        alternatives = "|".join(map(re.escape, known_paths))
        self._known_path = re.compile(rf"(?<![\w./-])({alternatives})(?![\w-])")

    def model_name(self, label: str) -> str:
        return self._model_names.get(label, label)

    def hide_in_text(self, message: str) -> str:
        """Shorten the paths in a message. Of an unknown one, only the last part is kept."""
        message = self._known_path.sub(lambda match: self._replacements[match[0]], message)
        message = re.sub(r"(?<!\w)~/", "/~/", message)  # now it looks absolute, and is cut too
        return _FOLDERS_OF_PATH.sub("", message)

    def hide_in_report(self, report: SuiteReport) -> SuiteReport:
        comparisons = [
            replace(each, model=self.model_name(each.model), rival=self.model_name(each.rival))
            for each in report.comparisons
        ]
        failed = [
            Failure(self._video_names[failure.path], self.hide_in_text(failure.reason))
            for failure in report.failed
        ]
        models = {
            self.model_name(label): replace(model, name=self.hide_in_text(model.name))
            for label, model in report.models.items()
        }
        return replace(
            report,
            rows=[self._hide_in_line(line) for line in report.rows],
            comparisons=comparisons,
            failed=failed,
            damaged=[self.hide_in_text(problem) for problem in report.damaged],
            models=models,
        )

    def _hide_in_line(self, line: ReportLine) -> ReportLine:
        return replace(
            line,
            model=self.model_name(line.model) if line.model else None,
            problem=self.hide_in_text(line.problem) if line.problem else None,
            notes=[self.hide_in_text(note) for note in line.notes],
        )


def _folder_replacements(suite: Suite) -> dict[str, str]:
    """Return the word that stands for each known folder, by its relative and its absolute path."""
    words = {Path.home(): "~", cache_folder(): "CACHE"}
    if suite.store:
        words[suite.store] = "STORE"
    for dataset in suite.datasets:
        if not dataset.is_dir():
            words[dataset.parent] = "."
    for dataset in suite.datasets:
        words[dataset] = dataset.resolve().name
    if suite.data:
        words[suite.data] = "DATA"

    replacements = {}
    for path, word in words.items():
        replacements[str(path)] = word
        replacements[os.path.abspath(path)] = word
    return replacements


def _local_model_paths(labels: Iterable[str]) -> dict[str, str]:
    """Return the absolute path of each model whose label is, or looks like, a file or a folder."""
    paths = {}
    for label in labels:
        expanded = os.path.expanduser(label)
        if checkpoint := checkpoint_file(label):
            _, file = checkpoint
            paths[label] = str(file)
        elif os.path.isdir(expanded) or label.startswith((".", "~", "/")) or label.count("/") > 1:
            paths[label] = os.path.abspath(expanded)
    return paths


def _short_model_names(labels: Iterable[str], paths: Mapping[str, str]) -> dict[str, str]:
    """Return a distinct name for each label: two spellings of one folder are still two lines."""
    short_names = shortest_distinct_names(paths.values())
    names = {label: label for label in labels}
    for label, path in paths.items():
        del names[label]
        name = short_names[path]
        while name in names.values():
            name += "'"
        names[label] = name
    return names
