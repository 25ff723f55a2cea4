"""Plain lists of names. A line is left out only where it cannot be one of them."""

import json
import math
import re
from collections.abc import Container
from itertools import pairwise, zip_longest
from pathlib import Path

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
_NUMBERED = re.compile(r"(\d{1,9})(?:[.):,;]\s*|\s+)(\S.*)")
_BULLET = re.compile(r"^(?:[-*•]|\d{1,4}[.)])\s+")


def list_lines(text: str) -> list[str]:
    """Return the lines, less comments, bullets and the titles above bullets or indented lines.

    A blank line is an empty text.
    """
    lines = [line.rstrip() for line in text.splitlines() if not is_decoration([line.strip()])]
    written = [at for at, line in enumerate(lines) if line]
    titles = {at for at, below in pairwise(written) if _heads(lines[at], lines[below])}
    bulleted = [at for at in written if _BULLET.match(lines[at].lstrip())]
    if len(bulleted) > 2 and bulleted == written[1:]:
        titles.add(written[0])
    return [_BULLET.sub("", line.strip()) for at, line in enumerate(lines) if at not in titles]


def _heads(line: str, below: str) -> bool:
    if not line.endswith(COLONS):
        return False
    starts_bullets = _BULLET.match(below.lstrip()) and not _BULLET.match(line.lstrip())
    return bool(starts_bullets) or _indent(below) > _indent(line)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def heading_index(lines: list[str], headings: Container[str]) -> int | None:
    """Return which line is the list's heading: the first, or one that a gap parts from a title.

    Anywhere else, such a word is one of the names.
    """
    written = [at for at, line in enumerate(lines) if line]
    if written and plain_name(lines[written[0]]) in headings:
        return written[0]
    gaps = [below for at, below in pairwise(written) if below > at + 1]
    if len(written) > 2 and gaps == [written[1]] and plain_name(lines[gaps[0]]) in headings:
        return gaps[0]
    return None


def names_in_column(cells: list[str], headings: Container[str], usual_heading: str) -> list[str]:
    """Return the names in a table of one column, which may have a heading."""
    if (place := heading_index(cells, headings)) is not None:
        names = [name for name in filled(cells[place + 1 :]) if not is_not_a_number(name)]
        while names and is_note(names[-1:]):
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
    return [line[:-1].rstrip() if line.endswith(COLONS) else line for line in lines]


def without_numbers(lines: list[str]) -> list[str]:
    """Undo a numbering of every line. "1 person", "2 people", "3 people" is none."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in numbered]
    names = [match[2] for match in numbered]
    counts = any(numbers == list(range(first, first + len(lines))) for first in (0, 1))
    return names if counts and len(set(names)) == len(names) > 1 else lines


# MERGED: Read a list of class names from a file, as people write them.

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
        if failed := next(filter(is_formula_error, labels), None):
            raise ValueError(f"a label is the spreadsheet error {failed}: mend it, or clear it")
    return list(dict.fromkeys(labels))


def _from_json(text: str) -> list[str]:
    names = json.loads(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it must be a JSON list of strings")
    return names


def _from_lines(text: str) -> list[str]:
    lines = _without_titles(list_lines(text))
    names = filled(lines)
    if len(names) == 1 or _is_table(names):
        return _from_table(split_rows("\n".join(names)))
    if (place := heading_index(lines, _HEADINGS)) is not None:
        if plain_name(lines[place]) == "label":
            raise ValueError(
                f"`{lines[place]}` at its top may be a heading or a label: "
                "delete a heading, or move a label further down"
            )
        names = filled(lines[place + 1 :])
    return without_numbers(names)


def _without_titles(lines: list[str]) -> list[str]:
    """A line that ends in a colon is a title, unless most lines end so."""
    names = filled(lines)
    with_colon = [name for name in names if name.endswith(COLONS)]
    if with_colon == names:
        return without_colons(lines)
    if len(with_colon) > len(names) / 2:
        for name, below in pairwise([*names, ":"]):
            if name.endswith(COLONS) and below.endswith(COLONS):
                raise ValueError(
                    f"`{name}` ends in a colon, as a title does, and heads no labels: "
                    "delete the colon, or the line"
                )
    return [line for line in lines if not line.endswith(COLONS)]


def _is_table(lines: list[str]) -> bool:
    """Say whether lines have a header, with several cells in most of the lines below it."""
    rows = split_rows("\n".join(lines).replace('"', ""))
    if not (header := _header(rows)):
        return False
    body = rows[header[0] + 1 :]
    return sum(len(row) > 1 for row in body) > len(body) / 2


def _has_heading(rows: Rows) -> bool:
    firsts = ["".join(filled(row)[:1]) for row in rows]
    in_column = heading_index(firsts, _TABLE_HEADINGS) is not None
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
    names = names_in_column(cells, _TABLE_HEADINGS, "label")
    if len(names) > 1 and names[0].lower() == "id" and not any(map(_is_text, names[1:])):
        return []
    return names


def _header(rows: Rows) -> tuple[int, list[int]] | None:
    """Return the row that heads several columns, and those that it heads as names."""
    for start, row in enumerate(rows[:-1][: MAX_TITLE_ROWS + 1]):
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
