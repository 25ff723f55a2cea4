"""Read a list of class names from a file, as people write them."""

import csv
import io
import json
import re
from pathlib import Path

from reelvec.errors import InputError

MAX_FILE_BYTES = 16 << 20
_SEPARATORS = "\t;,|"
_TITLE_ROWS = 4
# In order of preference. The weaker ones could be labels themselves in a plain list.
_HEADINGS = ("label", "labels", "label name", "class name", "class names", "classname", "classes")
_TABLE_HEADINGS = (*_HEADINGS, "name", "names", "class", "category", "categories")
_NUMBERED = re.compile(r"(\d{1,9})(?:[.):,;]\s*|\s+)(\S.*)")
_BULLET = re.compile(r"^[-*•]\s+")


def read_labels(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Read lines, numbered or not, a table with a column of names, or a JSON list."""
    parsers = {".json": _from_json, ".csv": _from_table, ".tsv": _from_table}
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = data.decode(encoding)
        if "\0" in text:
            raise UnicodeError
        names = parsers.get(path.suffix.lower(), _from_lines)(text)
        labels = [label for label in (" ".join(name.split()) for name in names) if label]
        if not labels:
            raise ValueError("it holds no labels")
    except OSError as error:
        raise InputError(f"cannot read labels from {path}: {error.strerror}") from error
    except UnicodeError as error:
        cause = f"it is not {encoding.removesuffix('-sig')} text; name its encoding with --encoding"
        raise InputError(f"cannot read labels from {path}: {cause}") from error
    except (ValueError, LookupError, RecursionError, csv.Error) as error:
        raise InputError(f"cannot read labels from {path}: {error}") from error
    return list(dict.fromkeys(labels))


def _from_json(text: str) -> list[str]:
    names = json.loads(text)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it must be a JSON list of strings")
    return names


def _from_lines(text: str) -> list[str]:
    lines = [_BULLET.sub("", line.strip()) for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ") and line[-1] != ":"]
    rows = _rows("\n".join(lines))
    if len(lines) == 1 or _header(rows, _HEADINGS):
        return _from_table("\n".join(lines))
    return _without_numbers(lines)


def _without_numbers(lines: list[str]) -> list[str]:
    """Undo a numbering, and drop a title above it. "1 person", "2 people", "3 people" is none."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers, names = [int(match[1]) for match in numbered], [match[2] for match in numbered]
    titles = len(lines) - len(numbered)
    if (
        len(set(names)) == len(names) > titles + 1
        and numbers[0] <= 1
        and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        and lines[titles] == numbered[0].string
    ):
        return names
    return lines


def _from_table(text: str) -> list[str]:
    rows = _rows(text)
    headings: list[int] = []
    if header := _header(rows, _TABLE_HEADINGS):
        start, headings = header
        width, rows = len(rows[start]), rows[start + 1 :]
        if ragged := next((row for row in rows if any(row[width:])), None):
            raise ValueError(f"the row {ragged} has more cells than the header; quote its label")
    elif rows and "id" in map(str.lower, rows[0]):  # a header with no heading that is known
        rows = [row for row in rows[1:] if not all(cell.isdigit() for cell in row if cell)]
    elif len(rows) == 1:
        return rows[0]
    texts = {at for row in rows for at, cell in enumerate(row) if cell and not cell.isdigit()}
    # In "label,name" the labels may be the numbers and the names the text.
    columns = [column for column in headings if column in texts][:1] or headings[:1] or list(texts)
    if len(columns) > 1:
        raise ValueError("it has several columns of text; head the right one `label`")
    return [row[column] for column in columns or [0] for row in rows if column < len(row)]


def _rows(text: str) -> list[list[str]]:
    """Split at whichever separator is on the most lines, and drop empty rows."""
    text = re.sub(r"\Asep=.\s", "", text)  # Excel's hint
    lines = re.sub(r'"[^"]*"', "", text).splitlines()
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    table = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    return [row for row in ([cell.strip() for cell in row] for row in table) if any(row)]


def _header(rows: list[list[str]], headings: tuple[str, ...]) -> tuple[int, list[int]] | None:
    """Return the header's row and the columns that it heads as names. A title may stand above."""
    for start, row in enumerate(rows[:-1][: _TITLE_ROWS + 1]):
        cells = [cell.lower().replace("_", " ") for cell in row]
        wide = sum(map(bool, cells)) > 1
        names = _TABLE_HEADINGS if wide else headings
        columns = [cells.index(name) for name in names if name in cells]
        if columns and (wide or all(" " in " ".join(above).strip() for above in rows[:start])):
            return start, columns
    return None
