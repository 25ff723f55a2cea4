"""Finding this machine's NVIDIA GPUs, without torch.

Which GPUs there are, and how much memory each has free, is asked of the driver itself, since
importing torch would take seconds.
"""

import ctypes
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_CAPABILITY_MINOR = 76
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|alloc_failed|failed to allocate", re.IGNORECASE)


@dataclass(frozen=True)
class Gpu:
    """One GPU. Those that differ only in `index` are of one kind, and share verdicts and engines.

    Attributes:
        index: Its number, as torch counts.
        name: The product's name.
        capability: Its compute capability, such as "9.0".
        driver: The newest CUDA version that the driver runs, such as 13000.
    """

    index: int
    name: str
    capability: str
    driver: int

    @property
    def device(self) -> str:
        """torch's name for it."""
        return f"cuda:{self.index}"


class NoGpu(Exception):
    """There is no GPU to use. The message says why."""


def find_gpus() -> list[Gpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` leaves, or raise `NoGpu`."""
    driver = _CudaDriver()
    gpus = []
    for index in range(driver.read_int("cuDeviceGetCount")):
        handle = driver.read_int("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        major = driver.read_int("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        minor = driver.read_int("cuDeviceGetAttribute", _CAPABILITY_MINOR, handle)
        version = driver.read_int("cuDriverGetVersion")
        gpus.append(Gpu(index, name.value.decode(), f"{major}.{minor}", version))
    if not gpus:
        raise NoGpu("the NVIDIA driver sees no GPU")
    return gpus


def free_bytes(index: int) -> int:
    """Return a GPU's free memory: 0 if it is too full to open, or another program has it all."""
    context = ctypes.c_void_p()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    with suppress(NoGpu), ExitStack() as undo:
        driver = _CudaDriver()
        handle = driver.read_int("cuDeviceGet", index)
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        undo.callback(driver.call, "cuDevicePrimaryCtxRelease_v2", handle)
        driver.call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error means that a GPU is full. Each library has its own words for it."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class _CudaDriver:
    """The driver's C library. A call that fails raises `NoGpu`."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER)
        except OSError:
            raise NoGpu("no NVIDIA driver is installed") from None
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            raise NoGpu(f"the NVIDIA driver reports {(name.value or b'an error').decode()}")

    def read_int(self, function: str, *arguments: object) -> int:
        """Call a function that gives its result through its first argument."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value
