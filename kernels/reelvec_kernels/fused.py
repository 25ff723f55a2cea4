"""Pooling and scoring on a GPU. Each function computes what its namesake in `reference` does.

`frames` is [N, D] in fp16, bf16 or fp32; `offsets` is int64 [V + 1]; `texts` is float32 [C, D] at
unit length. All are on one GPU. Work is queued on torch's current stream, and nothing waits for it.
"""

import math

import torch

from reelvec_kernels.launch import FRAME_TYPES, Problem, launch
from reelvec_kernels.reference import MAX_FUSED_WIDTH

_MAX_FUSED_K = 32  # a warp holds the ranking
MAX_FUSED_TEXTS = 2048  # each block reads every text, so a matrix product wins on many
_SCORES_PER_CHUNK = 1 << 24
_TEXTS_PER_CHUNK = 1 << 14
_LOW_WORD = 0xFFFFFFFF


def pool_videos(
    frames: torch.Tensor, offsets: torch.Tensor, *, normalise_frames: bool = False
) -> torch.Tensor:
    """Return each video's mean frame vector at unit length, float32 [V, D].

    Args:
        frames: The raw vectors of all the videos' frames, [N, D] in fp16, bf16 or fp32.
        offsets: int64 [V + 1]. Video v has `frames[offsets[v] : offsets[v + 1]]`.
        normalise_frames: Scale each frame to unit length before the mean is taken.
    """
    frames, offsets, problem = _prepare(frames, offsets, normalise_frames)
    pooled = frames.new_empty((problem.videos, frames.shape[1]), dtype=torch.float32)
    problem.pooled = pooled.data_ptr()
    if problem.videos:
        launch("pool_videos", frames, problem)
    return pooled


def score_videos(
    frames: torch.Tensor,
    offsets: torch.Tensor,
    texts: torch.Tensor,
    k: int,
    *,
    normalise_frames: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each video's best cosines and their rows in `texts`, [V, min(k, C)], best first.

    Args:
        frames: The raw vectors of all the videos' frames, [N, D] in fp16, bf16 or fp32.
        offsets: int64 [V + 1]. Video v has `frames[offsets[v] : offsets[v + 1]]`.
        texts: The unit vectors to rank, float32 [C, D].
        k: How many texts to return for each video.
        normalise_frames: Scale each frame to unit length before the mean is taken.
    """
    frames, offsets, problem = _prepare(frames, offsets, normalise_frames)
    if (texts.dtype, texts.shape[1:], texts.device) != (
        torch.float32,
        frames.shape[1:],
        frames.device,
    ):
        raise ValueError(f"texts must be float32 [C, D] like the frames, not {_describe(texts)}")
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    k = min(k, len(texts))
    if k > _MAX_FUSED_K or len(texts) > MAX_FUSED_TEXTS:
        return top_k(pool_videos(frames, offsets, normalise_frames=normalise_frames), texts, k)
    texts = _aligned(texts)
    scores = texts.new_empty((problem.videos, k))
    rows = offsets.new_empty((problem.videos, k))
    problem.texts, problem.text_count, problem.k = texts.data_ptr(), len(texts), k
    problem.scores, problem.rows = scores.data_ptr(), rows.data_ptr()
    if problem.videos and k:
        launch("score_videos", frames, problem)
    return scores, rows


def top_k(
    queries: torch.Tensor, candidates: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each query's best inner products and their rows, [Q, min(k, C)], best first.

    It works by chunked matrix products and a running top-k, and never holds all the scores.
    """
    k = min(k, len(candidates))
    texts_per_chunk = max(1, min(len(candidates), _TEXTS_PER_CHUNK))
    ranked = []
    for group in queries.split(_SCORES_PER_CHUNK // texts_per_chunk):
        best = group.new_empty((len(group), 0), dtype=torch.int64)
        for first in range(0, len(candidates), texts_per_chunk):
            chunk = candidates[first : first + texts_per_chunk]
            keys = torch.cat([best, _sort_keys(group @ chunk.T, first)], 1)
            best = keys.topk(min(k, keys.shape[1])).values
        ranked.append(best)
    keys = torch.cat(ranked)
    scores = _ordered((keys >> 32).int()).view(torch.float32)
    rows = _LOW_WORD - (keys & _LOW_WORD)
    return scores, rows


def _sort_keys(scores: torch.Tensor, first: int) -> torch.Tensor:
    """Pack each score and its row into an int64, since torch's top-k breaks ties at will.

    The score is the high word. The low word counts rows down from its top, so that of equal scores
    the lower row has the larger key. `first` is the row of the first column of `scores`.
    """
    scores = scores.nan_to_num_(-math.inf, math.inf, -math.inf).add_(0.0)  # -0.0 becomes 0.0
    rows = torch.arange(first, first + scores.shape[1], device=scores.device)
    return torch.add(_LOW_WORD - rows, _ordered(scores.view(torch.int32)), alpha=1 << 32)


def _ordered(bits: torch.Tensor) -> torch.Tensor:
    """Map a float's bits to an int32 that sorts as the float does, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _prepare(
    frames: torch.Tensor, offsets: torch.Tensor, normalise_frames: bool
) -> tuple[torch.Tensor, torch.Tensor, Problem]:
    """The tensors that are returned hold the memory to which the problem points."""
    if frames.dtype not in FRAME_TYPES or frames.ndim != 2:
        raise ValueError(f"frames must be fp16, bf16 or fp32 [N, D], not {_describe(frames)}")
    if not 1 <= frames.shape[1] <= MAX_FUSED_WIDTH:
        raise ValueError(f"vectors must be 1 to {MAX_FUSED_WIDTH} wide, not {frames.shape[1]}")
    if (offsets.dtype, offsets.ndim, offsets.device) != (torch.int64, 1, frames.device):
        raise ValueError(f"offsets must be int64 beside the frames, not {_describe(offsets)}")
    frames, offsets = _aligned(frames), offsets.contiguous()
    problem = Problem(frames.data_ptr(), offsets.data_ptr())
    problem.frame_count, problem.videos = frames.shape[0], max(offsets.shape[0] - 1, 0)
    problem.normalise_frames = normalise_frames
    return frames, offsets, problem


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
