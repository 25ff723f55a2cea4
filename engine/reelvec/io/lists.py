"""Lists of names as people write them, and the label files that `classify` and `ask` read.

A list may have a title, a heading, bullets, numbers and comments. Any word could also be a name,
so a line is left out only where it cannot be one. Where it could be either, a `ValueError` says
how to settle it.

`read_labels` reads a whole label file. The other public functions are the steps that it shares
with the reader of a list of product properties.
"""

import json
import math
import re
from collections.abc import Container
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from reelvec.io.cells import (
    filled,
    is_decoration,
    is_formula_error,
    is_not_a_number,
    is_note,
    is_totals,
)
from reelvec.io.reading import read_text, reading
from reelvec.io.tables import (
    MAX_TITLE_ROWS,
    WORKBOOK_SUFFIXES,
    Rows,
    only_sheet,
    plain_name,
    read_sheets,
    split_rows,
)

COLONS = (":", "：")
MAX_FILE_BYTES = 16 << 20
# Headings in order of preference. Those that only a table takes could be labels in a plain list.
_LIST_HEADINGS = ("label", "labels", "labelname", "classname", "classnames", "classes")
_TABLE_HEADINGS = (*_LIST_HEADINGS, "name", "names", "class", "category", "categories")
_BULLET = re.compile(r"^(?:[-*•]|\d{1,4}[.)])\s+")
_NUMBERED_LINE = re.compile(r"(?P<number>\d{1,9})(?:[.):,;]\s*|\s+)(?P<name>\S.*)")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")  # the only number that is likely to head a column


def list_lines(text: str) -> list[str]:
    """Return a list's lines, less comments, bullets and the titles above bullets or indented lines.

    The lines are stripped. Blank ones are kept, since a gap can mark a heading.
    """
    lines = [line.rstrip() for line in text.splitlines() if not is_decoration([line.strip()])]
    titles = _title_indexes(lines)
    kept = [line for index, line in enumerate(lines) if index not in titles]
    return [_BULLET.sub("", line.strip()) for line in kept]


def _title_indexes(lines: list[str]) -> set[int]:
    """Return which lines are titles: those that head a group, or a list that is all bullets."""
    written = _filled_indexes(lines)
    titles = {index for index, below in pairwise(written) if _is_title(lines[index], lines[below])}
    bulleted = [index for index in written if _has_bullet(lines[index])]
    if len(bulleted) > 2 and bulleted == written[1:]:
        titles.add(written[0])
    return titles


def _is_title(line: str, below: str) -> bool:
    """Say whether a line ends in a colon, and the line below it starts bullets or is indented."""
    if not line.endswith(COLONS):
        return False
    starts_bullets = _has_bullet(below) and not _has_bullet(line)
    return starts_bullets or _indent(below) > _indent(line)


def _has_bullet(line: str) -> bool:
    return bool(_BULLET.match(line.lstrip()))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _filled_indexes(lines: list[str]) -> list[int]:
    return [index for index, line in enumerate(lines) if line]


def heading_index(lines: list[str], headings: Container[str]) -> int | None:
    """Return the index of the list's heading, which is a line whose plain name is in `headings`.

    It is the first line, or the second if the list's only gap parts it from a title. Anywhere
    else, such a word is one of the names.
    """
    written = _filled_indexes(lines)
    if written and plain_name(lines[written[0]]) in headings:
        return written[0]
    if len(written) < 3:
        return None
    second = written[1]
    below_gaps = [below for index, below in pairwise(written) if below > index + 1]
    if below_gaps == [second] and plain_name(lines[second]) in headings:
        return second
    return None


def names_in_column(cells: list[str], headings: Container[str], usual_heading: str) -> list[str]:
    """Return the names in a table of one column, which may have one of `headings`.

    `usual_heading` is the one to suggest if the table is unclear.
    """
    heading = heading_index(cells, headings)
    if heading is not None:
        names = [name for name in filled(cells[heading + 1 :]) if not is_not_a_number(name)]
        while names and is_note([names[-1]]):
            names.pop()
        return names
    names = filled(cells)
    if len(names) > 2 and " " in names[0] and plain_name(names[1]) in headings:
        raise ValueError(
            f"`{names[1]}` may be a heading under a title, or one of the names: "
            f"put `{usual_heading}` in the first row, in place of any title"
        )
    return names


