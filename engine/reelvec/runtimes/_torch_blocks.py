"""A vision transformer's blocks in seven GPU kernels each, whichever library built them.

The libraries' own code spends a third of its time moving activations about. Here one product gives
the queries, keys and values; a tanh GELU is part of the product before it; and each branch's last
product accumulates into the residual stream. That product has no room for a bias, so the stream
lacks the sum of those biases, its `shift`, and each layer norm adds it on reading.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from reelvec_kernels.layer_norm import shifted_layer_norm

# By library: transformers, open_clip and timm.
BLOCK_LISTS = ("vision_model.encoder.layers", "visual.transformer.resblocks", "visual.trunk.blocks")


@dataclass(frozen=True)
class Block:
    """The parts of a block that normalises before its attention and before its MLP."""

    attention_norm: torch.nn.LayerNorm
    qkv_weight: torch.Tensor
    qkv_bias: torch.Tensor | None
    heads: int
    attention_out: torch.nn.Linear
    mlp_norm: torch.nn.LayerNorm
    mlp_in: torch.nn.Linear
    activation: torch.nn.Module
    mlp_out: torch.nn.Linear


class FusedBlocks(torch.nn.Module):
    """All the blocks, called as a library calls one. Other forms of block raise AttributeError."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        super().__init__()
        self._blocks = [_parts_of(module) for module in modules]
        biases = [torch.zeros_like(self._blocks[0].mlp_out.bias)]
        for block in self._blocks:
            biases += [block.attention_out.bias, block.mlp_out.bias]
        shifts = torch.stack([bias.float() for bias in biases]).cumsum(dim=0)
        self._shifts = shifts.to(biases[0].dtype)  # before each branch, and after the last

    def forward(self, states: torch.Tensor, *_mask: Any, **_options: Any) -> torch.Tensor:
        """Take and return [frames, tokens, width]. An image tower masks nothing."""
        frames, tokens, width = states.shape
        stream = states.clone(memory_format=torch.contiguous_format).view(-1, width)
        shifts = iter(self._shifts)
        for block in self._blocks:
            normed = _normalise(stream, next(shifts), block.attention_norm)
            qkv = linear(normed, block.qkv_weight, block.qkv_bias)
            qkv = qkv.view(frames, tokens, 3, block.heads, -1).permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(*qkv).transpose(1, 2).reshape(len(stream), -1)
            stream.addmm_(attended, block.attention_out.weight.T)

            normed = _normalise(stream, next(shifts), block.mlp_norm)
            stream.addmm_(_activations(normed, block), block.mlp_out.weight.T)
        return stream.add_(next(shifts)).view(frames, tokens, width)


def _normalise(stream: torch.Tensor, shift: torch.Tensor, norm: torch.nn.LayerNorm) -> torch.Tensor:
    return shifted_layer_norm(stream, shift, norm.weight, norm.bias, norm.eps)


def _activations(normed: torch.Tensor, block: Block) -> torch.Tensor:
    layer = block.mlp_in
    if _is_tanh_gelu(block.activation):
        return torch._addmm_activation(layer.bias, normed, layer.weight.T, use_gelu=True)
    activations: torch.Tensor = block.activation(layer(normed))
    return activations


def _is_tanh_gelu(activation: torch.nn.Module) -> bool:
    is_named = type(activation).__name__ == "GELUTanh"
    return is_named or getattr(activation, "approximate", None) == "tanh"


def _parts_of(module: Any) -> Block:
    if hasattr(module, "self_attn"):
        return _from_transformers(module)
    return _from_open_clip(module) if hasattr(module, "ln_1") else _from_timm(module)


def _from_transformers(module: Any) -> Block:
    attention = module.self_attn
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    return Block(
        attention_norm=module.layer_norm1,
        qkv_weight=torch.cat([projection.weight for projection in projections]),
        qkv_bias=torch.cat([projection.bias for projection in projections]),
        heads=attention.num_heads,
        attention_out=attention.out_proj,
        mlp_norm=module.layer_norm2,
        mlp_in=module.mlp.fc1,
        activation=module.mlp.activation_fn,
        mlp_out=module.mlp.fc2,
    )


def _from_open_clip(module: Any) -> Block:
    return Block(
        attention_norm=module.ln_1,
        qkv_weight=module.attn.in_proj_weight,
        qkv_bias=module.attn.in_proj_bias,
        heads=module.attn.num_heads,
        attention_out=module.attn.out_proj,
        mlp_norm=module.ln_2,
        mlp_in=module.mlp.c_fc,
        activation=module.mlp.gelu,
        mlp_out=module.mlp.c_proj,
    )


def _from_timm(module: Any) -> Block:
    return Block(
        attention_norm=module.norm1,
        qkv_weight=module.attn.qkv.weight,
        qkv_bias=module.attn.qkv.bias,
        heads=module.attn.num_heads,
        attention_out=module.attn.proj,
        mlp_norm=module.norm2,
        mlp_in=module.mlp.fc1,
        activation=module.mlp.act,
        mlp_out=module.mlp.fc2,
    )
