"""Exporting a torch module to ONNX and TensorRT, and checking that it still computes the same.

Nothing here knows of reelvec's models: any module with one batched input and one output will do.

The check's error is the distance between two vectors, relative to the reference's length. A cosine
would miss a wrong length, which matters because frames are pooled before they are normalised.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FP32_TOLERANCE = 1e-3  # a cosine of 0.9999995; fp32 runtimes differ by about 1e-6
HALF_TOLERANCE = 0.03  # a cosine of 0.9995, for fp16 and bf16 on a GPU
QUANTISED_TOLERANCE = 0.25  # a cosine of 0.97: it tells a lossy copy of a model from another model


class ParityError(Exception):
    """A backend does not compute what its reference does."""


def check_parity(got: NDArray[Any], want: NDArray[Any], tolerance: float = FP32_TOLERANCE) -> float:
    """Return the largest error between the rows of two [N, D] arrays, or raise `ParityError`."""
    if got.shape != want.shape:
        raise ParityError(f"its output has shape {got.shape} instead of {want.shape}")
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        raise ParityError("its output is not finite")
    lengths = np.maximum(np.linalg.norm(want, axis=1), np.finfo(np.float32).tiny)
    distances = np.linalg.norm(got - want, axis=1)
    error = float((distances / lengths).max())
    if error > tolerance:
        raise ParityError(f"its vectors are off by {error:.2g}, and {tolerance:g} is allowed")
    return error


def cosines(got: NDArray[Any], want: NDArray[Any]) -> NDArray[np.float64]:
    """Return the cosine of each row of two [N, D] arrays. It is 0 for a row that is not finite."""
    got = got.astype(np.float64)
    want = want.astype(np.float64)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1)
        by_row: NDArray[np.float64] = np.nan_to_num((got * want).sum(axis=1) / lengths)
    return by_row


class Fidelity(NamedTuple):
    """The cosines of some vectors to their references: the mean, and the lowest.

    As a bound, it holds the least of each that is allowed.
    """

    mean: float
    lowest: float

    @classmethod
    def of(cls, got: NDArray[Any], want: NDArray[Any]) -> "Fidelity":
        """Compare the rows of two [N, D] arrays."""
        by_row = cosines(got, want)
        return cls(float(by_row.mean()), float(by_row.min()))

    def holds(self, bound: "Fidelity") -> bool:
        return self.mean >= bound.mean and self.lowest >= bound.lowest

    def __str__(self) -> str:
        return f"a cosine of {self.mean:.5f} (lowest {self.lowest:.5f})"


@contextmanager
def no_warnings() -> Iterator[None]:
    """Hide all warnings for a while, whether they go through `warnings` or through `logging`."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