def without_colons(lines: list[str]) -> list[str]:
    """Return the lines, each less a colon at its end."""
    return [line[:-1].rstrip() if line.endswith(COLONS) else line for line in lines]


def without_numbers(lines: list[str]) -> list[str]:
    """Return the lines less their running numbers, if all of them count up from 0 or 1.

    "1 person", "2 people", "3 people" keep theirs, since the names would no longer differ.
    """
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    numbers = [int(match["number"]) for match in matches]
    names = [match["name"] for match in matches]
    counts_up = numbers in (list(range(len(lines))), list(range(1, len(lines) + 1)))
    names_differ = len(set(names)) == len(names)
    if len(lines) > 1 and counts_up and names_differ:
        return names
    return lines


def read_labels(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Return the distinct labels in a file, in order.

    By its suffix, the file is a table with a column of labels, a JSON list, or else lines of text.
    """
    with reading(path):
        names = _names_in_file(path, encoding)
        labels = filled([" ".join(name.split()) for name in names])
        if not labels:
            raise ValueError("it holds no labels")
        for label in labels:
            if is_formula_error(label):
                raise ValueError(f"a label is the spreadsheet error {label}: mend it, or clear it")
    return list(dict.fromkeys(labels))


def _names_in_file(path: Path, encoding: str) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", *WORKBOOK_SUFFIXES):
        sheets = read_sheets(path, encoding, MAX_FILE_BYTES)
        return _labels_in_table(only_sheet(sheets, _has_label_heading))
    text = read_text(path, encoding, MAX_FILE_BYTES)
    if suffix == ".json":
        return _labels_in_json(text)
    return _labels_in_lines(text)


def _labels_in_json(text: str) -> list[str]:
    names = json.loads(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it must be a JSON list of strings")
    return names


def _labels_in_lines(text: str) -> list[str]:
    """Return the labels in a text file: one on each line, all on one line, or a table's column."""
    lines = _without_titles(list_lines(text))
    names = filled(lines)
    if len(names) == 1 or _looks_like_table(names):
        return _labels_in_table(split_rows("\n".join(names)))
    heading = heading_index(lines, _LIST_HEADINGS)
    if heading is not None:
        if plain_name(lines[heading]) == "label":
            raise ValueError(
                f"`{lines[heading]}` at its top may be a heading or a label: "
                "delete a heading, or move a label further down"
            )
        names = filled(lines[heading + 1 :])
    return without_numbers(names)


def _without_titles(lines: list[str]) -> list[str]:
    """Drop the lines that end in a colon, which are titles. If all end so, drop only the colons.

    If most end so, they could be labels too, and each must have a label below it to be a title.
    """
    names = filled(lines)
    with_colon = [name for name in names if name.endswith(COLONS)]
    if with_colon == names:
        return without_colons(lines)
    if len(with_colon) > len(names) / 2:
        for name, below in zip_longest(names, names[1:]):
            has_label_below = below is not None and not below.endswith(COLONS)
            if name.endswith(COLONS) and not has_label_below:
                raise ValueError(
                    f"`{name}` ends in a colon, as a title does, and heads no labels: "
                    "delete the colon, or the line"
                )
    return [line for line in lines if not line.endswith(COLONS)]


def _looks_like_table(lines: list[str]) -> bool:
    """Say whether lines have a header, with several cells in most of the lines below it."""
    rows = split_rows("\n".join(lines).replace('"', ""))
    header = _find_label_header(rows)
    if header is None:
        return False
    body = rows[header.row_index + 1 :]
    return sum(len(row) > 1 for row in body) > len(body) / 2


def _has_label_heading(rows: Rows) -> bool:
    """Say whether any column of a sheet has a heading for labels."""
    first_cells = [filled(row)[0] if row else "" for row in rows]
    if heading_index(first_cells, _TABLE_HEADINGS) is not None:
        return True
    return _find_label_header([row for row in rows if row]) is not None


def _labels_in_table(rows: Rows) -> list[str]:
    """Return the labels in a table: its only column, its only row, or the column that has them."""
    if all(len(filled(row)) < 2 for row in rows):
        return _labels_in_column(["".join(row) for row in rows])
    rows = [row for row in rows if row]
    if len(rows) == 1 and not _has_id_heading(rows[0]):
        return rows[0]
    header = _find_label_header(rows)
    if header is None:
        body = _body_of_unheaded_table(rows)
        column = _only_text_column(body)
    else:
        body = _body(rows[header.row_index], rows[header.row_index + 1 :])
        column = _best_column(body, header.label_columns)
    cells = [row[column] for row in body if column < len(row)]
    return [cell for cell in cells if not is_not_a_number(cell)]


def _labels_in_column(cells: list[str]) -> list[str]:
    names = names_in_column(cells, _TABLE_HEADINGS, "label")
    holds_only_ids = len(names) > 1 and names[0].lower() == "id" and not _has_text(names[1:])
    return [] if holds_only_ids else names


class _LabelHeader(NamedTuple):
    """Where a label table's header is, and which columns it heads as labels, best first."""

    row_index: int
    label_columns: list[int]


def _find_label_header(rows: Rows) -> _LabelHeader | None:
    """Return the first row that has several cells, a heading for labels, and rows below it."""
    for index, row in enumerate(rows[:-1][: MAX_TITLE_ROWS + 1]):
        names = [plain_name(cell) for cell in row]
        label_columns = [names.index(heading) for heading in _TABLE_HEADINGS if heading in names]
        has_only_titles_above = all(len(filled(above)) < len(row) for above in rows[:index])
        has_number = any(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in row)
        if label_columns and len(row) > 1 and has_only_titles_above and not has_number:
            return _LabelHeader(index, label_columns)
    return None


def _body_of_unheaded_table(rows: Rows) -> Rows:
    """Return the rows of data in a table of several columns that has no `_LabelHeader`."""
    first_row = rows[0]
    if len(first_row) == 1 and plain_name(first_row[0]) in _TABLE_HEADINGS:
        return _body(first_row, rows[1:])  # its labels have commas that are not quoted
    if _has_id_heading(first_row):  # a header, though its heading for labels is not known
        return [row for row in rows[1:] if _has_text(row)]
    if first_row == ["", "0"]:  # the header with which pandas saves a list
        return rows[1:]
    return rows


def _body(header: list[str], rows: Rows) -> Rows:
    """Return the rows under a header, less its repeats, and less notes and totals at the end."""
    rows = [row for row in rows if row != header]
    while rows and (is_note(rows[-1]) or _ends_in_totals(rows)):
        rows.pop()
    for row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"the row {row} has more cells than the header; quote its label")
    return rows


