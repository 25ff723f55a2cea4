"""Load a compiled kernel into torch's CUDA context, and launch it on torch's current stream."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from reelvec_kernels.compiler import checked, compile_kernel

ELEMENT_TYPES = {
    torch.float16: "reelvec::Half",
    torch.bfloat16: "reelvec::BFloat",
    torch.float32: "float",
}
_LANES = 32
_ALIGNMENT_BYTES = 16
_OnePointer = ctypes.c_void_p * 1


class Kernel(NamedTuple):
    """One instance of a kernel, loaded on one GPU."""

    function: Any
    context: Any
    gpu_index: int


@cache
def load_kernel(name: str, dtype: torch.dtype, width: int, device: torch.device) -> Kernel:
    """Return the instance for vectors of this type and width, compiling it on first use."""
    instance = f"reelvec::{name}<{ELEMENT_TYPES[dtype]}, {width}>"
    cubin, symbol = compile_kernel(instance, torch.cuda.get_device_capability(device))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
    checked(driver.cuCtxPushCurrent(context))
    try:
        module = checked(driver.cuModuleLoadData(cubin))
        return Kernel(checked(driver.cuModuleGetFunction(module, symbol)), context, device.index)
    finally:
        checked(driver.cuCtxPopCurrent())


def launch(kernel: Kernel, argument: ctypes.Structure, warps: int, warps_per_block: int) -> None:
    """Queue a kernel that takes one argument, on at least `warps` warps."""
    blocks = -(-warps // warps_per_block)
    threads = _LANES * warps_per_block
    stream = current_stream(kernel.gpu_index)
    arguments = _OnePointer(ctypes.addressof(argument))
    address = ctypes.addressof(arguments)
    checked(driver.cuCtxPushCurrent(kernel.context))  # a new thread has none
    try:
        checked(
            driver.cuLaunchKernel(
                kernel.function, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0
            )
        )
    finally:
        checked(driver.cuCtxPopCurrent())


def current_stream(gpu_index: int) -> int:
    """Return its handle as Triton gets it: making a `torch.cuda.Stream` outlasts a launch."""
    return torch._C._cuda_getCurrentRawStream(gpu_index)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy, laid out as the kernels read it."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
