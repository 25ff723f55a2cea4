"""Read the benchmark's prediction rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelvec.extract.gold import record_id
from reelvec.io.reading import json_lines, reading


@dataclass(slots=True)
class Prediction:
    """One row. A value is as the file has it: it may be a list, a number or several in one text."""

    id: str
    status: str | None
    pairs: list[tuple[str, Any]]
    schema: list[str]
    gold: Any  # the row's own copy, which the official scorer matches against
    top_category: str
    category: str

    @property
    def failed(self) -> bool:
        return self.status not in ("success", None)


def read_predictions(path: Path, encoding: str = "utf-8-sig") -> list[Prediction]:
    rows = []
    with reading(path):
        for number, row in json_lines(path, encoding):
            try:
                rows.append(_prediction(row))
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"line {number}: {error}") from error
        if not rows:
            raise ValueError("it holds no predictions")
    return rows


def _as_read(reported: Iterable[Any], held: Iterable[Any]) -> list[Any]:
    """Undo `extract --known`, or a run would be graded on values that it was given."""
    read = [entry for entry in reported if "catalogue" not in entry or entry.get("evidence")]
    read += [entry for entry in held if entry.get("catalogue") == "contradicted"]
    return [e | {"property_value": e["as_read"]} if "as_read" in e else e for e in read]


def _prediction(row: dict[str, Any]) -> Prediction:
    status = row.get("status")
    status = status.strip().lower() if isinstance(status, str) else status
    if "prediction_cpv_results" not in row and status in ("success", None):
        raise ValueError("it has no `prediction_cpv_results`")
    listed = row.get("prediction_cpv_results") or ()
    if isinstance(listed, dict):
        listed = [{"property_name": n, "property_value": value} for n, value in listed.items()]
    elif "recipe" in row:
        listed = _as_read(listed, row.get("held") or ())
    pairs = [
        (name, value)
        for entry in listed
        if (name := (entry.get("property_name") or "").strip())
        and (value := entry.get("property_value")) not in (None, "", [])
    ]
    schema = row.get("cpv_schema") or ()
    gold = row.get("benchmark_cpv_results")
    gold = None if "recipe" in row and not gold else gold  # `extract` had none to copy
    return Prediction(
        record_id(row),
        status,
        pairs,
        schema.split(",") if isinstance(schema, str) else list(schema),
        gold,
        str(row.get("cate1_name") or ""),
        str(row.get("cate_name") or ""),
    )
