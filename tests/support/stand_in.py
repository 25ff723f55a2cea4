"""The CPU in a GPU's place, so that the code for a GPU can be tested on any machine.

The product knows nothing of this: it finds one GPU, whose torch device happens to be "cpu", and the
calls that need real hardware are patched. Streams and events do nothing, and CUDA graphs are left
out. The launcher's driver calls end in the kernel's own source, which g++ compiles over a shim.
"""

import ctypes
import inspect
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

from reelvec.runtimes.gpus import Gpu


class StandInGpu(Gpu):
    """A GPU whose tensors live on the CPU."""

    @property
    def device(self):
        return "cpu"


STAND_IN = StandInGpu(0, "the CPU", "9.0", 13000)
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
    """Compile one instance of a kernel for the CPU, and load it."""
    with TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"]
        command = ["g++", *flags, f"-I{_KERNELS}", "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=(_ENTRY % instance).encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


class _Driver:
    """A fake of CUDA's driver API.

    Each call is bound to the real binding's signature, and needs a current context.
    """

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
        assert hStream == STREAM
        assert list(rest.values()) == [1, 1, 1, 1, 0, 0]  # one dimension, and nothing extra
        f(gridDimX, blockDimX, ctypes.c_void_p(kernelParams))


class _Overlay:
    """A module with some of its names replaced. The module itself stays as it is."""

    def __init__(self, module, **replaced):
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self._module, name)


class _NoDeviceSwitch(torch.cuda.device):
    def __init__(self, device):
        super().__init__(-1)  # for which torch does nothing


def _torch_with_a_gpu():
    """Return torch as the GPU's runtime should see it. Other libraries must still find no GPU."""
    cuda = _Overlay(
        torch.cuda,
        is_available=lambda: True,
        Stream=torch.cpu.Stream,
        stream=torch.cpu.stream,
        Event=lambda *, blocking: torch.cpu.Event(),
    )

    def empty(shape, *, dtype, pin_memory):
        return torch.empty(shape, dtype=dtype)

    return _Overlay(torch, cuda=cuda, empty=empty)


def dali_on_the_cpu(patch):
    """Have DALI decode on the CPU when it is given a GPU. There it reads VP9, and not H.264."""
    from reelvec.media._dali import DaliDecoder

    construct = DaliDecoder.__init__

    def construct_without_gpu(decoder, gpu_index, **options):
        construct(decoder, None, **options)

    patch.setattr(DaliDecoder, "__init__", construct_without_gpu)
    patch.setattr("reelvec.runtimes.trials._CLIP_CODEC", "libvpx-vp9")


def stand_in(patch):
    """Make the CPU the one GPU that reelvec finds. `patch` is a pytest MonkeyPatch."""
    patch.setattr("reelvec.runtimes.selection.find_gpus", lambda: [STAND_IN])
    patch.setattr("reelvec.runtimes._gpu.torch", _torch_with_a_gpu())
    patch.setattr("reelvec.runtimes._torch_cuda.Graphs", lambda run, inputs: run)
    patch.setattr("reelvec.runtimes._gpu_search.free_bytes", lambda index: 80 << 30)
    cpu_provider = ("CPUExecutionProvider", {})
    patch.setattr("reelvec.runtimes.onnx_runtime._cuda_provider", lambda index: cpu_provider)
    patch.setattr(torch.cuda, "device", _NoDeviceSwitch)
    # The shim runs a kernel with real threads, so a trial at full size would take many seconds.
    patch.setattr("reelvec.runtimes.trials._TIMED_RUNS", 1)
    patch.setattr("reelvec.runtimes.trials._SCORED_VIDEOS", 9)
    patch.setattr("reelvec_kernels.launch.driver", _Driver())
    patch.setattr("reelvec_kernels.launch.compile_kernel", lambda instance, _: (instance, "entry"))
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    patch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(cuda_stream=STREAM))
    try_in_process(patch)
    return STAND_IN


def try_in_process(patch):
    """Spare each trial the start of a process, which would not see the patches either."""
    from reelvec.models.model import EmbeddingModel
    from reelvec.progress import Progress
    from reelvec.runtimes.trials import try_backend

    def run_trial(subject, backend, name):
        return try_backend(subject, backend, EmbeddingModel(name, Progress()))

    patch.setattr("reelvec.runtimes.verdicts.run_trial", run_trial)
