"""Pooling frame vectors into video vectors, and ranking texts by their cosine to those.

`reference` does this in NumPy. `fused` does it in one CUDA kernel, and is the only part that needs
torch. `open_scorer` gives either behind one interface.

The videos of a batch share one array of frames. Video v has `frames[offsets[v] : offsets[v + 1]]`.
"""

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

_Ranking = tuple[NDArray[np.float32], NDArray[np.int64]]  # the best scores, and their texts' rows
Scorer = Callable[[NDArray[np.floating[Any]], NDArray[np.int64]], _Ranking]  # frames, offsets


def open_scorer(
    texts: Any, k: int, gpu: str | None = None, normalise_frames: bool = False
) -> Scorer:
    """Return `score_videos` for fixed texts, as a function of NumPy frames and offsets.

    `texts` is an array or a tensor. If `gpu` names a torch device, the fused kernel runs there.
    """
    if gpu is None:
        on_host = texts if isinstance(texts, np.ndarray) else texts.cpu().numpy()
        return partial(score_videos, texts=on_host, k=k, normalise_frames=normalise_frames)
    import torch

    from reelvec_kernels import fused

    texts_on_gpu = torch.tensor(texts, device=gpu) if isinstance(texts, np.ndarray) else texts

    def score(frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64]) -> _Ranking:
        check_offsets(offsets, len(frames))
        scores, rows = fused.score_videos(
            torch.tensor(frames, device=gpu),
            torch.tensor(offsets, device=gpu),
            texts_on_gpu,
            k,
            normalise_frames=normalise_frames,
        )
        return scores.cpu().numpy(), rows.cpu().numpy()

    return score
