"""Keeps a store's database sound: finds damage, rebuilds after it, and drops unused rows.

None of this needs a model or a media file. `maintenance` makes the users' commands of it.
"""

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
    FIRST_FORMAT_WITH_HISTORY,
    DamagedStore,
    connect,
    derive_departures,
    execute_each,
    format_of,
    is_table_sound,
    store_errors,
)
from reelvec.store.history import DepartureCause
from reelvec.store.reader import StoreReader
from reelvec.store.records import (
    COMPACTIONS_SETTING,
    FRAME_DTYPE,
    INDEX_SETTING,
    WINDOW_DTYPE,
    is_intact,
)
from reelvec.store.writer import StoreWriter, open_writer, writer_lock
from reelvec_kernels import pool

# Finding damage.

_MAX_PROBLEMS = 100
_POOLING_TOLERANCE = 1e-5  # other CPUs may round a sum differently


def find_problems(reader: StoreReader) -> list[str]:
    """Return a line for each problem in the database or the search index. A sound one has none."""
    problems = find_damage(reader)
    index = reader.index_record()
    if index and not index.is_whole(reader.folder, by_hash=True):
        problems.append(index.damage_message(reader.folder))
    return problems


def find_damage(reader: StoreReader) -> list[str]:
    """Return a line for each problem in the database, up to a hundred."""
    try:
        sqlite_report = [line for (line,) in reader.connection.execute("PRAGMA integrity_check")]
        if sqlite_report != ["ok"]:
            return sqlite_report
        return list(islice(_row_problems(reader), _MAX_PROBLEMS))
    except sqlite3.DatabaseError as error:
        return [str(error)]


def _row_problems(reader: StoreReader) -> Iterator[str]:
    """Yield what is wrong with the rows of a database whose pages are sound."""
    execute = reader.connection.execute
    for table, row, parent, _ in execute("PRAGMA main.foreign_key_check"):
        yield f"row {row} of {table} refers to a missing row of {parent}"
    for (sampling,) in execute("SELECT id FROM samplings EXCEPT SELECT sampling FROM windows"):
        yield f"{_name_of_sampling(reader, sampling)} has no windows"
    for (path,) in execute("SELECT path FROM items WHERE NOT json_valid(metadata)"):
        yield f"the metadata of {os.fsdecode(path)} cannot be read"
    query = "SELECT path FROM departures WHERE metadata IS NOT NULL AND NOT json_valid(metadata)"
    for (path,) in execute(query):
        yield f"the metadata that {os.fsdecode(path)} had cannot be read"
    for frame in _bad_frames(reader):
        yield f"frame vector {frame} has changed, or is cut short"
    for sampling, fault in _bad_windows(reader):
        yield f"a window of {_name_of_sampling(reader, sampling)} {fault}"


def _bad_frames(reader: StoreReader) -> Iterator[int]:
    """Yield the id of each frame whose vector is damaged."""
    size = reader.known_settings().card.dimension * FRAME_DTYPE.itemsize
    query = "SELECT id, vector, checksum FROM frames"
    for frame, blob, checksum in reader.connection.execute(query):
        is_whole = is_intact(blob, checksum) and len(blob) == size
        if not is_whole or not np.isfinite(np.frombuffer(blob, FRAME_DTYPE)).all():
            yield frame


def _bad_windows(reader: StoreReader) -> Iterator[tuple[int, str]]:
    """Yield, for each damaged window, its sampling's id and what is wrong."""
    size = reader.known_settings().card.dimension * WINDOW_DTYPE.itemsize
    query = "SELECT id, sampling, vector, checksum FROM windows"
    for window, sampling, blob, checksum in reader.connection.execute(query):
        if not is_intact(blob, checksum) or len(blob) != size:
            yield sampling, "has a vector that has changed"
        elif fault := _pooling_fault(reader, window, np.frombuffer(blob, WINDOW_DTYPE)):
            yield sampling, fault


def _pooling_fault(reader: StoreReader, window: int, vector: NDArray[np.float32]) -> str | None:
    """Pool a window's frames again, and compare. An imported one need only have unit length."""
    try:
        _, frames = reader.window_frames(window)
        expected = pool(vector[None] if frames is None else frames)
        is_sound = np.allclose(vector, expected, rtol=0, atol=_POOLING_TOLERANCE)
    except (StoreError, TypeError, ValueError):
        return "has lost one of its frames"
    return None if is_sound else "is not the mean of its frames"


