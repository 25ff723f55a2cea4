"""CSV and xlsx files as rows of text under a header."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from datetime import datetime, time
from pathlib import Path
from typing import Any

from reelvec.reading import check_size, read_text
from reelvec.tables import Table, split_rows, under_header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_TABLE_BYTES = 512 << 20  # unpacked
_MEDIA = "/media/"  # where a workbook keeps its pictures


def read_sheets(path: Path, encoding: str, limit: int = MAX_TABLE_BYTES) -> list[list[list[str]]]:
    """Return the rows that are not empty, for each visible sheet."""
    check_size(path, limit)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _from_workbook(path, limit)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"its name must end in .jsonl or one of {', '.join(TABLE_SUFFIXES)}")
    return [split_rows(read_text(path, encoding, limit))]


def find_table(sheets: list[list[list[str]]], columns: Mapping[str, str]) -> Table | None:
    """Sheets with the same header are one table. `columns` is as for `under_header`."""
    tables = [table for rows in sheets if (table := under_header(rows, columns))]
    if len(tables) > 1 and any(table.header != tables[0].header for table in tables):
        raise ValueError("several of its sheets could be the table; keep one, or hide the others")
    rows = [row for table in tables for row in table.rows]
    return Table(tables[0].header, tables[0].places, rows) if tables else None


def holds_pictures(path: Path) -> bool:
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return False
    with zipfile.ZipFile(path) as archive:
        return any(_MEDIA in name for name in archive.namelist())


def _from_workbook(path: Path, limit: int) -> list[list[list[str]]]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        unpacked = sum(part.file_size for part in archive.infolist() if _MEDIA not in part.filename)
    if unpacked > limit:
        raise ValueError(f"unpacked, it is past the limit of {limit >> 20} MiB")
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        sheets = []
        try:
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size
                    rows = ([_shown(cell) for cell in row] for row in sheet.iter_rows())
                    sheets.append([row for row in rows if any(row)])
        except SyntaxError as error:
            raise ValueError(f"the workbook is damaged: {error}") from error
    return sheets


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
