"""Rewrites of a network that change its speed and not its vectors."""

import torch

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
