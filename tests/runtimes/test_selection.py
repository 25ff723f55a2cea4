"""Choosing backends, with made-up verdicts."""

import pytest

from reelvec import Engine, InputError, ModelError
from reelvec.runtimes import Verdict, selection
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.selection import Request, make_plan

H100 = Gpu(0, "H100", "9.0", 13000)
T4 = Gpu(1, "T4", "7.5", 13000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cuda"}, ModelError, "cannot use CUDA: .*driver"),
        ({"runtime": "tensorrt"}, ModelError, "cannot use CUDA"),
        ({"device": "gpu"}, InputError, "choose from auto, cpu, cuda"),
        ({"device": "cpu", "runtime": "torch-compile"}, InputError, "only on a GPU"),
        ({"precision": "int4"}, InputError, "choose from auto, fp32"),
        ({"precision": "fp16"}, ModelError, "cannot use CUDA"),
        ({"precision": "int8", "runtime": "torch"}, InputError, "torch has no precision int8"),
        ({"precision": "int8", "device": "cuda"}, InputError, "only on the CPU"),
        ({"image_onnx": "a.onnx"}, InputError, "needs the runtime tensorrt"),
    ],
)
def test_what_cannot_run_here_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Engine(**options)


def test_without_the_cpu_extra_auto_falls_back_and_a_named_backend_raises(monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    plan = Engine().plan
    assert plan.runtime.name == "torch"
    assert plan.search.name == "numpy"
    with pytest.raises(ModelError, match="cpu extra"):
        Engine(runtime="onnxruntime")


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"runtime": "tensorrt"}, "tensorrt"),
        ({"runtime": "openvino"}, "cpu"),
        ({"decoder": "dali"}, "gpu"),
    ],
)
def test_a_missing_backend_names_its_extra(options, extra, monkeypatch):
    monkeypatch.setattr(selection, "find_gpus", lambda: [H100])
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=f"install reelvec with its {extra} extra"):
        Request(**options)


@pytest.fixture
def plan_for_gpus(monkeypatch):
    """A function that plans for an H100 and a T4, with every backend installed.

    `seconds` has the time of each trial that passes. Every trial fails on the GPU `broken`.
    """
    monkeypatch.setattr(selection, "find_gpus", lambda: [H100, T4])
    monkeypatch.setattr(selection, "find_spec", lambda name: True)
    monkeypatch.setattr(selection, "installed_version", lambda name: "1")

    def plan_for_gpus(seconds, broken=None, **options):
        def judge(subject, backend):
            name = f"{backend.runtime} {backend.precision}" if subject == "encoder" else subject
            if name in seconds and backend.gpu != broken:
                return Verdict(True, "fine", seconds[name])
            return Verdict(False, "not finite")

        return make_plan(Request(**options), judge)

    return plan_for_gpus


def encoders(plan):
    return [f"{backend.runtime} {backend.precision}" for backend in plan.backends]


def test_the_fastest_backend_that_passes_wins(plan_for_gpus):
    plan = plan_for_gpus({"torch fp16": 1, "tensorrt fp16": 0.7, "onnxruntime fp16": 2})
    assert encoders(plan) == ["tensorrt fp16", "tensorrt fp16"]


def test_torch_wins_a_near_tie(plan_for_gpus):
    plan = plan_for_gpus({"torch fp16": 1, "tensorrt fp16": 0.97, "onnxruntime fp16": 2})
    assert encoders(plan) == ["torch fp16", "torch fp16"]


def test_a_named_runtime_wins_though_it_is_slower(plan_for_gpus):
    seconds = {"torch fp16": 1, "onnxruntime fp16": 2}
    plan = plan_for_gpus(seconds, device="cuda:1", runtime="onnxruntime")
    assert encoders(plan) == ["onnxruntime fp16"]


def test_overflow_moves_to_the_next_precision_that_the_gpu_has(plan_for_gpus):
    plan = plan_for_gpus({"torch bf16": 1, "torch fp32": 5})
    assert encoders(plan) == ["torch bf16", "torch fp32"]
    assert "torch/cuda/fp16: not finite" in plan.runtime.reason


def test_auto_falls_back_to_the_cpu(plan_for_gpus):
    plan = plan_for_gpus({})
    assert plan.device.name == "cpu"
    assert "not finite" in plan.device.reason


def test_auto_leaves_out_a_broken_gpu(plan_for_gpus):
    plan = plan_for_gpus({"torch fp16": 1}, broken=H100)
    assert [backend.gpu for backend in plan.backends] == [T4]


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cuda:0,1"},
        {"runtime": "tensorrt"},
        {"device": "cuda:1", "decoder": "dali"},
        {"device": "cuda:2"},
    ],
)
def test_what_is_named_and_fails_raises(plan_for_gpus, options):
    with pytest.raises(ModelError, match="cannot use"):
        plan_for_gpus({"torch fp16": 1}, broken=H100, **options)


@pytest.mark.parametrize(
    ("passing", "scorer", "search"), [("search", "numpy", "torch"), ("kernel", "fused", "faiss")]
)
def test_each_stage_is_judged_apart(plan_for_gpus, passing, scorer, search):
    plan = plan_for_gpus({"torch fp16": 1, passing: 1})
    assert plan.decoder.name == "pyav"
    assert plan.scorer.name == scorer
    assert plan.search.name == search


def test_dali_runs_only_when_named(plan_for_gpus):
    seconds = {"torch fp16": 1, "dali": 1}
    assert plan_for_gpus(seconds).decoder.name == "pyav"
    assert plan_for_gpus(seconds, decoder="dali").decoder.name == "dali+pyav"


def test_a_named_precision_is_the_only_one_tried_on_a_gpu(plan_for_gpus):
    seconds = {"torch fp16": 1, "torch fp32": 5, "tensorrt fp32": 3}
    assert encoders(plan_for_gpus(seconds, precision="fp32")) == ["tensorrt fp32"] * 2
