"""Split a table into rows and find its header, however it was saved."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

TITLE_ROWS = 4  # how many may stand above a header
_SEPARATORS = "\t;,|"


def split_rows(text: str) -> list[list[str]]:
    """Split at whichever separator is on the most lines, and drop empty rows."""
    text = re.sub(r"\A\ufeff?(sep=.\s)?", "", text)  # Excel's marks
    lines = re.sub(r'"[^"]*"', "", text).splitlines()
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    table = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = list(table)
    # A quote that is never closed swallows the rest of the file into one cell.
    if text.count('"') % 2 and rows and rows[-1] and "\n" in rows[-1][-1].strip():
        raise ValueError(f"the quote before {rows[-1][-1][:30]!r} is never closed")
    return [row for row in ([cell.strip() for cell in row] for row in rows) if any(row)]


def plain_name(text: str) -> str:
    """Reduce "Video ID", "video_id" and "VideoId" to one spelling."""
    return re.sub(r"[\W_]", "", text.casefold())


def read_records(text: str, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Return the rows under the header, with the first of its plain names that each column has.

    The first of `columns` must be there and filled in. Raises `ValueError` or `csv.Error`.
    """
    rows, key = split_rows(text), next(iter(columns))
    for start, row in enumerate(rows[: TITLE_ROWS + 1]):  # noqa: B007
        header = list(map(plain_name, row))
        found = {
            column: name
            for column, names in columns.items()
            if (name := next((name for name in names if name in header), None))
        }
        if key in found and len(found) > 1:
            break
    else:
        raise ValueError(f"it has no header with `{columns[key][0]}` and the other columns")
    if twice := next((name for name in found.values() if header.count(name) > 1), None):
        raise ValueError(f"two of its columns are headed `{twice}`")
    places, records = {column: header.index(name) for column, name in found.items()}, []
    for cells in rows[start + 1 :]:
        if any(cells[len(header) :]):
            raise ValueError(f"the row {cells} has more cells than the header; quote its text")
        record = {column: cells[at] if at < len(cells) else "" for column, at in places.items()}
        if not record[key]:
            raise ValueError(f"the row {cells} has no {key}")
        if cells != row:  # the header again, as in files that were joined
            records.append(record)
    return records
