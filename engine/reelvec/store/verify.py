"""Look for damage in a store, with no model and no media file."""

import os
from collections.abc import Iterator
from itertools import islice

import numpy as np

from reelvec.errors import StoreError
from reelvec.store.reader import FRAME_DTYPE, WINDOW_DTYPE, Reader
from reelvec_kernels import pool

_MAX_PROBLEMS = 100
_TOLERANCE = 1e-5  # other CPUs may round a sum differently


def find_problems(reader: Reader) -> list[str]:
    """Return a line for each problem, up to a hundred. An empty list means a sound store."""
    found = [text for (text,) in reader.connection.execute("PRAGMA integrity_check")]
    return found if found != ["ok"] else list(islice(_problems(reader), _MAX_PROBLEMS))


def _problems(reader: Reader) -> Iterator[str]:
    run, settings = reader.connection.execute, reader.settings()
    assert settings
    width = settings.card.dimension
    for table, row, parent, _ in run("PRAGMA foreign_key_check"):
        yield f"row {row} of {table} refers to a missing row of {parent}"
    if (index := reader.index_record()) and not index.is_whole(reader.folder, by_hash=True):
        yield f"the search index {index.file} is missing or damaged; `store compact` rebuilds it"
    for (sampling,) in run("SELECT id FROM samplings EXCEPT SELECT sampling FROM windows"):
        yield f"{_owner(reader, sampling)} has no windows"
    for frame, blob in run("SELECT id, vector FROM frames"):
        whole = len(blob) == width * FRAME_DTYPE.itemsize
        if not whole or not np.isfinite(np.frombuffer(blob, FRAME_DTYPE)).all():
            yield f"frame vector {frame} is cut short or not finite"
    for window, sampling, blob in run("SELECT id, sampling, vector FROM windows"):
        if fault := _window_fault(reader, window, blob, width):
            yield f"a window of {_owner(reader, sampling)} {fault}"


def _window_fault(reader: Reader, window: int, blob: bytes, width: int) -> str | None:
    if len(blob) != width * WINDOW_DTYPE.itemsize:
        return "has a vector of the wrong size"
    vector = np.frombuffer(blob, WINDOW_DTYPE)
    try:
        _, frames = reader.window_frames(window)
        expected = pool(vector[None] if frames is None else frames)
        sound = np.allclose(vector, expected, rtol=0, atol=_TOLERANCE)
    except (StoreError, TypeError, ValueError):
        return "has lost one of its frames"
    return None if sound else "is not the mean of its frames"


def _owner(reader: Reader, sampling: int) -> str:
    query = "SELECT path FROM items WHERE sampling = ? AND path IS NOT NULL"
    row = reader.connection.execute(query, (sampling,)).fetchone()
    return os.fsdecode(row[0]) if row else f"sampling {sampling}"
