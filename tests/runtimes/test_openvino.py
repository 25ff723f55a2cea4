import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reelvec import Engine, ModelError
from reelvec.models import probes
from reelvec.models.model import CacheError, Model
from reelvec.progress import Progress
from reelvec.runtimes import verdicts
from reelvec.runtimes.base import Backend, Verdict
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.onnx_runtime import export_towers
from reelvec.runtimes.selection import Request, cpu_plan, missing_module, with_cpu_encoder
from reelvec_export.parity import FAST_TOLERANCE, FP32_TOLERANCE, check_parity

pytestmark = pytest.mark.skipif(bool(missing_module("openvino")), reason="OpenVINO is for x86")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_each_precision_agrees_with_torch_whatever_the_batch(tiny, precision):
    model = Model(tiny, Progress())
    pixels = np.stack([model.card.preprocess.apply(probes.picture(seed)) for seed in range(5)])
    want = open_runtime(Backend("torch"), model, 1, Progress()).encode_images(pixels)
    runtime = open_runtime(Backend("openvino", precision), model, 2, Progress())
    try:
        got = runtime.encode_images(pixels[:2], pixels[2:])
    except ModelError as error:
        pytest.skip(str(error)) if "instructions" in str(error) else pytest.fail(str(error))
    error = check_parity(got, want, FP32_TOLERANCE if precision == "fp32" else FAST_TOLERANCE)
    assert (error > 1e-4) == (precision != "fp32")
    assert np.allclose(runtime.encode_images(pixels[3:4]), got[3:4], atol=1e-5)


def test_clips_last_layer_computes_one_token(tiny):
    from reelvec.runtimes._openvino import read_graph

    graph = read_graph(export_towers(Model(tiny, Progress()), Progress()) / "image.onnx", "fp32")
    shapes = [str(node.output(0).get_partial_shape()) for node in graph.get_ordered_ops()
              if node.get_type_name() == "MatMul"]  # fmt: skip
    assert [shape for shape in shapes if shape.endswith(",64]")] == ["[?,17,64]", "[?,1,64]"]


def test_no_two_inferences_overlap_even_across_models(tiny, monkeypatch):
    from reelvec.runtimes._openvino import OpenVinoTower

    model, infer, running, most = Model(tiny, Progress()), OpenVinoTower.__call__, [], []

    def watched(tower, batch):
        running.append(1)
        time.sleep(0.02)
        most.append(len(running))
        vectors = infer(tower, batch)
        running.pop()
        return vectors

    monkeypatch.setattr(OpenVinoTower, "__call__", watched)
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    runtimes = [open_runtime(Backend("openvino"), model, 2, Progress()) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda runtime: runtime.encode_images(pixels), runtimes * 4))
    assert most == [1] * 8


def test_importing_it_loads_no_telemetry():
    code = "import sys, reelvec.runtimes._openvino; print(sys.modules['openvino_telemetry'])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "None\n"


def choose(seconds, preset="exact", runtime="auto"):
    """A precision that has no time fails its trial."""

    def judge(_, backend):
        time = seconds.get(backend.precision)
        return Verdict(time is not None, "the verdict", time or 0)

    request = Request("cpu", runtime, preset=preset)
    return with_cpu_encoder(cpu_plan(request, ""), request, judge).backends[0].name


def test_a_lossy_precision_needs_the_preset_parity_and_a_clear_gain():
    times = {"fp32": 1, "bf16": 0.5, "int8": 0.4}
    assert choose(times) == "openvino/cpu/fp32"
    assert choose(times, "fast") == "openvino/cpu/int8"
    assert choose(times | {"int8": 0.47}, "fast") == "openvino/cpu/bf16"
    assert choose({"fp32": 1, "int8": 0.95}, "fast") == "openvino/cpu/fp32"
    assert choose(times, "fast", "torch") == "torch/cpu/fp32"


def test_a_failed_trial_falls_back_unless_openvino_was_named():
    assert choose({}) == "onnxruntime/cpu/fp32"
    with pytest.raises(ModelError, match="cannot use OpenVINO: the verdict"):
        choose({}, runtime="openvino")


def test_a_cache_that_cannot_take_a_verdict_still_runs(tiny, videos, monkeypatch):
    def refuse(*_):
        raise CacheError("read-only")

    monkeypatch.setattr(verdicts, "cached", refuse)
    with Engine(model=tiny) as engine:
        assert (len(engine.embed(videos).paths), engine.plan.runtime.name) == (3, "openvino")


def test_a_program_with_openvino_models_of_its_own_gets_onnx_runtime(monkeypatch):
    monkeypatch.delitem(sys.modules, "reelvec.runtimes._openvino")
    assert choose({"fp32": 1}) == "onnxruntime/cpu/fp32"
    assert choose({"fp32": 1}, runtime="openvino") == "openvino/cpu/fp32"
