"""What a search needs from a vector index, and the plain one that needs no extra."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec_kernels import top_k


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
        from reelvec.search._faiss import FaissIndex

        return FaissIndex(dimension, find_gpu)
    return PlainIndex()
