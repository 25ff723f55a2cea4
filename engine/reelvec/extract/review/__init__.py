"""What a person gets from a run: a table, a sheet and a page; and the way from sheet to gold."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from reelvec.extract.output import Row
from reelvec.extract.review.page import write_page
from reelvec.extract.review.saving import save_beside
from reelvec.extract.review.sheet import write_sheet
from reelvec.extract.review.table import write_table

_FILES = {
    "table": ("table", ".xlsx", write_table),
    "sheet": ("review", ".xlsx", write_sheet),
    "page": ("review", ".html", write_page),
}


def write_review(out: Path, rows: Callable[[], Iterable[Row]]) -> dict[str, str]:
    """Write all three beside the rows' file, and return where."""
    return {
        kind: str(save_beside(out, word, suffix, partial(write, rows=rows())))
        for kind, (word, suffix, write) in _FILES.items()
    }
