"""Pooling and scoring in plain fp32 NumPy. A CPU runs this, and the kernel is tested against it."""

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
    """Return each video's mean frame vector at unit length, float32 [V, D].

    Args:
        frames: The raw vectors of all the videos' frames, [N, D].
        offsets: V + 1 rising rows. Video v has `frames[offsets[v] : offsets[v + 1]]`, and pools
            to zero if that is empty.
        normalise_frames: Scale each frame to unit length before the mean is taken.
    """
    check_offsets(offsets, len(frames))
    means = np.zeros((len(offsets) - 1, frames.shape[1]), np.float32)
    for mean, (start, end) in zip(means, pairwise(offsets.tolist()), strict=True):
        if end > start:
            video = unit_length(frames[start:end]) if normalise_frames else frames[start:end]
            np.divide(np.add.reduce(video, dtype=np.float32), end - start, out=mean)
    return unit_length(means)


def score_videos(
    frames: NDArray[np.floating[Any]],
    offsets: NDArray[np.int64],
    texts: NDArray[np.float32],
    k: int,
    *,
    normalise_frames: bool = False,
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return each video's best cosines and their rows in `texts`, [V, min(k, C)], best first.

    Args:
        frames: The raw vectors of all the videos' frames, [N, D].
        offsets: Where each video's frames start and end, as for `pool_videos`.
        texts: The unit vectors to rank, [C, D].
        k: How many texts to return for each video.
        normalise_frames: Scale each frame to unit length before the mean is taken.
    """
    return top_k(pool_videos(frames, offsets, normalise_frames=normalise_frames), texts, k)


def check_offsets(offsets: NDArray[np.int64], frame_count: int) -> None:
    """Raise `ValueError` unless the offsets cut `frame_count` frames into videos, in order."""
    is_inside = len(offsets) > 0 and offsets[0] >= 0 and offsets[-1] <= frame_count
    if not is_inside or (offsets[1:] < offsets[:-1]).any():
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
    if k == 0:
        return scores, rows
    queries_per_chunk = max(1, _SCORES_PER_CHUNK // len(candidates))
    for start in range(0, len(queries), queries_per_chunk):
        chunk = queries[start : start + queries_per_chunk] @ candidates.T
        np.fmax(chunk, -np.inf, out=chunk)  # which replaces NaN
        for query, products in enumerate(chunk, start):
            rows[query] = _best_rows(products, k)
            scores[query] = products[rows[query]]
    return scores, rows


def _best_rows(products: NDArray[np.float32], k: int) -> NDArray[np.int64]:
    """Sort only the scores that reach the k-th best. With ties there may be more than k."""
    kth_best = np.partition(products, -k)[-k]
    contenders = np.flatnonzero(products >= kth_best)
    order = np.argsort(-products[contenders], kind="stable")
    return contenders[order[:k]]
