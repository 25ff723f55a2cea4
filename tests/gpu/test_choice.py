"""Finding GPUs, judging backends and choosing among them."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from reelvec import Engine, InputError, ModelError
from reelvec.models.towers import ImageTower
from reelvec.progress import Progress
from reelvec.runtimes import gpus, verdicts
from reelvec.runtimes import selection as plan
from reelvec.runtimes import selection as request
from reelvec.runtimes.base import Backend, Verdict
from reelvec.runtimes.gpus import Gpu, NoGpu, find_gpus
from reelvec.runtimes.selection import Request
from reelvec.runtimes.verdicts import VerdictCache
from support.programs import program

H100, T4 = Gpu(0, "H100", "9.0", 13000), Gpu(1, "T4", "7.5", 13000)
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


@pytest.mark.parametrize("status", [0, 100])
def test_gpus_are_read_from_the_driver(status, tmp_path, monkeypatch):
    command = [program("cc"), "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-"]
    command += ["-o", tmp_path / "cuda"]
    subprocess.run(command, input=DRIVER.encode(), check=True)
    monkeypatch.setattr(gpus, "_DRIVER", str(tmp_path / "cuda"))
    if status:
        with pytest.raises(NoGpu, match="CUDA_ERROR_NO_DEVICE"):
            find_gpus()
    else:
        assert find_gpus() == [H100, T4]
    room = 0 if status else 70 << 30
    assert [gpus.free_bytes(index) for index in (0, 1, 0)] == [room, 0, room]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cuda"}, ModelError, "cannot use CUDA: .*driver"),
        ({"runtime": "tensorrt"}, ModelError, "cannot use CUDA"),
        ({"device": "gpu"}, InputError, "choose from auto, cpu, cuda"),
        ({"device": "cpu", "runtime": "torch-compile"}, InputError, "only on a GPU"),
        ({"image_onnx": "a.onnx"}, InputError, "needs the runtime tensorrt"),
    ],
)
def test_what_cannot_run_here_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Engine(**options)


@pytest.fixture
def choose(monkeypatch):
    """Plan for two GPUs with every backend installed. What `seconds` does not name fails."""
    monkeypatch.setattr(request, "find_gpus", lambda: [H100, T4])
    monkeypatch.setattr(request, "find_spec", lambda name: True)
    monkeypatch.setattr(plan, "installed_version", lambda name: "1")

    def choose(seconds, *options, broken=None):
        def judge(subject, backend):
            name = f"{backend.runtime} {backend.precision}" if subject == "encoder" else subject
            passed = name in seconds and backend.gpu != broken
            return Verdict(passed, "fine" if passed else "not finite", seconds.get(name, 0))

        return plan.make_plan(Request(*options), judge)

    return choose


def encoders(chosen):
    return [f"{backend.runtime} {backend.precision}" for backend in chosen.backends]


def test_the_fastest_right_backend_wins_and_torch_wins_a_near_tie(choose):
    times = {"torch fp16": 1, "tensorrt fp16": 0.97, "onnxruntime fp16": 2}
    assert encoders(choose(times)) == ["torch fp16"] * 2
    assert encoders(choose(times | {"tensorrt fp16": 0.7})) == ["tensorrt fp16"] * 2
    assert encoders(choose(times, "cuda:1", "onnxruntime")) == ["onnxruntime fp16"]


def test_overflow_moves_to_the_next_precision_that_the_gpu_has(choose):
    chosen = choose({"torch bf16": 1, "torch fp32": 5})
    assert encoders(chosen) == ["torch bf16", "torch fp32"]
    assert "torch/cuda/fp16: not finite" in chosen.runtime.reason


def test_auto_falls_back_and_a_named_backend_raises(choose):
    fallen = choose({})
    assert (fallen.device.name, "not finite" in fallen.device.reason) == ("cpu", True)
    assert [b.gpu for b in choose({"torch fp16": 1}, broken=H100).backends] == [T4]
    for options in [("cuda:0,1",), ("auto", "tensorrt"), ("cuda:1", "auto", "dali"), ("cuda:2",)]:
        with pytest.raises(ModelError, match="cannot use"):
            choose({"torch fp16": 1}, *options, broken=H100)


def test_each_stage_is_judged_apart(choose):
    def stages(*passing):
        chosen = choose(dict.fromkeys(["torch fp16", *passing], 1))
        return chosen.decoder.name, chosen.scorer.name, chosen.search.name

    assert stages("faiss") == ("pyav", "numpy", "faiss-gpu")
    assert stages("kernel") == ("pyav", "fused", "faiss")


def test_dali_runs_only_when_named(choose):
    times = {"torch fp16": 1, "dali": 1}
    assert choose(times).decoder.name == "pyav"
    assert choose(times, "auto", "auto", "dali").decoder.name == "dali+pyav"


def test_verdicts_are_remembered_until_something_changes(model, monkeypatch, tmp_path):
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path))
    trials, outcome = [], [Verdict(False, "drifts")]
    monkeypatch.setattr(verdicts, "run_trial", lambda *_: trials.append(1) or outcome[0])

    def count(gpu=H100, retry=False):
        trials.clear()
        judge = VerdictCache(model, Progress(), retry)
        for _ in range(2):
            assert judge("encoder", Backend("torch", "fp16", gpu)) == outcome[0]
        return len(trials)

    assert [count(), count(), count(replace(H100, index=5)), count(retry=True)] == [1, 0, 0, 1]
    assert count(replace(H100, driver=13010)) == 1
    monkeypatch.setattr(verdicts, "installed_version", lambda name: "99")
    outcome[0] = Verdict.passing_fault("out of memory", 0)
    assert [count(), count()] == [1, 1]
    judge, twin = VerdictCache(model, Progress()), replace(H100, index=1)
    assert not judge("encoder", Backend("torch", "fp16", H100)).passed
    outcome[0] = Verdict(True, "idle")
    assert judge("encoder", Backend("torch", "fp16", twin)).passed


@pytest.mark.parametrize(("factor", "message"), [(torch.inf, "not finite"), (1.05, "off by 0.05")])
def test_a_trial_sees_overflow_and_drift(cpu_as_gpu, tiny, monkeypatch, factor, message):
    forward = ImageTower.forward
    monkeypatch.setattr(
        ImageTower,
        "forward",
        lambda tower, x: forward(tower, x) * (factor if tower.dtype == torch.float16 else 1),
    )
    verdict = verdicts.run_trial("encoder", Backend("torch", "fp16", cpu_as_gpu), tiny)
    assert (verdict.passed, verdict.expires) == (False, None)
    assert message in verdict.detail


def test_a_backend_that_crashes_is_only_ruled_out(tiny, monkeypatch):
    monkeypatch.setattr(verdicts, "_COMMAND", [sys.executable, "-c", "import os; os.abort()"])
    verdict = verdicts.run_trial("encoder", Backend("torch", "fp16", H100), tiny)
    assert (verdict.passed, verdict.detail) == (False, "it crashed (exit status -6)")
