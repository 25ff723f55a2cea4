"""Each test that takes `gpu` runs on a real one and, anywhere, on the CPU in its place.

`make gpu-check` fails on any skip whose reason does not start with "absent:".
"""

import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from reelvec.models import probes
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.gpus import find_gpus
from reelvec.system import installed_version
from support import fake_tensorrt
from support.programs import needs_program, program
from support.stand_in import STAND_IN, dali_on_the_cpu, stand_in, try_in_process

PACKAGES_ON_A_GPU = {
    "dali": "nvidia-dali-cuda130",
    "faiss": "faiss-cpu",
    "onnxruntime": "onnxruntime-gpu",
    "tensorrt": "tensorrt-cu13",
}
PACKAGES_ON_THE_STAND_IN = {
    "dali": "nvidia-dali-cuda130",
    "faiss": "faiss-cpu",
    "onnxruntime": "onnxruntime",
    "tensorrt": "tensorrt-cu13-bindings",
}


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    needs_program(installed_version("cuda-bindings"), "torch is not a CUDA build")
    program("g++")  # it compiles the kernel's source
    return stand_in(monkeypatch)


@pytest.fixture(
    params=[
        pytest.param("stand-in", marks=pytest.mark.stand_in),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def gpu(request, monkeypatch):
    if request.param == "stand-in":
        return request.getfixturevalue("cpu_as_gpu")
    if not os.environ.get("REELVEC_GPU_CHECK"):
        pytest.skip("`make gpu-check` runs it on a GPU")
    try_in_process(monkeypatch)
    return find_gpus()[0]


@pytest.fixture
def need(gpu, monkeypatch):
    """A function that skips the test unless a backend is installed.

    On the stand-in, it also moves DALI to the CPU, and puts a fake in TensorRT's place.
    """

    def need(backend):
        if backend == "torch":
            return
        packages = PACKAGES_ON_THE_STAND_IN if gpu is STAND_IN else PACKAGES_ON_A_GPU
        if not installed_version(packages[backend]):
            pytest.skip(f"absent: {packages[backend]}")
        if gpu is not STAND_IN:
            return
        if backend == "dali":
            dali_on_the_cpu(monkeypatch)
        if backend == "tensorrt" and not find_spec("tensorrt"):
            program("cc")
            monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt.module())
            fake_tensorrt.builds.clear()

    return need


@pytest.fixture(scope="session")
def model(tiny):
    return EmbeddingModel(tiny, Progress())


@pytest.fixture(scope="session")
def pixels(model):
    """Nineteen different frames at the model's size."""
    return np.stack([model.card.preprocess.apply(probes.picture(seed)) for seed in range(19)])
