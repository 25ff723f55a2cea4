"""A bad file, a failing model or damaged kept work costs only itself."""

import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from reelvec.evals.video.models import SuiteModel
from reelvec.evals.video.video_cache import VideoCache
from reelvec.runtimes.encoder import Encoder
from support.commands import cli, cli_json
from support.stores import execute

# A named runtime needs no trial, and gives the same vectors in every run.
TWO_FRAMES = {"frames": [2], "runtime": "onnxruntime"}
ONE_FRAME = {"frames": [1], "runtime": "onnxruntime"}


def test_bad_files_and_models_cost_only_themselves(known, tiny, tmp_path):
    data = shutil.copytree(known.root, tmp_path / "data")
    next(data.rglob("v_0.avi")).write_text("not a video")
    (data / "msvd/test_qa.json").write_text("[{")
    shutil.rmtree(data / "hmdb51")
    command = ["eval", "video", "--data", data, "--store", tmp_path / "store", "-o", tmp_path / "o"]
    tasks = ["--task", "ucf101", "msvd-qa,hmdb51"]

    report = cli_json(*command, *tasks, "--model", tiny, "slip", "--frames", 2, status=3)
    lines = {(line["task"], line["model"]): line for line in report["rows"]}
    assert lines["ucf101", tiny]["scored"] == 3
    assert len(report["failed"]) == 1
    assert "facebookresearch/SLIP" in lines["ucf101", "slip"]["problem"]
    assert "test_qa.json: it is not valid JSON" in lines["msvd-qa", tiny]["problem"]
    assert "serre-lab" in lines["hmdb51", tiny]["problem"]
    assert "nothing was scored" in cli(*command, "--task", "hmdb51", status=1).stderr


def test_damaged_texts_and_answers_are_named_and_encoded_again(run, tmp_path, caplog):
    first = run("ucf101", "msvd-qa", **TWO_FRAMES)
    [file] = (tmp_path / "store").glob("memo*.sqlite")
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE memo SET value = substr(value, 1, length(value) - 1) || '7'")

    again = run("ucf101", "msvd-qa", **TWO_FRAMES)
    assert again.predictions == first.predictions
    assert f"{file} is damaged" in caplog.text
    assert again.work.frames_encoded == 0
    assert again.work.texts_encoded == 6 + 3 * 6


def test_damaged_frames_are_named_and_encoded_again(run, tmp_path, caplog):
    first = run("ucf101", **TWO_FRAMES)
    [store] = (tmp_path / "store").glob("*/")

    execute(store, "UPDATE frames SET vector = zeroblob(length(vector)) WHERE id = 3")
    after_one_frame = run("ucf101", **TWO_FRAMES)
    assert after_one_frame.predictions == first.predictions
    assert after_one_frame.work.frames_encoded == 1
    assert f"{store} is damaged" in caplog.text

    (store / "reelvec.sqlite").write_bytes(b"x" * 5000)
    after_the_whole_store = run("ucf101", **TWO_FRAMES)
    assert after_the_whole_store.predictions == first.predictions
    assert after_the_whole_store.work.frames_encoded == 8


class FaultyRuntime:
    """A runtime whose frame vectors pass through `spoil`."""

    def __init__(self, runtime, spoil):
        self._runtime = runtime
        self._spoil = spoil

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def encode_images(self, *arguments):
        return self._spoil(self._runtime.encode_images(*arguments))


def spoil_frames(monkeypatch, model, spoil):
    open_runtime = Encoder.runtime

    def runtime(encoder, backend):
        opened = open_runtime(encoder, backend)
        return FaultyRuntime(opened, spoil) if encoder.name == model else opened

    monkeypatch.setattr(Encoder, "runtime", runtime)


def fail_on_later_frames(monkeypatch, model):
    calls = []

    def spoil(vectors):
        calls.append(vectors)
        if len(calls) > 2:
            raise MemoryError("out of memory")
        return vectors

    spoil_frames(monkeypatch, model, spoil)


def give_no_numbers(monkeypatch, model):
    spoil_frames(monkeypatch, model, lambda vectors: vectors * np.nan)


def fail_on_texts(monkeypatch, model):
    encode_texts = SuiteModel.encode_texts

    def failing(suite_model, *arguments):
        if suite_model.name == model:
            raise MemoryError("out of memory")
        return encode_texts(suite_model, *arguments)

    monkeypatch.setattr(SuiteModel, "encode_texts", failing)


@pytest.mark.parametrize(
    ("break_model", "cause"),
    [
        pytest.param(fail_on_later_frames, "MemoryError: out of memory", marks=pytest.mark.slow),
        (give_no_numbers, "not finite"),
        (fail_on_texts, "MemoryError: out of memory"),
    ],
)
def test_a_dual_encoder_that_fails_costs_only_its_own_lines(
    run, tiny, other_tiny, monkeypatch, tmp_path, break_model, cause
):
    tasks = "ucf101", "tgif-action"
    alone = run(*tasks, store=tmp_path / "alone", **TWO_FRAMES)
    break_model(monkeypatch, other_tiny)
    result = run(*tasks, models=[other_tiny, tiny], **TWO_FRAMES)

    for task in tasks:
        for field in ("video", "prediction", "rank"):
            assert result.column(task, field) == alone.column(task, field)
    assert result.report.failed == []
    assert [line.model for line in result.rows] == [tiny, other_tiny] * 2
    for line in result.rows:
        if line.model == tiny:
            assert line.problem is None
        else:
            assert other_tiny in line.problem
            assert cause in line.problem


def test_a_captioner_that_fails_costs_only_its_own_lines(run, tiny, blip2, without_java, tmp_path):
    broken = shutil.copytree(blip2, tmp_path / "broken")
    (broken / "model.safetensors").write_text("cut short")
    result = run("msrvtt-mc", "msrvtt-caption", models=[tiny, str(broken), blip2], frames=[1])
    assert [line.scored for line in result.rows] == [4, 4, 0]
    assert "cannot load model" in result.rows[2].problem


@pytest.mark.slow
def test_a_video_that_is_replaced_in_a_run_is_not_taken_for_the_old_one(
    run_user_datasets, known, tmp_path, monkeypatch
):
    dataset = tmp_path / "mine"
    for clip, class_name in zip(known.clips, "ab", strict=False):
        (dataset / class_name).mkdir(parents=True)
        shutil.copy(clip, dataset / class_name / "v.mp4")
    run_user_datasets(dataset, **ONE_FRAME)
    read = VideoCache.read

    def replace_and_read(*arguments):
        os.replace(shutil.copy(known.clips[2], tmp_path), dataset / "a/v.mp4")
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(VideoCache, "read", replace_and_read)
        [failure] = run_user_datasets(dataset, **TWO_FRAMES).report.failed
    assert "changed while" in failure.reason
    assert run_user_datasets(dataset, **ONE_FRAME).work.frames_encoded == 1


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(run_user_datasets, tmp_path):
    dataset = tmp_path / "mine"

    def save(class_name, colour):
        file = dataset / class_name / "v.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), colour).save(file)
        os.utime(file, (1, 1))

    save("a", "red")
    save("b", "green")
    assert run_user_datasets(dataset, **ONE_FRAME).work.frames_encoded == 2
    save("a", "blue")
    save("b", "green")
    assert run_user_datasets(dataset, **ONE_FRAME).work.frames_encoded == 1
