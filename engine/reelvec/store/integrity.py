"""Look for damage in a store, with no model and no media file."""

import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.results import Failure
from reelvec.store.database import (
    FILE_NAME,
    DamagedStore,
    connect,
    derive_departures,
    is_table_sound,
    store_errors,
)
from reelvec.store.departures import Cause
from reelvec.store.filters import tags_of
from reelvec.store.index_record import INDEX_SETTING
from reelvec.store.reader import FRAME_DTYPE, WINDOW_DTYPE, StoreReader, is_intact
from reelvec.store.sealing import seal
from reelvec.store.writer import StoreWriter, open_writer, writer_lock
from reelvec_kernels import pool

_MAX_PROBLEMS = 100
_TOLERANCE = 1e-5  # other CPUs may round a sum differently


def find_problems(reader: StoreReader) -> list[str]:
    """Return a line for each problem, up to a hundred. An empty list means a sound store."""
    found = find_damage(reader)
    if (index := reader.index_record()) and not index.is_whole(reader.folder, by_hash=True):
        found.append(index.complaint(reader.folder))
    return found


def find_damage(reader: StoreReader) -> list[str]:
    """Leave out the search index, which is derived."""
    try:
        found = [text for (text,) in reader.connection.execute("PRAGMA integrity_check")]
        return found if found != ["ok"] else list(islice(_problems(reader), _MAX_PROBLEMS))
    except sqlite3.DatabaseError as error:
        return [str(error)]


def bad_frames(reader: StoreReader) -> Iterator[int]:
    size = _width(reader) * FRAME_DTYPE.itemsize
    query = "SELECT id, vector, checksum FROM frames"
    for frame, blob, expected in reader.connection.execute(query):
        is_whole = is_intact(blob, expected) and len(blob) == size
        if not is_whole or not np.isfinite(np.frombuffer(blob, FRAME_DTYPE)).all():
            yield frame


def bad_windows(reader: StoreReader) -> Iterator[tuple[int, str]]:
    """Yield the sampling of each, and what is wrong."""
    size = _width(reader) * WINDOW_DTYPE.itemsize
    query = "SELECT id, sampling, vector, checksum FROM windows"
    for window, sampling, blob, expected in reader.connection.execute(query):
        if not is_intact(blob, expected) or len(blob) != size:
            yield sampling, "has a vector that has changed"
        elif fault := _pooling_fault(reader, window, np.frombuffer(blob, WINDOW_DTYPE)):
            yield sampling, fault


def _problems(reader: StoreReader) -> Iterator[str]:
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


def _pooling_fault(reader: StoreReader, window: int, vector: NDArray[np.float32]) -> str | None:
    try:
        _, frames = reader.window_frames(window)
        expected = pool(vector[None] if frames is None else frames)
        sound = np.allclose(vector, expected, rtol=0, atol=_TOLERANCE)
    except (StoreError, TypeError, ValueError):
        return "has lost one of its frames"
    return None if sound else "is not the mean of its frames"


def _width(reader: StoreReader) -> int:
    settings = reader.settings()
    assert settings
    return settings.card.dimension


def _owner(reader: StoreReader, sampling: int) -> str:
    query = "SELECT path FROM items WHERE sampling = ? AND path IS NOT NULL"
    row = reader.connection.execute(query, (sampling,)).fetchone()
    return os.fsdecode(row[0]) if row else f"sampling {sampling}"


# MERGED: Rebuild a damaged store from the rows that can still be read and trusted.

_TABLES = "recipes backends contents frames samplings windows items changes arrivals"
_LAST_ID = 2**40
# A file's windows have consecutive ids, so one beside a gap may have lost some.
_BESIDE_GAPS = """DELETE FROM samplings WHERE content IS NOT NULL AND id IN (
    SELECT sampling FROM windows WHERE (id > 1 AND id - 1 NOT IN (SELECT id FROM windows))
    OR (id < ? AND id + 1 NOT IN (SELECT id FROM windows)))"""
_ORPHANS = """
DELETE FROM frames WHERE content NOT IN (SELECT id FROM contents)
    OR recipe NOT IN (SELECT id FROM recipes) OR backend NOT IN (SELECT id FROM backends);
DELETE FROM samplings WHERE recipe NOT IN (SELECT id FROM recipes)
    OR (content IS NOT NULL AND content NOT IN (SELECT id FROM contents))
    OR id NOT IN (SELECT sampling FROM windows);
DELETE FROM windows WHERE sampling NOT IN (SELECT id FROM samplings);
DELETE FROM items WHERE typeof(path) != 'blob';
DELETE FROM changes WHERE item NOT IN (SELECT id FROM items);
DELETE FROM arrivals WHERE item NOT IN (SELECT id FROM items);
DELETE FROM departures WHERE typeof(path) != 'blob' OR cause NOT IN (0, 1, 2, 3);
DELETE FROM removals WHERE typeof(path) != 'blob';
UPDATE departures SET metadata = NULL WHERE NOT json_valid(metadata);
UPDATE items SET content = NULL WHERE content NOT IN (SELECT id FROM contents);
"""


