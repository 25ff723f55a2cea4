"""Look for damage in a store, with no model and no media file."""

import os
import sqlite3
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.store.reader import FRAME_DTYPE, WINDOW_DTYPE, Reader, is_intact
from reelvec_kernels import pool

_MAX_PROBLEMS = 100
_TOLERANCE = 1e-5  # other CPUs may round a sum differently


def find_problems(reader: Reader) -> list[str]:
    """Return a line for each problem, up to a hundred. An empty list means a sound store."""
    found = find_damage(reader)
    if (index := reader.index_record()) and not index.is_whole(reader.folder, by_hash=True):
        found.append(index.complaint(reader.folder))
    return found


def find_damage(reader: Reader) -> list[str]:
    """Leave out the search index, which is derived."""
    try:
        found = [text for (text,) in reader.connection.execute("PRAGMA integrity_check")]
        return found if found != ["ok"] else list(islice(_problems(reader), _MAX_PROBLEMS))
    except sqlite3.DatabaseError as error:
        return [str(error)]


def bad_frames(reader: Reader) -> Iterator[int]:
    size = _width(reader) * FRAME_DTYPE.itemsize
    query = "SELECT id, vector, checksum FROM frames"
    for frame, blob, expected in reader.connection.execute(query):
        is_whole = is_intact(blob, expected) and len(blob) == size
        if not is_whole or not np.isfinite(np.frombuffer(blob, FRAME_DTYPE)).all():
            yield frame


def bad_windows(reader: Reader) -> Iterator[tuple[int, str]]:
    """Yield the sampling of each, and what is wrong."""
    size = _width(reader) * WINDOW_DTYPE.itemsize
    query = "SELECT id, sampling, vector, checksum FROM windows"
    for window, sampling, blob, expected in reader.connection.execute(query):
        if not is_intact(blob, expected) or len(blob) != size:
            yield sampling, "has a vector that has changed"
        elif fault := _pooling_fault(reader, window, np.frombuffer(blob, WINDOW_DTYPE)):
            yield sampling, fault


def _problems(reader: Reader) -> Iterator[str]:
    run = reader.connection.execute
    for table, row, parent, _ in run("PRAGMA main.foreign_key_check"):
        yield f"row {row} of {table} refers to a missing row of {parent}"
    for (sampling,) in run("SELECT id FROM samplings EXCEPT SELECT sampling FROM windows"):
        yield f"{_owner(reader, sampling)} has no windows"
    for (path,) in run("SELECT path FROM items WHERE NOT json_valid(metadata)"):
        yield f"the metadata of {os.fsdecode(path)} cannot be read"
    query = "SELECT path FROM departures WHERE metadata IS NOT NULL AND NOT json_valid(metadata)"
    for (path,) in run(query):
        yield f"the metadata that {os.fsdecode(path)} had cannot be read"
    for frame in bad_frames(reader):
        yield f"frame vector {frame} has changed, or is cut short"
    for sampling, fault in bad_windows(reader):
        yield f"a window of {_owner(reader, sampling)} {fault}"


def _pooling_fault(reader: Reader, window: int, vector: NDArray[np.float32]) -> str | None:
    try:
        _, frames = reader.window_frames(window)
        expected = pool(vector[None] if frames is None else frames)
        sound = np.allclose(vector, expected, rtol=0, atol=_TOLERANCE)
    except (StoreError, TypeError, ValueError):
        return "has lost one of its frames"
    return None if sound else "is not the mean of its frames"


def _width(reader: Reader) -> int:
    settings = reader.settings()
    assert settings
    return settings.card.dimension


def _owner(reader: Reader, sampling: int) -> str:
    query = "SELECT path FROM items WHERE sampling = ? AND path IS NOT NULL"
    row = reader.connection.execute(query, (sampling,)).fetchone()
    return os.fsdecode(row[0]) if row else f"sampling {sampling}"
