"""Finding GPUs and their free memory, against a stub of the NVIDIA driver."""

import subprocess

import pytest

from reelvec.runtimes import gpus
from reelvec.runtimes.gpus import Gpu, NoGpu, find_gpus, free_bytes
from support.programs import program

NO_DEVICE = 100
# Two GPUs, of which the second is too full to open. The first has 70 GiB free, but says so only
# while its context is held once and current once.
DRIVER = r"""
#include <stdio.h>
int cuInit(int flags) { return STATUS; }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = 10 + ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
    return !snprintf(name, size, device == 10 ? "H100" : "T4");
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == 75 ? (device == 10 ? 9 : 7) : (device == 10 ? 0 : 5);
    return attribute != 75 && attribute != 76;
}
int held, current;
int cuDevicePrimaryCtxRetain(void** context, int device) { return device == 11 ? 2 : !++held; }
int cuDevicePrimaryCtxRelease_v2(int device) { return held-- != 1; }
int cuCtxPushCurrent_v2(void* context) { return !++current; }
int cuCtxPopCurrent_v2(void** context) { return current-- != 1; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
    *free = held == 1 && current == 1 ? 70ul << 30 : 1;
    return 0;
}
"""


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    def install(init_status):
        library = tmp_path / "cuda"
        flags = ["-shared", "-fPIC", f"-DSTATUS={init_status}"]
        command = [program("cc"), *flags, "-xc", "-", "-o", library]
        subprocess.run(command, input=DRIVER.encode(), check=True)
        monkeypatch.setattr(gpus, "_DRIVER", str(library))

    return install


def test_gpus_are_read_from_the_driver(install_driver):
    install_driver(init_status=0)
    assert find_gpus() == [Gpu(0, "H100", "9.0", 13000), Gpu(1, "T4", "7.5", 13000)]


def test_free_memory_is_read_and_the_context_is_given_back(install_driver):
    install_driver(init_status=0)
    assert free_bytes(0) == 70 << 30
    assert free_bytes(1) == 0
    assert free_bytes(0) == 70 << 30


def test_a_driver_that_cannot_start_is_named(install_driver):
    install_driver(init_status=NO_DEVICE)
    with pytest.raises(NoGpu, match="CUDA_ERROR_NO_DEVICE"):
        find_gpus()
    assert free_bytes(0) == 0