def rebuild(folder: Path) -> tuple[Path, list[Failure]]:
    """Return where the damaged database is kept, and what was lost. Ids stay as they were."""
    with store_errors(folder), writer_lock(folder), _draft_in(folder) as new:
        with closing(_open_damaged(folder)) as old:
            lost = _salvage(old, new)
        # With no connection open, since closing a file drops the process's locks on it.
        (kept := folder / f"damaged-{time.time_ns()}").mkdir()
        for file in folder.glob(f"{FILE_NAME}*"):
            shutil.copy(file, kept)
        with closing(_open_damaged(folder)) as old:
            new.connection.backup(old)  # one transaction, which readers see as any other
    return kept, lost


@contextmanager
def _draft_in(folder: Path) -> Iterator[StoreWriter]:
    shutil.rmtree(draft := folder / ".reelvec-repair", ignore_errors=True)  # left by a killed run
    try:
        with open_writer(draft) as new:
            yield new
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _open_damaged(folder: Path) -> sqlite3.Connection:
    try:
        connection = connect(folder, lenient=True)
        if connection and StoreReader(connection, folder).settings():
            return connection
    except (sqlite3.DatabaseError, DamagedStore):
        pass
    raise StoreError(f"the store {folder} is past repair, as its settings are lost: index anew")


def _salvage(old: sqlite3.Connection, new: StoreWriter) -> list[Failure]:
    run, lost = new.connection.execute, []
    run("PRAGMA foreign_keys = OFF")
    with new.transaction():
        for key, value in old.execute("SELECT key, value FROM settings"):
            new.put_setting(key, None if key == INDEX_SETTING else value)
        count_compaction(new)
        for table in _TABLES.split():
            _copy_table(old, new, table)
        _copy_history(old, new)
        with suppress(sqlite3.DatabaseError):
            for table, last in old.execute("SELECT name, seq FROM sqlite_sequence"):
                run("UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?", (last, table))
        for frame in list(bad_frames(new)):
            run("DELETE FROM frames WHERE id = ?", (frame,))
        if not is_table_sound(old, "windows"):
            run(_BESIDE_GAPS, (new.newest_window(),))
        _drop_orphans(new)
        for sampling, _ in list(bad_windows(new)):
            run("DELETE FROM samplings WHERE id = ?", (sampling,))
        _drop_orphans(new)
        hidden = """UPDATE items SET sampling = NULL
            WHERE sampling IS NOT NULL AND sampling NOT IN (SELECT id FROM samplings)"""
        for path, size in run(f"{hidden} RETURNING path, size").fetchall():
            again = "import" if size is None else "index"
            lost.append(Failure(os.fsdecode(path), f"its vectors were damaged: {again} it again"))
            new.mark(os.fsdecode(path), "state_ns", 0)  # it is no deletion, so a merge restores it
        lost += _restore_tags(new)
    if not is_table_sound(old, "items"):
        cause = "items may be gone, with their names and metadata: index everything again"
        lost.append(Failure(str(new.folder.parent), cause))
    if _has_history(old) and not is_table_sound(old, "removals"):
        cause = "removals may be forgotten: after the next index, remove those files again"
        lost.append(Failure(str(new.folder.parent), cause))
    if _has_history(old) and not is_table_sound(old, "departures"):
        cause = "the metadata of files that have moved since their last index may be gone"
        lost.append(Failure(str(new.folder.parent), cause))
    return sorted(lost)


def _copy_table(old: sqlite3.Connection, new: StoreWriter, table: str) -> None:
    columns = [row[1] for row in new.connection.execute(f"PRAGMA table_info({table})")]
    query = f"SELECT {', '.join(columns)} FROM {table} WHERE {columns[0]} > ? ORDER BY 1 LIMIT ?"
    insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
    new.connection.executemany(insert, _readable(old, query))


def _copy_history(old: sqlite3.Connection, new: StoreWriter) -> None:
    if not _has_history(old):
        derive_departures(new.connection)
        return
    for table in ("departures", "removals"):
        query = f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY 1 LIMIT ?"
        for _, *row in _readable(old, query):
            marks = ", ".join("?" * len(row))
            new.connection.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)


