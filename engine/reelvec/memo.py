"""Small results that a later run should not pay for again, by all that decides them."""

import hashlib
import json
import sqlite3
from pathlib import Path
from typing import Any


class Memo:
    """Values are bytes, or anything that JSON holds. They last from the next `commit`."""

    def __init__(self, folder: Path) -> None:
        self._connection = sqlite3.connect(folder / "memo-1.sqlite", 30, check_same_thread=False)
        self._connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS memo (key BLOB PRIMARY KEY, value)"
        )
        self._new: dict[bytes, str | bytes] = {}

    def close(self) -> None:
        try:
            self.commit()
        finally:
            self._connection.close()

    def get(self, *key: object) -> Any:
        digest = _digest(key)
        value = self._new.get(digest)
        if value is None:
            query = "SELECT value FROM memo WHERE key = ?"
            [value] = self._connection.execute(query, (digest,)).fetchone() or [None]
        return json.loads(value) if isinstance(value, str) else value

    def put(self, value: object, *key: object) -> None:
        self._new[_digest(key)] = value if isinstance(value, bytes) else json.dumps(value)

    def commit(self) -> None:
        with self._connection:
            self._connection.executemany("REPLACE INTO memo VALUES (?, ?)", self._new.items())
        self._new.clear()


def _digest(key: tuple[object, ...]) -> bytes:
    return hashlib.sha256(ascii(key).encode()).digest()[:16]
