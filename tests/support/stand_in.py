"""The CPU in a GPU's place: the launcher's driver calls end in the kernel's source, on the shim."""

import ctypes
import inspect
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

from reelvec.runtimes.gpus import Gpu

STAND_IN = Gpu(None, "the CPU", "9.0", 13000)
STREAM = 77
_KERNELS = Path(__file__).parents[2] / "kernels"
_ENTRY = """
#include "tests/cuda_shim.h"
#include "reelvec_kernels/pool_score.cu"
extern "C" void entry(int blocks, int threads, void** arguments) {
    shim::launch(%s, blocks, threads, *static_cast<reelvec::Problem*>(arguments[0]));
}
"""


@cache
def _build(instance):
    with TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"]
        command = ["g++", *flags, f"-I{_KERNELS}", "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=(_ENTRY % instance).encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


class _Driver:
    """Each call is bound to the real binding's signature, and needs a current context."""

    def __init__(self):
        self.contexts = []

    def __getattr__(self, name):
        from cuda.bindings import driver

        def call(*arguments):
            given = inspect.signature(getattr(driver, name)).bind(*arguments).arguments
            return driver.CUresult.CUDA_SUCCESS, getattr(self, f"_{name}")(**given)

        return call

    def _cuDeviceGet(self, ordinal):
        return "device"

    def _cuDevicePrimaryCtxRetain(self, dev):
        return f"context of {dev}"

    def _cuCtxPushCurrent(self, ctx):
        self.contexts.append(ctx)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuModuleLoadData(self, image):
        assert self.contexts == ["context of device"]
        return _build(image)

    def _cuModuleGetFunction(self, hmod, name):
        return getattr(hmod, name)

    def _cuLaunchKernel(self, f, gridDimX, blockDimX, hStream, kernelParams, **rest):
        assert self.contexts == ["context of device"]
        assert (hStream, list(rest.values())) == (STREAM, [1, 1, 1, 1, 0, 0])
        f(gridDimX, blockDimX, ctypes.c_void_p(kernelParams))


def stand_in(patch):
    """Make the CPU the one GPU that reelvec finds. `patch` is a pytest MonkeyPatch."""
    patch.setattr("reelvec.runtimes.selection.find_gpus", lambda: [STAND_IN])
    patch.setattr("reelvec_kernels.launch.driver", _Driver())
    patch.setattr("reelvec_kernels.launch.compile_kernel", lambda instance, _: (instance, "entry"))
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    patch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(cuda_stream=STREAM))
    try_in_process(patch)
    return STAND_IN


def try_in_process(patch):
    """Spare each trial the start of a process, which would not see the patches either."""
    from reelvec.models.model import Model
    from reelvec.progress import Progress
    from reelvec.runtimes.trials import try_backend

    def run_trial(subject, backend, name):
        return try_backend(subject, backend, Model(name, Progress()))

    patch.setattr("reelvec.runtimes.verdicts.run_trial", run_trial)