def _name_of_sampling(reader: StoreReader, sampling: int) -> str:
    query = "SELECT path FROM items WHERE sampling = ? AND path IS NOT NULL"
    path = reader.first_value(query, sampling)
    return f"sampling {sampling}" if path is None else os.fsdecode(path)


# Rebuilding a damaged database.

_TABLES_WITH_IDS = "recipes backends contents frames samplings windows items changes arrivals"
_FIRST_FORMAT_WITH_UPLOADS = 5
# Only an upload has frames and no file, so one whose own row was lost is known by that.
_MARK_UPLOADS = """INSERT OR IGNORE INTO uploads SELECT items.id FROM items
    JOIN samplings ON samplings.id = sampling WHERE size IS NULL AND samplings.content"""
_MAX_ROWS_PER_READ = 1000
_MAX_SALVAGED_ID = 2**40
# A file's windows have consecutive ids, so a sampling beside a gap may have lost some.
_DROP_SAMPLINGS_BESIDE_GAPS = """DELETE FROM samplings WHERE content IS NOT NULL AND id IN (
    SELECT sampling FROM windows WHERE (id > 1 AND id - 1 NOT IN (SELECT id FROM windows))
    OR (id < ? AND id + 1 NOT IN (SELECT id FROM windows)))"""
_DROP_ORPHANS = """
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
DELETE FROM uploads WHERE item NOT IN (SELECT id FROM items);
DELETE FROM thumbnails WHERE content NOT IN (SELECT id FROM contents);
DELETE FROM facts WHERE content NOT IN (SELECT id FROM contents);
UPDATE departures SET metadata = NULL WHERE NOT json_valid(metadata);
UPDATE items SET content = NULL WHERE content NOT IN (SELECT id FROM contents);
"""
# What the user is told of a table that has lost rows, which cannot be named one by one.
_TABLE_LOSSES = {
    "items": "items may be gone, with their names and metadata: index everything again",
    "removals": "removals may be forgotten: after the next index, remove those files again",
    "departures": "the metadata of files that have moved since their last index may be gone",
}


def rebuild(folder: Path) -> tuple[Path, list[Failure]]:
    """Replace a damaged database with one made of its sound rows, which keep their ids.

    Return the folder in which the damaged one is kept, and what was lost.
    """
    with store_errors(folder), writer_lock(folder), _draft_store(folder) as draft:
        with closing(_open_damaged(folder)) as damaged:
            lost = _salvage(damaged, draft)
            lost += _lost_tables(damaged, folder)
        # No connection is open for the copy, since closing a file drops the process's locks on it.
        damaged_copy = folder / f"damaged-{time.time_ns()}"
        damaged_copy.mkdir()
        for file in folder.glob(f"{FILE_NAME}*"):
            shutil.copy(file, damaged_copy)
        with closing(_open_damaged(folder)) as damaged:
            draft.connection.backup(damaged)  # one transaction, which readers see as any other
    return damaged_copy, sorted(lost)


@contextmanager
def _draft_store(folder: Path) -> Iterator[StoreWriter]:
    """Yield an empty store inside the folder, and delete it afterwards."""
    draft_folder = folder / ".reelvec-repair"
    shutil.rmtree(draft_folder, ignore_errors=True)  # a killed run may have left one
    try:
        with open_writer(draft_folder) as draft:
            yield draft
    finally:
        shutil.rmtree(draft_folder, ignore_errors=True)


def _open_damaged(folder: Path) -> sqlite3.Connection:
    with suppress(sqlite3.DatabaseError, DamagedStore):
        connection = connect(folder, lenient=True)
        if connection and StoreReader(connection, folder).settings():
            return connection
    # It has no `__cause__`, which is how callers tell it from a failure of the disk.
    raise StoreError(f"the store {folder} is past repair, as its settings are lost: index anew")


def _salvage(damaged: sqlite3.Connection, draft: StoreWriter) -> list[Failure]:
    """Copy all that can be read, drop what cannot be trusted, and return the items that suffer."""
    draft.connection.execute("PRAGMA foreign_keys = OFF")
    with draft.transaction():
        for key, value in damaged.execute("SELECT key, value FROM settings"):
            draft.put_setting(key, None if key == INDEX_SETTING else value)
        _count_compaction(draft)
        for table in _TABLES_WITH_IDS.split():
            _copy_table(damaged, draft, table)
        _copy_history(damaged, draft)
        if format_of(damaged) >= _FIRST_FORMAT_WITH_UPLOADS:
            _copy_table(damaged, draft, "uploads")
            _copy_table(damaged, draft, "facts")
            _copy_by_rowid(damaged, draft, "thumbnails")
            draft.connection.execute(_MARK_UPLOADS)
        with suppress(sqlite3.DatabaseError):  # so that no lost row's id is given out again
            for table, last_id in damaged.execute("SELECT name, seq FROM sqlite_sequence"):
                query = "UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?"
                draft.connection.execute(query, (last_id, table))
        _drop_bad_vectors(draft, has_lost_windows=not is_table_sound(damaged, "windows"))
        return [*_hide_items_without_vectors(draft), *_rebuild_tags(draft)]


