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
from reelvec.runtimes.selection import missing_module
from reelvec_export import FP32_TOLERANCE, HALF_TOLERANCE, check_parity

pytestmark = pytest.mark.skipif(bool(missing_module("openvino")), reason="OpenVINO is for x86")


@pytest.fixture(scope="module")
def model(tiny):
    return EmbeddingModel(tiny, Progress())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int8+bf16"])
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
        assert check_parity(got, want, HALF_TOLERANCE) > 1e-4  # so the precision is really in use
    assert np.allclose(runtime.encode_images(pixels[3:4]), got[3:4], atol=1e-5)


def test_texts_in_eight_bits_agree_with_torch_whatever_the_batch(model):
    ids = model.tokenize(probes.TEXTS[:5])
    want = open_runtime(Backend("torch"), model, 1, Progress()).encode_tokens(ids)
    runtime = open_runtime(Backend("openvino", "int8"), model, 2, Progress())
    got = runtime.encode_tokens(ids)
    assert check_parity(got, want, HALF_TOLERANCE) > 1e-4
    assert np.allclose(runtime.encode_tokens(ids[3:4]), got[3:4], atol=1e-5)


def test_a_compiled_tower_that_is_damaged_or_cannot_be_kept_changes_no_vector(
    model, model_cache, monkeypatch
):
    def encode():
        runtime = open_runtime(Backend("openvino", "int8"), model, 2, Progress())
        return runtime.encode_images(np.full((1, 32, 32, 3), 77, np.uint8))

    right = encode()
    blobs = list(model_cache.rglob("tower.blob"))
    assert blobs
    for blob in blobs:
        damaged = blob.read_bytes()[::-1]
        blob.unlink()
        blob.write_bytes(damaged)
    assert np.array_equal(encode(), right)
    no_room = Mock(side_effect=CacheError("read-only"))
    monkeypatch.setattr("reelvec.runtimes._openvino.cached_folder", no_room)
    assert np.array_equal(encode(), right)


def test_a_streams_first_run_on_a_shape_overlaps_with_no_other_run(model, monkeypatch):
    from reelvec.runtimes._openvino import OpenVinoRuntime, openvino

    infer = openvino.InferRequest.infer
    seen = set()
    running = []
    overlaps = []  # for each run, whether each one under way at its start is a first run

    def infer_and_note(request, inputs):
        run = (id(request), inputs[0].shape)
        is_first = run not in seen
        seen.add(run)
        running.append(is_first)
        overlaps.append(list(running))
        time.sleep(0.02)
        outputs = infer(request, inputs)
        running.remove(is_first)
        return outputs

    monkeypatch.setattr(openvino.InferRequest, "infer", infer_and_note)
    runtimes = [open_runtime(Backend("openvino"), model, 2, Progress()) for _ in range(2)]
    batches = [np.zeros((1 + number // 16, 32, 32, 3), np.uint8) for number in range(32)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(OpenVinoRuntime.encode_images, runtimes * 16, batches))
    assert all(runs == [True] for runs in overlaps if any(runs))
    assert any(len(runs) > 1 for runs in overlaps)


def test_importing_it_loads_no_telemetry():
    code = "import sys, reelvec.runtimes._openvino; print(sys.modules['openvino_telemetry'])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "None\n"


def test_a_cache_that_cannot_take_a_verdict_still_runs(tiny, videos, monkeypatch):
    monkeypatch.setattr(verdicts, "cached_folder", Mock(side_effect=CacheError("read-only")))
    with Engine(model=tiny) as engine:
        assert len(engine.embed(videos).paths) == 3
        assert engine.plan.runtime.name == "openvino"
