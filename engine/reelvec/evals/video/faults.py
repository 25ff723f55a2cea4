"""One model's failure costs that model's lines, and no other's."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reelvec.errors import ReelvecError, StoreError, first_line
from reelvec.evals.video.clock import OutOfTime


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
