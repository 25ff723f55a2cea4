"""The two halves of a dual encoder as plain torch modules, whichever library built it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from reelvec.media.preprocess import Preprocess
from reelvec.models.card import TextFormat
from reelvec.models.causal import CausalParts
from reelvec.models.tokenizer import Tokenize

Encode = Callable[[Any, torch.Tensor], torch.Tensor]  # (the network, a batch) to raw vectors


@dataclass(frozen=True)
class Checkpoint:
    """What a library's loader hands over."""

    network: torch.nn.Module  # fp32, on the CPU, in eval mode
    encode_image: Encode  # takes normalised float32 [N, 3, H, W]
    encode_text: Encode
    causal_parts: Callable[[Any], CausalParts] | None  # from the network, if its text tower is
    weight_files: list[Path]
    architecture: dict[str, object]  # the settings that change vectors without changing weights
    revision: str | None
    preprocess: Preprocess
    own_preprocess: Callable[[Image], torch.Tensor]  # to normalised float32 [3, H, W]
    text: TextFormat
    tokenizer_data: bytes
    own_tokenize: Tokenize


class ImageTower(torch.nn.Module):
    """RGB uint8 [N, H, W, 3] to raw float32 [N, D]. Bytes are a quarter of floats to move about."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self._encode = checkpoint.network, checkpoint.encode_image
        self.dtype = torch.float32  # the network's
        for name in ("mean", "std"):
            levels = torch.tensor(getattr(checkpoint.preprocess, name)) * 255
            self.register_buffer(name, levels.view(3, 1, 1))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        # The cast comes first, since it is all that TensorRT can do with uint8.
        return (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._encode(self.network, self.normalise(pixels).to(self.dtype)).float()


class TextTower(torch.nn.Module):
    """Padded token ids, int64 [N, length], to raw float32 [N, D]."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self._encode = checkpoint.network, checkpoint.encode_text

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._encode(self.network, ids).float()