def _has_history(old: sqlite3.Connection) -> bool:
    return bool(old.execute("PRAGMA user_version").fetchone()[0] >= 4)


def _readable(old: sqlite3.Connection, query: str) -> Iterator[tuple[Any, ...]]:
    last, limit, misses = 0, 1000, 0
    while last < _LAST_ID:
        try:
            rows = old.execute(query, (last, limit)).fetchall()
        except sqlite3.DatabaseError:
            if limit == 1:  # ever longer steps, since the end of the table may be unreadable too
                last, misses = last + 1 + misses // 50 * (1 + last // 100), misses + 1
            limit = 1
            continue
        if not rows:
            return
        yield from rows
        last, limit, misses = max(last + 1, rows[-1][0]), min(2 * limit, 1000), 0


def _drop_orphans(new: StoreWriter) -> None:
    for statement in _ORPHANS.split(";"):
        new.connection.execute(statement)


def _restore_tags(new: StoreWriter) -> Iterator[Failure]:
    run = new.connection.execute
    for item, path, text in run("SELECT id, path, metadata FROM items WHERE metadata != '{}'"):
        try:
            tags = [(*tag, item) for tag in tags_of(json.loads(text))]
        except (ValueError, TypeError, AttributeError):
            run("UPDATE items SET metadata = '{}' WHERE id = ?", (item,))
            new.mark(os.fsdecode(path), "metadata_ns", 0)
            yield Failure(os.fsdecode(path), "its metadata was damaged: give it again")
        else:
            new.connection.executemany("INSERT OR IGNORE INTO tags VALUES (?, ?, ?)", tags)


# MERGED: Drop what no result needs, and give the space back.

COMPACTED_SETTING = "compactions"  # a searcher starts afresh when it changes
_GONE = "sampling IS NULL AND failure IS NULL AND metadata = '{}'"
_UNUSED = {
    "items": _GONE,
    "windows": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = windows.sampling)",
    "samplings": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = samplings.id)",
    "frames": """id NOT IN (SELECT own.id FROM samplings
        CROSS JOIN windows ON sampling = samplings.id CROSS JOIN json_each(times_us) AS pooled
        CROSS JOIN frames AS own ON own.content = samplings.content
        AND own.recipe = samplings.recipe AND own.time_us = pooled.value)""",
    "contents": """id NOT IN (
        SELECT content FROM items WHERE content UNION SELECT content FROM frames)""",
}
_FORGET_REMOVED = f"""UPDATE departures SET metadata = NULL WHERE EXISTS (
    SELECT 1 FROM departures AS removed WHERE removed.path = departures.path
    AND removed.cause = {Cause.REMOVED:d} AND (
        removed.left_ns = departures.left_ns
        OR removed.left_ns > departures.left_ns AND departures.cause < {Cause.GONE:d}))"""


def drop_unused(store: StoreWriter, forget: bool = False) -> dict[str, int]:
    """Return how many rows went. Ids of items and windows stay, and are never used again.

    The metadata of removed files goes, earlier versions' too. What is known of files that are gone
    is sealed or, with `forget`, dropped.
    """
    run = store.connection.execute
    # The deletes leave no reference behind, and checking each would scan `items` for each content.
    run("PRAGMA foreign_keys = OFF")
    run("PRAGMA temp_store = FILE")  # what this and `shrink` set aside is as large as the store
    try:
        with store.transaction():
            run("DELETE FROM departures" if forget else _FORGET_REMOVED)
            for table in ("changes", "arrivals"):
                run(f"DELETE FROM {table} WHERE item IN (SELECT id FROM items WHERE {_GONE})")
            counts = {
                t: run(f"DELETE FROM {t} WHERE {rows}").rowcount for t, rows in _UNUSED.items()
            }
            seal(store)
            count_compaction(store)
    finally:
        run("PRAGMA foreign_keys = ON")
    return {name: counts[name] for name in ("items", "windows", "frames")}


def count_compaction(store: StoreWriter) -> None:
    store.put_setting(COMPACTED_SETTING, str(int(store.setting(COMPACTED_SETTING) or 0) + 1))


def shrink(store: StoreWriter) -> None:
    """Readers go on meanwhile. It takes free space of up to twice the database's new size."""
    run = store.connection.execute
    run("VACUUM")  # even with no free page: rows may have left every page a part empty
    run("PRAGMA wal_checkpoint(TRUNCATE)")
