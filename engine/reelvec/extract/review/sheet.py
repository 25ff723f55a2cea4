"""The review sheet. Every cell is text, so that 0402, 1/2 and =A1 stay as they are."""

import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from reelvec.extract.review.doubts import STATES, image_link, items_of
from reelvec.extract.rows import Row

# `extracted` is hidden. It shows whether `value` was typed over.
COLUMNS = {"item_id": 18, "property": 18, "value": 24, "verdict": 9, "correction": 20, "state": 13}
COLUMNS |= {"why": 44, "printed": 32, "variant": 16, "image": 30, "catalogue": 13, "extracted": 9}
_PRODUCT_COLUMNS = {"item_id": 18, "title": 40, "outcome": 10, "reported": 10, "problems": 80}
_MAX_ROWS = 1_048_575  # of a sheet, under its header
_MAX_LINKS = 65_000  # of a sheet; Excel takes more for damage
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_EMPTY = ("not read", "not shown")


def write_sheet(path: Path, rows: Iterable[Row]) -> None:
    lines: list[tuple[int, Sequence[str], str]] = []
    products = []
    for row in rows:
        lines += _lines_of(row)
        causes = "; ".join(problem["cause"] for problem in row["problems"])
        count = str(len(row["prediction_cpv_results"]))
        products.append(([row["item_id"], row["title"], row["outcome"], count, causes], ""))
    lines.sort(key=lambda line: line[0])
    book = Workbook(write_only=True)
    for part, start in enumerate(range(0, len(lines) or 1, _MAX_ROWS), 1):
        own = [line[1:] for line in lines[start : start + _MAX_ROWS]]
        _fill(book, "values" if part == 1 else f"values {part}", COLUMNS, own)
    _fill(book, "products", _PRODUCT_COLUMNS, sorted(products, key=lambda p: p[0][2] == "done"))
    book.save(path)


def _lines_of(row: Row) -> Iterator[tuple[int, Sequence[str], str]]:
    """Yield each line's rank, cells and link. A property with no value has a line to fill in."""
    for item in items_of(row):
        first = item.evidence[0] if item.evidence else {}
        image = first.get("image") or ""
        cells = [row["item_id"], item.name, item.value, "", "", item.state, item.why]
        cells += [first.get("printed", ""), item.variants, image, item.catalogue, item.value]
        yield STATES.index(item.state), cells, image and image_link(row, image)
    for rank, state in enumerate(_EMPTY, len(STATES)):
        for name in row.get(state.replace(" ", "_"), ()):
            yield rank, [row["item_id"], name, "", "", "", state], ""


def _fill(
    book: Workbook, title: str, columns: dict[str, int], lines: Sequence[tuple[Sequence[str], str]]
) -> None:
    sheet: Any = book.create_sheet(title)
    letters = {name: get_column_letter(number) for number, name in enumerate(columns, 1)}
    for name, width in columns.items():
        column = sheet.column_dimensions[letters[name]]
        column.width, column.hidden, column.number_format = width, name == "extracted", "@"
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{len(lines) + 1}"
    if verdict := letters.get("verdict"):
        cells = f"{verdict}2:{verdict}{len(lines) + 2}"
        sheet.data_validations.append(DataValidation("list", '"right,wrong"', sqref=cells))

    def styled(**style: Any) -> Any:
        model: Any = WriteOnlyCell(sheet)
        for name, value in ({"number_format": "@"} | style).items():
            setattr(model, name, value)
        return model._style

    def text(value: str, style: Any) -> Any:
        cell: Any = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", value)[:32767])
        cell.data_type, cell._style = "s", copy(style)  # or "=A1" would be a formula
        return cell

    plain, linked = styled(), styled(font=Font(color="0563C1", underline="single"))
    heading = styled(font=Font(bold=True), fill=PatternFill("solid", fgColor="E8EAED"))
    sheet.append([text(name, heading) for name in columns])
    for number, (values, link) in enumerate(lines):
        row = [text(value, plain) if value else None for value in values]
        if link and number < _MAX_LINKS:
            at = list(columns).index("image")
            row[at] = cell = text(values[at], linked)
            cell.row, cell.column = number + 2, at + 1
            cell.hyperlink = link
        sheet.append(row)
