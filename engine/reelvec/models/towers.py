"""An embedding model as two plain torch modules, whichever library built it.

Each library's loader returns a `Checkpoint`. `ImageTower` and `TextTower` wrap it, so that the
runtimes and the exporter see one interface. `CausalParts` lays a causal text tower open, layer by
layer, for the runtime that computes no padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from reelvec.media.preprocess import Preprocess
from reelvec.models.card import TextFormat, Tokenize

_Encode = Callable[[Any, torch.Tensor], torch.Tensor]  # (the network, a batch) to raw vectors
_Step = Callable[[torch.Tensor], torch.Tensor]

_QUICK_GELU_SLOPE = 1.702
# An MLP's first layer, activation and second layer, in transformers and in open_clip.
_MLP_NAMES = (("fc1", "activation_fn", "fc2"), ("c_fc", "gelu", "c_proj"))


@dataclass(frozen=True)
class CausalLayer:
    """One transformer layer of a causal text tower, without its attention."""

    norm: _Step  # before the attention
    qkv: _Step  # to the queries, keys and values, side by side
    out: _Step  # the projection after the attention
    feed_forward: _Step  # with its norm
    heads: int


@dataclass(frozen=True)
class CausalParts:
    """The parts of a text tower in which a token sees only the tokens before it."""

    tokens: torch.Tensor  # embeddings [vocabulary, width]
    positions: torch.Tensor  # embeddings [length, width]
    layers: list[CausalLayer]
    head: _Step  # from the end token's last state to the text's vector


@dataclass(frozen=True)
class Checkpoint:
    """A model as one library loaded it, with the ways to run it.

    Attributes:
        network: Both towers, in fp32, on the CPU and in eval mode.
        encode_image: Runs the network, or a copy of it, on normalised float32 [N, 3, H, W].
        encode_text: Runs the network, or a copy of it, on padded token ids.
        causal_parts: Takes the network's text tower apart. None if that tower is not causal.
        weight_files: The files that the weights came from.
        architecture: The settings that change vectors without changing weights.
        revision: The hub commit, where it is known.
        preprocess: The library's preprocessing, in reelvec's terms.
        original_preprocess: The library's own code for it, to normalised float32 [3, H, W].
        text: The library's tokenizer, in reelvec's terms.
        tokenizer_data: The tokenizer's vocabulary and rules, or nothing if they cannot be saved.
        original_tokenize: The library's own code for it.
    """

    network: torch.nn.Module
    encode_image: _Encode
    encode_text: _Encode
    causal_parts: Callable[[Any], CausalParts] | None
    weight_files: list[Path]
    architecture: dict[str, object]
    revision: str | None
    preprocess: Preprocess
    original_preprocess: Callable[[Image], torch.Tensor]
    text: TextFormat
    tokenizer_data: bytes
    original_tokenize: Tokenize


class ImageTower(torch.nn.Module):
    """The image half of a model, from RGB uint8 [N, H, W, 3] to raw float32 vectors [N, D].

    It normalises the pixels itself, since bytes are a quarter of the size of floats to move about.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network = checkpoint.network
        self.dtype = torch.float32  # the network's
        self._encode = checkpoint.encode_image
        self.register_buffer("mean", _as_pixel_levels(checkpoint.preprocess.mean))
        self.register_buffer("std", _as_pixel_levels(checkpoint.preprocess.std))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """Turn RGB uint8 [N, H, W, 3] into the float32 [N, 3, H, W] that the network takes."""
        # The cast comes first, since it is all that TensorRT can do with uint8.
        return (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        normalised = self.normalise(pixels).to(self.dtype)
        return self._encode(self.network, normalised).float()


class TextTower(torch.nn.Module):
    """The text half of a model, from padded token ids [N, length] to raw float32 vectors [N, D]."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network = checkpoint.network
        self._encode = checkpoint.encode_text

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._encode(self.network, ids).float()


@torch.no_grad()
def fuse_quick_gelu(network: torch.nn.Module) -> None:
    """Replace each QuickGELU by a SiLU, which is faster and gives the same vectors.

    x * sigmoid(a * x) is silu(a * x) / a. With `a` moved into the weights before and after it,
    three passes over the activations become one.
    """
    for mlp in list(network.modules()):
        for first, activation, second in _MLP_NAMES:
            if type(getattr(mlp, activation, None)).__name__.startswith("QuickGELU"):
                for parameter in getattr(mlp, first).parameters():
                    parameter *= _QUICK_GELU_SLOPE
                getattr(mlp, second).weight /= _QUICK_GELU_SLOPE
                setattr(mlp, activation, torch.nn.SiLU(inplace=True))


def _as_pixel_levels(fractions: tuple[float, ...]) -> torch.Tensor:
    """Scale one value for each colour from 0-1 to 0-255, shaped to broadcast over [3, H, W]."""
    return (torch.tensor(fractions) * 255).view(3, 1, 1)
