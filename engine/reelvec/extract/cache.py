"""The cache of a run: replies, image surveys and OCR are kept, so that none is paid for twice."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from reelvec.errors import ReelvecError
from reelvec.io.cache import ResultCache
from reelvec.system import usable_cores

T = TypeVar("T")
_MAX_THREADS = 32


def work_folder(out: Path) -> Path:
    """Return the folder beside an output file that holds its lock, and by default its cache."""
    return out.with_name(out.name + ".cache")


@contextmanager
def open_cache(folder: Path) -> Iterator[ResultCache]:
    """Open the cache in `folder`. A database error inside the block becomes a `ReelvecError`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(ResultCache(folder)) as cache:
            yield cache
    except sqlite3.Error as error:
        advice = "is the disk full or read-only? Finished work is kept"
        raise ReelvecError(f"cannot use the cache {folder}: {error}; {advice}") from error


class SingleFlight:
    """Work that is in progress, by key. Callers who want the same key at once share one task."""

    def __init__(self) -> None:
        self._running: dict[object, asyncio.Future[Any]] = {}

    async def run(self, key: object, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._running:
            new_task = asyncio.ensure_future(work())
            new_task.add_done_callback(lambda _: self._running.pop(key))
            self._running[key] = new_task
        task: asyncio.Future[T] = self._running[key]
        return await task


class CachingThreadPool:
    """A thread for each core, for blocking work whose results may be kept in the cache."""

    def __init__(self, cache: ResultCache) -> None:
        self._cache = cache
        self._in_flight = SingleFlight()
        thread_count = min(usable_cores(), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(thread_count)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def run(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.wrap_future(self._threads.submit(work, *arguments))

    async def run_cached(
        self, key: tuple[object, ...], work: Callable[..., Any], *arguments: object
    ) -> Any:
        """Return the cached result for `key`, or else run `work` and keep what it returns.

        Results are kept as JSON, so a tuple may come back as a list.
        """
        cached = self._cache.get(*key)
        if cached is not None:
            return cached

        async def run_and_keep() -> Any:
            result = await self.run(work, *arguments)
            self._cache.put(result, *key)
            self._cache.commit()
            return result

        return await self._in_flight.run(key, run_and_keep)
