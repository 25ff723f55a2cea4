"""The approximate index: FAISS's inverted lists of 8-bit codes, in a file of its own."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from numpy.typing import NDArray

_SAMPLES_PER_LIST = 40  # FAISS's least
_ITERATIONS = 8


def lists_for(rows: int) -> int:
    """Ranking the lists and scanning a few of them then cost about the same."""
    return max(1, min(round(2 * math.sqrt(rows)), rows // _SAMPLES_PER_LIST))


def samples_for(rows: int) -> int:
    return min(rows, lists_for(rows) * _SAMPLES_PER_LIST)


class IvfIndex:
    """Its labels are window ids. Its calls raise `RuntimeError` for a file that is damaged."""

    def __init__(self, index: Any, is_mapped: bool = False) -> None:
        self._index = index
        self.is_mapped = is_mapped
        self.lists: int = index.nlist

    @classmethod
    def trained(cls, sample: NDArray[np.float32], rows: int) -> Self:
        quantizer = faiss.IndexFlatIP(width := sample.shape[1])
        eight_bits, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        index = faiss.IndexIVFScalarQuantizer(quantizer, width, lists_for(rows), eight_bits, metric)
        index.by_residual = False
        index.cp.niter, index.cp.spherical, index.cp.min_points_per_centroid = _ITERATIONS, True, 1
        index.sq.rangestat_arg = 0.1  # room for later vectors beyond the sample's range
        index.train(sample)
        return cls(index)

    @classmethod
    def open(cls, path: Path, in_memory: bool = False) -> Self:
        """Of a file that is mapped, only the lists that searches visit are ever read.

        One `in_memory` can be changed, and outlasts whatever happens to its file.
        """
        with path.open("rb") as file:
            if in_memory:
                return cls(faiss.read_index(faiss.PyCallbackIOReader(file.read)))
            # FAISS takes only names in UTF-8.
            name = str(path) if str(path).isascii() else f"/dev/fd/{file.fileno()}"
            return cls(faiss.read_index(name, faiss.IO_FLAG_MMAP_IFC), is_mapped=True)

    @property
    def rows(self) -> int:
        return int(self._index.ntotal)

    @property
    def head_size(self) -> int:
        """The bytes of its file before the lists, or a few more: centroids, ranges and sizes."""
        return int((self.lists + 2) * (4 * self._index.d + 16) + 4096)

    def add(self, ids: list[int], vectors: NDArray[np.float32]) -> None:
        self._index.add_with_ids(vectors, np.array(ids, np.int64))

    def keep_only(self, ids: Iterable[int]) -> None:
        kept = faiss.IDSelectorBatch(np.fromiter(ids, np.int64))
        self._index.remove_ids(faiss.IDSelectorNot(kept))

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))
            file.flush()
            os.fsync(file.fileno())

    def nearest(
        self, queries: NDArray[np.float32], count: int, probes: int, among: list[int] | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return rough scores and window ids [queries, count], the ids padded with -1."""
        options = faiss.SearchParametersIVF()
        options.nprobe = min(probes, self.lists)
        if among is not None:
            options.sel = selector = faiss.IDSelectorBatch(np.array(among, np.int64))  # noqa: F841
        scores, ids = self._index.search(queries, count, params=options)
        return scores, ids
