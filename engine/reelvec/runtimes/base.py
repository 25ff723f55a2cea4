"""What the pipeline needs from a backend."""

import time
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.runtimes.gpus import Gpu

Precision = Literal["fp32", "fp16", "bf16", "int8"]


@dataclass(frozen=True)
class Backend:
    """A runtime at one precision on one device. With no `gpu`, that is the CPU."""

    runtime: str
    precision: Precision = "fp32"
    gpu: Gpu | None = None
    image_onnx: str | None = None  # the user's own file, which brings its own precisions
    quick_start: bool = False  # load sooner, and take a third longer over each text

    @property
    def name(self) -> str:
        """What a store records beside each frame vector."""
        precision = "custom" if self.image_onnx else self.precision
        return f"{self.runtime}/{'cuda' if self.gpu else 'cpu'}/{precision}"


class Runtime(Protocol):
    """Each tower loads on its first call. Both return raw float32 [N, D] vectors."""

    batch_size: int  # frames per call at which `encode_images` is fastest
    concurrency: int  # how many `encode_images` calls should run at once to fill the device

    def load_image_tower(self) -> None:
        """Do the slow work of a first `encode_images` call now, in this thread."""

    def encode_images(self, *parts: Any) -> NDArray[np.float32]:
        """Take RGB uint8 arrays [n, H, W, 3], resized by the model's `Preprocess`.

        A GPU's runtime also takes other sizes, which it resizes, and DLPack memory on that GPU.
        """

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Take padded token ids [N, length]."""


Subject = Literal["encoder", "dali", "kernel", "faiss"]


@dataclass(frozen=True)
class Verdict:
    """`seconds` is the time per item. A verdict that may be bad luck lapses at `expires`."""

    passed: bool
    detail: str
    seconds: float = 0.0
    expires: float | None = None

    @classmethod
    def passing_fault(cls, detail: str, lasts_seconds: float) -> "Verdict":
        return cls(False, detail, expires=time.time() + lasts_seconds)
