"""The folder that keeps a run's replies and OCR, so that nothing is paid for twice."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from reelvec.errors import ReelvecError
from reelvec.io.cache import ResultCache


def work_folder(out: Path) -> Path:
    return out.with_name(out.name + ".cache")


@contextmanager
def open_cache(folder: Path) -> Iterator[ResultCache]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(ResultCache(folder)) as memo:
            yield memo
    except sqlite3.Error as error:
        advice = "is the disk full or read-only? Finished work is kept"
        raise ReelvecError(f"cannot use the cache {folder}: {error}; {advice}") from error


class Once:
    """Those who want one key at one time share one task."""

    def __init__(self) -> None:
        self._running: dict[object, asyncio.Future[Any]] = {}

    async def __call__(self, key: object, work: Callable[[], Awaitable[Any]]) -> Any:
        if key not in self._running:
            self._running[key] = task = asyncio.ensure_future(work())
            task.add_done_callback(lambda _: self._running.pop(key))
        return await self._running[key]
