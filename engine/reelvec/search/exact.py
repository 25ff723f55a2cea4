"""What a search needs from a vector index, and the plain one that needs no extra."""

import importlib
import os
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from reelvec.store.database import FILE_NAME
from reelvec.store.reader import StoreReader
from reelvec_kernels import top_k

if TYPE_CHECKING:
    from reelvec.runtimes.gpus import GpuIndexCopy


class VectorIndex(Protocol):
    """Rows are numbered in the order in which they were added."""

    def add(self, vectors: NDArray[np.float32]) -> None: ...

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        """Return the rows with the largest inner products. `count` is from 1 to the row count."""


class PlainIndex:
    def __init__(self) -> None:
        self._blocks: list[NDArray[np.float32]] = []

    def add(self, vectors: NDArray[np.float32]) -> None:
        self._blocks.append(vectors)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]
        rows: NDArray[np.int64] = top_k(query[None], self._blocks[0], count)[1][0]
        return rows


def open_index(backend: str, dimension: int, find_gpu: Callable[[], int | None]) -> VectorIndex:
    if backend == "faiss":
        return FaissIndex(dimension, find_gpu)
    return PlainIndex()


# MERGED: Exact search with FAISS, through a copy on a GPU when that pays.

GPU_ROWS = 50_000  # fewer are searched in about the time that a text takes to encode


class FaissIndex:
    """`find_gpu` is asked once, when a large index is searched a second time."""

    def __init__(self, dimension: int, find_gpu: Callable[[], int | None]) -> None:
        self._index = importlib.import_module("faiss").IndexFlatIP(dimension)
        self._find_gpu = find_gpu
        self._large_searches = 0
        self._copy: GpuIndexCopy | None = None

    def add(self, vectors: NDArray[np.float32]) -> None:
        self._index.add(vectors)
        try:
            if self._copy:
                self._copy.add(vectors)
        except RuntimeError:
            self._copy = None

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        self._large_searches += self._index.ntotal >= GPU_ROWS
        try:
            if self._large_searches == 2 and (gpu_index := self._find_gpu()) is not None:
                from reelvec.runtimes.gpus import GpuIndexCopy

                self._copy = GpuIndexCopy(self._index, gpu_index)
            if self._copy and count <= self._copy.max_count:
                return self._copy.nearest(query, count)
        except RuntimeError:  # the GPU is full, and the CPU has every row
            self._copy = None
        rows: NDArray[np.int64] = self._index.search(query[None], count)[1][0]
        return rows[rows >= 0]  # FAISS pads a short answer with -1


# MERGED: The windows that no approximate index covers.


class Tail:
    """An exact index of the windows past the id `after`.

    A store never changes a window, nor gives an id out twice. But a backup that is restored takes
    the store back in time, and what is indexed next gets the ids of other windows. So whenever the
    database's file has changed, the windows in memory are compared with the stored ones.
    """

    def __init__(self, index: VectorIndex, after: int) -> None:
        self._index = index
        self._after = after
        self._newest = after
        self._ids = array("q")  # window id by row of the index
        self._fingerprint = xxh3_64()
        self._seen_state: object = None
        self._compared_state: object = None

    def __len__(self) -> int:
        return len(self._ids)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        """Return the ids of up to `count` windows, best first. There must be at least one."""
        rows = self._index.nearest(query, min(count, len(self)))
        return np.frombuffer(self._ids, np.int64)[rows]

    def add_new_windows(self, store: StoreReader) -> None:
        newest = store.newest_window()
        if newest > self._newest:
            for ids, vectors in store.windows_after(self._newest):
                self._index.add(vectors)
                self._ids.extend(ids)
            _hash_windows(store, self._fingerprint, self._newest, newest)
            self._newest = newest

    def agrees_with(self, store: StoreReader) -> bool:
        """Say whether the store has the very windows that are held here, and perhaps later ones."""
        if store.newest_window() < self._newest:
            return False
        state = _database_state(store)
        if state == self._compared_state:
            return True
        # The file may have been replaced since this snapshot began, unless it was seen before.
        self._compared_state = state if state == self._seen_state else None
        self._seen_state = state
        stored = xxh3_64()
        _hash_windows(store, stored, self._after, self._newest)
        return stored.digest() == self._fingerprint.digest()


def file_state(path: Path) -> tuple[int, ...] | None:
    """Return what changes when a file is written or replaced, even if its time is put back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _database_state(store: StoreReader) -> object:
    """SQLite's own restore may write only to the log, but it raises the schema's version."""
    [schema_version] = store.connection.execute("PRAGMA schema_version").fetchone()
    return file_state(store.folder / FILE_NAME), schema_version


def _hash_windows(store: StoreReader, fingerprint: xxh3_64, after: int, last: int) -> None:
    query = """SELECT id, CAST(coalesce(checksum, vector) AS BLOB) FROM windows
        WHERE id > ? AND id <= ? ORDER BY id"""
    for window, content in store.connection.execute(query, (after, last)):
        fingerprint.update(window.to_bytes(8) + content)
