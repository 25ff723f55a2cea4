"""Pooling and scoring in plain fp32 NumPy: the CPU path, and the measure of any faster one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SCORES_PER_CHUNK = 1 << 22


def unit_length(vectors: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Scale the last axis to length 1, as float32. A zero vector stays zero."""
    values = vectors.astype(np.float32, copy=False)
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values / np.where(lengths > 0, lengths, 1), np.float32)


def pool(frames: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Return the mean of raw frame vectors [N, D] at unit length, float32 [D]."""
    return unit_length(frames.mean(axis=0, dtype=np.float32))


def top_k(
    queries: NDArray[np.float32], candidates: NDArray[np.float32], k: int
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return each query's best inner products and their rows, both [Q, min(k, C)], best first.

    Of equal scores the lower row wins. The whole score matrix is never held.
    """
    k = min(k, len(candidates))
    scores = np.empty((len(queries), k), np.float32)
    rows = np.empty((len(queries), k), np.int64)
    step = max(1, _SCORES_PER_CHUNK // max(len(candidates), 1))
    for start in range(0, len(queries) if k else 0, step):
        for index, products in enumerate(queries[start : start + step] @ candidates.T, start):
            contenders = np.flatnonzero(products >= np.partition(products, -k)[-k])
            rows[index] = contenders[np.argsort(-products[contenders], kind="stable")[:k]]
            scores[index] = products[rows[index]]
    return scores, rows
