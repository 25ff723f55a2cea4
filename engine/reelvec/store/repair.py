"""Rebuild a damaged store from the rows that can still be read and trusted."""

import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from reelvec.errors import StoreError
from reelvec.results import Failure
from reelvec.store.compaction import count_compaction
from reelvec.store.database import (
    FILE_NAME,
    DamagedStore,
    connect,
    derive_departures,
    is_table_sound,
    store_errors,
)
from reelvec.store.filters import tags_of
from reelvec.store.index_record import INDEX_SETTING
from reelvec.store.reader import Reader
from reelvec.store.verify import bad_frames, bad_windows
from reelvec.store.writer import Writer, open_writer, writer_lock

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
def _draft_in(folder: Path) -> Iterator[Writer]:
    shutil.rmtree(draft := folder / ".reelvec-repair", ignore_errors=True)  # left by a killed run
    try:
        with open_writer(draft) as new:
            yield new
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _open_damaged(folder: Path) -> sqlite3.Connection:
    try:
        connection = connect(folder, lenient=True)
        if connection and Reader(connection, folder).settings():
            return connection
    except (sqlite3.DatabaseError, DamagedStore):
        pass
    raise StoreError(f"the store {folder} is past repair, as its settings are lost: index anew")


def _salvage(old: sqlite3.Connection, new: Writer) -> list[Failure]:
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


def _copy_table(old: sqlite3.Connection, new: Writer, table: str) -> None:
    columns = [row[1] for row in new.connection.execute(f"PRAGMA table_info({table})")]
    query = f"SELECT {', '.join(columns)} FROM {table} WHERE {columns[0]} > ? ORDER BY 1 LIMIT ?"
    insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
    new.connection.executemany(insert, _readable(old, query))


def _copy_history(old: sqlite3.Connection, new: Writer) -> None:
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


def _drop_orphans(new: Writer) -> None:
    for statement in _ORPHANS.split(";"):
        new.connection.execute(statement)


def _restore_tags(new: Writer) -> Iterator[Failure]:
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
