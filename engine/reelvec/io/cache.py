"""The result cache: small results that a later run should not pay for again.

It holds paid replies, OCR, text vectors and the like, each under a key made of all that decides it.

Damage costs only the entries that it touches. Each entry has a checksum, so one that has changed
reads as missing, and is made again.

To outlast damage, a cache is a chain of SQLite files: memo-2.0.sqlite, memo-2.1.sqlite and so on.
Usually there is only the first. Writes go to the newest file, and when that is too damaged to take
them, a new one is started. Reads try every file, newest first. A damaged file is never replaced:
another run may have it open, and a look-up by key still reaches the entries beyond a bad page,
where a copy of the table would stop.
"""

import hashlib
import itertools
import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from xxhash import xxh3_64_digest

# A stored value is a checksum and then a payload. A payload is one of these tags and then the data.
_CHECKSUM_BYTES = 8
_BYTES_TAG = b"b"
_JSON_TAG = b"j"
_TABLE = "memo (id INTEGER PRIMARY KEY, value BLOB)"
_BUSY_TIMEOUT_SECONDS = 30
# A damaged schema gives the plain SQLITE_ERROR.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class ResultCache:
    """Results by key, kept in a folder that several runs may use at once.

    A value is bytes, or anything that JSON holds. A key is any number of parts, and two keys are
    the same if their `ascii()` is, so a part's type and its `repr` must not change.

    The methods raise `sqlite3.Error` or `OSError` if the disk is full or read-only.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._connections: dict[Path, sqlite3.Connection] = {}  # the newest file last
        self._uncommitted: dict[bytes, bytes] = {}  # payloads, by their key's digest
        self._checked_files: set[Path] = set()
        self._reported_files: set[Path] = set()
        self._open_chain()

    def get(self, *key: object) -> Any:
        """Return the value under a key, or `None` if there is none or it is damaged."""
        digest = _key_digest(key)
        payload = self._uncommitted.get(digest) or self._read(digest)
        if payload is None:
            return None
        data = payload[1:]
        return data if payload.startswith(_BYTES_TAG) else json.loads(data)

    def put(self, value: object, *key: object) -> None:
        """Set the value under a key. It is only in memory until the next `commit`."""
        if isinstance(value, bytes):
            payload = _BYTES_TAG + value
        else:
            payload = _JSON_TAG + json.dumps(value).encode()
        self._uncommitted[_key_digest(key)] = payload

    def commit(self) -> None:
        """Write the values that have been put since the last commit."""
        if not self._uncommitted:
            return
        rows = [
            (_row_id(digest), _checksum(digest, payload) + payload)
            for digest, payload in self._uncommitted.items()
        ]
        while not self._write(self._newest_file(), rows):
            self._open_chain(unwritable=self._newest_file())
        self._uncommitted.clear()

    def close(self) -> None:
        """Commit, and close the files."""
        try:
            self.commit()
        finally:
            for connection in self._connections.values():
                connection.close()

    def _newest_file(self) -> Path:
        return next(reversed(self._connections))

    def _read(self, digest: bytes) -> bytes | None:
        """Return a key's payload from the newest file in which it is sound."""
        query = "SELECT CAST(value AS BLOB) FROM memo WHERE id = ?"
        for path, connection in reversed(self._connections.items()):
            with self._surviving_damage(path):
                for (value,) in connection.execute(query, (_row_id(digest),)).fetchall():
                    stored: bytes = value or b""
                    payload = stored[_CHECKSUM_BYTES:]
                    if payload and stored.startswith(_checksum(digest, payload)):
                        return payload
                    self._report_damage(path, "an entry has changed")
        return None

    def _write(self, path: Path, rows: list[tuple[int, bytes]]) -> bool:
        """Write rows to a file in one transaction. Return false if it is too damaged for that."""
        connection = self._connections[path]
        with self._surviving_damage(path), connection:
            if path not in self._checked_files:
                _check_structure(connection)
                self._checked_files.add(path)
            connection.executemany("REPLACE INTO memo VALUES (?, ?)", rows)
            connection.commit()
            return True
        return False

    def _open_chain(self, unwritable: Path | None = None) -> None:
        """Open the files of the chain, and add one if the last does not open or is `unwritable`."""
        # SQLite does not wait for its turn when two processes set up one file.
        with FileLock(self._folder / "memo.lock"):
            last_is_writable = False
            for number in itertools.count():
                path = self._folder / f"memo-2.{number}.sqlite"
                if last_is_writable and not path.exists():
                    return
                if path not in self._connections:
                    self._open_file(path)
                last_is_writable = path in self._connections and path != unwritable

    def _open_file(self, path: Path) -> None:
        """Open or create a file, and add it to the connections unless it is too damaged."""
        is_new = not path.exists()
        connection = sqlite3.connect(path, _BUSY_TIMEOUT_SECONDS, check_same_thread=False)
        try:
            with self._surviving_damage(path):
                # With this, a file that was cut short opens, and gives what it still has.
                connection.execute("PRAGMA writable_schema = ON")
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    f"CREATE TABLE IF NOT EXISTS {_TABLE}"
                )
                self._connections[path] = connection
        finally:
            if path not in self._connections:
                connection.close()
        if is_new and path not in self._connections:  # or the chain would grow without end
            raise sqlite3.OperationalError(f"the disk does not keep {path.name} as it is written")

    @contextmanager
    def _surviving_damage(self, path: Path) -> Iterator[None]:
        """Leave the block with a warning, and no exception, if the file proves to be damaged."""
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not _is_damage(error):
                raise
            self._report_damage(path, error)

    def _report_damage(self, path: Path, cause: object) -> None:
        """Warn that a file is damaged, once for each file."""
        if path not in self._reported_files:
            self._reported_files.add(path)
            message = "%s is damaged (%s); the work that it has lost is done again"
            logging.getLogger(__name__).warning(message, path, cause)


def _is_damage(error: Exception) -> bool:
    """Say whether an error comes from a damaged file, as opposed to a full disk or a lock."""
    code = getattr(error, "sqlite_errorcode", None)
    if code is None:  # from `_check_structure`, or SQLite's message quotes damaged text
        return True
    primary_code = code & 0xFF
    return primary_code in _DAMAGE_CODES


def _check_structure(connection: sqlite3.Connection) -> None:
    """Raise `sqlite3.DatabaseError` if a file's tree of pages or its schema is damaged.

    Rows that are out of order raise nothing when read, and a write among them would hide others.
    """
    verdict = connection.execute("PRAGMA quick_check(1)").fetchall()
    schema = connection.execute("SELECT sql FROM sqlite_master").fetchall()
    if verdict != [("ok",)] or schema != [(f"CREATE TABLE {_TABLE}",)]:
        raise sqlite3.DatabaseError("its structure has changed")


def _key_digest(key: tuple[object, ...]) -> bytes:
    return hashlib.sha256(ascii(key).encode()).digest()[:16]


def _row_id(digest: bytes) -> int:
    """Return the id of a key's row, which is the first half of its digest.

    The checksum covers the whole digest, so two keys with one id cannot be taken for each other.
    """
    return int.from_bytes(digest[:8], signed=True)


def _checksum(digest: bytes, payload: bytes) -> bytes:
    return xxh3_64_digest(digest + payload)
