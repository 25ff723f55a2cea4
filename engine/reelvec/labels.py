"""Read a list of class names from a file, as people write them."""

import json
import re
from pathlib import Path

from reelvec.reading import read_text, reading
from reelvec.sheets import WORKBOOK_SUFFIXES, read_sheets
from reelvec.tables import TITLE_ROWS, split_rows

MAX_FILE_BYTES = 16 << 20
# In order of preference. The weaker ones could be labels themselves in a plain list.
_HEADINGS = ("label", "labels", "label name", "class name", "class names", "classname", "classes")
_TABLE_HEADINGS = (*_HEADINGS, "name", "names", "class", "category", "categories")
_NUMBERED = re.compile(r"(\d{1,9})(?:[.):,;]\s*|\s+)(\S.*)")
_BULLET = re.compile(r"^(?:[-*•]|\d{1,4}[.)])\s+")
_COMMENT = re.compile(r"#+(\s|$)")  # a hashtag is a label
_NUMBER = re.compile(r"-?\d+(\.\d+)?|")  # or nothing


def read_labels(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Read lines, numbered or not, a table with a column of names, or a JSON list."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix in (".csv", ".tsv", *WORKBOOK_SUFFIXES):
            sheets = list(filter(None, read_sheets(path, encoding, MAX_FILE_BYTES)))
            if len(sheets) > 1:
                raise ValueError("it has several sheets; keep one, or hide the others")
            names = _from_table(sheets[0]) if sheets else []
        else:
            text = read_text(path, encoding, MAX_FILE_BYTES)
            names = _from_json(text) if suffix == ".json" else _from_lines(text)
        labels = [label for label in (" ".join(name.split()) for name in names) if label]
        if not labels:
            raise ValueError("it holds no labels")
    return list(dict.fromkeys(labels))


def _from_json(text: str) -> list[str]:
    names = json.loads(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it must be a JSON list of strings")
    return names


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not _COMMENT.match(line) and line[-1] != ":"]
    if len(lines) > 3 and all(map(_BULLET.match, lines[1:])):
        lines = lines if _BULLET.match(lines[0]) else lines[1:]  # a title above a list
    lines = [_BULLET.sub("", line) for line in lines]
    if len(lines) == 1 or _header(split_rows("\n".join(lines).replace('"', "")), _HEADINGS):
        return _from_table(split_rows("\n".join(lines)))
    return _without_numbers(lines)


def _without_numbers(lines: list[str]) -> list[str]:
    """Undo a numbering of every line. "1 person", "2 people", "3 people" is none."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers, names = [int(match[1]) for match in numbered], [match[2] for match in numbered]
    counts = any(numbers == list(range(first, first + len(lines))) for first in (0, 1))
    return names if counts and len(set(names)) == len(names) > 1 else lines


def _from_table(rows: list[list[str]]) -> list[str]:
    headings: list[int] = []
    if header := _header(rows, _TABLE_HEADINGS):
        start, headings = header
        width, rows = len(rows[start]), rows[start + 1 :]
        if ragged := next((row for row in rows if any(row[width:])), None):
            raise ValueError(f"the row {ragged} has more cells than the header; quote its label")
    elif rows and "id" in map(str.lower, rows[0]):  # a header with no heading that is known
        rows = [row for row in rows[1:] if not all(map(_NUMBER.fullmatch, row))]
    elif len(rows) > 1 and rows[0] == ["", "0"]:  # as pandas saves a list
        rows = rows[1:]
    elif len(rows) == 1:
        return rows[0]
    texts = {at for row in rows for at, cell in enumerate(row) if not _NUMBER.fullmatch(cell)}
    # In "label,name" the labels may be the numbers and the names the text.
    columns = [column for column in headings if column in texts][:1] or headings[:1] or list(texts)
    if len(columns) > 1:
        raise ValueError("it has several columns of text; head the right one `label`")
    return [row[column] for column in columns or [0] for row in rows if column < len(row)]


def _header(rows: list[list[str]], headings: tuple[str, ...]) -> tuple[int, list[int]] | None:
    """Return the header's row and the columns that it heads as names. A title may stand above."""
    for start, row in enumerate(rows[:-1][: TITLE_ROWS + 1]):
        cells = [cell.lower().replace("_", " ") for cell in row]
        wide = sum(map(bool, cells)) > 1
        names = _TABLE_HEADINGS if wide else headings
        columns = [cells.index(name) for name in names if name in cells]
        if columns and (wide or not start or (start == 1 and " " in " ".join(rows[0]).strip())):
            return start, columns
    return None
