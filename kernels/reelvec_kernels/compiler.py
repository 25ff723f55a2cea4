"""The kernel's source to machine code, through the NVRTC that comes with torch's CUDA build."""

from functools import cache
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc


class KernelError(RuntimeError):
    """The kernel cannot be compiled, loaded or launched."""


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpack the (status, value) or (status,) that CUDA's bindings return."""
    status, *values = reply
    if status:
        raise KernelError(f"CUDA reports {status.name}")
    return values[0] if values else None


@cache
def compile_kernel(instance: str, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """Return the cubin of an instance such as `reelvec::pool_videos<float, 8>`, and its symbol."""
    source = files(__package__).joinpath("pool_score.cu").read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(source, b"pool_score.cu", 0, [], []))
    try:
        checked(nvrtc.nvrtcAddNameExpression(program, instance.encode()))
        options = [b"--std=c++17", b"--gpu-architecture=sm_%d%d" % capability]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise KernelError(f"NVRTC cannot compile {instance}: {log[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), checked(nvrtc.nvrtcGetLoweredName(program, instance.encode()))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
