"""Load a compiled kernel into torch's CUDA context, and launch it on torch's current stream."""

import ctypes
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from reelvec_kernels.compiler import checked, compile_kernel

FRAME_TYPES = {
    torch.float16: "reelvec::Half",
    torch.bfloat16: "reelvec::BFloat",
    torch.float32: "float",
}
_LANES = 32


class Problem(ctypes.Structure):
    """The kernels' one argument, as in pool_score.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("frames", "offsets", "texts")),
        *((name, ctypes.c_void_p) for name in ("pooled", "scores", "rows")),
        ("frame_count", ctypes.c_longlong),
        *((name, ctypes.c_int) for name in ("videos", "text_count", "k", "normalise_frames")),
    )


def launch(kernel: str, frames: torch.Tensor, problem: Problem) -> None:
    """Queue the instance of `kernel` that fits `frames`, compiling it on first use."""
    width = frames.shape[1]
    context, function = _load(kernel, frames.dtype, width, frames.device)
    per_block = 8 if width <= 1024 else 4  # kVideos
    grid, block = (-(-problem.videos // per_block), 1, 1), (_LANES * per_block, 1, 1)
    stream = torch.cuda.current_stream(frames.device).cuda_stream
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(problem))
    checked(driver.cuCtxPushCurrent(context))  # a new thread has none
    try:
        address = ctypes.addressof(arguments)
        checked(driver.cuLaunchKernel(function, *grid, *block, 0, stream, address, 0))
    finally:
        checked(driver.cuCtxPopCurrent())


@cache
def _load(kernel: str, dtype: torch.dtype, width: int, device: torch.device) -> tuple[Any, Any]:
    instance = f"reelvec::{kernel}<{FRAME_TYPES[dtype]}, {width}>"
    cubin, symbol = compile_kernel(instance, torch.cuda.get_device_capability(device))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
    checked(driver.cuCtxPushCurrent(context))
    try:
        module = checked(driver.cuModuleLoadData(cubin))
        return context, checked(driver.cuModuleGetFunction(module, symbol))
    finally:
        checked(driver.cuCtxPopCurrent())
