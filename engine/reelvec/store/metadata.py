"""Users' own facts about their files, for searches to filter on and return."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelvec.cells import is_error, is_gap, is_not_a_number, json_name
from reelvec.errors import InputError
from reelvec.media.files import stored_path
from reelvec.reading import JSON_SUFFIXES, json_lines, reading
from reelvec.sheets import find_table, read_sheets
from reelvec.tables import plain_name

MAX_METADATA_BYTES = 64 << 10  # of one item
_PATH_HEADINGS = "path filepath videopath imagepath file filename video url name id"


@dataclass(frozen=True)
class Metadata:
    source: str
    rows: Mapping[str, dict[str, Any]]  # by path, as it was written
    folder: str = ""

    @classmethod
    def of(cls, rows: Mapping[str, Mapping[str, Any]]) -> "Metadata":
        try:
            return cls(
                "metadata",
                {
                    _checked_path(os.fsdecode(name)): checked_values(own)
                    for name, own in rows.items()
                },
            )
        except (ValueError, AttributeError) as error:
            raise InputError(f"cannot use the metadata: {error}") from error

    def places(self, name: str, roots: Sequence[str]) -> Iterator[list[str]]:
        """Yield what a name may mean: an id or URL; a path from the file, a root, or here."""
        yield [name]
        for spelt in dict.fromkeys((name, name.replace("\\", "/"))):
            yield [stored_path(os.path.join(self.folder, spelt))]
            below = (os.path.join(root, spelt.removeprefix("./")) for root in roots)
            yield list(dict.fromkeys(map(stored_path, below)))
            yield [stored_path(spelt)]


def read_metadata(path: Path, encoding: str = "utf-8-sig") -> Metadata:
    """Read a table or JSON Lines. One column or key is `path`; the others are its metadata."""
    rows: dict[str, dict[str, Any]] = {}
    with reading(path):
        is_lines = path.suffix.lower() in JSON_SUFFIXES
        for name, values in (_from_lines if is_lines else _from_table)(path, encoding):
            if not name:
                raise ValueError(f"the row with {values} has no path")
            if rows.setdefault(_checked_path(name), values := checked_values(values)) != values:
                raise ValueError(f"it has two different rows for {name!r}")
        if not rows:
            raise ValueError("it has no rows")
    return Metadata(str(path), rows, os.path.dirname(os.path.abspath(path)))


def checked_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return them as JSON values, less those that are missing. Raises `ValueError`."""
    present = {
        str(key): value
        for key, value in values.items()
        if value is not None and not (isinstance(value, float) and not math.isfinite(value))
    }
    text = json.dumps(present, default=str, allow_nan=False, ensure_ascii=False)
    if len(text.encode(errors="replace")) > MAX_METADATA_BYTES:
        raise ValueError(f"an item's metadata is past the limit of {MAX_METADATA_BYTES >> 10} KiB")
    return dict(json.loads(text.encode(errors="replace")))


def _checked_path(name: str) -> str:
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(name):
            return name
    raise ValueError(f"{name[:200]!a} cannot be a path")


def _from_lines(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, row in json_lines(path, encoding):
        keys = {plain_name(key): key for key in row}
        if not (key := next((keys[word] for word in _PATH_HEADINGS.split() if word in keys), None)):
            raise ValueError(f"line {number} has no `path`")
        name = row.pop(key)
        inner = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
        if not isinstance(name, str):
            name = "" if name is None else json_name(name)
        yield name, row | inner


def _from_table(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not (table := find_table(read_sheets(path, encoding), {"path": _PATH_HEADINGS})):
        raise ValueError("it has no header with `path`")
    if twice := next((name for name, n in Counter(table.header).items() if name and n > 1), None):
        raise ValueError(f"two of its columns are headed `{twice}`")
    table = table.of_items("path", _PATH_HEADINGS).with_whole_numbers(*range(len(table.header)))
    for row in table.rows:
        cells = {key: cell for key, cell in zip(table.header, row, strict=True) if key}
        name = cells.pop(table.header[table.places["path"]])
        values = {key: cell for key, cell in cells.items() if _is_value(cell)}
        yield "" if is_gap(name) else name, values


def _is_value(cell: str) -> bool:
    return bool(cell) and not is_not_a_number(cell) and not is_error(cell)
