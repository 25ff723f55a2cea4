"""The result as a catalogue keeps it: a row for each product and a column for each property."""

from collections.abc import Iterable
from typing import BinaryIO

from openpyxl import Workbook

from reelvec.extract.output import Row
from reelvec.extract.review.doubts import items_of
from reelvec.extract.review.workbook import MAX_COLUMNS, Cell, Column, Line, add_sheets

_OWN_COLUMNS = (Column("item_id", 18), Column("title", 32), Column("category", 16))


def write_table(file: BinaryIO, rows: Iterable[Row]) -> None:
    """A cell that needs a look is marked. Columns that do not fit go on to a further sheet."""
    places: dict[str, int] = {}
    sheets: list[list[Line]] = []
    first, room = len(_OWN_COLUMNS), MAX_COLUMNS - len(_OWN_COLUMNS)
    for row in rows:
        own = [Cell(row["item_id"], is_marked=row["outcome"] != "done")]
        own += [Cell(row["title"]), Cell(row["cate_name"])]
        parts = {0: dict(enumerate(own))}
        for name, cell in _cells_of(row).items():
            part, at = divmod(places.setdefault(name, len(places)), room)
            parts.setdefault(part, dict(enumerate(own)))[first + at] = cell
        sheets += [[] for _ in range(max(parts) + 1 - len(sheets))]
        for part, line in parts.items():
            sheets[part].append(line)
    book, columns = Workbook(write_only=True), [Column(name, 18) for name in places]
    for part, lines in enumerate(sheets):
        shown = [*_OWN_COLUMNS, *columns[part * room : (part + 1) * room]]
        add_sheets(book, f"more properties {part}" if part else "products", shown, lines)
    book.save(file)


def _cells_of(row: Row) -> dict[str, Cell]:
    values: dict[str, list[str]] = {name: [] for name in row["cpv_schema"]}
    for value in row["prediction_cpv_results"]:
        values.setdefault(value["property_name"], []).append(value["property_value"])
    unsettled = (item for item in items_of(row) if item.catalogue != "contradicted")
    doubted = {item.name for item in unsettled if item.state in ("held", "conflict")}
    return {name: Cell("; ".join(own), is_marked=name in doubted) for name, own in values.items()}
