"""Pooling and scoring. `fused` is the GPU's side, and the only part that needs torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec_kernels.reference import (
    check_offsets,
    pool,
    pool_videos,
    score_videos,
    top_k,
    unit_length,
)

__all__ = ["open_scorer", "pool", "pool_videos", "score_videos", "top_k", "unit_length"]


# MERGED: Score arrays of videos against fixed texts, on the CPU or on a GPU.

Ranking = tuple[NDArray[np.float32], NDArray[np.int64]]
Scorer = Callable[[NDArray[np.floating[Any]], NDArray[np.int64]], Ranking]  # frames, offsets


def open_scorer(
    texts: Any, k: int, gpu: str | None = None, normalise_frames: bool = False
) -> Scorer:
    """Bind `score_videos` to `texts`, an array or a tensor. On the torch device `gpu`, fuse it."""
    if gpu is None:
        on_host = texts if isinstance(texts, np.ndarray) else texts.cpu().numpy()
        return partial(score_videos, texts=on_host, k=k, normalise_frames=normalise_frames)
    import torch

    import reelvec_kernels.fused as fused

    resident = torch.tensor(texts, device=gpu) if isinstance(texts, np.ndarray) else texts

    def score(frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64]) -> Ranking:
        check_offsets(offsets, len(frames))
        videos = torch.tensor(frames, device=gpu), torch.tensor(offsets, device=gpu)
        scores, rows = fused.score_videos(*videos, resident, k, normalise_frames=normalise_frames)
        return scores.cpu().numpy(), rows.cpu().numpy()

    return score
