"""The whole engine on a GPU, and on several."""

import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine, ModelError
from reelvec.indexing.run import IndexRun
from reelvec.runtimes import Verdict
from reelvec.runtimes._gpu import GpuRuntime
from support.clips import write_clip
from support.commands import cli_json
from support.reference import EXACT, cosines
from support.stores import execute

TORCH = {"runtime": "torch", "decoder": "pyav"}


@pytest.fixture
def use_gpus(cpu_as_gpu, monkeypatch):
    """A function that makes the engine find stand-ins of these names, which pass every trial."""

    def use(*names):
        gpus = [replace(cpu_as_gpu, name=name) for name in names]
        monkeypatch.setattr("reelvec.runtimes.selection.find_gpus", lambda: gpus)
        monkeypatch.setattr("reelvec.runtimes.verdicts.run_trial", lambda *_: Verdict(True, "", 1))
        return gpus

    return use


def scores_by_label(file):
    return {ranked.label: ranked.score for ranked in file.labels}


def test_vectors_and_scores_equal_the_cpus(gpu, tiny, videos, monkeypatch):
    from reelvec_kernels import fused

    Image.new("RGB", (900, 700), "teal").save(videos / "photo.png")
    (videos / "broken.mp4").write_text("not a video")
    labels = ["a", "dog", "zebra crossing"]
    with Engine(model=tiny, device="cpu") as on_cpu, Engine(model=tiny, **TORCH) as on_gpu:
        assert on_gpu.plan.device.name == "cuda"
        assert on_gpu.plan.scorer.name == "fused"

        got = on_gpu.embed(videos)
        want = on_cpu.embed(videos)
        assert got.paths == want.paths
        assert got.failed == want.failed
        assert cosines(got.vectors, want.vectors).min() > EXACT

        launch = Mock(wraps=fused.launch)
        monkeypatch.setattr(fused, "launch", launch)
        got_files = on_gpu.classify(videos, labels).files
        want_files = on_cpu.classify(videos, labels).files
    assert launch.called
    for got_file, want_file in zip(got_files, want_files, strict=True):
        assert scores_by_label(got_file) == pytest.approx(scores_by_label(want_file), abs=0.01)


def test_a_store_built_on_a_gpu_grows_on_a_cpu(gpu, tiny, videos, tmp_path):
    store = tmp_path / "store"
    with Engine(store, model=tiny, frames=4, **TORCH) as engine:
        report = engine.index(videos)
    assert report.added == 3
    assert report.frames_encoded == 12

    write_clip(videos / "d.mp4", 9)
    with Engine(store, device="cpu", runtime="torch") as engine:
        report = engine.index(videos)
        assert engine.search(like=videos / "b.mp4")[0].path.endswith("b.mp4")
    assert report.added == 1
    assert report.frames_encoded == 4
    assert not report.failed
    backends = execute(store, "SELECT name FROM backends ORDER BY id")
    assert backends == [("torch/cuda/fp16",), ("torch/cpu/fp32",)]


@pytest.mark.slow
def test_doctor_gives_each_choice_with_its_reason(gpu, tiny, monkeypatch):
    # A GPU machine may have only the packages that these tests need.
    monkeypatch.setattr("reelvec.cli.demo._package_problems", lambda installed: [])
    plan = cli_json("doctor", "--model", tiny, "--runtime", "torch")["plan"]
    assert gpu.name in plan["device"]["reason"]
    assert "torch/cuda/fp16" in plan["runtime"]["reason"]


def test_two_gpus_encode_at_once_for_one_store(use_gpus, tiny, tmp_path, monkeypatch):
    gpus = use_gpus("the first", "the second")
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(12)]
    encode_images = GpuRuntime.encode_images
    busy_runtimes = set()
    both_are_busy = threading.Event()

    def wait_for_the_other(runtime, *parts):
        busy_runtimes.add(runtime)
        if len(busy_runtimes) == 2:
            both_are_busy.set()
        assert both_are_busy.wait(60), "the GPUs do not run at once"
        return encode_images(runtime, *parts)

    with Engine(tmp_path / "store", model=tiny, frames=4, **TORCH) as engine:
        assert [backend.gpu for backend in engine.plan.backends] == gpus
        monkeypatch.setattr(GpuRuntime, "encode_images", wait_for_the_other)
        report = engine.index(paths)
        got = engine.embed(paths).vectors
    assert report.added == 12
    assert report.frames_encoded == 48
    want = Engine(model=tiny, frames=4, device="cpu").embed(paths).vectors
    assert np.array_equal((got @ want.T).argmax(axis=1), np.arange(12))


def test_a_full_gpu_is_left_out_though_its_kind_has_passed(use_gpus, tiny, videos, monkeypatch):
    full, idle = use_gpus("a full one", "an idle one")
    encode_images = GpuRuntime._encode_images

    def fail_on_the_full_one(runtime, parts):
        if runtime._backend.gpu == full:
            raise RuntimeError("CUDA out of memory")
        return encode_images(runtime, parts)

    monkeypatch.setattr(GpuRuntime, "_encode_images", fail_on_the_full_one)
    monkeypatch.setattr("reelvec.runtimes.encoder.free_bytes", lambda index: 0)
    monkeypatch.setattr("gc.collect", lambda: None)  # each halving would take half a second
    with Engine(model=tiny, frames=2, **TORCH) as engine:
        assert len(engine.embed(videos).paths) == 3
        assert [backend.gpu for backend in engine.plan.backends] == [idle]
        assert "out of memory" in engine.plan.device.reason
    with pytest.raises(ModelError, match="out of memory"):
        Engine(model=tiny, device="cuda:0,1", **TORCH).embed(videos)


def test_one_query_does_not_wait_for_a_gpu(cpu_as_gpu, engine, tiny, videos, monkeypatch):
    Engine(engine.store, model=tiny, device="cpu").index(videos)
    monkeypatch.setattr("reelvec.runtimes.selection.find_gpus", lambda: pytest.fail("it looked"))
    assert len(engine.search("a dog")) == 3


def test_batches_go_on_while_the_caller_commits(use_gpus, tiny, tmp_path, monkeypatch):
    use_gpus("the only one")
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(16)]
    encode_images = GpuRuntime.encode_images
    commit = IndexRun._commit
    is_committing = threading.Event()
    all_encoded = threading.Event()
    batch_sizes = []

    def hold_later_batches_until_a_commit(runtime, *parts):
        batch_sizes.append(sum(map(len, parts)))
        if len(batch_sizes) > 1:
            is_committing.wait(60)
        if sum(batch_sizes) == 4 * len(paths):
            all_encoded.set()
        return encode_images(runtime, *parts)

    def commit_once_all_is_encoded(run, update):
        is_committing.set()
        assert all_encoded.wait(60), "no batch starts during a commit"
        return commit(run, update)

    monkeypatch.setattr("reelvec.runtimes._gpu.BATCH_SIZE", 4)
    with Engine(tmp_path / "store", model=tiny, frames=4, **TORCH) as engine:
        engine.embed(paths[0])  # which loads the tower
        monkeypatch.setattr(GpuRuntime, "encode_images", hold_later_batches_until_a_commit)
        monkeypatch.setattr(IndexRun, "_commit", commit_once_all_is_encoded)
        assert engine.index(paths).added == len(paths)
