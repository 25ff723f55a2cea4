"""Split a table into rows and find its header, however it was saved."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from reelvec.io.cells import (
    filled,
    is_comment,
    is_decoration,
    is_formula_error,
    is_note,
    is_totals,
    whole_numbers,
)
from reelvec.io.reading import check_size, read_text

MAX_TITLE_ROWS = 4  # how many may stand above a header
MAX_CELLS = 100_000_000  # with the empty ones, which a file need not spell out
_SEPARATORS = "\t;,|"
_UNITS_ROW = ("unit", "units", "单位")
_ROUNDED = re.compile(r"\d(\.\d+)?E\+\d\d", re.IGNORECASE)  # as a spreadsheet saves a long id

Rows = list[list[str]]  # an empty row stands for a blank line


@dataclass(frozen=True)
class Table:
    header: list[str]
    places: dict[str, int]  # of the columns that were asked for and are there
    rows: Rows  # each as wide as the header
    above: Rows  # what was taken for a title

    def records(self) -> list[dict[str, str]]:
        return [{column: row[at] for column, at in self.places.items()} for row in self.rows]

    def with_whole_numbers(self, *places: int) -> "Table":
        """Return the table with 2024.0 written as 2024 in these columns; see `whole_numbers`."""
        rows = [list(row) for row in self.rows]
        for at in places:
            for row, cell in zip(rows, whole_numbers([row[at] for row in rows]), strict=True):
                row[at] = cell
        return replace(self, rows=rows)

    def only_item_rows(self, key: str, headings: str) -> "Table":
        """Return the rows that are about an item, whose id or path is in the column `key`.

        Totals, remarks and a second header, with any of the column's `headings`, are left out.
        """
        at = self.places[key]
        rows = [row for row in self.rows if not _sums_up(row, at) and not self._is_remark(row, at)]
        first = plain_name(rows[0][at]) if rows and len(filled(rows[0])) > 1 else ""
        if first in _UNITS_ROW:
            way = "put each in its heading, as in `Power (kW)`"
            raise ValueError(f"the row {rows[0]} holds units: {way}")
        if first in headings.split() and not any(map(str.isdigit, "".join(rows[0]))):
            rows = rows[1:]
        if rounded := next((row[at] for row in rows if _ROUNDED.fullmatch(row[at])), None):
            way = "format the column as text, and enter it again"
            raise ValueError(f"a spreadsheet has rounded the {key} {rounded}: {way}")
        if failed := next((row for row in rows if is_formula_error(row[at])), None):
            raise ValueError(f"the {key} of the row {failed} is a spreadsheet error: mend it")
        return replace(self, rows=rows).with_whole_numbers(at)

    def _is_remark(self, row: list[str], key_place: int) -> bool:
        """A comment may have been split at its commas, and a header repeated in another case."""
        if key_place == 0 and is_comment(row[0]):
            return True
        if is_note(row):
            return len(self.header) > 1
        return all(a.casefold() == b.casefold() for a, b in zip(row, self.header, strict=True))


def _sums_up(row: list[str], key_place: int) -> bool:
    """In a row of totals, the word stands in place of the item's id, or the id is blank."""
    return is_totals(row) and row[key_place] in ("", filled(row)[0])


def split_rows(text: str) -> Rows:
    """Split at whichever separator is on the most lines. The rows are as from `tidy_rows`."""
    text = re.sub(r"\A\ufeff?(sep=.\s)?", "", text)  # Excel's marks
    lines = re.sub(r'"[^"]*"', "", text).splitlines()
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    table = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = list(table)
    # A quote that is never closed swallows the rest of the file into one cell.
    if text.count('"') % 2 and rows and rows[-1] and "\n" in rows[-1][-1].strip():
        raise ValueError(f"the quote before {rows[-1][-1][:30]!r} is never closed")
    return tidy_rows([cell.strip() for cell in row] for row in rows)


def tidy_rows(rows: Iterable[list[str]]) -> Rows:
    """Drop comments and rules. Blank rows between others become one empty row."""
    kept: Rows = []
    for row in rows:
        if any(row):
            kept += [] if is_decoration(row) else [row]
        elif kept and kept[-1]:
            kept.append([])
    return kept if not kept or kept[-1] else kept[:-1]


