"""A layer norm on a GPU that first adds one vector to every row, at no cost in memory traffic."""

import ctypes

import torch

from reelvec_kernels.launch import ELEMENT_TYPES, aligned, describe, launch, load_kernel
from reelvec_kernels.reference import MAX_FUSED_WIDTH

_ROWS_PER_BLOCK = 4  # kRowsPerBlock


class Rows(ctypes.Structure):
    """The kernel's one argument, as in layer_norm.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("states", "shift", "weight", "bias", "normed")),
        ("count", ctypes.c_longlong),
        ("epsilon", ctypes.c_float),
    )


def shifted_layer_norm(
    states: torch.Tensor,
    shift: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    epsilon: float,
) -> torch.Tensor:
    """Return the layer norm of `states + shift`, queued on torch's current stream.

    `states` is [N, D] in fp16, bf16 or fp32. The other tensors are [D], of its type and on its GPU.
    """
    if states.dtype not in ELEMENT_TYPES or states.ndim != 2:
        raise ValueError(f"states must be fp16, bf16 or fp32 [N, D], not {describe(states)}")
    count, width = states.shape
    if not 1 <= width <= MAX_FUSED_WIDTH:
        raise ValueError(f"states must be 1 to {MAX_FUSED_WIDTH} wide, not {width}")
    for vector in (shift, weight, bias):
        if (vector.dtype, vector.shape, vector.device) != (states.dtype, (width,), states.device):
            raise ValueError(f"{describe(vector)} does not go with the states, {describe(states)}")

    inputs = [aligned(tensor) for tensor in (states, shift, weight, bias)]
    normed = states.new_empty(states.shape)
    if count:
        kernel = load_kernel("shifted_layer_norm", states.dtype, width, states.device)
        rows = Rows(*(tensor.data_ptr() for tensor in inputs), normed.data_ptr(), count, epsilon)
        launch(kernel, rows, warps=count, warps_per_block=_ROWS_PER_BLOCK)
    return normed
