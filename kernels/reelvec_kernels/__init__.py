"""Pooling and scoring. `fused` is the GPU's side, and the only part that needs torch."""

from reelvec_kernels.reference import pool, pool_videos, score_videos, top_k, unit_length

__all__ = ["pool", "pool_videos", "score_videos", "top_k", "unit_length"]
