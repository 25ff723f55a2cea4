"""Small results that a later run should not pay for again, by all that decides them.

Damage costs only the entries that it touches: they read as missing, and are made again. A file
that can no longer be written is still read, and a newer one beside it takes the writes. It is
never replaced, since another run may have it open.
"""

import hashlib
import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from xxhash import xxh3_64_digest

_BYTES, _JSON = b"b", b"j"
_CHECKSUM_BYTES = 8
_TABLE = "memo (id INTEGER PRIMARY KEY, value BLOB)"
# A damaged schema gives a plain error, and damaged text in a message cannot be decoded.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class ResultCache:
    """Values are bytes, or anything that JSON holds. They last from the next `commit`.

    Raises `sqlite3.Error` or `OSError` if the disk is full or read-only.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, sqlite3.Connection] = {}  # the newest last
        self._new: dict[bytes, bytes] = {}
        self._checked: set[Path] = set()
        self._named: set[Path] = set()
        self._open()

    def close(self) -> None:
        try:
            self.commit()
        finally:
            for connection in self._files.values():
                connection.close()

    def get(self, *key: object) -> Any:
        digest = _digest(key)
        if not (data := self._new.get(digest) or self._read(digest)):
            return None
        return data[1:] if data.startswith(_BYTES) else json.loads(data[1:])

    def put(self, value: object, *key: object) -> None:
        data = _BYTES + value if isinstance(value, bytes) else _JSON + json.dumps(value).encode()
        self._new[_digest(key)] = data

    def commit(self) -> None:
        rows = [(_id(key), xxh3_64_digest(key + data) + data) for key, data in self._new.items()]
        while self._new:
            path, connection = next(reversed(self._files.items()))
            with self._surviving_damage(path), connection:
                if path not in self._checked:
                    _check(connection)
                    self._checked.add(path)
                connection.executemany("REPLACE INTO memo VALUES (?, ?)", rows)
                connection.commit()
                self._new.clear()
            if self._new:
                self._open(after=path)

    def _read(self, digest: bytes) -> bytes | None:
        query = "SELECT CAST(value AS BLOB) FROM memo WHERE id = ?"
        for path, connection in reversed(self._files.items()):
            with self._surviving_damage(path):
                for (value,) in connection.execute(query, (_id(digest),)).fetchall():
                    data: bytes = (value or b"")[_CHECKSUM_BYTES:]
                    if data and value.startswith(xxh3_64_digest(digest + data)):
                        return data
                    self._name(path, "an entry has changed")
        return None

    def _open(self, after: Path | None = None) -> None:
        """Open every file, and end on a sound one that is not `after`."""
        # SQLite does not wait for its turn when two processes set up one file.
        with FileLock(self._folder / "memo.lock"):
            number, is_writable = 0, False
            while (path := self._folder / f"memo-2.{number}.sqlite").exists() or not is_writable:
                is_writable = (path in self._files or self._connect(path)) and path != after
                number += 1

    def _connect(self, path: Path) -> bool:
        is_new = not path.exists()
        connection = sqlite3.connect(path, 30, check_same_thread=False)
        try:
            with self._surviving_damage(path):
                # With this, a file that was cut short opens, and gives what it still has.
                connection.execute("PRAGMA writable_schema = ON")
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    f"CREATE TABLE IF NOT EXISTS {_TABLE}"
                )
                self._files[path] = connection
        finally:
            if path not in self._files:
                connection.close()
        if is_new and path not in self._files:
            raise sqlite3.OperationalError(f"the disk does not keep {path.name} as it is written")
        return path in self._files

    @contextmanager
    def _surviving_damage(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if (
                getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                not in _DAMAGE_CODES
            ):
                raise
            self._name(path, error)

    def _name(self, path: Path, cause: object) -> None:
        if path not in self._named:
            self._named.add(path)
            message = "%s is damaged (%s); the work that it has lost is done again"
            logging.getLogger(__name__).warning(message, path, cause)


def _check(connection: sqlite3.Connection) -> None:
    """Keys that are out of order raise nothing, and a write among them would hide others."""
    queries = "PRAGMA quick_check(1)", "SELECT sql FROM sqlite_master"
    found = [text for query in queries for (text,) in connection.execute(query).fetchall()]
    if found != ["ok", f"CREATE TABLE {_TABLE}"]:
        raise sqlite3.DatabaseError("its structure has changed")


def _digest(key: tuple[object, ...]) -> bytes:
    return hashlib.sha256(ascii(key).encode()).digest()[:16]


def _id(digest: bytes) -> int:
    """The checksum covers the whole key, so two keys with one id cannot be taken for each other."""
    return int.from_bytes(digest[:8], signed=True)
