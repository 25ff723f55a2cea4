"""Read a store. Any number of readers may work beside the one writer."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import StoreError
from reelvec.media.files import Stamp
from reelvec.models.card import ModelCard
from reelvec.store.database import FILE_NAME, FORMAT_VERSION, connect, store_errors

FRAME_DTYPE, WINDOW_DTYPE = np.dtype("<f2"), np.dtype("<f4")
Backends = list[str] | None  # whose vectors may be taken; None for any
_ROWS_PER_READ = 4096
_FRAMES = """FROM frames JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
    WHERE sha256 = :digest AND description = :recipe AND (:backends IS NULL OR backend IN (
        SELECT id FROM backends WHERE name IN (SELECT value FROM json_each(:backends))))"""


@dataclass(frozen=True)
class Settings:
    """The model and frame count of the latest indexing run: the defaults for the next."""

    store_id: str
    card: ModelCard
    frames: int

    def check_space(self, card: ModelCard, folder: Path) -> None:
        if card.recipe != self.card.recipe:  # other preprocessing gives other vectors too
            theirs = "an earlier version of " if card.name == self.card.name else ""
            raise StoreError(
                f"the store {folder} was built with {theirs}{self.card.name}, whose vectors cannot "
                f"be compared with those of {card.name}: use that model, or another store"
            )


@dataclass(frozen=True)
class Item:
    """What is remembered of a path. `sampling`, `recipe` and `frames` are None when inactive."""

    stamp: Stamp
    digest: bytes | None
    sampling: int | None
    recipe: str | None
    frames: int | None
    failure: str | None
    failed_with: str | None


@dataclass(frozen=True)
class StoredWindow:
    """A window of one file that is in the results."""

    id: int
    path: str
    start_us: int
    vector: NDArray[np.float32]


class Reader:
    def __init__(self, connection: sqlite3.Connection, folder: Path) -> None:
        self.connection = connection
        self.folder = folder

    def settings(self) -> Settings | None:
        values = dict(self.connection.execute("SELECT key, value FROM settings"))
        if not values:
            return None
        try:
            card = ModelCard.from_json(values["card"])
            return Settings(values["id"], card, int(values["frames"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StoreError(f"the store {self.folder} has damaged settings: {error!r}") from error

    def item(self, path: str) -> Item | None:
        row = self.connection.execute(
            """SELECT size, mtime_ns, sha256, sampling, description, frames, failure, failed_with
            FROM items LEFT JOIN contents ON contents.id = items.content
            LEFT JOIN samplings ON samplings.id = sampling LEFT JOIN recipes ON recipes.id = recipe
            WHERE path = ?""",
            (os.fsencode(path),),
        ).fetchone()
        return Item(Stamp(*row[:2]), *row[2:]) if row else None

    def paths_under(self, folder: str) -> list[str]:
        """Return the files below `folder` that are in the results, or known to be bad."""
        prefix = os.fsencode(os.path.join(folder, ""))
        rows = self.connection.execute(
            """SELECT path FROM items WHERE path >= ? AND path < ?
            AND (sampling IS NOT NULL OR failure IS NOT NULL)""",
            (prefix, prefix[:-1] + bytes([prefix[-1] + 1])),
        )
        return [os.fsdecode(path) for (path,) in rows]

    def find_sampling(self, digest: bytes, recipe: str, frames: int | None = None) -> int | None:
        """With no `frames`, return the latest at any count."""
        row = self.connection.execute(
            """SELECT samplings.id FROM samplings
            JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
            WHERE sha256 = ? AND description = ? AND frames = coalesce(?, frames)
            ORDER BY samplings.id DESC""",
            (digest, recipe, frames),
        ).fetchone()
        return row[0] if row else None

    def frame_times(self, digest: bytes, recipe: str, backends: Backends = None) -> set[int]:
        """Return the times of the frames of this content that have a vector."""
        values = {"digest": digest, "recipe": recipe, "backends": backends and json.dumps(backends)}
        return {time for (time,) in self.connection.execute(f"SELECT time_us {_FRAMES}", values)}

    def frame_vectors(
        self, digest: bytes, recipe: str, times_us: Iterable[int], backends: Backends = None
    ) -> NDArray[np.float16]:
        """Return raw vectors [N, D], a row for each time. Of several backends the first counts."""
        values = {"digest": digest, "recipe": recipe, "backends": backends and json.dumps(backends)}
        rows = self.connection.execute(
            f"""SELECT (SELECT vector {_FRAMES} AND time_us = wanted.value ORDER BY frames.id)
            FROM json_each(:times) AS wanted ORDER BY wanted.key""",
            values | {"times": json.dumps(list(times_us))},
        )
        return self._matrix([vector for (vector,) in rows], FRAME_DTYPE)

    def window_frames(self, window: int) -> tuple[list[int], NDArray[np.float16] | None]:
        """Return the times and raw vectors that a window was pooled from, if it has frames."""
        text, digest, recipe = self.connection.execute(
            """SELECT times_us, sha256, description FROM windows
            JOIN samplings ON samplings.id = sampling JOIN recipes ON recipes.id = recipe
            LEFT JOIN contents ON contents.id = content WHERE windows.id = ?""",
            (window,),
        ).fetchone()
        times: list[int] = json.loads(text)
        return times, self.frame_vectors(digest, recipe, times) if times else None

    def windows_after(self, window: int) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Yield the ids and vectors of later windows in blocks, in the results or not."""
        query = "SELECT id, vector FROM windows WHERE id > ? ORDER BY id"
        cursor = self.connection.execute(query, (window,))
        while rows := cursor.fetchmany(_ROWS_PER_READ):
            yield [row[0] for row in rows], self._matrix([row[1] for row in rows], WINDOW_DTYPE)

    def newest_window(self) -> int:
        return self.connection.execute("SELECT max(id) FROM windows").fetchone()[0] or 0

    def active_windows(self, ids: list[int]) -> list[StoredWindow]:
        """Return these windows, once for each file that they now stand for."""
        rows = self.connection.execute(
            """SELECT windows.id, path, start_us, vector FROM windows JOIN items USING (sampling)
            WHERE windows.id IN (SELECT value FROM json_each(?))""",
            (json.dumps(ids),),
        )
        return [
            StoredWindow(window, os.fsdecode(path), start, np.frombuffer(vector, WINDOW_DTYPE))
            for window, path, start, vector in rows
        ]

    def info(self) -> dict[str, Any]:
        settings = self.settings()
        assert settings
        counts = {
            "files": "items WHERE sampling IS NOT NULL",
            "windows": "windows JOIN items USING (sampling)",
            "frame_vectors": "frames",
            "failed_files": "items WHERE failure IS NOT NULL",
        }
        return {
            "store": str(self.folder),
            "format": FORMAT_VERSION,
            "model": settings.card.name,
            "space": settings.card.space,
            "dimension": settings.card.dimension,
            "frames": settings.frames,
            "preset": json.loads(settings.card.recipe)["preset"],
            **{
                name: self.connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]
                for name, rows in counts.items()
            },
            "backends": [row[0] for row in self.connection.execute("SELECT name FROM backends")],
            "bytes": sum(file.stat().st_size for file in self.folder.glob(f"{FILE_NAME}*")),
        }

    def _matrix(self, blobs: list[bytes], dtype: np.dtype[Any]) -> NDArray[Any]:
        if all(blobs) and len({len(blob) for blob in blobs}) == 1:
            return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), -1)
        raise StoreError(f"the store {self.folder} is damaged: a vector is missing or cut short")


@contextmanager
def snapshot_if_any(folder: Path | None) -> Iterator[Reader | None]:
    """Yield a reader that sees the store as it is now, or None if nothing was ever indexed."""
    if folder is None:
        yield None
        return
    with store_errors(folder):
        connection = connect(folder)
        if connection is None:
            yield None
            return
        with closing(connection):
            connection.execute("BEGIN")
            reader = Reader(connection, folder)
            yield reader if reader.settings() else None


@contextmanager
def snapshot(folder: Path) -> Iterator[Reader]:
    """Yield a reader that sees the store as it is now, whatever is written meanwhile."""
    with snapshot_if_any(folder) as reader:
        if reader is None:
            raise StoreError(f"there is no store in {folder}: make one with `reelvec index`")
        yield reader
