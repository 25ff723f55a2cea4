"""Exact search with FAISS."""

import faiss
import numpy as np
from numpy.typing import NDArray


class FaissIndex:
    def __init__(self, dimension: int) -> None:
        self._index = faiss.IndexFlatIP(dimension)

    def add(self, vectors: NDArray[np.float32]) -> None:
        self._index.add(vectors)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        rows: NDArray[np.int64] = self._index.search(query[None], count)[1][0]
        return rows[rows >= 0]  # FAISS pads a short answer with -1
