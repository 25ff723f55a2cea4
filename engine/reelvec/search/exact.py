"""Exact search: the query is compared with every window, all of them held in memory.

A small store is searched only so. In a large one, this covers the windows that were written since
its approximate index was last updated.
"""

import math
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from reelvec.runtimes.gpus import Gpu
from reelvec.store.database import FILE_NAME, file_state
from reelvec.store.reader import StoreReader
from reelvec_kernels import top_k

if TYPE_CHECKING:
    from reelvec.runtimes._gpu_search import GpuIndexCopy

GPU_ROWS = 50_000  # fewer are searched on a CPU in about the time that a text takes to encode
_CANDIDATES_PER_HIT = 2  # as some are of one file, or of a deleted one

Vectors = NDArray[np.float32]
Integers = NDArray[np.int64]
FindGpu = Callable[[], Gpu | None]  # returns a GPU that may be used, if there is one


class Wanted(NamedTuple):
    """What an index is asked for."""

    hits: int  # how many
    moments: bool  # whether each window is a hit. Otherwise only the best one of a file is
    samplings: Integers | None  # the only ones whose windows may be proposed, each named once


class Candidates(NamedTuple):
    """The windows that an index proposes for a query."""

    ids: list[int]
    has_more: bool  # whether asking for more could find further windows
    bound: float  # about the best score that those may have


class ExactIndex:
    """A store's windows past the id `after`, held in memory and kept in step with the store.

    A store never changes a window, nor gives an id out twice. But a backup that is restored takes
    the store back in time, and what is indexed next gets the ids of other windows. So whenever the
    database's file has changed, the windows in memory are compared with the stored ones.
    """

    def __init__(self, backend: str, dimension: int, find_gpu: FindGpu, after: int) -> None:
        self._matrix = MirroredMatrix(backend, dimension, find_gpu)
        self._after = after
        self._newest = after
        self._ids = array("q")  # the window id of each row of the matrix
        self._samplings = array("q")  # and its sampling
        self._fingerprint = xxh3_64()  # of all windows held
        self._seen_state: object = None  # the database's, at the last comparison
        self._trusted_state: object = None  # one that needs no further comparison

    def __len__(self) -> int:
        return len(self._ids)

    def candidates(self, store: StoreReader, query: Vectors, wanted: Wanted) -> Candidates:
        """Return the best windows, a few more than the wanted hits. The index must not be empty."""
        count = _CANDIDATES_PER_HIT * wanted.hits
        if wanted.samplings is None:
            rows = self._matrix.nearest(query, min(count, len(self)))
        else:
            passes = np.isin(np.frombuffer(self._samplings, np.int64), wanted.samplings)
            rows = np.flatnonzero(passes)
            if len(rows) >= count:
                rows = self._matrix.nearest(query, len(self))
                rows = rows[passes[rows]]
        ids = np.frombuffer(self._ids, np.int64)[rows[:count]].tolist()
        has_more = len(ids) == count
        last_vector = store.window_vector(ids[-1]) if has_more else None
        bound = math.inf if last_vector is None else float(last_vector @ query)
        return Candidates(ids, has_more, bound)

    def add_new_windows(self, store: StoreReader) -> None:
        newest = store.newest_window()
        if newest <= self._newest:
            return
        for block in store.windows_after(self._newest):
            self._matrix.add(block.vectors)
            self._ids.extend(block.ids)
            self._samplings.extend(block.samplings)
        _hash_windows(store, self._fingerprint, self._newest, newest)
        self._newest = newest

    def agrees_with(self, store: StoreReader) -> bool:
        """Say whether the store has the very windows that are held here, and perhaps later ones."""
        if store.newest_window() < self._newest:
            return False
        # SQLite's own restore may write only to the log, but it raises the schema's version.
        schema_version = store.schema_version()
        state = file_state(store.folder / FILE_NAME), schema_version
        if state == self._trusted_state:
            return True
        # The file may have been replaced since this snapshot began, unless it was seen before.
        self._trusted_state = state if state == self._seen_state else None
        self._seen_state = state
        stored = xxh3_64()
        _hash_windows(store, stored, self._after, self._newest)
        return stored.digest() == self._fingerprint.digest()


class _Matrix(Protocol):
    """Vectors that can be searched. Rows are numbered in the order in which they were added."""

    def add(self, vectors: Vectors) -> None: ...

    def vectors(self) -> Vectors:
        """Return all rows, of which there must be some. The array is valid until the next `add`."""

    def nearest(self, query: Vectors, count: int) -> Integers:
        """Return the rows with the largest inner products. `count` is from 1 to the row count."""


class _NumpyIndex:
    """A `_Matrix` that needs no optional library."""

    def __init__(self) -> None:
        self._blocks: list[Vectors] = []

    def add(self, vectors: Vectors) -> None:
        self._blocks.append(vectors)

    def vectors(self) -> Vectors:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]
        return self._blocks[0]

    def nearest(self, query: Vectors, count: int) -> Integers:
        _, rows = top_k(query[None], self.vectors(), count)
        best_rows: Integers = rows[0]
        return best_rows


class _FaissIndex:
    """A `_Matrix` in FAISS's flat index."""

    def __init__(self, dimension: int) -> None:
        import faiss

        self._index = faiss.IndexFlatIP(dimension)

    def add(self, vectors: Vectors) -> None:
        self._index.add(vectors)

    def vectors(self) -> Vectors:
        import faiss

        index = self._index
        numbers: Vectors = faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d)  # no copy
        return numbers.reshape(index.ntotal, index.d)

    def nearest(self, query: Vectors, count: int) -> Integers:
        _, [rows] = self._index.search(query[None], count)
        found: Integers = rows[rows >= 0]  # FAISS pads a short answer with -1
        return found


class MirroredMatrix:
    """A `_Matrix` in the host's memory, which is searched through a copy on a GPU when that pays.

    `find_gpu` is asked once, when a large matrix is searched a second time. If the GPU is full, the
    copy is dropped, and the CPU answers.
    """

    def __init__(self, backend: str, dimension: int, find_gpu: FindGpu) -> None:
        self._on_host: _Matrix = _FaissIndex(dimension) if backend == "faiss" else _NumpyIndex()
        self._find_gpu = find_gpu
        self._row_count = 0
        self._large_searches = 0
        self._copy: GpuIndexCopy | None = None

    def add(self, vectors: Vectors) -> None:
        self._on_host.add(vectors)
        self._row_count += len(vectors)
        try:
            if self._copy:
                self._copy.add(vectors)
        except RuntimeError:
            self._copy = None

    def nearest(self, query: Vectors, count: int) -> Integers:
        if self._row_count >= GPU_ROWS:
            self._large_searches += 1
        try:
            if self._large_searches == 2:
                self._copy_to_gpu()
            if self._copy:
                return self._copy.nearest(query, count)
        except RuntimeError:
            self._copy = None
        return self._on_host.nearest(query, count)

    def _copy_to_gpu(self) -> None:
        if gpu := self._find_gpu():
            from reelvec.runtimes._gpu_search import GpuIndexCopy

            self._copy = GpuIndexCopy(self._on_host.vectors(), gpu)


def _hash_windows(store: StoreReader, fingerprint: xxh3_64, after: int, last: int) -> None:
    """Add to a fingerprint the windows whose ids are past `after`, up to `last`."""
    for window, checksum in store.window_checksums(after, last):
        fingerprint.update(window.to_bytes(8) + checksum)
