"""The parts of a causal text tower, whichever library built it, for running it another way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch.nn.functional import linear

from reelvec.media.preprocess import Preprocess
from reelvec.models.card import TextFormat, Tokenize

Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Layer:
    norm: Step
    qkv: Step
    out: Step
    feed_forward: Step  # with its norm
    heads: int


@dataclass(frozen=True)
class CausalParts:
    tokens: torch.Tensor  # embeddings [vocabulary, width]
    positions: torch.Tensor  # [length, width]
    layers: list[Layer]
    head: Step  # from the end token's last state to the vector


def from_transformers(network: Any) -> CausalParts:
    def layer(block: Any) -> Layer:
        attention = block.self_attn
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        weight, bias = torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
        qkv = partial(linear, weight=weight, bias=bias)
        feed_forward = torch.nn.Sequential(block.layer_norm2, block.mlp)
        return Layer(block.layer_norm1, qkv, attention.out_proj, feed_forward, attention.num_heads)

    tower = network.text_model
    return CausalParts(
        tower.embeddings.token_embedding.weight,
        tower.embeddings.position_embedding.weight,
        list(map(layer, tower.encoder.layers)),
        torch.nn.Sequential(tower.final_layer_norm, network.text_projection),
    )


def from_open_clip(network: Any) -> CausalParts:
    def layer(block: Any) -> Layer:
        attention = block.attn
        qkv = partial(linear, weight=attention.in_proj_weight, bias=attention.in_proj_bias)
        feed_forward = torch.nn.Sequential(block.ln_2, block.mlp)
        return Layer(block.ln_1, qkv, attention.out_proj, feed_forward, attention.num_heads)

    tower = getattr(network, "text", network)
    return CausalParts(
        tower.token_embedding.weight,
        tower.positional_embedding,
        list(map(layer, tower.transformer.resblocks)),
        lambda states: tower.ln_final(states) @ tower.text_projection,
    )


# MERGED: The two halves of a dual encoder as plain torch modules, whichever library built it.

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
    library_preprocess: Callable[[Image], torch.Tensor]  # to normalised float32 [3, H, W]
    text: TextFormat
    tokenizer_data: bytes
    library_tokenize: Tokenize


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


# MERGED: Rewrites of a network that change its speed and not its vectors.

_QUICK_GELU_SLOPE = 1.702
# An MLP's first layer, activation and second layer, in transformers and in open_clip.
_MLP_NAMES = (("fc1", "activation_fn", "fc2"), ("c_fc", "gelu", "c_proj"))


@torch.no_grad()
def fuse_quick_gelu(network: torch.nn.Module) -> None:
    """x * sigmoid(a * x) is silu(a * x) / a: with `a` in the weights, three passes become one."""
    for mlp in list(network.modules()):
        for first, activation, second in _MLP_NAMES:
            if type(getattr(mlp, activation, None)).__name__.startswith("QuickGELU"):
                for parameter in getattr(mlp, first).parameters():
                    parameter *= _QUICK_GELU_SLOPE
                getattr(mlp, second).weight /= _QUICK_GELU_SLOPE
                setattr(mlp, activation, torch.nn.SiLU(inplace=True))
