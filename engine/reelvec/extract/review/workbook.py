"""Sheets in which every cell is text, so that 0402, 1/2 and =A1 stay as they are."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

MAX_COLUMNS = 16_384
_MAX_ROWS = 1_048_575  # under the header
_MAX_LINKS = 65_000  # of a sheet; Excel takes more for damage
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Column(NamedTuple):
    heading: str
    width: int  # 0 hides it
    choices: str = ""  # joined by commas


class Cell(NamedTuple):
    text: str
    link: str = ""
    is_marked: bool = False


Line = Mapping[int, Cell]  # by column, from 0


def add_sheets(book: Workbook, title: str, columns: Sequence[Column], lines: list[Line]) -> None:
    """Lines that do not fit go on to further sheets."""
    for part, start in enumerate(range(0, len(lines) or 1, _MAX_ROWS), 1):
        sheet = book.create_sheet(title if part == 1 else f"{title} {part}")
        own = lines[start : start + _MAX_ROWS]
        _lay_out(sheet, columns, len(own))
        _fill(sheet, columns, own)


def _lay_out(sheet: Any, columns: Sequence[Column], count: int) -> None:
    for number, (_, width, choices) in enumerate(columns, 1):
        column = sheet.column_dimensions[letter := get_column_letter(number)]
        column.width, column.hidden, column.number_format = width or 9, not width, "@"
        if choices:
            cells = f"{letter}2:{letter}{min(count + 1, _MAX_ROWS) + 1}"
            sheet.data_validations.append(DataValidation("list", f'"{choices}"', sqref=cells))
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{count + 1}"


def _fill(sheet: Any, columns: Sequence[Column], lines: list[Line]) -> None:
    def styled(**style: Any) -> Any:
        model: Any = WriteOnlyCell(sheet)
        for name, value in ({"number_format": "@"} | style).items():
            setattr(model, name, value)
        return model._style

    def text(value: str, style: Any) -> Any:
        cell: Any = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", value)[:32767] or None)
        cell.data_type, cell._style = "s", copy(style)  # or "=A1" would be a formula
        return cell

    plain, linked = styled(), styled(font=Font(color="0563C1", underline="single"))
    marked = styled(fill=PatternFill("solid", fgColor="FFE699"))
    heading = styled(font=Font(bold=True), fill=PatternFill("solid", fgColor="E8EAED"))
    sheet.append([text(column.heading, heading) for column in columns])
    for number, line in enumerate(lines):
        row = [None] * (max(line) + 1)
        for at, (value, link, is_marked) in line.items():
            if link and number < _MAX_LINKS:
                row[at] = cell = text(value, linked)
                cell.row, cell.column = number + 2, at + 1
                cell.hyperlink = link
            elif value or is_marked:
                row[at] = text(value, marked if is_marked else plain)
        sheet.append(row)
