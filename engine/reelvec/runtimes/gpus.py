"""Which GPUs there are, asked of the driver itself: importing torch would take seconds."""

import ctypes
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    """With no `index`, the CPU stands in for it, so that a GPU's code can be tested anywhere."""

    index: int | None
    name: str
    capability: str  # such as "9.0"
    driver: int  # the newest CUDA version that it runs, such as 13000

    @property
    def device(self) -> str:
        """torch's name for it."""
        return "cpu" if self.index is None else f"cuda:{self.index}"


class NoGpu(Exception):
    """Why there is none."""


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_DRIVER)
        except OSError:
            raise NoGpu("no NVIDIA driver is installed") from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(text))
            raise NoGpu(f"the NVIDIA driver reports {(text.value or b'an error').decode()}")

    def number(self, name: str, *arguments: object) -> int:
        value = ctypes.c_int()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value


def find_gpus() -> list[Gpu]:
    """Return those that `CUDA_VISIBLE_DEVICES` leaves, numbered as torch numbers them."""
    driver, gpus = _Driver(), []
    for index in range(driver.number("cuDeviceGetCount")):
        handle, name = driver.number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        major, minor = (
            driver.number("cuDeviceGetAttribute", at, handle) for at in _CAPABILITY_ATTRIBUTES
        )
        version = driver.number("cuDriverGetVersion")
        gpus.append(Gpu(index, name.value.decode(), f"{major}.{minor}", version))
    if not gpus:
        raise NoGpu("the NVIDIA driver sees no GPU")
    return gpus


def free_bytes(index: int) -> int:
    """A GPU has none if it is too full to open, or if another program has it to itself."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    with suppress(NoGpu), ExitStack() as undo:
        driver = _Driver()
        handle = driver.number("cuDeviceGet", index)
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        undo.callback(driver.call, "cuDevicePrimaryCtxRelease_v2", handle)
        driver.call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def is_out_of_memory(error: BaseException) -> bool:
    """Each of the GPU's libraries has its own words for it."""
    words = r"out ?of ?memory|alloc_failed|failed to allocate"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))
