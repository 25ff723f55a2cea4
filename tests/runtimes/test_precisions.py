"""Choosing a CPU's precisions, with made-up verdicts."""

import sys

import pytest

from reelvec import ModelError
from reelvec.runtimes import Verdict
from reelvec.runtimes.precisions import cpu_text_backend, with_cpu_encoder
from reelvec.runtimes.selection import Request, cpu_plan, missing_module
from reelvec_export import Fidelity

pytestmark = pytest.mark.skipif(bool(missing_module("openvino")), reason="OpenVINO is for x86")

EXACT = Fidelity(1.0, 1.0)
GOOD_FOR_VIDEOS = Fidelity(0.99972, 0.9992)
ROUGH = Fidelity(0.999, 0.99)
FP32 = {"openvino/cpu/fp32": (1, EXACT)}


def judge_of(trials):
    """`trials` has the seconds and the fidelity of each backend that passes."""

    def judge(subject, backend):
        seconds, fidelity = trials.get(backend.name, (0, EXACT))
        return Verdict(backend.name in trials, "the verdict", seconds, fidelity=fidelity)

    return judge


def chosen(trials, **options):
    """Name the backends for videos and for photos."""
    request = Request("cpu", **options)
    plan = with_cpu_encoder(cpu_plan(request, ""), request, judge_of(trials))
    [video] = plan.backends
    return video.name, (plan.photo_backend or video).name


def test_the_fastest_backend_that_holds_the_bound_wins():
    trials = FP32 | {"openvino/cpu/int8": (0.4, EXACT), "openvino/cpu/int8+bf16": (0.3, ROUGH)}
    assert chosen(trials) == ("openvino/cpu/int8",) * 2
    assert chosen(trials, preset="fast") == ("openvino/cpu/int8+bf16",) * 2
    assert chosen(trials, precision="fp32") == ("openvino/cpu/fp32",) * 2
    assert chosen(trials, runtime="torch") == ("torch/cpu/fp32",) * 2


def test_the_more_exact_backend_wins_a_near_tie():
    assert chosen(FP32 | {"openvino/cpu/int8": (0.97, EXACT)}) == ("openvino/cpu/fp32",) * 2


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_photos_take_the_next_precision_if_only_pooled_frames_hold_the_bound(precision):
    trials = FP32 | {"onnxruntime/cpu/int8": (0.4, GOOD_FOR_VIDEOS)}
    assert chosen(trials, precision=precision) == ("onnxruntime/cpu/int8", "openvino/cpu/fp32")


def test_a_named_precision_wins_though_it_is_slower():
    trials = FP32 | {"openvino/cpu/bf16": (2, EXACT)}
    video, _ = chosen(trials, precision="bf16")
    assert video == "openvino/cpu/bf16"


def test_a_named_precision_that_misses_the_bound_raises():
    with pytest.raises(ModelError, match=r"int8 is not exact enough.*the preset fast"):
        chosen(FP32 | {"openvino/cpu/int8": (0.4, ROUGH)}, precision="int8")
    with pytest.raises(ModelError, match=r"cannot use bf16: .*the verdict"):
        chosen(FP32, precision="bf16")


def test_a_failed_trial_falls_back_unless_openvino_was_named():
    assert chosen({}) == ("onnxruntime/cpu/fp32",) * 2
    with pytest.raises(ModelError, match=r"cannot use OpenVINO: .*the verdict"):
        chosen({}, runtime="openvino")


def test_a_program_with_openvino_models_of_its_own_gets_onnx_runtime(monkeypatch):
    import reelvec.runtimes._openvino as backend

    monkeypatch.delitem(sys.modules, backend.__name__)  # so only OpenVINO itself is imported
    assert chosen(FP32) == ("onnxruntime/cpu/fp32",) * 2
    assert chosen(FP32, runtime="openvino") == ("openvino/cpu/fp32",) * 2


@pytest.mark.parametrize(
    ("fidelity", "precision", "want"),
    [(EXACT, "auto", "int8"), (ROUGH, "auto", "fp32"), (EXACT, "fp32", "fp32")],
)
def test_texts_have_eight_bits_only_if_they_hold_their_bound(fidelity, precision, want):
    judge = judge_of({"onnxruntime/cpu/int8": (1, fidelity)})
    assert cpu_text_backend(Request("cpu", precision=precision), judge).precision == want


@pytest.mark.parametrize("option", ["one_query", "texts_apart"])
def test_one_query_and_a_servers_texts_stay_off_openvino(option):
    judge = judge_of({"onnxruntime/cpu/int8": (1, EXACT), "openvino/cpu/int8": (0.7, EXACT)})
    assert cpu_text_backend(Request("cpu"), judge).runtime == "openvino"
    assert cpu_text_backend(Request("cpu", **{option: True}), judge).runtime == "onnxruntime"
