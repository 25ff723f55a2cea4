"""What a person checks a run with: a sheet, a page, and the way back from the sheet to gold."""

from collections.abc import Callable, Iterable
from pathlib import Path

from reelvec.extract.review.page import write_page
from reelvec.extract.review.saving import save_beside
from reelvec.extract.review.sheet import write_sheet
from reelvec.extract.rows import Row


def write_review(out: Path, rows: Callable[[], Iterable[Row]]) -> dict[str, str]:
    """Write both beside the rows' file, and return where."""
    return {
        "sheet": str(save_beside(out, ".xlsx", lambda path: write_sheet(path, rows()))),
        "page": str(save_beside(out, ".html", lambda path: write_page(path, rows()))),
    }
