"""The three files that a person gets beside a run's rows. None is written over once it is edited.

They are the table (`table`), the review workbook (`review_sheet`) and the page (`review_page`).
"""

import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import BinaryIO

from reelvec.extract.cache import open_cache, work_folder
from reelvec.extract.output import Row
from reelvec.extract.review_images import prepare_images
from reelvec.extract.review_page import write_page
from reelvec.extract.review_sheet import write_sheet
from reelvec.extract.table import write_table
from reelvec.io.cache import ResultCache
from reelvec.io.writing import atomic_write, file_sha256
from reelvec.progress import Progress


def write_review(
    out: Path, rows: Callable[[], Iterable[Row]], progress: bool = False
) -> dict[str, str]:
    """Write the three files beside `out`, and return their paths. `rows` gives the rows afresh."""
    bars = Progress(progress)
    images = prepare_images(out, rows(), bars)
    writers: dict[str, tuple[str, Callable[[BinaryIO], None]]] = {
        "table": ("table.xlsx", lambda file: write_table(file, rows())),
        "sheet": ("review.xlsx", lambda file: write_sheet(file, rows())),
        "page": ("review.html", lambda file: write_page(file, rows(), images, out)),
    }
    paths = {}
    with bars.stage("Writing", len(writers), "files") as advance:
        for kind, (name, write) in writers.items():
            paths[kind] = _save_beside(out, name, write)
            advance(1)
    return paths


def _save_beside(out: Path, name: str, write: Callable[[BinaryIO], None]) -> str:
    """Write a file as OUT.review.xlsx, or as OUT.review-2.xlsx and so on to spare someone's edits.

    The cache keeps the hash of each file that a run wrote, which shows that nobody has edited it.
    """
    draft = work_folder(out) / name
    with atomic_write(draft) as file:
        write(file)
    with open_cache(work_folder(out)) as cache:
        path = out.with_name(f"{out.stem}.{name}")
        numbers = count(2)
        while not _may_write_over(path, cache):
            path = out.with_name(f"{out.stem}.{draft.stem}-{next(numbers)}{draft.suffix}")
        cache.put(True, "wrote", file_sha256(draft))
    return str(draft.replace(path))


def _may_write_over(path: Path, cache: ResultCache) -> bool:
    # Excel and LibreOffice leave these beside a file that is open, perhaps with unsaved edits.
    lock_names = (f"~${path.name}", f".~lock.{path.name}#")
    if any(path.with_name(name).exists() for name in lock_names):
        return False
    if not os.path.lexists(path):
        return True
    return path.is_file() and bool(cache.get("wrote", file_sha256(path)))
