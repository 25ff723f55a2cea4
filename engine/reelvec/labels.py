"""Read a list of class names from a file, as people write them."""

import csv
import io
import json
import re
from pathlib import Path

from reelvec.errors import InputError

MAX_FILE_BYTES = 16 << 20
_SEPARATORS = "\t;,|"
_TABLES = (".csv", ".tsv")
# In order of preference, for a table that has several.
_HEADERS = ("label", "labels", "label name", "class name", "classname", "name", "names", "class",
            "classes", "category", "categories", "action")  # fmt: skip
_NUMBERED = re.compile(r"(\d{1,9})(?:[.):,;]\s*|\s+)(\S.*)")


def read_labels(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Read lines, numbered or not, a table with a column of names, or a JSON list."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = data.decode(encoding)
        if "\0" in text:
            raise UnicodeError
        suffix = path.suffix.lower()
        parse = (
            _from_json if suffix == ".json" else _from_table if suffix in _TABLES else _from_lines
        )
        labels = [label for label in (" ".join(name.split()) for name in parse(text)) if label]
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
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[:2] != "# "]
    # "1 Archery", "2 Biking" is a numbered list; "3 point shot", "100 m sprint" is not.
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in numbered]
    counting = len(numbers) > 1 and numbers[0] <= 1 and numbers == sorted(set(numbers))
    if (
        counting
        and all(map(_NUMBERED.fullmatch, lines[-len(numbered) :]))
        and len(lines) <= len(numbered) + 2
    ):
        return [match[2] for match in numbered]
    if len(lines) == 1 or _header(_rows(text)):
        return _from_table(text)
    return lines


def _from_table(text: str) -> list[str]:
    rows = _rows(text)
    if header := _header(rows):
        start, column = header
        width = len(rows[start])
        if ragged := next((row for row in rows[start + 1 :] if any(row[width:])), None):
            raise ValueError(f"the row {ragged} has more cells than the header; quote its label")
        return [row[column] for row in rows[start + 1 :] if column < len(row)]
    if len(rows) == 1:
        return rows[0]
    columns = {
        index for row in rows for index, cell in enumerate(row) if cell and not cell.isdigit()
    }
    if len(columns) > 1:
        raise ValueError("it has several columns of text; head the right one `label`")
    return [row[index] for index in columns for row in rows if index < len(row)]


def _rows(text: str) -> list[list[str]]:
    """Split at whichever separator is on the most lines, and drop empty rows."""
    lines = re.sub(r'"[^"]*"', "", text).splitlines()
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    table = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    return [row for row in ([cell.strip() for cell in row] for row in table) if any(row)]


def _header(rows: list[list[str]]) -> tuple[int, int] | None:
    """Return the row and column of the names' heading. A title may stand above it."""
    for start, row in enumerate(rows[:5]):
        cells = [cell.lower().replace("_", " ") for cell in row]
        name = next((name for name in _HEADERS if name in cells), None)
        # Below the first row, or in a plain list, "action" or "class" may be a label itself.
        plain = sum(map(bool, cells)) == 1
        if (
            name
            and start < len(rows) - 1
            and (not plain or name.startswith("label") or (start == 0 and name != "action"))
        ):
            return start, cells.index(name)
    return None
