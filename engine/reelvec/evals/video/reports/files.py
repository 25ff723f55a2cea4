"""Write a report in every form."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reelvec.evals.video.clock import Clock
from reelvec.evals.video.report_tables import markdown
from reelvec.evals.video.reports.folder import RESULTS, publish
from reelvec.evals.video.reports.names import Names
from reelvec.evals.video.row import Row

_COLUMNS = ("task", "model", "frames", "option", "listed", "scored", "complete")


def write_reports(
    out: Path, report: dict[str, Any], rows: Sequence[Row], names: Names, clock: Clock
) -> dict[str, Any]:
    """Return `saved`, and where an `earlier` report went. One with no scores moves none."""
    if (out / RESULTS).exists() and not any(line["scored"] for line in report["rows"]):
        return {"saved": False, "earlier": None}
    from reelvec.evals.video.reports.misses import render_misses
    from reelvec.evals.video.reports.page import render_page

    report = names.report(report)
    csv.writer(table := io.StringIO()).writerows(map(_as_text, row) for row in _long_form(report))
    earlier = publish(
        out,
        {
            RESULTS: [json.dumps(report, indent=2, allow_nan=False)],
            "report.html": [render_page(report)],
            "misses.html": [render_misses(rows, names, clock)],
            "results.csv": ["\ufeff", table.getvalue()],  # without the mark, Excel garbles names
            "results.md": [markdown(report)],
            "predictions.jsonl": (json.dumps(each) + "\n" for each in _predictions(rows, names)),
        },
    )
    return {"saved": True, "earlier": earlier and str(earlier)}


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


def _predictions(rows: Sequence[Row], names: Names) -> Iterator[dict[str, Any]]:
    for row in rows:
        for setting, made in row.made.items():
            shared = {
                "task": row.task.name,
                **setting._asdict(),
                "model": names.model(setting.model),
            }
            for entry in made:
                item = entry.item
                given = {"video": item.video, "text": item.text, "answer": item.answer}
                yield shared | given | {"prediction": entry.value, "rank": entry.rank}
