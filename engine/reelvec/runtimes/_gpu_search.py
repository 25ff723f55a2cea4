"""Exact search on a GPU: a matrix product in torch, and the best of its scores."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from reelvec.runtimes.gpus import Gpu, free_bytes

_SPARE_BYTES = 1 << 30  # for the scores, cuBLAS and the encoder's batches
_SMALL_BLOCK_ROWS = 1 << 14


class GpuIndexCopy:
    """A copy of an index's vectors on a GPU. It is only a cache: the CPU's index stays whole.

    Making one, and each of its methods, raises `RuntimeError` when the GPU is full. It serves one
    caller at a time.
    """

    def __init__(self, vectors: NDArray[np.float32], gpu: Gpu) -> None:
        if free_bytes(gpu.index) < vectors.nbytes + _SPARE_BYTES:
            raise RuntimeError(f"{gpu.device} is out of memory")
        self._device = gpu.device
        self._blocks = [torch.tensor(vectors, device=self._device)]

    def add(self, vectors: NDArray[np.float32]) -> None:
        """Append rows. They join only a small block, since joining needs room for a second copy."""
        block = torch.tensor(vectors, device=self._device)
        if len(self._blocks[-1]) < _SMALL_BLOCK_ROWS:
            self._blocks[-1] = torch.cat([self._blocks[-1], block])
        else:
            self._blocks.append(block)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        """Return the rows of the `count` best inner products with `query` [D], best first.

        As in `reelvec_kernels.top_k`, the lower row wins a tie, and NaN ranks last.
        """
        query_on_gpu = torch.tensor(query, device=self._device)
        scores = torch.cat([block @ query_on_gpu for block in self._blocks])
        scores.masked_fill_(scores.isnan(), -math.inf)
        # `topk` alone would break ties in any order, so two pages of hits could overlap.
        last_score = scores.topk(count).values[-1]
        contenders = (scores >= last_score).nonzero().flatten()
        order = scores[contenders].argsort(descending=True, stable=True)
        return contenders[order[:count]].cpu().numpy()
