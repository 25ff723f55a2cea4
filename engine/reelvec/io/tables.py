"""CSV and xlsx tables, read as people and spreadsheets save them.

A table is read in three steps:

1. `read_sheets` gives each sheet's rows of text, less comments and ruled lines.
2. `find_table` finds the header, which may stand under a title, and returns a `Table`.
3. `Table.only_item_rows` drops totals and remarks, and refuses ids that were damaged.

A caller asks for columns with a mapping from its own name for each column to the headings that
the column may have, such as `{"path": "path file video", "label": "label class"}`. The headings
are plain names (see `plain_name`), best first, with spaces between them. The first column of the
mapping must be in the table, and the others may be.

What is wrong with a table raises `ValueError` or `csv.Error`, so call these inside `reading`.
"""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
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

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_TITLE_ROWS = 4  # above a header
MAX_TABLE_BYTES = 512 << 20  # unpacked
MAX_CELLS = 100_000_000  # with the empty ones, which a file need not spell out
_SEPARATORS = "\t;,|"
_WORDS_FOR_UNIT = ("unit", "units", "单位")
_ROUNDED_ID = re.compile(r"\d(\.\d+)?E\+\d\d", re.IGNORECASE)  # as a spreadsheet saves a long id
_PICTURE_FOLDER = "/media/"  # within a workbook's archive
_WIDE_ROW_CELLS = 200

Rows = list[list[str]]  # an empty row stands for one or more blank lines


@dataclass(frozen=True)
class Table:
    """A header, the rows under it, and where the columns that a caller asked for are.

    Attributes:
        header: The headings, as the file spells them.
        places: The index of each column that was asked for and found, by the caller's name for it.
        rows: The rows under the header. Each is as wide as the header.
        above: The rows above the header, which were taken for a title.
    """

    header: list[str]
    places: dict[str, int]
    rows: Rows
    above: Rows

    def records(self) -> list[dict[str, str]]:
        """Return each row's cells in the columns that were asked for, by the caller's names."""
        return [{name: row[index] for name, index in self.places.items()} for row in self.rows]

    def with_whole_numbers(self, *places: int) -> "Table":
        """Return the table with `whole_numbers` applied to the columns at these indexes."""
        rows = [list(row) for row in self.rows]
        for index in places:
            column = whole_numbers([row[index] for row in rows])
            for row, cell in zip(rows, column, strict=True):
                row[index] = cell
        return replace(self, rows=rows)

    def only_item_rows(self, key: str, headings: str) -> "Table":
        """Return the table with only the rows that are about an item, such as a product or a file.

        `key` is the caller's name for the column of the items' ids or paths, and `headings` are
        those that it may have. Totals, remarks and a second header are left out.
        """
        key_index = self.places[key]
        rows = [
            row
            for row in self.rows
            if not _is_totals_row(row, key_index) and not self._is_remark(row, key_index)
        ]
        rows = _without_second_header(rows, key_index, headings)
        _check_ids(rows, key_index, key)
        return replace(self, rows=rows).with_whole_numbers(key_index)

    def _is_remark(self, row: list[str], key_index: int) -> bool:
        """Say whether a row is a comment, a note, or the header again in another letter case."""
        if key_index == 0 and is_comment(row[0]):  # one that was split at its commas
            return True
        if is_note(row):
            return len(self.header) > 1
        pairs = zip(row, self.header, strict=True)
        return all(cell.casefold() == heading.casefold() for cell, heading in pairs)


def _is_totals_row(row: list[str], key_index: int) -> bool:
    """Say whether a row holds totals: its "Total" stands in place of an id, or the id is blank."""
    return is_totals(row) and row[key_index] in ("", filled(row)[0])


def _without_second_header(rows: Rows, key_index: int, headings: str) -> Rows:
    """Drop a first row that is the header again, as in another language. Refuse a row of units."""
    if not rows or len(filled(rows[0])) < 2:
        return rows
    first_row = rows[0]
    first_key = plain_name(first_row[key_index])
    if first_key in _WORDS_FOR_UNIT:
        advice = "put each in its heading, as in `Power (kW)`"
        raise ValueError(f"the row {first_row} holds units: {advice}")
    has_digits = any(character.isdigit() for character in "".join(first_row))
    if first_key in headings.split() and not has_digits:
        return rows[1:]
    return rows


