"""The TensorRT backend. On the stand-in it runs on `support.fake_tensorrt`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from reelvec import Engine, InputError, ModelError
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.exports import export_image_tower
from support import fake_tensorrt
from support.commands import cli
from support.reference import cosines
from support.stores import execute

stand_in_only = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


@pytest.fixture(autouse=True)
def tensorrt(need):
    need("tensorrt")


@pytest.fixture
def onnx_copy(model, tmp_path):
    """The image.onnx of a copy of the model's export, which a test may change."""
    source = export_image_tower(model, "fp32", Progress())
    return shutil.copytree(source.parent, tmp_path / "onnx") / source.name


def quantise(path):
    """Save a copy of an ONNX file in which the largest matrix passes through INT8 Q/DQ nodes."""
    import onnx
    from onnx import helper, numpy_helper

    network = onnx.load(path)
    graph = network.graph
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2]
    largest = max(matrices, key=lambda matrix: np.prod(matrix.dims))
    scale = np.abs(numpy_helper.to_array(largest)).max() / np.float32(127)
    graph.initializer.append(numpy_helper.from_array(np.array(scale), "scale"))
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.int8), "zero"))
    rounding = helper.make_node("QuantizeLinear", ["unrounded", "scale", "zero"], ["rounded"])
    restoring = helper.make_node("DequantizeLinear", ["rounded", "scale", "zero"], [largest.name])
    largest.name = "unrounded"
    graph.node.insert(0, rounding)
    graph.node.insert(1, restoring)
    onnx.save(network, path.with_name("int8.onnx"))
    return path.with_name("int8.onnx")


def test_a_quantised_tower_runs_and_never_serves_an_exact_run(tiny, onnx_copy, videos, tmp_path):
    store = tmp_path / "store"
    options = {"model": tiny, "frames": 2, "decoder": "pyav"}
    with Engine(store, runtime="tensorrt", image_onnx=quantise(onnx_copy), **options) as engine:
        report = engine.index(videos)
        lossy = engine.embed(videos).vectors
    assert report.added == 3
    assert report.frames_encoded == 6
    assert ("tensorrt/cuda/custom",) in execute(store, "SELECT name FROM backends")

    with Engine(store, device="cpu", **options) as engine:
        exact = engine.embed(videos).vectors
        report = engine.index(videos)
    assert cosines(lossy, exact).min() > 0.99
    assert report.added == 3
    assert report.frames_encoded == 6


def test_a_file_that_is_not_this_models_tower_is_refused(tiny, other_tiny, onnx_copy, videos):
    for model, file, error, message in [
        (other_tiny, onnx_copy, ModelError, "off by"),
        (tiny, onnx_copy.with_name("text.onnx"), ModelError, r"uint8 \[N, 32, 32, 3\]"),
        (tiny, videos / "a.mp4", InputError, "a.mp4: it is not an ONNX file"),
    ]:
        with pytest.raises(error, match=message):
            Engine(model=model, runtime="tensorrt", image_onnx=file).embed(videos)


@pytest.mark.slow
def test_export_writes_an_engine(tiny, tmp_path):
    cli("export", "--to", "tensorrt", "--model", tiny, "-o", tmp_path / "out")
    assert (tmp_path / "out/image.engine").stat().st_size > 0


@stand_in_only
def test_engines_are_kept_by_all_that_decides_them(gpu, model, onnx_copy, monkeypatch, tmp_path):
    from reelvec.runtimes._tensorrt import engine_file

    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "cache"))

    def needs_a_build(gpu=gpu, batch_size=8):
        builds_before = len(fake_tensorrt.builds)
        engine_file(Backend("tensorrt", "fp16", gpu, str(onnx_copy)), model, batch_size, Progress())
        return len(fake_tensorrt.builds) > builds_before

    assert needs_a_build()
    assert not needs_a_build()
    assert not needs_a_build(replace(gpu, index=3))
    assert needs_a_build(batch_size=4)
    assert [timings for _, timings in fake_tensorrt.builds] == [b"", b"timings"]
    assert needs_a_build(replace(gpu, capability="8.0"))

    weights = Path(f"{onnx_copy}.data")
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    for timings in tmp_path.rglob("*.timings"):  # which must not stop the next build
        timings.write_bytes(b"damaged")
    assert needs_a_build()

    monkeypatch.setattr("tensorrt.__version__", "11.5.0")
    assert needs_a_build()


@stand_in_only
def test_an_engine_that_does_not_load_is_built_again(gpu, model, pixels, onnx_copy):
    from reelvec.models.checksums import seal
    from reelvec.runtimes._tensorrt import engine_file

    backend = Backend("tensorrt", "fp16", gpu, str(onnx_copy))
    runtime = open_runtime(backend, model, 1, Progress())
    file = engine_file(backend, model, runtime.batch_size, Progress(), force=True)
    file.write_bytes(b"not an engine")
    (file.parent / "checksums.json").unlink()
    seal(file.parent)  # so that the cache finds it whole, and only TensorRT refuses it
    assert np.isfinite(runtime.encode_images(pixels)).all()
    assert file.read_bytes() != b"not an engine"


@stand_in_only
@pytest.mark.parametrize(
    ("fake_class", "method"),
    [
        (fake_tensorrt.Builder, "build_serialized_network"),
        (fake_tensorrt.Runtime, "deserialize_cuda_engine"),
    ],
)
def test_a_full_gpu_halves_the_batch_whatever_is_logged_last(
    gpu, model, pixels, onnx_copy, monkeypatch, tmp_path, fake_class, method
):
    from reelvec.runtimes._tensorrt import LOGGER, trt

    with_room = getattr(fake_class, method)

    def full_once(*_):
        monkeypatch.setattr(fake_class, method, with_room)
        LOGGER.log(trt.ILogger.Severity.ERROR, "Cuda Runtime (out of memory)")
        LOGGER.log(trt.ILogger.Severity.ERROR, "Could not find any implementation")

    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fake_class, method, full_once)
    runtime = open_runtime(Backend("tensorrt", "fp16", gpu, str(onnx_copy)), model, 1, Progress())
    runtime.batch_size = 6
    runtime.encode_images(pixels)
    assert runtime.batch_size == 3


@stand_in_only
def test_the_fake_refuses_obsolete_and_wrong_calls(gpu):
    import tensorrt as trt

    from reelvec_export.tensorrt import LOGGER

    builder = trt.Builder(LOGGER)
    config = builder.create_builder_config()
    for call in (
        lambda: builder.build_engine,
        lambda: trt.BuilderFlag.FP16,
        lambda: trt.Builder("logger"),
        lambda: config.set_timing_cache(config.create_timing_cache(b"")),
        lambda: trt.OnnxParser(builder.create_network(0), LOGGER).parse_from_file(Path("a")),
    ):
        with pytest.raises((AttributeError, TypeError)):
            call()
