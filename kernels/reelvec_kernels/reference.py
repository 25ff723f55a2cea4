"""Pooling and scoring in plain fp32 NumPy: the CPU path, and the measure of any faster one."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FUSED_WIDTH = 2048  # what a warp of the GPU's kernel holds in its registers
_SCORES_PER_CHUNK = 1 << 22


def unit_length(vectors: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Scale the last axis to length 1, as float32. A zero vector stays zero."""
    values = vectors.astype(np.float32, copy=False)
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values / np.where(lengths > 0, lengths, 1), np.float32)


def pool(frames: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Return the mean of raw frame vectors [N, D] at unit length, float32 [D]."""
    return unit_length(frames.mean(axis=0, dtype=np.float32))


def pool_videos(
    frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64], *, normalise_frames: bool = False
) -> NDArray[np.float32]:
    """Pool video v from `frames[offsets[v] : offsets[v + 1]]`, or to zero if that is empty."""
    check_offsets(offsets, len(frames))
    pooled = np.zeros((len(offsets) - 1, frames.shape[1]), np.float32)
    for row, (start, end) in zip(pooled, pairwise(offsets.tolist()), strict=True):
        if end > start:
            row[:] = pool(unit_length(frames[start:end]) if normalise_frames else frames[start:end])
    return pooled


def score_videos(
    frames: NDArray[np.floating[Any]],
    offsets: NDArray[np.int64],
    texts: NDArray[np.float32],
    k: int,
    *,
    normalise_frames: bool = False,
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return each video's `k` best cosines to the unit vectors `texts`, and their rows."""
    return top_k(pool_videos(frames, offsets, normalise_frames=normalise_frames), texts, k)


def check_offsets(offsets: NDArray[np.int64], frame_count: int) -> None:
    if not len(offsets) or (np.diff(offsets, prepend=0, append=frame_count) < 0).any():
        raise ValueError(f"offsets must rise within 0 to {frame_count}, the number of frames")


def top_k(
    queries: NDArray[np.float32], candidates: NDArray[np.float32], k: int
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return each query's best inner products and their rows, both [Q, min(k, C)], best first.

    Of equal scores the lower row wins, and NaN counts as -infinity. The whole score matrix is
    never held.
    """
    k = min(k, len(candidates))
    scores = np.empty((len(queries), k), np.float32)
    rows = np.empty((len(queries), k), np.int64)
    step = max(1, _SCORES_PER_CHUNK // max(len(candidates), 1))
    for start in range(0, len(queries) if k else 0, step):
        chunk = queries[start : start + step] @ candidates.T
        for index, products in enumerate(np.fmax(chunk, -np.inf, out=chunk), start):
            contenders = np.flatnonzero(products >= np.partition(products, -k)[-k])
            rows[index] = contenders[np.argsort(-products[contenders], kind="stable")[:k]]
            scores[index] = products[rows[index]]
    return scores, rows
