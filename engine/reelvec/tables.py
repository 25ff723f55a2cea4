"""Split a table into rows and find its header, however it was saved."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TITLE_ROWS = 4  # how many may stand above a header
MAX_CELLS = 100_000_000  # with the empty ones, which a file need not spell out
_SEPARATORS = "\t;,|"


@dataclass(frozen=True)
class Table:
    header: list[str]
    places: dict[str, int]  # of the columns that were asked for and are there
    rows: list[list[str]]  # each as wide as the header

    def records(self) -> list[dict[str, str]]:
        return [{column: row[at] for column, at in self.places.items()} for row in self.rows]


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


def under_header(rows: list[list[str]], columns: Mapping[str, str]) -> Table | None:
    """`columns` gives each column's plain headings, best first. The first must be there."""
    headers = []
    for start, row in enumerate(rows[: TITLE_ROWS + 1]):
        names = list(map(plain_name, row))
        places = {
            column: names.index(heading)
            for column, headings in columns.items()
            if (heading := next((word for word in headings.split() if word in names), None))
        }
        if next(iter(columns)) in places:
            headers.append((len(places), sum(map(bool, row)), -start, places))
    if not headers:
        return None
    *_, start, places = max(headers, key=lambda found: found[:3])  # a title may be one such word
    header, body = rows[-start], rows[1 - start :]
    names = list(map(plain_name, header))
    if twice := next((header[at] for at in places.values() if names.count(names[at]) > 1), None):
        raise ValueError(f"two of its columns are headed `{twice}`")
    if ragged := next((row for row in body if any(row[len(header) :])), None):
        raise ValueError(f"the row {ragged} has more cells than the header; quote its text")
    if len(header) * len(body) > MAX_CELLS:
        raise ValueError(f"it is past the limit of {MAX_CELLS:,} cells")
    padded = [(row + [""] * len(header))[: len(header)] for row in body if row != header]
    return Table(header, places, padded)


def read_records(text: str, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Return the rows under the header, with the first of its plain names that each column has.

    The first of `columns` must be there and filled in. Raises `ValueError` or `csv.Error`.
    """
    key = next(iter(columns))
    table = under_header(split_rows(text), {name: " ".join(own) for name, own in columns.items()})
    if not table or len(table.places) < 2:
        raise ValueError(f"it has no header with `{columns[key][0]}` and the other columns")
    if nameless := next((row for row in table.rows if not row[table.places[key]]), None):
        raise ValueError(f"the row {nameless} has no {key}")
    return table.records()
