from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from reelvec import ModelError
from reelvec.models import probes
from reelvec.progress import Progress
from reelvec.runtimes import _gpu
from reelvec.runtimes._gpu import Uploader
from reelvec.runtimes.base import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.onnx_runtime import export_image_tower
from support.reference import EXACT, cosines


def runtime(model, *backend):
    return open_runtime(Backend(*backend), model, 2, Progress())


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(_gpu, "BATCH_SIZE", 8)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("torch", "fp16"),
        ("torch", "bf16"),
        ("torch", "fp32"),
        ("onnxruntime", "fp16"),
        ("tensorrt", "fp16"),
    ],
)
def test_vectors_match_fp32_in_any_batch_from_two_lanes(gpu, need, model, pixels, name, precision):
    need(name)
    fast, plain = runtime(model, name, precision, gpu), runtime(model, "torch")
    want, spans = plain.encode_images(pixels), [(0, 19), (3, 4), (5, 13), (1, 4), (9, 14)] * 4
    with ThreadPoolExecutor(fast.concurrency) as lanes:
        results = list(lanes.map(lambda span: fast.encode_images(pixels[slice(*span)]), spans))
    for span, got in zip(spans, results, strict=True):
        assert got.dtype == np.float32
        assert cosines(got, want[slice(*span)]).min() > EXACT
    ids = model.tokenize(probes.TEXTS[:11])
    assert cosines(fast.encode_tokens(ids), plain.encode_tokens(ids)).min() > EXACT


def test_a_batch_mixes_sized_unsized_and_resident_frames(gpu, model, pixels):
    unsized = np.array([probes.picture(seed) for seed in range(2, 5)])
    resident = torch.tensor(pixels[5:7], device=gpu.device)
    got = runtime(model, "torch", "fp32", gpu).encode_images(
        pixels[:1], pixels[1:2], unsized[:1], unsized[1:], resident, pixels[7:9]
    )
    assert np.allclose(got, runtime(model, "torch").encode_images(pixels[:9]), atol=0.02)


@pytest.mark.parametrize("size", [(320, 240), (97, 401), (19, 11)])
@pytest.mark.parametrize(("short_edge", "resample"), [(None, "bicubic"), (36, "bilinear")])
def test_resizing_is_pillows(gpu, model, size, short_edge, resample):
    preprocess = replace(model.card.preprocess, short_edge=short_edge, resample=resample)
    frames = np.random.default_rng(0).integers(0, 2, (3, *size[::-1], 3), np.uint8) * 255
    got = Uploader(preprocess, torch.device(gpu.device)).upload([frames], 2).cpu().numpy()
    want = np.stack([preprocess.apply(Image.fromarray(frame)) for frame in frames])
    assert np.abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 0.01


@pytest.mark.parametrize("room", [2, 0])
def test_the_batch_shrinks_until_it_fits(gpu, model, pixels, room, monkeypatch):
    from reelvec.models.towers import ImageTower

    want, forward = runtime(model, "torch").encode_images(pixels), ImageTower.forward

    def cramped(tower, batch):
        if len(batch) > room:
            raise RuntimeError(
                "CUDA out of memory" if len(batch) > 4 else "CUBLAS_STATUS_ALLOC_FAILED"
            )
        return forward(tower, batch)

    monkeypatch.setattr(ImageTower, "forward", cramped)
    fast = runtime(model, "torch", "fp16", gpu)
    if room:
        assert cosines(fast.encode_images(pixels), want).min() > EXACT
        assert fast.batch_size == room
    else:
        with pytest.raises(ModelError, match="out of memory even for one frame"):
            fast.encode_images(pixels)


def test_onnx_runtime_may_not_slip_back_to_the_cpu(cpu_as_gpu, model, monkeypatch):
    pytest.importorskip("onnxruntime")
    from reelvec.runtimes import onnx_runtime as _onnxruntime_cuda

    on_gpu = _onnxruntime_cuda.provider(0)
    monkeypatch.setattr(_onnxruntime_cuda, "provider", lambda _: on_gpu)
    with (
        pytest.warns(UserWarning, match="CUDAExecutionProvider"),
        pytest.raises(ModelError, match="cannot start its CUDAExecutionProvider"),
    ):
        runtime(model, "onnxruntime", "fp16", cpu_as_gpu).load_image_tower()


def test_a_full_gpu_is_seen_at_the_end_of_a_long_message(cpu_as_gpu, model, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    fast, session = runtime(model, "onnxruntime", "fp16", cpu_as_gpu), onnxruntime.InferenceSession
    export_image_tower(model, "fp16", Progress())

    def full_once(*_, **__):
        monkeypatch.setattr(onnxruntime, "InferenceSession", session)
        raise OSError("a C++ signature " * 40 + "CUDA failure 2: out of memory")

    monkeypatch.setattr(onnxruntime, "InferenceSession", full_once)
    fast.load_image_tower()
    assert fast.batch_size == 4
