"""Running a model: turning frames and texts into vectors, and frames into captions.

`encoder.Encoder` is the way in. It owns a loaded model, and asks `selection` which backend should
run it, and on a CPU `precisions`. They trust a fast backend only if it has passed a trial
(`trials`), whose verdict is kept (`verdicts`). Each backend is a `Runtime`, in a module that is
named for its library, and no library is imported before it is used.

This module has the terms that all backends share.
"""

import json
import time
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.runtimes.gpus import Gpu
from reelvec_export import Fidelity

# In "int8" the linear layers have eight bits and the rest fp32. In "int8+bf16" the rest has bf16.
Precision = Literal["fp32", "fp16", "bf16", "int8", "int8+bf16"]
# What a trial tests: the encoder (on a CPU, only its image tower), a CPU's text tower, DALI's
# decoding, the fused scoring kernel or exact search on a GPU.
Subject = Literal["encoder", "text", "dali", "kernel", "search"]

_EXACT = Fidelity(1.0, 1.0)


class Unsupported(ModelError):
    """This machine lacks what a backend needs, so no later trial would pass either."""


@dataclass(frozen=True)
class Backend:
    """One way to run a model: a runtime, at one precision, on one device.

    The fields are part of the key under which a verdict is cached.

    Attributes:
        runtime: The library that runs the image tower, such as "torch" or "openvino".
        precision: The type of the weights and the arithmetic.
        gpu: The device, or None for the CPU.
        image_onnx: The user's own ONNX file of the image tower, which brings its own precisions.
        quick_start: Load sooner, and take a third longer over each text.
    """

    runtime: str
    precision: Precision = "fp32"
    gpu: Gpu | None = None
    image_onnx: str | None = None
    quick_start: bool = False

    @property
    def name(self) -> str:
        """The name that a store records beside each frame vector, such as torch/cuda/fp16."""
        device = "cuda" if self.gpu else "cpu"
        precision = "custom" if self.image_onnx else self.precision
        return f"{self.runtime}/{device}/{precision}"

    @property
    def is_int8(self) -> bool:
        return self.precision.startswith("int8")

    def has_precision(self, named: str) -> bool:
        """Say whether this has the precision that a user named. Every backend has "auto"."""
        return named == "auto" or self.precision.startswith(named)


class Runtime(Protocol):
    """A model's two towers on one backend. Each tower is loaded on its first call."""

    batch_size: int  # frames per call at which `encode_images` is fastest
    concurrency: int  # how many `encode_images` calls should run at once to fill the device

    def load_image_tower(self) -> None:
        """Do the slow work of a first `encode_images` call now, in this thread."""

    def encode_images(self, *parts: Any) -> NDArray[np.float32]:
        """Return the raw vectors [N, D] of all the parts' frames, in order.

        A part is an RGB uint8 array [n, H, W, 3], resized by the model's `Preprocess`. A GPU's
        runtime also takes other sizes, which it resizes, and DLPack memory on that GPU.
        """

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the raw vectors [N, D] of padded token ids [N, length]."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of a backend's trial on this machine.

    Attributes:
        passed: Whether it ran, and agreed with its reference.
        detail: Its speed and error, or why it failed, in words for the user.
        seconds: Its time for each item, if it passed. On a CPU these are core-seconds, since two
            trials may have had different cores.
        expires: When a failure that may have been bad luck lapses, as a Unix time.
        fidelity: On a CPU, the mean and the lowest cosine to fp32, if it passed.
    """

    passed: bool
    detail: str
    seconds: float = 0.0
    expires: float | None = None
    fidelity: Fidelity = _EXACT

    @classmethod
    def from_json(cls, text: bytes) -> "Verdict":
        fields = json.loads(text)
        fields["fidelity"] = Fidelity(*fields.get("fidelity", _EXACT))
        return cls(**fields)

    @classmethod
    def temporary_failure(cls, detail: str, lasts_seconds: float) -> "Verdict":
        return cls(False, detail, expires=time.time() + lasts_seconds)

    @property
    def has_lapsed(self) -> bool:
        return self.expires is not None and self.expires <= time.time()