def _copy_table(damaged: sqlite3.Connection, draft: StoreWriter, table: str) -> None:
    """Copy the readable rows of a table whose first column is its key."""
    query = "SELECT name FROM pragma_table_info(?)"
    columns = [name for (name,) in draft.connection.execute(query, (table,))]
    select = f"SELECT {', '.join(columns)} FROM {table} WHERE {columns[0]} > ? ORDER BY 1 LIMIT ?"
    insert = _insert_statement(table, len(columns))
    draft.connection.executemany(insert, _readable_rows(damaged, select))


def _copy_history(damaged: sqlite3.Connection, draft: StoreWriter) -> None:
    if format_of(damaged) < FIRST_FORMAT_WITH_HISTORY:
        derive_departures(draft.connection)
        return
    for table in ("departures", "removals"):
        _copy_by_rowid(damaged, draft, table)


def _copy_by_rowid(damaged: sqlite3.Connection, draft: StoreWriter, table: str) -> None:
    select = f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY 1 LIMIT ?"
    for _, *row in _readable_rows(damaged, select):
        draft.connection.execute(_insert_statement(table, len(row)), row)


def _insert_statement(table: str, column_count: int) -> str:
    return f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' for _ in range(column_count))})"


def _readable_rows(damaged: sqlite3.Connection, select: str) -> Iterator[tuple[Any, ...]]:
    """Yield a table's rows in the order of their ids, stepping over those that cannot be read.

    `select` takes an id and a limit, and gives the rows after that id, with their ids first.
    """
    last_id = 0
    limit = _MAX_ROWS_PER_READ
    misses = 0
    while last_id < _MAX_SALVAGED_ID:
        try:
            rows = damaged.execute(select, (last_id, limit)).fetchall()
        except sqlite3.DatabaseError:
            if limit == 1:  # the very next row is bad
                # The steps grow after 50 misses, since the table's end may be unreadable too.
                last_id += 1 + (misses // 50) * (1 + last_id // 100)
                misses += 1
            limit = 1
            continue
        if not rows:
            return
        yield from rows
        newest_id, *_ = rows[-1]
        last_id = max(last_id + 1, newest_id)
        limit = min(2 * limit, _MAX_ROWS_PER_READ)
        misses = 0


def _drop_bad_vectors(draft: StoreWriter, has_lost_windows: bool) -> None:
    """Drop each damaged frame, and each whole sampling that has a damaged or a missing window."""
    execute = draft.connection.execute
    for frame in list(_bad_frames(draft)):
        execute("DELETE FROM frames WHERE id = ?", (frame,))
    if has_lost_windows:
        execute(_DROP_SAMPLINGS_BESIDE_GAPS, (draft.newest_window(),))
    execute_each(draft.connection, _DROP_ORPHANS)
    for sampling, _ in list(_bad_windows(draft)):
        execute("DELETE FROM samplings WHERE id = ?", (sampling,))
    execute_each(draft.connection, _DROP_ORPHANS)


def _hide_items_without_vectors(draft: StoreWriter) -> Iterator[Failure]:
    query = """UPDATE items SET sampling = NULL
        WHERE sampling IS NOT NULL AND sampling NOT IN (SELECT id FROM samplings)
        RETURNING path, size, id IN (SELECT item FROM uploads)"""
    for encoded_path, size, is_upload in draft.connection.execute(query).fetchall():
        path = os.fsdecode(encoded_path)
        draft.put_change_time(path, "state_ns", 0)  # it is no deletion, so a merge restores it
        command = "index" if size is not None else "add" if is_upload else "import"
        yield Failure(path, f"its vectors were damaged: {command} it again")


def _rebuild_tags(draft: StoreWriter) -> Iterator[Failure]:
    """Make every item's tags from its metadata, and yield those whose metadata is unreadable."""
    execute = draft.connection.execute
    for item, path, text in execute("SELECT id, path, metadata FROM items WHERE metadata != '{}'"):
        try:
            draft.add_tags(item, json.loads(text))
        except (ValueError, TypeError, AttributeError):
            execute("UPDATE items SET metadata = '{}' WHERE id = ?", (item,))
            draft.put_change_time(os.fsdecode(path), "metadata_ns", 0)
            yield Failure(os.fsdecode(path), "its metadata was damaged: give it again")


def _lost_tables(damaged: sqlite3.Connection, folder: Path) -> list[Failure]:
    """Return a warning for each table that has lost rows which the user will miss."""
    has_history = format_of(damaged) >= FIRST_FORMAT_WITH_HISTORY
    tables = list(_TABLE_LOSSES) if has_history else ["items"]
    unsound = [table for table in tables if not is_table_sound(damaged, table)]
    return [Failure(str(folder), _TABLE_LOSSES[table]) for table in unsound]


# Dropping what no result needs.

_IS_UNUSED_ITEM = """sampling IS NULL AND failure IS NULL AND metadata = '{}'
    AND NOT (size IS NULL AND id IN (SELECT item FROM uploads))"""
_FORGET_REMOVED_UPLOADS = """DELETE FROM uploads
    WHERE item IN (SELECT id FROM items WHERE sampling IS NULL)"""
# Which rows of each table are unused, once those of the tables before it have gone.
_UNUSED_ROWS = {
    "changes": f"item IN (SELECT id FROM items WHERE {_IS_UNUSED_ITEM})",
    "arrivals": f"item IN (SELECT id FROM items WHERE {_IS_UNUSED_ITEM})",
    "uploads": f"item IN (SELECT id FROM items WHERE {_IS_UNUSED_ITEM})",
    "items": _IS_UNUSED_ITEM,
    "windows": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = windows.sampling)",
    "samplings": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = samplings.id)",
    "frames": """id NOT IN (SELECT used.id FROM samplings
        CROSS JOIN windows ON sampling = samplings.id CROSS JOIN json_each(times_us) AS pooled
        CROSS JOIN frames AS used ON used.content = samplings.content
        AND used.recipe = samplings.recipe AND used.time_us = pooled.value)""",
    "contents": """id NOT IN (
        SELECT content FROM items WHERE content UNION SELECT content FROM frames)""",
    "facts": "content NOT IN (SELECT id FROM contents)",
    "thumbnails": """content NOT IN (SELECT samplings.content FROM uploads
        JOIN items ON items.id = item JOIN samplings ON samplings.id = sampling
        WHERE samplings.content)""",
}
_ERASE_REMOVED_METADATA = f"""UPDATE departures SET metadata = NULL WHERE EXISTS (
    SELECT 1 FROM departures AS removed WHERE removed.path = departures.path
    AND removed.cause = {DepartureCause.REMOVED:d} AND (
        removed.left_ns = departures.left_ns
        OR removed.left_ns > departures.left_ns AND departures.cause < {DepartureCause.GONE:d}))"""