def check_cell_count(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(f"it is past the limit of {MAX_CELLS:,} cells")


def plain_name(text: str) -> str:
    """Reduce "Video ID", "video_id" and "VideoId" to one spelling."""
    return re.sub(r"[\W_]", "", text.casefold())


def table_under_header(rows: Rows, columns: Mapping[str, str]) -> Table | None:
    """`columns` gives each column's plain headings, best first. The first must be there."""
    rows = list(filter(None, rows))
    found = [_places(row, columns) for row in rows[: MAX_TITLE_ROWS + 1]]
    starts = [start for start, places in enumerate(found) if next(iter(columns)) in places]
    if not starts:
        return None
    # A title may be one such word, and so may a cell of the data. Of equals, the first wins.
    start = max(starts, key=lambda start: (len(found[start]), _width(rows[start])))
    header = rows[start]
    places = found[start]
    body = rows[start + 1 :]
    while body and len(filled(header)) > 1 and is_note(body[-1]):
        body.pop()
    names = list(map(plain_name, header))
    if twice := next((header[at] for at in places.values() if names.count(names[at]) > 1), None):
        raise ValueError(f"two of its columns are headed `{twice}`")
    if ragged := next((row for row in body if any(row[len(header) :])), None):
        raise ValueError(f"the row {ragged} has more cells than the header; quote its text")
    check_cell_count(len(header) * len(body))
    padded = ((row + [""] * len(header))[: len(header)] for row in body)
    return Table(header, places, [row for row in padded if row != header], rows[:start])


def _places(row: list[str], columns: Mapping[str, str]) -> dict[str, int]:
    """Return where each of the columns would be, if this row were the header."""
    names = list(map(plain_name, row))
    return {
        column: names.index(heading)
        for column, headings in columns.items()
        if (heading := next((word for word in headings.split() if word in names), None))
    }


def _width(row: list[str]) -> int:
    return max(at for at, cell in enumerate(row, 1) if cell)


def read_records(text: str, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Return the rows under the header, with the first of its plain names that each column has.

    The first of `columns` must be there and filled in. Raises `ValueError` or `csv.Error`.
    """
    key = next(iter(columns))
    table = table_under_header(
        split_rows(text), {name: " ".join(own) for name, own in columns.items()}
    )
    if not table or len(table.places) < 2:
        raise ValueError(f"it has no header with `{columns[key][0]}` and the other columns")
    table = table.only_item_rows(key, " ".join(columns[key]))
    if nameless := next((row for row in table.rows if not row[table.places[key]]), None):
        raise ValueError(f"the row {nameless} has no {key}")
    return table.records()


# MERGED: CSV and xlsx files as rows of text under a header.

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_TABLE_BYTES = 512 << 20  # unpacked
_MEDIA = "/media/"  # where a workbook keeps its pictures
_WIDE_ROW = 200  # cells


def read_sheets(path: Path, encoding: str, limit: int = MAX_TABLE_BYTES) -> list[Rows]:
    """Return the rows of each visible sheet."""
    check_size(path, limit)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _from_workbook(path, limit)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"its name must end in .jsonl or one of {', '.join(TABLE_SUFFIXES)}")
    return [split_rows(read_text(path, encoding, limit))]


def find_table(sheets: list[Rows], columns: Mapping[str, str]) -> Table | None:
    """Sheets with the same header are one table. `columns` is as for `table_under_header`."""
    tables = [table for rows in sheets if (table := table_under_header(rows, columns))]
    if len(tables) > 1 and any(table.header != tables[0].header for table in tables):
        raise ValueError("several of its sheets could be the table; keep one, or hide the others")
    rows = [row for table in tables for row in table.rows]
    return replace(tables[0], rows=rows) if tables else None


def only_sheet(sheets: list[Rows], has_heading: Callable[[Rows], bool]) -> Rows:
    """Return the one sheet that is not empty or, of several, the one with a known heading."""
    used = list(filter(None, sheets))
    if len(used) > 1:
        used = list(filter(has_heading, used))
        if len(used) != 1:
            raise ValueError("it has several sheets; keep one, or hide the others")
    return used[0] if used else []


def holds_pictures(path: Path) -> bool:
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return False
    with zipfile.ZipFile(path) as archive:
        return any(_MEDIA in name for name in archive.namelist())


def _from_workbook(path: Path, limit: int) -> list[Rows]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist() if _MEDIA not in part.filename)
    if unpacked > limit:
        raise ValueError(f"unpacked, it is past the limit of {limit >> 20} MiB")
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        try:
            book = load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # some programs record a wrong size
            check_cells = cache(partial(_check_cells, visible))
            return [tidy_rows(_rows_of(sheet, check_cells)) for sheet in visible]
        except SyntaxError as error:
            raise ValueError(f"the workbook is damaged: {error}") from error


def _rows_of(sheet: Any, check_cells: Callable[[], None]) -> Iterator[list[str]]:
    """A few far cells make a small file vast, so at the first wide row all cells are counted."""
    for row in sheet.iter_rows():
        if len(row) > _WIDE_ROW:
            check_cells()
        yield [_shown(cell) for cell in row]


def _check_cells(sheets: list[Any]) -> None:
    widths = (len(row) for sheet in sheets for row in sheet.iter_rows(values_only=True))
    for count in accumulate(widths):
        check_cell_count(count)


def _shown(cell: Any) -> str:
    """A number as the sheet shows it: 402 formatted as 0000 is "0402", and 0.98 may be "98%"."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    form = cell.number_format or ""
    if form.endswith("%"):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    return digits.zfill(len(form)) if re.fullmatch("0+", form) else digits
