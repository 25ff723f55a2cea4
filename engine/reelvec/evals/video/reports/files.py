"""Write a report in every form."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.reports.table import markdown
from reelvec.evals.video.row import Row

_COLUMNS = ("task", "model", "frames", "option", "listed", "scored", "complete")
_NAMES = ("results.json", "results.csv", "results.md", "predictions.jsonl", "report.html")


def check_folder(out: Path) -> None:
    """Before the work, not after it. An earlier report is replaced; anyone else's files are not."""
    ours = out / _NAMES[0]
    is_report = ours.is_file() and b'"reelvec":' in ours.read_bytes()
    if not is_report and (taken := next((n for n in _NAMES if (out / n).exists()), None)):
        raise InputError(f"{out / taken} is there, and is not a report: choose another folder")
    out.mkdir(parents=True, exist_ok=True)


def write_reports(out: Path, report: dict[str, Any], rows: Sequence[Row], clock: Clock) -> bool:
    """A report with no scores replaces no other. Say whether it was written."""
    if (out / _NAMES[0]).exists() and not any(line["scored"] for line in report["rows"]):
        return False
    from reelvec.evals.video.reports.page import render_page

    def opened(name: str) -> Any:
        return (out / name).open("w", encoding="utf-8", errors="backslashreplace", newline="")

    with opened("results.json") as file:
        json.dump(report, file, indent=2, allow_nan=False)
    with opened("results.csv") as file:
        csv.writer(file).writerows([map(_as_text, row) for row in _long_form(report)])
    with opened("results.md") as file:
        file.write(markdown(report))
    with opened("predictions.jsonl") as file:
        file.writelines(json.dumps(record) + "\n" for record in _predictions(rows))
    with opened("report.html") as file:
        file.write(render_page(report, rows, clock))
    return True


def _long_form(report: dict[str, Any]) -> Iterator[list[Any]]:
    yield [*_COLUMNS, "metric", "value", "low", "high", "chance", "majority", "paper", "notes"]
    for line in report["rows"]:
        for metric, value in line["metrics"].items():
            others = (*line["baselines"].values(), line["paper"] or {})
            figures = [value, *line["intervals"][metric], *(other.get(metric) for other in others)]
            yield [
                *(line[column] for column in _COLUMNS),
                metric,
                *figures,
                "; ".join(line["notes"]),
            ]


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as =A1."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def _predictions(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    for row in rows:
        for setting, made in row.made.items():
            shared = {"task": row.task.name, **setting._asdict()}
            for entry in made:
                item = entry.item
                given = {"video": item.video, "text": item.text, "answer": item.answer}
                yield shared | given | {"prediction": entry.value, "rank": entry.rank}
