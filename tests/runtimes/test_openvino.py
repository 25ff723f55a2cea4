"""The OpenVINO backend, against torch in fp32."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from reelvec import Engine, ModelError
from reelvec.models import probes
from reelvec.models.model import CacheError, EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, verdicts
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.onnx_runtime import export_image_tower
from reelvec.runtimes.selection import missing_module
from reelvec_export import FAST_TOLERANCE, FP32_TOLERANCE, check_parity

pytestmark = pytest.mark.skipif(bool(missing_module("openvino")), reason="OpenVINO is for x86")


@pytest.fixture(scope="module")
def model(tiny):
    return EmbeddingModel(tiny, Progress())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_each_precision_agrees_with_torch_whatever_the_batch(model, precision):
    pixels = np.stack([model.card.preprocess.apply(probes.picture(seed)) for seed in range(5)])
    want = open_runtime(Backend("torch"), model, 1, Progress()).encode_images(pixels)
    runtime = open_runtime(Backend("openvino", precision), model, 2, Progress())
    try:
        got = runtime.encode_images(pixels[:2], pixels[2:])
    except ModelError as error:
        if "instructions" not in str(error):
            raise
        pytest.skip(str(error))
    if precision == "fp32":
        assert check_parity(got, want, FP32_TOLERANCE) <= 1e-4
    else:
        assert check_parity(got, want, FAST_TOLERANCE) > 1e-4  # so the precision is really in use
    assert np.allclose(runtime.encode_images(pixels[3:4]), got[3:4], atol=1e-5)


def test_clips_last_layer_computes_one_token(model):
    from reelvec.runtimes._openvino import read_graph

    graph = read_graph(export_image_tower(model, "fp32", Progress()), "fp32")
    products = [node for node in graph.get_ordered_ops() if node.get_type_name() == "MatMul"]
    shapes = [str(node.output(0).get_partial_shape()) for node in products]
    mlp_shapes = [shape for shape in shapes if shape.endswith(",64]")]
    assert mlp_shapes == ["[?,17,64]", "[?,1,64]"]


def test_no_two_inferences_overlap_even_across_models(model, monkeypatch):
    from reelvec.runtimes._openvino import OpenVinoTower

    infer = OpenVinoTower.__call__
    running = []
    counts_at_once = []

    def infer_and_count(tower, batch):
        running.append(tower)
        time.sleep(0.02)
        counts_at_once.append(len(running))
        vectors = infer(tower, batch)
        running.pop()
        return vectors

    monkeypatch.setattr(OpenVinoTower, "__call__", infer_and_count)
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    runtimes = [open_runtime(Backend("openvino"), model, 2, Progress()) for _ in range(2)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda runtime: runtime.encode_images(pixels), runtimes * 4))
    assert counts_at_once == [1] * 8


def test_importing_it_loads_no_telemetry():
    code = "import sys, reelvec.runtimes._openvino; print(sys.modules['openvino_telemetry'])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "None\n"


def test_a_cache_that_cannot_take_a_verdict_still_runs(tiny, videos, monkeypatch):
    monkeypatch.setattr(verdicts, "cached_folder", Mock(side_effect=CacheError("read-only")))
    with Engine(model=tiny) as engine:
        assert len(engine.embed(videos).paths) == 3
        assert engine.plan.runtime.name == "openvino"
