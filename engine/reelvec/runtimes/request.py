"""The backends that a user asks for, checked without importing any."""

import json
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from reelvec.errors import InputError, ModelError, first_line
from reelvec.models.card import ModelCard
from reelvec.runtimes.gpus import Gpu, NoGpu, find_gpus

RuntimeName = Literal["auto", "onnxruntime", "torch", "torch-compile", "tensorrt", "openvino"]
Preset = Literal["exact", "fast"]
DecoderName = Literal["auto", "pyav", "dali"]
_DEVICE = re.compile(r"auto|cpu|cuda(:\d{1,3}(,\d{1,3})*)?")
_GPU_ONLY = ("torch-compile", "tensorrt")
_MODULES = {
    "onnxruntime": ("onnxruntime", "onnx", "onnxscript"),
    "openvino": ("openvino", "onnxruntime", "onnx", "onnxscript"),
    "tensorrt": ("tensorrt", "onnxruntime", "onnx", "onnxscript"),
    "dali": ("nvidia", "nvidia.dali"),
    "faiss": ("faiss",),
}


@dataclass(frozen=True)
class Request:
    """Making one raises if a named backend is not installed, or needs a GPU that is not there."""

    device: str = "auto"
    runtime: RuntimeName = "auto"
    decoder: DecoderName = "auto"
    image_onnx: str | None = None
    one_query: bool = False
    preset: Preset = "exact"

    def __post_init__(self) -> None:
        if not _DEVICE.fullmatch(self.device):
            forms = "auto, cpu, cuda, or numbered GPUs such as cuda:1 or cuda:0,2"
            raise InputError(f"unknown device {self.device!r}: choose from {forms}")
        check_option("runtime", self.runtime, get_args(RuntimeName))
        check_option("decoder", self.decoder, get_args(DecoderName))
        check_option("preset", self.preset, get_args(Preset))
        if self.runtime == "openvino" and self.needs_gpu:
            raise InputError("the runtime openvino runs only on the CPU, not on a GPU")
        if self.preset == "fast" and self.decoder == "dali":
            raise InputError(
                "the preset fast needs the decoder pyav; for dali, name the preset exact"
            )
        if self.runtime in _GPU_ONLY and self.device == "cpu":
            raise InputError(f"the runtime {self.runtime} runs only on a GPU, not on the CPU")
        if self.image_onnx is not None and self.runtime != "tensorrt":
            raise InputError("an image tower's own ONNX file needs the runtime tensorrt")
        if self.image_onnx is not None and not os.path.isfile(self.image_onnx):
            raise InputError(f"cannot read the image tower {self.image_onnx}: no such file")
        if self.needs_gpu:
            try:
                self.gpus()
            except NoGpu as error:
                raise ModelError(f"cannot use CUDA: {error}") from None
        for name in (self.runtime, self.decoder):
            if absent := missing_module(name):
                in_both = name in ("onnxruntime", "openvino")
                extra = "cpu extra or its gpu extra" if in_both else "gpu extra"
                raise ModelError(f"{name} needs {absent}: install reelvec with its {extra}")

    @property
    def needs_gpu(self) -> bool:
        return self.device.startswith("cuda") or self.runtime in _GPU_ONLY

    def gpus(self) -> list[Gpu]:
        """Return the GPUs that may be used, or raise `NoGpu`."""
        if self.device == "cpu" or self.runtime == "openvino":
            raise NoGpu("asked for")
        found, (_, _, numbers) = find_gpus(), self.device.partition(":")
        named = dict.fromkeys(map(int, numbers.split(","))) if numbers else range(len(found))
        if max(named) >= len(found):
            raise NoGpu(f"there is no GPU {max(named)}; they are numbered 0 to {len(found) - 1}")
        return [found[index] for index in named]


def missing_module(backend: str) -> str | None:
    return next((name for name in _MODULES.get(backend, ()) if not find_spec(name)), None)


def check_option(option: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"unknown {option} {value!r}: choose from {', '.join(allowed)}")


def recipe_of(
    card: ModelCard, image_onnx: str | None = None, decoder: str = "auto", preset: str = "exact"
) -> str:
    """Options that may not be exact get recipes of their own, which never serve an exact run."""
    parts = json.loads(card.recipe_for(preset))
    if decoder == "dali":
        parts["decoder"] = decoder
    if image_onnx is not None:
        from reelvec_export.onnx_files import onnx_digest

        try:
            parts["image"] = onnx_digest(Path(image_onnx))
        except (OSError, ValueError) as error:
            cause = first_line(error)
            raise InputError(f"cannot read the image tower {image_onnx}: {cause}") from error
    return json.dumps(parts, sort_keys=True)
