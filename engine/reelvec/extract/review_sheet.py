"""The review workbook: a line for each value, the doubtful first. `corrections` reads its marks."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

from reelvec.extract.output import Row
from reelvec.extract.review import STATES, ReviewLine, image_link, lines_of
from reelvec.extract.workbook import Cell, Column, Line, Link, Workbook

_VALUE_COLUMNS = (
    Column("item_id"),
    Column("property"),
    Column("value", 24),
    Column("verdict", 9, choices="right,wrong"),
    Column("correction", 20),
    Column("state", 13),
    Column("why", 44),
    Column("printed", 32),
    Column("variant", 16),
    Column("image", 30),
    Column("catalogue", 13),
    Column("extracted", is_hidden=True),  # it shows whether `value` was typed over
)
_OUTCOME_COLUMNS = (
    Column("item_id"),
    Column("title", 40),
    Column("outcome", 10),
    Column("reported", 10),
    Column("problems", 80),
    Column("skipped", 80),
)


def write_sheet(file: BinaryIO, rows: Iterable[Row]) -> None:
    """Write a sheet of values by state, and one of products with those that are done last."""
    lines_by_state: dict[str, list[Line]] = {state: [] for state in STATES}
    troubled_products = []
    done_products = []
    for row in rows:
        for line in lines_of(row):
            lines_by_state[line.state].append(_value_line(row, line))
        if row["outcome"] == "done":
            done_products.append(_outcome_line(row))
        else:
            troubled_products.append(_outcome_line(row))

    book = Workbook()
    value_lines = [line for lines in lines_by_state.values() for line in lines]
    book.add_table("values", _VALUE_COLUMNS, value_lines)
    book.add_table("products", _OUTCOME_COLUMNS, troubled_products + done_products)
    book.save(file)


def _value_line(row: Row, line: ReviewLine) -> Line:
    evidence = line.evidence or {}
    image = evidence.get("image")
    return _line(
        _VALUE_COLUMNS,
        item_id=row["item_id"],
        property=line.name,
        value=line.value,
        state=line.state,
        why="" if line.state in ("confirmed", "known") else line.why,
        printed=evidence.get("printed", ""),
        variant=line.variants,
        image=Link(image, image_link(row, image)) if image else "",
        catalogue=line.catalogue,
        extracted=line.value,
    )


def _outcome_line(row: Row) -> Line:
    return _line(
        _OUTCOME_COLUMNS,
        item_id=row["item_id"],
        title=row["title"],
        outcome=row["outcome"],
        reported=str(len(row["prediction_cpv_results"])),
        problems="; ".join(problem["cause"] for problem in row["problems"]),
        skipped="; ".join(f"{name}: {why}" for name, why in row["skipped_images"].items()),
    )


def _line(columns: Sequence[Column], **cells_by_heading: Cell) -> Line:
    cells = (cells_by_heading.get(column.heading) for column in columns)
    return {index: cell for index, cell in enumerate(cells) if cell}
