"""The review sheet: a line for each value, the doubtful ones first."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from openpyxl import Workbook

from reelvec.extract.output import Row
from reelvec.extract.review.doubts import STATES, image_link, items_of
from reelvec.extract.review.workbook import Cell, Column, Line, add_sheets

_COLUMNS = (
    Column("item_id", 18), Column("property", 18), Column("value", 24),
    Column("verdict", 9, "right,wrong"), Column("correction", 20), Column("state", 13),
    Column("why", 44), Column("printed", 32), Column("variant", 16), Column("image", 30),
    Column("catalogue", 13), Column("extracted", 0),  # shows whether `value` was typed over
)  # fmt: skip
_PRODUCT_COLUMNS = (
    Column("item_id", 18), Column("title", 40), Column("outcome", 10), Column("reported", 10),
    Column("problems", 80), Column("skipped", 80),
)  # fmt: skip
_EMPTY = ("not read", "not shown")


def write_sheet(file: BinaryIO, rows: Iterable[Row]) -> None:
    lines: list[tuple[int, Line]] = []
    products = []
    for row in rows:
        lines += _lines_of(row)
        causes = "; ".join(problem["cause"] for problem in row["problems"])
        skipped = "; ".join(f"{name}: {why}" for name, why in row["skipped_images"].items())
        count = str(len(row["prediction_cpv_results"]))
        products.append(_line(row["item_id"], row["title"], row["outcome"], count, causes, skipped))
    lines.sort(key=lambda line: line[0])
    products.sort(key=lambda line: line[2].text == "done")
    book = Workbook(write_only=True)
    add_sheets(book, "values", _COLUMNS, [line for _, line in lines])
    add_sheets(book, "products", _PRODUCT_COLUMNS, products)
    book.save(file)


def _lines_of(row: Row) -> Iterator[tuple[int, Line]]:
    """Yield each line with its rank. A property with no value has a line to fill in."""
    for item in items_of(row):
        first = item.evidence[0] if item.evidence else {}
        image = first.get("image") or ""
        cells = [row["item_id"], item.name, item.value, "", "", item.state, item.why]
        cells += [first.get("printed", ""), item.variants]
        linked = Cell(image, image and image_link(row, image))
        yield STATES.index(item.state), _line(*cells, linked, item.catalogue, item.value)
    for rank, state in enumerate(_EMPTY, len(STATES)):
        for name in row.get(state.replace(" ", "_"), ()):
            yield rank, _line(row["item_id"], name, "", "", "", state)


def _line(*cells: str | Cell) -> Line:
    return {at: Cell(own) if isinstance(own, str) else own for at, own in enumerate(cells) if own}
