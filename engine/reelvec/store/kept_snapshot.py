"""A connection that is kept from one search to the next, for as long as the store is at rest."""

import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from reelvec.store.database import (
    FILE_NAME,
    FileState,
    connect_unlocked,
    file_state,
    has_open_log,
    store_errors,
)
from reelvec.store.reader import StoreReader, snapshot

ResultT = TypeVar("ResultT")
REST_SECONDS = 2  # the coarsest step of a file system's clock, within which a write may not show
_KEPT_CACHE_KIB = 24_000


class KeptSnapshot:
    """Reads a store again and again, through one connection for as long as the store is at rest.

    Opening a database takes longer than a search. But an ordinary connection that stays open keeps
    the files of SQLite's log alive, and a backup that is copied over the store then reads as
    damaged. So this one has no log and takes no lock. What it reads counts only if the log was
    empty and the database's file has not changed meanwhile. It serves one caller at a time.
    """

    def __init__(self) -> None:
        self._reader: StoreReader | None = None
        self._state: FileState | None = None  # the database's, when the reader was opened

    def close(self) -> None:
        if self._reader:
            self._reader.connection.close()
        self._reader = None

    def read(
        self, folder: Path, action: Callable[[StoreReader], ResultT], undo: Callable[[], None]
    ) -> ResultT:
        """Return what an action makes of the store as it is now.

        If the store changes under the action, `undo` must drop whatever that has kept. It is then
        run again, on a `snapshot`.
        """
        file = folder / FILE_NAME
        has_log = has_open_log(folder)  # first, as a log is emptied into the database
        state = file_state(file)
        if state != self._state:
            self.close()
        has_rested = state is not None and time.time() - state.ctime_ns / 1e9 >= REST_SECONDS
        if has_rested and not has_log:
            self._state = state
            try:
                with store_errors(folder):
                    self._reader = self._reader or _open_unlocked(folder)
                    if self._reader:
                        result = action(self._reader)
                        if file_state(file) == state:
                            return result
            except Exception:
                if file_state(file) == state:
                    raise
            undo()
        with snapshot(folder) as reader:
            return action(reader)


def _open_unlocked(folder: Path) -> StoreReader | None:
    """Return a reader for a `KeptSnapshot`, or None if nothing was ever indexed into the folder."""
    connection = connect_unlocked(folder)
    if connection is None:
        return None
    reader = StoreReader(connection, folder)
    weakref.finalize(reader, connection.close)
    connection.execute(f"PRAGMA cache_size = -{_KEPT_CACHE_KIB}")
    connection.execute("BEGIN")
    return reader if reader.settings() else None
