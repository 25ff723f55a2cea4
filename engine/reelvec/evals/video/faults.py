"""A failing model costs only its own lines, and a damaged store only the frames that it lost."""

import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from reelvec.errors import ReelvecError, StoreError, first_line
from reelvec.evals.video.clock import OutOfTime
from reelvec.store.database import FILE_NAME
from reelvec.store.integrity import rebuild
from reelvec.store.writer import writer_lock


@contextmanager
def on_model_fault(record: Callable[[str], object]) -> Iterator[None]:
    """Pass the cause to `record`, and go on after the block."""
    try:
        yield
    except (OutOfTime, StoreError, sqlite3.Error, AssertionError):
        raise
    except Exception as error:  # noqa: BLE001 (each runtime has errors of its own)
        kind = "" if isinstance(error, ReelvecError) else f"{type(error).__name__}: "
        record(kind + first_line(error))


def mend_store(folder: Path, cause: object) -> None:
    """Unlike a library's store, this one holds nothing that cannot be made again."""
    message = "%s is damaged (%s); the work that it has lost is done again"
    logging.getLogger(__name__).warning(message, folder, cause)
    try:
        shutil.rmtree(rebuild(folder)[0])
    except StoreError as error:
        if error.__cause__:  # the disk's fault; with none, the store is past repair
            raise
        with writer_lock(folder):
            for file in folder.glob(f"{FILE_NAME}*"):
                file.unlink()
