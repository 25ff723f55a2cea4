"""Which GPUs there are, asked of the driver itself: importing torch would take seconds."""

import ctypes
import re
import sys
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


def find_gpus() -> list[Gpu]:
    """Return those that `CUDA_VISIBLE_DEVICES` leaves, numbered as torch numbers them."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise NoGpu("no NVIDIA driver is installed") from None

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            text = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(text))
            raise NoGpu(f"the NVIDIA driver reports {(text.value or b'an error').decode()}")

    def number(name: str, *arguments: object) -> int:
        value = ctypes.c_int()
        call(name, ctypes.byref(value), *arguments)
        return value.value

    call("cuInit", 0)
    gpus = []
    for index in range(number("cuDeviceGetCount")):
        handle, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), handle)
        major, minor = (number("cuDeviceGetAttribute", at, handle) for at in _CAPABILITY_ATTRIBUTES)
        gpus.append(
            Gpu(index, name.value.decode(), f"{major}.{minor}", number("cuDriverGetVersion"))
        )
    if not gpus:
        raise NoGpu("the NVIDIA driver sees no GPU")
    return gpus


def is_out_of_memory(error: BaseException) -> bool:
    """Each of the GPU's libraries has its own words for it."""
    words = r"out ?of ?memory|alloc_failed|failed to allocate"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))
