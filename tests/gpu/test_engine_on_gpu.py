import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from reelvec import Engine, ModelError
from reelvec.cli.app import app
from reelvec.runtimes.base import Backend, Verdict
from reelvec.runtimes.verdicts import run_trial
from support.clips import write_clip
from support.reference import EXACT, cosines
from support.stores import counts, execute

TORCH = {"runtime": "torch", "decoder": "pyav"}


def test_files_to_scores_equal_the_cpus(gpu, tiny, videos, monkeypatch):
    from reelvec_kernels import fused

    Image.new("RGB", (900, 700), "teal").save(videos / "photo.png")
    (videos / "broken.mp4").write_text("not a video")
    labels, launches, launch = ["a", "dog", "zebra crossing"], [], fused.launch
    with Engine(model=tiny, device="cpu") as plain, Engine(model=tiny, **TORCH) as fast:
        assert (fast.plan.device.name, fast.plan.scorer.name) == ("cuda", "fused")
        got, want = fast.embed(videos), plain.embed(videos)
        assert (got.paths, got.failed) == (want.paths, want.failed)
        assert cosines(got.vectors, want.vectors).min() > EXACT
        monkeypatch.setattr(fused, "launch", lambda *given: launches.append(launch(*given)))
        got, want = (engine.classify(videos, labels).files for engine in (fast, plain))
    assert launches
    for ours, theirs in zip(got, want, strict=True):
        scores = [{best.label: best.score for best in file.labels} for file in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=0.01)


def test_a_store_built_on_a_gpu_grows_on_a_cpu(gpu, tiny, videos, tmp_path):
    with Engine(tmp_path / "store", model=tiny, frames=4, **TORCH) as engine:
        assert counts(engine.index(videos)) == (3, 0, 0, 12)
    write_clip(videos / "d.mp4", 9)
    with Engine(tmp_path / "store", device="cpu", runtime="torch") as engine:
        assert counts(engine.index(videos)) == (1, 3, 0, 4)
        assert engine.search(like=videos / "b.mp4")[0].path.endswith("b.mp4")
    names = execute(tmp_path / "store", "SELECT name FROM backends ORDER BY id")
    assert names == [("torch/cuda/fp16",), ("torch/cpu/fp32",)]


def test_a_trial_in_its_own_process_passes(gpu, tiny):
    verdict = run_trial("encoder", Backend("torch", "fp16", gpu), tiny)
    assert verdict.passed, verdict.detail
    assert verdict.seconds > 0


def test_doctor_gives_each_choice_with_its_reason(gpu, tiny):
    words = ["doctor", "--model", tiny, "--runtime", "torch", "--json"]
    plan = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)["plan"]
    assert gpu.name in plan["device"]["reason"]
    assert "torch/cuda/fp16" in plan["runtime"]["reason"]


def test_each_gpu_has_a_line_and_one_writer_takes_all(cpu_as_gpu, tiny, tmp_path, monkeypatch):
    from reelvec.runtimes._gpu import GpuRuntime

    gpus = [cpu_as_gpu, replace(cpu_as_gpu, name="another CPU")]
    monkeypatch.setattr("reelvec.runtimes.selection.find_gpus", lambda: gpus)
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(12)]
    encode, seen, both = GpuRuntime.encode_images, set(), threading.Event()

    def meet(runtime, *parts):
        seen.add(runtime)
        if len(seen) == 2:
            both.set()
        assert both.wait(60), "the lines do not run at once"
        return encode(runtime, *parts)

    with Engine(tmp_path / "store", model=tiny, frames=4, **TORCH) as engine:
        assert [backend.gpu for backend in engine.plan.backends] == gpus
        monkeypatch.setattr(GpuRuntime, "encode_images", meet)
        assert counts(engine.index(paths)) == (12, 0, 0, 48)
        got = engine.embed(paths).vectors
    want = Engine(model=tiny, frames=4, device="cpu").embed(paths).vectors
    assert np.array_equal((got @ want.T).argmax(axis=1), np.arange(12))


def test_a_full_gpu_is_left_out_though_its_kind_has_passed(cpu_as_gpu, tiny, videos, monkeypatch):
    from reelvec.runtimes._gpu import GpuRuntime

    full, idle = (replace(cpu_as_gpu, name=name) for name in ("a full one", "an idle one"))
    monkeypatch.setattr("reelvec.runtimes.selection.find_gpus", lambda: [full, idle])
    monkeypatch.setattr("reelvec.runtimes.verdicts.run_trial", lambda *_: Verdict(True, "", 1))
    encode = GpuRuntime._encode

    def cramped(runtime, parts):
        if runtime._backend.gpu == full:
            raise RuntimeError("CUDA out of memory")
        return encode(runtime, parts)

    monkeypatch.setattr(GpuRuntime, "_encode", cramped)
    monkeypatch.setattr("reelvec.runtimes.encoder.free_bytes", lambda index: 0)
    monkeypatch.setattr("gc.collect", lambda: None)  # each halving would take half a second
    with Engine(model=tiny, frames=2, **TORCH) as engine:
        assert len(engine.embed(videos).paths) == 3
        assert [backend.gpu for backend in engine.plan.backends] == [idle]
        assert "out of memory" in engine.plan.device.reason
    with pytest.raises(ModelError, match="out of memory"):
        Engine(model=tiny, device="cuda:0,1", **TORCH).embed(videos)


def test_one_query_does_not_wait_for_a_gpu(cpu_as_gpu, engine, videos, monkeypatch):
    Engine(engine.store, model=engine.loader.model, device="cpu").index(videos)
    monkeypatch.setattr("reelvec.runtimes.selection.find_gpus", lambda: pytest.fail("it looked"))
    assert len(engine.search("a dog")) == 3


def test_batches_go_on_while_the_caller_is_busy(cpu_as_gpu, tiny, tmp_path, monkeypatch):
    from reelvec.indexing.run import IndexRun
    from reelvec.runtimes._gpu import GpuRuntime

    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(16)]
    encode, write = GpuRuntime.encode_images, IndexRun._commit
    is_writing, all_encoded = threading.Event(), threading.Event()
    batches = []

    def encode_one_until_a_write(runtime, *parts):
        batches.append(sum(map(len, parts)))
        if len(batches) > 1:
            is_writing.wait(60)
        if sum(batches) == 4 * len(paths):
            all_encoded.set()
        return encode(runtime, *parts)

    def write_slowly(run, update):
        is_writing.set()
        assert all_encoded.wait(60), "no batch starts during a write"
        return write(run, update)

    monkeypatch.setattr("reelvec.runtimes.verdicts.run_trial", lambda *_: Verdict(True, "", 1))
    monkeypatch.setattr("reelvec.runtimes._gpu.BATCH_SIZE", 4)
    with Engine(tmp_path / "store", model=tiny, frames=4, **TORCH) as engine:
        engine.embed(paths[0])
        monkeypatch.setattr(GpuRuntime, "encode_images", encode_one_until_a_write)
        monkeypatch.setattr(IndexRun, "_commit", write_slowly)
        assert engine.index(paths).added == len(paths)
