"""Score arrays of videos against fixed texts, on the CPU or on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec_kernels import reference

Ranking = tuple[NDArray[np.float32], NDArray[np.int64]]
Scorer = Callable[[NDArray[np.floating[Any]], NDArray[np.int64]], Ranking]  # frames, offsets


def open_scorer(texts: NDArray[np.float32], k: int, gpu: str | None = None) -> Scorer:
    """Bind `score_videos` to `texts`: the fused kernel, if `gpu` names a torch device."""
    if gpu is None:
        return lambda frames, offsets: reference.score_videos(frames, offsets, texts, k)
    import torch

    from reelvec_kernels import fused

    resident = torch.tensor(texts, device=gpu)

    def score(frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64]) -> Ranking:
        reference.check_offsets(offsets, len(frames))
        scores, rows = fused.score_videos(
            torch.tensor(frames, device=gpu), torch.tensor(offsets, device=gpu), resident, k
        )
        return scores.cpu().numpy(), rows.cpu().numpy()

    return score