def drop_unused(store: StoreWriter, forget: bool = False) -> dict[str, int]:
    """Delete the rows that no result needs, and return how many went from each table.

    The ids of items and windows stay, and are never used again. The metadata of removed files
    goes, their earlier versions' too. The departures of files that are gone are sealed, as
    `history` explains, or with `forget` all departures and removed uploads' ids are dropped.
    """
    execute = store.connection.execute
    # The deletes leave no reference behind, and checking each would scan `items` for each content.
    execute("PRAGMA foreign_keys = OFF")
    execute("PRAGMA temp_store = FILE")  # what this and `shrink` set aside is as large as the store
    dropped = {}
    try:
        with store.transaction():
            execute("DELETE FROM departures" if forget else _ERASE_REMOVED_METADATA)
            if forget:
                execute(_FORGET_REMOVED_UPLOADS)
            for table, condition in _UNUSED_ROWS.items():
                dropped[table] = execute(f"DELETE FROM {table} WHERE {condition}").rowcount
            store.departures.seal_dropped_contents()
            _count_compaction(store)
    finally:
        execute("PRAGMA foreign_keys = ON")
    return dropped


def shrink(store: StoreWriter) -> None:
    """Give the database's unused space back to the disk, while readers go on.

    It needs free space of up to twice the database's new size.
    """
    # It is worth it even with no free page: rows may have left every page a part empty.
    store.connection.execute("VACUUM")
    store.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _count_compaction(store: StoreWriter) -> None:
    """Tell searchers that windows which they hold in memory may be gone."""
    count = int(store.setting(COMPACTIONS_SETTING) or 0)
    store.put_setting(COMPACTIONS_SETTING, str(count + 1))
