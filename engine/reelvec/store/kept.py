"""The snapshots of an engine's searches."""

from contextlib import AbstractContextManager
from pathlib import Path

from reelvec.store.reader import Reader, snapshot


class KeptConnection:
    """Opens the store anew for each search.

    A connection that stayed open would keep SQLite's log and its index alive. Every process would
    then apply them to a backup that is copied over the database, and find it damaged.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def close(self) -> None:
        """Nothing is open between searches."""

    def snapshot(self) -> AbstractContextManager[Reader]:
        return snapshot(self._folder)
