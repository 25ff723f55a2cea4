"""The parts of a causal text tower, whichever library built it, for running it another way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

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
