"""Which GPUs there are, asked of the driver itself: importing torch would take seconds."""

import ctypes
import re
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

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


class _CudaDriver:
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
    driver, gpus = _CudaDriver(), []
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
        driver = _CudaDriver()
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


# MERGED: A copy of a flat FAISS index on a GPU. It is a cache: the index on the CPU stays whole.

_SCRATCH_BYTES = 256 << 20  # FAISS would take 1.5 GiB from the encoder
_SPARE_BYTES = 1 << 30  # for the scratch, streams, cuBLAS and the kernels


class GpuIndexCopy:
    """Its calls raise `RuntimeError` when the GPU is full."""

    max_count = 2048  # FAISS's limit on a GPU

    def __init__(self, index: Any, gpu_index: int) -> None:
        # FAISS raises if its vectors do not fit, but ends the process if its own setup does not.
        if free_bytes(gpu_index) < _SPARE_BYTES + 4 * index.ntotal * index.d:
            raise RuntimeError(f"cuda:{gpu_index} is out of memory")
        import faiss

        self._resources = faiss.StandardGpuResources()  # it must outlive the index
        self._resources.setTempMemory(_SCRATCH_BYTES)
        self._index = faiss.index_cpu_to_gpu(self._resources, gpu_index, index)
        self._lock = threading.Lock()  # resources serve one thread at a time, even to search

    @classmethod
    def of_vectors(cls, vectors: NDArray[np.float32], gpu_index: int) -> Self:
        import faiss

        copy = cls(faiss.IndexFlatIP(vectors.shape[1]), gpu_index)
        copy.add(vectors)
        return copy

    def add(self, vectors: NDArray[np.float32]) -> None:
        with self._lock:
            self._index.add(vectors)

    def nearest(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        with self._lock:
            rows: NDArray[np.int64] = self._index.search(query[None], count)[1][0]
        return rows[rows >= 0]
