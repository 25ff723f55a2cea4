"""A copy of a flat FAISS index on a GPU. It is a cache: the index on the CPU stays whole."""

import threading
from typing import Any, Self

import faiss
import numpy as np
from numpy.typing import NDArray

from reelvec.runtimes.gpus import free_bytes

_SCRATCH_BYTES = 256 << 20  # FAISS would take 1.5 GiB from the encoder
_SPARE_BYTES = 1 << 30  # for the scratch, streams, cuBLAS and the kernels


class GpuCopy:
    """Its calls raise `RuntimeError` when the GPU is full."""

    max_count = 2048  # FAISS's limit on a GPU

    def __init__(self, index: Any, gpu_index: int) -> None:
        # FAISS raises if its vectors do not fit, but ends the process if its own setup does not.
        if free_bytes(gpu_index) < _SPARE_BYTES + 4 * index.ntotal * index.d:
            raise RuntimeError(f"cuda:{gpu_index} is out of memory")
        self._resources = faiss.StandardGpuResources()  # it must outlive the index
        self._resources.setTempMemory(_SCRATCH_BYTES)
        self._index = faiss.index_cpu_to_gpu(self._resources, gpu_index, index)
        self._lock = threading.Lock()  # resources serve one thread at a time, even to search

    @classmethod
    def of_vectors(cls, vectors: NDArray[np.float32], gpu_index: int) -> Self:
        copy = cls(faiss.IndexFlatIP(vectors.shape[1]), gpu_index)
        copy.add(vectors)
        return copy

    def add(self, vectors: NDArray[np.float32]) -> None:
        with self._lock:
            self._index.add(vectors)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        with self._lock:
            rows: NDArray[np.int64] = self._index.search(query[None], count)[1][0]
        return rows[rows >= 0]
