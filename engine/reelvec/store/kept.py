"""A connection that stays open between searches: opening one is a third of a search's time."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reelvec.store.database import FILE_NAME, FORMAT_VERSION, connect, store_errors
from reelvec.store.reader import Reader, snapshot


class KeptConnection:
    """It holds no snapshot between uses, and so holds no writer up. One caller at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._connection: sqlite3.Connection | None = None
        self._file: object = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._file = None

    @contextmanager
    def snapshot(self) -> Iterator[Reader]:
        with store_errors(self._folder):
            if connection := self._current():
                connection.execute("BEGIN")
                try:
                    if (reader := Reader(connection, self._folder)).settings():
                        yield reader
                        return
                finally:
                    connection.rollback()
        with snapshot(self._folder) as reader:
            yield reader

    def _current(self) -> sqlite3.Connection | None:
        """A store may have been replaced. One that is read-only or of an older format is opened in
        a way that would not see later changes, so it is not kept."""
        file = None
        with suppress(OSError):
            status = os.stat(self._folder / FILE_NAME)
            file = status.st_ino, status.st_size, status.st_mtime_ns
        if file != self._file:
            self.close()
            connection = connect(self._folder) if os.access(self._folder, os.W_OK) else None
            self._connection, self._file = connection, file
            if connection and connection.execute("PRAGMA user_version").fetchone() != (
                FORMAT_VERSION,
            ):
                self.close()
            elif not connection:
                self._file = None
        return self._connection
