"""CSV and xlsx files as rows of text under a header."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime, time
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from reelvec.reading import check_size, read_text
from reelvec.tables import Rows, Table, check_cell_count, split_rows, tidy_rows, under_header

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
    """Sheets with the same header are one table. `columns` is as for `under_header`."""
    tables = [table for rows in sheets if (table := under_header(rows, columns))]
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