def _ends_in_totals(rows: Rows) -> bool:
    """Say whether the last row holds totals. As "total" may be a label, a sum must bear it out."""
    if not is_totals(rows[-1]):
        return False
    for *cells, last_cell in zip_longest(*rows, fillvalue=""):
        # The last of the ids 0, 1, 2, 3 is the sum of the others by chance.
        is_row_number = last_cell in (str(len(rows) - 1), str(len(rows)))
        if is_row_number or not _NUMBER.fullmatch(last_cell):
            continue
        total = sum(float(cell) for cell in cells if _NUMBER.fullmatch(cell))
        if math.isclose(total, float(last_cell)):
            return True
    return False


def _best_column(rows: Rows, candidates: list[int]) -> int:
    """Return the first candidate that holds text, or else the first of all.

    Under the header "label,name", the first column may hold only the classes' numbers.
    """
    text_columns = _text_columns(rows)
    for column in candidates:
        if column in text_columns:
            return column
    return candidates[0]


def _only_text_column(rows: Rows) -> int:
    """Return the one column that holds text, or the first if all hold numbers."""
    text_columns = _text_columns(rows)
    if len(text_columns) > 1:
        raise ValueError("it has several columns of text; head the right one `label`")
    return min(text_columns, default=0)


def _text_columns(rows: Rows) -> set[int]:
    return {column for row in rows for column, cell in enumerate(row) if _is_text(cell)}


def _has_id_heading(row: list[str]) -> bool:
    return any(cell.lower() == "id" for cell in row)


def _has_text(cells: list[str]) -> bool:
    return any(_is_text(cell) for cell in cells)


def _is_text(cell: str) -> bool:
    """Say whether a cell is neither empty nor a number."""
    return bool(cell) and not _NUMBER.fullmatch(cell)
