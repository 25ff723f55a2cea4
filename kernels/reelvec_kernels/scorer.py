"""Score arrays of videos against fixed texts, on the CPU or on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec_kernels import reference

Ranking = tuple[NDArray[np.float32], NDArray[np.int64]]
Scorer = Callable[[NDArray[np.floating[Any]], NDArray[np.int64]], Ranking]  # frames, offsets


def open_scorer(
    texts: Any, k: int, gpu: str | None = None, normalise_frames: bool = False
) -> Scorer:
    """Bind `score_videos` to `texts`, an array or a tensor. On the torch device `gpu`, fuse it."""
    if gpu is None:
        on_host = texts if isinstance(texts, np.ndarray) else texts.cpu().numpy()
        return partial(
            reference.score_videos, texts=on_host, k=k, normalise_frames=normalise_frames
        )
    import torch

    from reelvec_kernels import fused

    resident = torch.tensor(texts, device=gpu) if isinstance(texts, np.ndarray) else texts

    def score(frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64]) -> Ranking:
        reference.check_offsets(offsets, len(frames))
        videos = torch.tensor(frames, device=gpu), torch.tensor(offsets, device=gpu)
        scores, rows = fused.score_videos(*videos, resident, k, normalise_frames=normalise_frames)
        return scores.cpu().numpy(), rows.cpu().numpy()

    return score
