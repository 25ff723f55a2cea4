"""The folder that keeps a run's replies and OCR, so that nothing is paid for twice."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from reelvec.errors import ReelvecError
from reelvec.memo import Memo


def work_folder(out: Path) -> Path:
    return out.with_name(out.name + ".cache")


@contextmanager
def open_cache(folder: Path) -> Iterator[Memo]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(Memo(folder)) as memo:
            yield memo
    except sqlite3.Error as error:
        advice = "is the disk full or read-only? Finished work is kept"
        raise ReelvecError(f"cannot use the cache {folder}: {error}; {advice}") from error