def _check_ids(rows: Rows, key_index: int, key: str) -> None:
    """Refuse an id that a spreadsheet has rounded, or has lost to a formula that failed."""
    for row in rows:
        if _ROUNDED_ID.fullmatch(row[key_index]):
            advice = "format the column as text, and enter it again"
            raise ValueError(f"a spreadsheet has rounded the {key} {row[key_index]}: {advice}")
    for row in rows:
        if is_formula_error(row[key_index]):
            raise ValueError(f"the {key} of the row {row} is a spreadsheet error: mend it")


def plain_name(text: str) -> str:
    """Return a name in lower case with only its letters and digits: "Video ID" gives "videoid"."""
    return re.sub(r"[\W_]", "", text.casefold())


def read_sheets(path: Path, encoding: str, limit: int = MAX_TABLE_BYTES) -> list[Rows]:
    """Return the rows of each visible sheet of a workbook. A text file is one sheet."""
    check_size(path, limit)
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(path, limit)
    if suffix not in TABLE_SUFFIXES:
        raise ValueError(f"its name must end in .jsonl or one of {', '.join(TABLE_SUFFIXES)}")
    return [split_rows(read_text(path, encoding, limit))]


def split_rows(text: str) -> Rows:
    """Split a CSV's text into rows of stripped cells, less comments and ruled lines.

    The separator is the one that is on the most lines, outside quotes.
    """
    text = re.sub(r"\A\ufeff?(sep=.\s)?", "", text)  # Excel's marks
    unquoted_lines = re.sub(r'"[^"]*"', "", text).splitlines()
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in unquoted_lines))
    lines = io.StringIO(text, newline=None)
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    # A quote that is never closed swallows the rest of the file into one cell.
    last_cell = rows[-1][-1] if rows and rows[-1] else ""
    if text.count('"') % 2 == 1 and "\n" in last_cell.strip():
        raise ValueError(f"the quote before {last_cell[:30]!r} is never closed")
    return _tidy_rows([cell.strip() for cell in row] for row in rows)


def _tidy_rows(rows: Iterable[list[str]]) -> Rows:
    """Drop comments and ruled lines. A run of blank rows between others becomes one empty row."""
    kept: Rows = []
    for row in rows:
        if not any(row):
            if kept and kept[-1]:
                kept.append([])
        elif not is_decoration(row):
            kept.append(row)
    if kept and not kept[-1]:
        kept.pop()
    return kept


def only_sheet(sheets: list[Rows], has_heading: Callable[[Rows], bool]) -> Rows:
    """Return the one sheet that is not empty or, of several, the one with a known heading."""
    candidates = [rows for rows in sheets if rows]
    if not candidates:
        return []
    if len(candidates) > 1:
        candidates = [rows for rows in candidates if has_heading(rows)]
    if len(candidates) != 1:
        raise ValueError("it has several sheets; keep one, or hide the others")
    return candidates[0]


def find_table(sheets: list[Rows], columns: Mapping[str, str]) -> Table | None:
    """Return the table with `columns`, if a sheet has it. Those with equal headers are joined."""
    tables = [table for rows in sheets if (table := table_under_header(rows, columns))]
    if not tables:
        return None
    if any(table.header != tables[0].header for table in tables):
        raise ValueError("several of its sheets could be the table; keep one, or hide the others")
    return replace(tables[0], rows=[row for table in tables for row in table.rows])


def table_under_header(rows: Rows, columns: Mapping[str, str]) -> Table | None:
    """Return the table in one sheet's rows, or `None` if no header has the first of `columns`."""
    rows = [row for row in rows if row]
    header_index = _find_header(rows, columns)
    if header_index is None:
        return None
    header = rows[header_index]
    places = _column_indexes(header, columns)
    _check_headings_differ(header, places.values())

    body = rows[header_index + 1 :]
    if len(filled(header)) > 1:
        while body and is_note(body[-1]):
            body.pop()
    width = len(header)
    for row in body:
        if any(row[width:]):
            raise ValueError(f"the row {row} has more cells than the header; quote its text")
    _check_cell_count(width * len(body))
    padded = (row[:width] + [""] * (width - len(row)) for row in body)
    return Table(header, places, [row for row in padded if row != header], rows[:header_index])


