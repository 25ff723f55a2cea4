"""The runtime of the GPU backends, against torch in fp32 on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from reelvec import ModelError
from reelvec.models import probes
from reelvec.models.towers import ImageTower
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes._gpu import Uploader
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.exports import export_image_tower
from reelvec.runtimes.onnx_runtime import _cuda_provider
from support.reference import EXACT, cosines

BATCH_SIZE = 8


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("reelvec.runtimes._gpu.BATCH_SIZE", BATCH_SIZE)


@pytest.fixture(scope="module")
def reference(model):
    return open_runtime(Backend("torch"), model, 2, Progress())


def open_on_gpu(model, gpu, name="torch", precision="fp16"):
    return open_runtime(Backend(name, precision, gpu), model, 2, Progress())


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("torch", "fp16"),
        ("torch", "bf16"),
        ("torch", "fp32"),
        pytest.param("onnxruntime", "fp16", marks=pytest.mark.slow),
        pytest.param("tensorrt", "fp16", marks=pytest.mark.slow),
    ],
)
def test_vectors_match_fp32_in_any_batch_from_two_threads(
    gpu, need, model, reference, pixels, name, precision
):
    need(name)
    runtime = open_on_gpu(model, gpu, name, precision)
    want = reference.encode_images(pixels)
    batches = [slice(0, 19), slice(3, 4), slice(5, 13), slice(1, 4), slice(9, 14)] * 4
    with ThreadPoolExecutor(runtime.concurrency) as threads:
        results = list(threads.map(runtime.encode_images, [pixels[rows] for rows in batches]))
    for rows, got in zip(batches, results, strict=True):
        assert got.dtype == np.float32
        assert cosines(got, want[rows]).min() > EXACT

    ids = model.tokenize(probes.TEXTS[:11])
    assert cosines(runtime.encode_tokens(ids), reference.encode_tokens(ids)).min() > EXACT


def test_a_batch_mixes_resized_frames_with_others_and_with_tensors(gpu, model, reference, pixels):
    not_resized = np.array([probes.picture(seed) for seed in range(2, 5)])
    on_gpu = torch.tensor(pixels[5:7], device=gpu.device)
    parts = [pixels[:1], pixels[1:2], not_resized[:1], not_resized[1:], on_gpu, pixels[7:9]]
    got = open_on_gpu(model, gpu, precision="fp32").encode_images(*parts)
    assert np.allclose(got, reference.encode_images(pixels[:9]), atol=0.02)


@pytest.mark.parametrize(("width", "height"), [(320, 240), (97, 401), (19, 11)])
@pytest.mark.parametrize(("short_edge", "resample"), [(None, "bicubic"), (36, "bilinear")])
def test_resizing_is_pillows(gpu, model, width, height, short_edge, resample):
    preprocess = replace(model.card.preprocess, short_edge=short_edge, resample=resample)
    frames = np.random.default_rng(0).integers(0, 2, (3, height, width, 3), np.uint8) * 255
    uploader = Uploader(preprocess, torch.device(gpu.device))
    got = uploader.upload([frames], batch_size=2).cpu().numpy()
    want = np.stack([preprocess.apply(Image.fromarray(frame)) for frame in frames])
    assert np.abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 0.01


def leave_room_for(frames, monkeypatch):
    """Make the image tower run out of memory on a larger batch, in two libraries' words."""
    forward = ImageTower.forward

    def cramped_forward(tower, batch):
        if len(batch) > 4:
            raise RuntimeError("CUDA out of memory")
        if len(batch) > frames:
            raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
        return forward(tower, batch)

    monkeypatch.setattr(ImageTower, "forward", cramped_forward)


def test_the_batch_shrinks_until_it_fits(gpu, model, reference, pixels, monkeypatch):
    want = reference.encode_images(pixels)
    leave_room_for(2, monkeypatch)
    runtime = open_on_gpu(model, gpu)
    assert cosines(runtime.encode_images(pixels), want).min() > EXACT
    assert runtime.batch_size == 2


def test_a_gpu_with_no_room_for_one_frame_is_named(gpu, model, pixels, monkeypatch):
    leave_room_for(0, monkeypatch)
    with pytest.raises(ModelError, match="out of memory even for one frame"):
        open_on_gpu(model, gpu).encode_images(pixels)


@pytest.mark.slow
def test_onnx_runtime_sees_only_a_few_batch_sizes(gpu, need, model, pixels, monkeypatch):
    need("onnxruntime")
    import onnxruntime

    runtime = open_on_gpu(model, gpu, "onnxruntime")
    runtime.load_image_tower()
    bind_input = onnxruntime.IOBinding.bind_input
    bound_sizes = []

    def note_size(binding, name, device_type, device_id, element_type, shape, address):
        bound_sizes.append(shape[0])
        bind_input(binding, name, device_type, device_id, element_type, shape, address)

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_input", note_size)
    for count in range(1, BATCH_SIZE + 1):
        assert len(runtime.encode_images(pixels[:count])) == count
    assert bound_sizes == [1, 2, 4, 4, 8, 8, 8, 8]


def test_onnx_runtime_does_not_time_every_convolution(cpu_as_gpu):
    _, settings = _cuda_provider(0)
    assert settings["cudnn_conv_algo_search"] == "HEURISTIC"


@pytest.mark.slow
def test_onnx_runtime_may_not_slip_back_to_the_cpu(cpu_as_gpu, model, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("reelvec.runtimes.onnx_runtime._cuda_provider", _cuda_provider)
    with (
        pytest.warns(UserWarning, match="CUDAExecutionProvider"),
        pytest.raises(ModelError, match="cannot start its CUDAExecutionProvider"),
    ):
        open_on_gpu(model, cpu_as_gpu, "onnxruntime").load_image_tower()


@pytest.mark.slow
def test_a_full_gpu_is_seen_at_the_end_of_a_long_message(cpu_as_gpu, model, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_image_tower(model, "fp16", Progress())  # now, since its check opens a session too
    session_class = onnxruntime.InferenceSession

    def full_once(*_, **__):
        monkeypatch.setattr(onnxruntime, "InferenceSession", session_class)
        raise OSError("a C++ signature " * 40 + "CUDA failure 2: out of memory")

    monkeypatch.setattr(onnxruntime, "InferenceSession", full_once)
    runtime = open_on_gpu(model, cpu_as_gpu, "onnxruntime")
    runtime.load_image_tower()
    assert runtime.batch_size == BATCH_SIZE // 2
