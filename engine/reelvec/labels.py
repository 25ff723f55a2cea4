"""Read a list of class names from a file, as people write them."""

import json
import math
import re
from itertools import pairwise, zip_longest
from pathlib import Path

from reelvec import lists
from reelvec.cells import filled, is_error, is_not_a_number, is_note, is_totals
from reelvec.reading import read_text, reading
from reelvec.sheets import WORKBOOK_SUFFIXES, only_sheet, read_sheets
from reelvec.tables import TITLE_ROWS, Rows, plain_name, split_rows

MAX_FILE_BYTES = 16 << 20
# In order of preference. The weaker ones could be labels themselves in a plain list.
_HEADINGS = ("label", "labels", "labelname", "classname", "classnames", "classes")
_TABLE_HEADINGS = (*_HEADINGS, "name", "names", "class", "category", "categories")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")  # the only number that is likely to head a column


def read_labels(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Read lines, numbered or not, a table with a column of names, or a JSON list."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix in (".csv", ".tsv", *WORKBOOK_SUFFIXES):
            sheets = read_sheets(path, encoding, MAX_FILE_BYTES)
            names = _from_table(only_sheet(sheets, _has_heading))
        else:
            text = read_text(path, encoding, MAX_FILE_BYTES)
            names = _from_json(text) if suffix == ".json" else _from_lines(text)
        labels = [label for label in (" ".join(name.split()) for name in names) if label]
        if not labels:
            raise ValueError("it holds no labels")
        if failed := next(filter(is_error, labels), None):
            raise ValueError(f"a label is the spreadsheet error {failed}: mend it, or clear it")
    return list(dict.fromkeys(labels))


def _from_json(text: str) -> list[str]:
    names = json.loads(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it must be a JSON list of strings")
    return names


def _from_lines(text: str) -> list[str]:
    lines = _without_titles(lists.list_lines(text))
    names = filled(lines)
    if len(names) == 1 or _is_table(names):
        return _from_table(split_rows("\n".join(names)))
    if (place := lists.heading_place(lines, _HEADINGS)) is not None:
        if plain_name(lines[place]) == "label":
            raise ValueError(
                f"`{lines[place]}` at its top may be a heading or a label: "
                "delete a heading, or move a label further down"
            )
        names = filled(lines[place + 1 :])
    return lists.without_numbers(names)


def _without_titles(lines: list[str]) -> list[str]:
    """A line that ends in a colon is a title, unless most lines end so."""
    names = filled(lines)
    with_colon = [name for name in names if name.endswith(lists.COLONS)]
    if with_colon == names:
        return lists.without_colons(lines)
    if len(with_colon) > len(names) / 2:
        for name, below in pairwise([*names, ":"]):
            if name.endswith(lists.COLONS) and below.endswith(lists.COLONS):
                raise ValueError(
                    f"`{name}` ends in a colon, as a title does, and heads no labels: "
                    "delete the colon, or the line"
                )
    return [line for line in lines if not line.endswith(lists.COLONS)]


def _is_table(lines: list[str]) -> bool:
    """Say whether lines have a header, with several cells in most of the lines below it."""
    rows = split_rows("\n".join(lines).replace('"', ""))
    if not (header := _header(rows)):
        return False
    body = rows[header[0] + 1 :]
    return sum(len(row) > 1 for row in body) > len(body) / 2


def _has_heading(rows: Rows) -> bool:
    firsts = ["".join(filled(row)[:1]) for row in rows]
    in_column = lists.heading_place(firsts, _TABLE_HEADINGS) is not None
    return in_column or _header(list(filter(None, rows))) is not None


def _from_table(rows: Rows) -> list[str]:
    if all(len(filled(row)) < 2 for row in rows):
        return _from_column(["".join(row) for row in rows])
    rows = list(filter(None, rows))
    headings: list[int] = []
    if header := _header(rows):
        start, headings = header
        rows = _body(rows[start], rows[start + 1 :])
    elif len(rows[0]) == 1 and plain_name(rows[0][0]) in _TABLE_HEADINGS:
        rows = _body(rows[0], rows[1:])
    elif "id" in map(str.lower, rows[0]):  # a header with no heading that is known
        rows = [row for row in rows[1:] if any(map(_is_text, row))]
    elif len(rows) > 1 and rows[0] == ["", "0"]:  # as pandas saves a list
        rows = rows[1:]
    elif len(rows) == 1:
        return rows[0]
    texts = {at for row in rows for at, cell in enumerate(row) if _is_text(cell)}
    # In "label,name" the labels may be the numbers and the names the text.
    columns = [column for column in headings if column in texts][:1] or headings[:1] or list(texts)
    if len(columns) > 1:
        raise ValueError("it has several columns of text; head the right one `label`")
    names = (row[column] for column in columns or [0] for row in rows if column < len(row))
    return [name for name in names if not is_not_a_number(name)]


def _from_column(cells: list[str]) -> list[str]:
    names = lists.names_in_column(cells, _TABLE_HEADINGS, "label")
    if len(names) > 1 and names[0].lower() == "id" and not any(map(_is_text, names[1:])):
        return []
    return names


def _header(rows: Rows) -> tuple[int, list[int]] | None:
    """Return the row that heads several columns, and those that it heads as names."""
    for start, row in enumerate(rows[:-1][: TITLE_ROWS + 1]):
        cells = list(map(plain_name, row))
        columns = [cells.index(name) for name in _TABLE_HEADINGS if name in cells]
        is_under_titles = all(len(filled(above)) < len(row) for above in rows[:start])
        is_numbered = any(_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in row)
        if columns and len(row) > 1 and is_under_titles and not is_numbered:
            return start, columns
    return None


def _body(header: list[str], rows: Rows) -> Rows:
    """Return the rows under a header, less its repeats, and notes and totals at the end."""
    rows = [row for row in rows if row != header]
    while rows and (is_note(rows[-1]) or _adds_up(rows)):
        rows.pop()
    if ragged := next((row for row in rows if any(row[len(header) :])), None):
        raise ValueError(f"the row {ragged} has more cells than the header; quote its label")
    return rows


def _adds_up(rows: Rows) -> bool:
    """Say whether the last row holds totals. As "total" may be a label, a sum must bear it out."""
    if not is_totals(rows[-1]):
        return False
    for *cells, total in zip_longest(*rows, fillvalue=""):
        numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell)]
        is_id = total in (str(len(cells)), str(len(rows)))  # as 0 + 1 + 2 is 3
        if _NUMBER.fullmatch(total) and not is_id and math.isclose(sum(numbers), float(total)):
            return True
    return False


def _is_text(cell: str) -> bool:
    return bool(cell) and not _NUMBER.fullmatch(cell)
