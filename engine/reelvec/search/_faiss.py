"""Exact search with FAISS, through a copy on a GPU when that pays."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import faiss
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from reelvec.runtimes._faiss_gpu import GpuCopy

GPU_ROWS = 50_000  # fewer are searched in about the time that a text takes to encode


class FaissIndex:
    """`find_gpu` is asked once, when a large index is searched a second time."""

    def __init__(self, dimension: int, find_gpu: Callable[[], int | None]) -> None:
        self._index = faiss.IndexFlatIP(dimension)
        self._find_gpu = find_gpu
        self._large_searches = 0
        self._copy: GpuCopy | None = None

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
                from reelvec.runtimes._faiss_gpu import GpuCopy

                self._copy = GpuCopy(self._index, gpu_index)
            if self._copy and count <= self._copy.max_count:
                return self._copy.nearest(query, count)
        except RuntimeError:  # the GPU is full, and the CPU has every row
            self._copy = None
        rows: NDArray[np.int64] = self._index.search(query[None], count)[1][0]
        return rows[rows >= 0]  # FAISS pads a short answer with -1