def _find_header(rows: Rows, columns: Mapping[str, str]) -> int | None:
    """Return the index of the row that is most like the header, among those that could be it.

    A title may be one of the headings, and so may a cell of the data. So the row that has the
    most of the columns wins, then the widest, and then the first.
    """
    required = next(iter(columns))
    likeness = {}
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        found = _column_indexes(row, columns)
        if required in found:
            width = max(number for number, cell in enumerate(row, start=1) if cell)
            likeness[index] = (len(found), width)
    return max(likeness, key=lambda index: likeness[index], default=None)


def _column_indexes(row: list[str], columns: Mapping[str, str]) -> dict[str, int]:
    """Return the index that each of `columns` would have, if this row were the header."""
    names = [plain_name(cell) for cell in row]
    indexes = {}
    for column, headings in columns.items():
        for heading in headings.split():
            if heading in names:
                indexes[column] = names.index(heading)
                break
    return indexes


def _check_headings_differ(header: list[str], indexes: Iterable[int]) -> None:
    """Refuse a header in which a column at one of `indexes` shares its heading with another."""
    names = [plain_name(cell) for cell in header]
    for index in indexes:
        if names.count(names[index]) > 1:
            raise ValueError(f"two of its columns are headed `{header[index]}`")


def _check_cell_count(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(f"it is past the limit of {MAX_CELLS:,} cells")


def read_records(text: str, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Take a CSV's text through all three steps, and return its `Table.records`.

    Here each column's headings are a sequence. The first column must be filled in on every row,
    and at least one other must be there.
    """
    key = next(iter(columns))
    spaced = {column: " ".join(headings) for column, headings in columns.items()}
    table = table_under_header(split_rows(text), spaced)
    if not table or len(table.places) < 2:
        raise ValueError(f"it has no header with `{columns[key][0]}` and the other columns")
    table = table.only_item_rows(key, spaced[key])
    key_index = table.places[key]
    for row in table.rows:
        if not row[key_index]:
            raise ValueError(f"the row {row} has no {key}")
    return table.records()


def holds_pictures(path: Path) -> bool:
    """Say whether a file is a workbook with pictures pasted into it."""
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return False
    with zipfile.ZipFile(path) as archive:
        return any(_PICTURE_FOLDER in name for name in archive.namelist())


def _read_workbook(path: Path, limit: int) -> list[Rows]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if _PICTURE_FOLDER not in part.filename]
    if sum(part.file_size for part in parts) > limit:
        raise ValueError(f"unpacked, it is past the limit of {limit >> 20} MiB")
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        try:
            return _WorkbookReader(load_workbook(file, read_only=True, data_only=True)).read()
        except SyntaxError as error:  # of its XML
            raise ValueError(f"the workbook is damaged: {error}") from error


class _WorkbookReader:
    """Reads the visible sheets of an openpyxl workbook as text, unless it has too many cells.

    A few far cells make a small file vast. Counting the cells takes a pass of its own over the
    file, so that is done only once a wide row is met.
    """

    def __init__(self, workbook: Any) -> None:
        self._sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        self._has_counted = False
        for sheet in self._sheets:
            sheet.reset_dimensions()  # some programs record a wrong size

    def read(self) -> list[Rows]:
        return [_tidy_rows(self._rows(sheet)) for sheet in self._sheets]

    def _rows(self, sheet: Any) -> Iterator[list[str]]:
        for row in sheet.iter_rows():
            if len(row) > _WIDE_ROW_CELLS and not self._has_counted:
                self._check_total_cells()
            yield [_cell_text(cell) for cell in row]

    def _check_total_cells(self) -> None:
        count = 0
        for sheet in self._sheets:
            for row in sheet.iter_rows(values_only=True):
                count += len(row)
                _check_cell_count(count)
        self._has_counted = True


def _cell_text(cell: Any) -> str:
    """Return a cell as the sheet shows it: 402 may be "0402", and 0.98 may be "98%"."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip()
    number_format = cell.number_format or ""
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    if re.fullmatch("0+", number_format):
        return digits.zfill(len(number_format))
    return digits
