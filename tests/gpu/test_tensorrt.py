import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from reelvec import Engine, InputError, ModelError
from reelvec.cli.app import app
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.onnx_runtime import export_image_tower
from support import fake_tensorrt
from support.reference import cosines
from support.stores import counts, execute

stand_in_only = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


@pytest.fixture(autouse=True)
def tensorrt(need):
    need("tensorrt")


@pytest.fixture
def onnx_copy(model, tmp_path):
    source = export_image_tower(model, "fp32", Progress())
    return shutil.copytree(source.parent, tmp_path / "onnx") / source.name


def quantise(path):
    """Pass the largest matrix through INT8 Q/DQ nodes."""
    import onnx
    from onnx import helper, numpy_helper

    network = onnx.load(path)
    weight = max(network.graph.initializer, key=lambda w: np.prod(w.dims) * (len(w.dims) == 2))
    name, scale = weight.name, np.abs(numpy_helper.to_array(weight)).max() / np.float32(127)
    weight.name = "unrounded"
    for label, value in (("scale", np.array(scale)), ("zero", np.array(0, np.int8))):
        network.graph.initializer.append(numpy_helper.from_array(value, label))
    for node in (
        helper.make_node("DequantizeLinear", ["rounded", "scale", "zero"], [name]),
        helper.make_node("QuantizeLinear", ["unrounded", "scale", "zero"], ["rounded"]),
    ):
        network.graph.node.insert(0, node)
    onnx.save(network, path.with_name("int8.onnx"))
    return path.with_name("int8.onnx")


def test_a_quantised_tower_runs_and_never_serves_an_exact_run(tiny, onnx_copy, videos, tmp_path):
    store, options = tmp_path / "store", {"model": tiny, "frames": 2, "decoder": "pyav"}
    with Engine(store, runtime="tensorrt", image_onnx=quantise(onnx_copy), **options) as engine:
        assert counts(engine.index(videos)) == (3, 0, 0, 6)
        lossy = engine.embed(videos).vectors
    with Engine(store, device="cpu", **options) as engine:
        assert cosines(lossy, engine.embed(videos).vectors).min() > 0.99
        assert counts(engine.index(videos)) == (3, 0, 0, 6)
    assert ("tensorrt/cuda/custom",) in execute(store, "SELECT name FROM backends")


def test_a_file_that_is_not_this_models_tower_is_refused(tiny, other_tiny, onnx_copy, videos):
    for model, file, error, message in [
        (other_tiny, onnx_copy, ModelError, "off by"),
        (tiny, onnx_copy.with_name("text.onnx"), ModelError, r"uint8 \[N, 32, 32, 3\]"),
        (tiny, videos / "a.mp4", InputError, "a.mp4: it is not an ONNX file"),
    ]:
        with pytest.raises(error, match=message):
            Engine(model=model, runtime="tensorrt", image_onnx=file).embed(videos)


def test_export_writes_an_engine(tiny, tmp_path):
    words = ["export", "--to", "tensorrt", "--model", tiny, "-o", str(tmp_path / "out")]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert (tmp_path / "out/image.engine").stat().st_size


@stand_in_only
def test_engines_are_kept_by_all_that_decides_them(gpu, model, onnx_copy, monkeypatch, tmp_path):
    from reelvec.runtimes._tensorrt import engine_file

    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "cache"))
    backend = Backend("tensorrt", "fp16", gpu, str(onnx_copy))

    def is_built(backend=backend, batch_size=8):
        before = len(fake_tensorrt.builds)
        engine_file(backend, model, batch_size, Progress())
        return len(fake_tensorrt.builds) > before

    assert is_built() and not is_built()
    assert not is_built(replace(backend, gpu=replace(gpu, index=3)))
    assert is_built(batch_size=4)
    assert [timings for _, timings in fake_tensorrt.builds] == [b"", b"timings"]
    assert is_built(replace(backend, gpu=replace(gpu, capability="8.0")))
    weights = Path(f"{onnx_copy}.data")
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    for timings in tmp_path.rglob("*.timings"):
        timings.write_bytes(b"damaged")
    assert is_built()
    monkeypatch.setattr("tensorrt.__version__", "11.5.0")
    assert is_built()


@stand_in_only
def test_an_engine_that_does_not_load_is_built_again(gpu, model, pixels):
    from reelvec.runtimes._tensorrt import engine_file

    backend = Backend("tensorrt", "fp16", gpu)
    runtime = open_runtime(backend, model, 1, Progress())
    file = engine_file(backend, model, runtime.batch_size, Progress())
    file.write_bytes(b"x" * file.stat().st_size)
    assert np.isfinite(runtime.encode_images(pixels)).all()
    assert b"xxx" not in file.read_bytes()


@stand_in_only
@pytest.mark.parametrize(
    ("owner", "call"),
    [("Builder", "build_serialized_network"), ("Runtime", "deserialize_cuda_engine")],
)
def test_a_full_gpu_halves_the_batch_whatever_is_logged_last(
    gpu, model, pixels, monkeypatch, owner, call
):
    from reelvec.runtimes._tensorrt import LOGGER, trt

    owner = getattr(fake_tensorrt, owner)
    with_room = getattr(owner, call)

    def full_once(*_):
        monkeypatch.setattr(owner, call, with_room)
        for message in ("Cuda Runtime (out of memory)", "Could not find any implementation"):
            LOGGER.log(trt.ILogger.Severity.ERROR, message)

    monkeypatch.setattr(owner, call, full_once)
    runtime = open_runtime(Backend("tensorrt", "fp16", gpu), model, 1, Progress())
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
