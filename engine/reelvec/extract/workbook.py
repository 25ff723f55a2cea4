"""Writing xlsx workbooks within Excel's limits.

Text stays text, so that 0402, 1/2 and =A1 are as they were given. Only a number makes a number.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import DEFAULT_FONT, Font, NamedStyle, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

# Excel's limits.
_MAX_COLUMNS = 16_384
_MAX_LINES = 1_048_575  # under the header
_MAX_LINKS = 65_000  # in a sheet; Excel takes more for damage
_MAX_CELL_CHARS = 32_767
_MAX_TITLE_CHARS = 31  # in UTF-16
_RESERVED_TITLE = "history"
_NOT_IN_TITLE = re.compile(r"[\[\]:*?/\\\s]+")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_TEXT_FORMAT = "@"
# A cell takes a style by its name many times faster than it takes a font or a fill.
_STYLES: dict[str, dict[str, Any]] = {
    "heading": {"font": Font(bold=True), "fill": PatternFill("solid", fgColor="E8EAED")},
    "link": {"font": Font(color="0563C1", underline="single")},
    "highlight": {"font": DEFAULT_FONT, "fill": PatternFill("solid", fgColor="FFE699")},
}


class Column(NamedTuple):
    """A column's heading and layout."""

    heading: str
    width: int = 18
    choices: str = ""  # for a drop-down list, joined by commas
    is_hidden: bool = False
    is_numeric: bool = False


class Link(NamedTuple):
    """A cell of text that leads to a URL."""

    text: str
    url: str


class Highlighted(NamedTuple):
    """A yellow cell of text."""

    text: str


Cell = str | float | Link | Highlighted
Line = Mapping[int, Cell]  # by column, from 0; empty cells may be left out


class Workbook:
    """A workbook that is written one table at a time, and then saved."""

    def __init__(self) -> None:
        self._book = openpyxl.Workbook(write_only=True)
        for name, parts in _STYLES.items():
            self._book.add_named_style(NamedStyle(name, number_format=_TEXT_FORMAT, **parts))
        self._taken_titles = {_RESERVED_TITLE}

    def add_table(
        self, title: str, columns: Sequence[Column], lines: Sequence[Line], key_columns: int = 1
    ) -> None:
        """Add a sheet with a header, under the nearest free title that Excel allows.

        Lines and columns that do not fit go on to further sheets. Those repeat the first
        `key_columns` columns, which say what a line is about.
        """
        width = _MAX_COLUMNS - key_columns
        for part, part_lines in sorted(_split_columns(lines, len(columns), key_columns).items()):
            first = key_columns + part * width
            part_columns = [*columns[:key_columns], *columns[first : first + width]]
            for start in range(0, max(1, len(part_lines)), _MAX_LINES):
                self._add_sheet(title, part_columns, part_lines[start : start + _MAX_LINES])

    def save(self, file: BinaryIO) -> None:
        self._book.save(file)

    def _add_sheet(self, title: str, columns: Sequence[Column], lines: Sequence[Line]) -> None:
        sheet = self._book.create_sheet(self._free_title(title))
        _set_up_columns(sheet, columns, len(lines))
        sheet.append([_text_cell(sheet, column.heading, "heading") for column in columns])
        for index, line in enumerate(lines):
            sheet.append(_excel_row(sheet, line, index))
        sheet.close()  # or each sheet would keep a file open

    def _free_title(self, wanted: str) -> str:
        wanted = _NOT_IN_TITLE.sub(" ", _NOT_IN_XML.sub(" ", wanted)).strip(" '") or "sheet"
        number = 1
        while True:
            suffix = f" {number}" if number > 1 else ""
            start = wanted.encode("utf-16-le")[: 2 * (_MAX_TITLE_CHARS - len(suffix))]
            title = start.decode("utf-16-le", "ignore").rstrip(" '") + suffix
            if title.casefold() not in self._taken_titles:
                self._taken_titles.add(title.casefold())
                return title
            number += 1


def _split_columns(
    lines: Sequence[Line], column_count: int, key_columns: int
) -> Mapping[int, Sequence[Line]]:
    """Return the lines of each sheet's worth of columns. A line is left out where it has none."""
    if column_count <= _MAX_COLUMNS:
        return {0: lines}
    lines_by_part: dict[int, list[Line]] = defaultdict(list)
    for line in lines:
        keys = {index: cell for index, cell in line.items() if index < key_columns}
        parts = {0: dict(keys)}
        for index in line.keys() - keys.keys():
            part, offset = divmod(index - key_columns, _MAX_COLUMNS - key_columns)
            parts.setdefault(part, dict(keys))[key_columns + offset] = line[index]
        for part, cells in parts.items():
            lines_by_part[part].append(cells)
    return lines_by_part


def _set_up_columns(sheet: Any, columns: Sequence[Column], line_count: int) -> None:
    for number, column in enumerate(columns, 1):
        letter = get_column_letter(number)
        dimension = sheet.column_dimensions[letter]
        dimension.width = column.width
        dimension.hidden = column.is_hidden
        if not column.is_numeric:
            dimension.number_format = _TEXT_FORMAT
        if column.choices:
            last_row = min(line_count + 1, _MAX_LINES) + 1  # with one more line, for a new value
            cells = f"{letter}2:{letter}{last_row}"
            sheet.data_validations.append(
                DataValidation("list", f'"{column.choices}"', sqref=cells)
            )
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{line_count + 1}"


def _excel_row(sheet: Any, line: Line, line_index: int) -> list[Any]:
    cells: list[Any] = [None] * (max(line) + 1)
    for column_index, given in line.items():
        if isinstance(given, str):
            cell = _text_cell(sheet, given) if given else None
        elif isinstance(given, Highlighted):
            cell = _text_cell(sheet, given.text, "highlight")
        elif not isinstance(given, Link):
            cell = WriteOnlyCell(sheet, given)  # a bare number would take the last cell's style
        elif line_index >= _MAX_LINKS:
            cell = _text_cell(sheet, given.text)
        else:
            cell = _text_cell(sheet, given.text, "link")
            # A link records where its cell is, so the cell must know that first.
            cell.row = line_index + 2
            cell.column = column_index + 1
            cell.hyperlink = given.url
        cells[column_index] = cell
    return cells


def _text_cell(sheet: Any, text: str, style: str = "") -> Any:
    text = _NOT_IN_XML.sub("\ufffd", text)[:_MAX_CELL_CHARS]
    cell: Any = WriteOnlyCell(sheet, text or None)
    cell.data_type = "s"  # or "=A1" would be a formula
    if style:
        cell.style = style
    else:
        cell.number_format = _TEXT_FORMAT
    return cell
