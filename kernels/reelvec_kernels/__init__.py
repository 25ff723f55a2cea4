"""Pooling frame vectors into video vectors, and ranking texts by their cosine to those.

`reference` does this in NumPy. `fused` does it in one CUDA kernel, and is the only part that needs
torch.

The videos of a batch share one array of frames. Video v has `frames[offsets[v] : offsets[v + 1]]`.
"""

from reelvec_kernels.reference import (
    pool,
    pool_videos,
    score_videos,
    top_k,
    unit_length,
)

__all__ = ["pool", "pool_videos", "score_videos", "top_k", "unit_length"]
