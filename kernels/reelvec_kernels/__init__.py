"""Pooling and scoring."""

from reelvec_kernels.reference import pool, top_k, unit_length

__all__ = ["pool", "top_k", "unit_length"]
