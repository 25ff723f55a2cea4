import os
import random
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from reelvec.evals.video.encoder import SuiteModel
from reelvec.evals.video.runner import Runner
from reelvec.io.cache import ResultCache
from reelvec.runtimes.encoder import Encoder
from support.stores import execute

VALUES = {n: bytes([n]) * 900 if n % 2 else [n, "text" * n] for n in range(200)}


def remember(folder, values):
    with closing(ResultCache(folder)) as memo:
        for key, value in values.items():
            memo.put(value, key)


def recall(folder):
    with closing(ResultCache(folder)) as memo:
        return {key: value for key in VALUES if (value := memo.get(key)) is not None}


def flip(data, draw):
    for _ in range(8):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)


def zero_a_page(data, draw):
    start = 4096 * draw.randrange(2, len(data) // 4096)
    data[start : start + 4096] = bytes(4096)


def cut(data, draw):
    del data[len(data) - draw.randrange(100, len(data) // 4) :]


def garble_the_head(data, draw):
    start = draw.choice([0, 16, 100, data.index(b"CREATE") + draw.randrange(50)])
    data[start : start + 2] = b"\xff\xfe"


@pytest.mark.parametrize(
    ("damage", "least_kept"), [(flip, 100), (zero_a_page, 150), (cut, 100), (garble_the_head, 0)]
)
def test_a_damaged_memo_gives_nothing_wrong_and_mends(tmp_path, caplog, damage, least_kept):
    remember(tmp_path, VALUES)
    [file], losses = tmp_path.glob("*.sqlite"), 0
    for seed in range(12):
        damage(data := bytearray(file.read_bytes()), random.Random(seed))
        (folder := tmp_path / str(seed)).mkdir()
        (folder / file.name).write_bytes(data)
        caplog.clear()
        kept = recall(folder)
        assert kept.items() <= VALUES.items() and len(kept) >= least_kept
        losses += f"{folder / file.name} is damaged" in caplog.text
        remember(folder, {key: value for key, value in VALUES.items() if key not in kept})
        assert recall(folder) == VALUES
    assert losses >= 9


def test_damaged_work_is_named_and_done_again(run, tmp_path, caplog):
    tasks = "ucf101", "msvd-qa"
    want = run(*tasks, frames=[2], runtime="onnxruntime")
    [file] = (tmp_path / "store").glob("memo*.sqlite")
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE memo SET value = substr(value, 1, length(value) - 1) || '7'")
    again = run(*tasks, frames=[2], runtime="onnxruntime")
    assert again.predictions == want.predictions and f"{file} is damaged" in caplog.text
    assert (again.work["frames_encoded"], again.work["texts_encoded"]) == (0, 6 + 3 * 6)


def test_damaged_frames_are_named_and_encoded_again(run, tmp_path, caplog):
    want = run("ucf101", frames=[2], runtime="onnxruntime")
    [store] = (tmp_path / "store").glob("*/")
    execute(store, "UPDATE frames SET vector = zeroblob(length(vector)) WHERE id = 3")
    again = run("ucf101", frames=[2], runtime="onnxruntime")
    assert (again.predictions, again.work["frames_encoded"]) == (want.predictions, 1)
    assert f"{store} is damaged" in caplog.text
    (store / "reelvec.sqlite").write_bytes(b"x" * 5000)
    again = run("ucf101", frames=[2], runtime="onnxruntime")
    assert (again.predictions, again.work["frames_encoded"]) == (want.predictions, 8)


@pytest.mark.parametrize("fault", ["raises", "is not finite", "texts"])
def test_a_dual_encoder_that_fails_costs_only_its_own_lines(
    run, tiny, other_tiny, monkeypatch, tmp_path, fault
):
    opened, calls, text_vectors = Encoder.runtime, [], SuiteModel.text_vectors

    class Failing:
        def __init__(self, runtime):
            self.runtime = runtime

        def __getattr__(self, name):
            return getattr(self.runtime, name)

        def encode_images(self, *parts):
            calls.append(parts)
            if fault == "raises" and len(calls) > 2:
                raise MemoryError("out of memory")
            return self.runtime.encode_images(*parts) * (np.nan if "finite" in fault else 1)

    def runtime(pool, backend):
        return (Failing if pool.name == other_tiny else lambda r: r)(opened(pool, backend))

    def texts(encoder, *rest):
        if fault == "texts" and encoder.name == other_tiny:
            raise MemoryError("out of memory")
        return text_vectors(encoder, *rest)

    tasks = "ucf101", "tgif-action"
    asked = {"frames": [2], "runtime": "onnxruntime"}
    want = run(*tasks, store=tmp_path / "alone", **asked)
    monkeypatch.setattr(Encoder, "runtime", runtime)
    monkeypatch.setattr(SuiteModel, "text_vectors", texts)
    result = run(*tasks, models=[other_tiny, tiny], **asked)
    assert (result.predictions, result.failed) == (want.predictions, [])
    problems = [line["problem"] for line in result.rows]
    assert problems[::2] == [None, None]
    cause = "not finite" if "finite" in fault else "MemoryError: out of memory"
    assert all(other_tiny in problem and cause in problem for problem in problems[1::2])


def test_a_video_that_is_replaced_in_a_run_is_not_taken_for_the_old_one(
    run, made, tmp_path, monkeypatch
):
    for number, name in enumerate("ab"):
        (tmp_path / "own" / name).mkdir(parents=True)
        shutil.copy(made.sample[number], tmp_path / "own" / name / "v.mp4")
    asked, due = {"data": None, "datasets": [tmp_path / "own"]}, Runner.due
    run(**asked, frames=[1], runtime="onnxruntime")

    def due_and_replace(*arguments):
        wants = due(*arguments)
        os.replace(shutil.copy(made.sample[2], tmp_path), tmp_path / "own/a/v.mp4")
        return wants

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "due", due_and_replace)
        [failure] = run(**asked, frames=[2], runtime="onnxruntime").failed
    assert "changed while" in failure["reason"]
    assert run(**asked, frames=[1], runtime="onnxruntime").work["frames_encoded"] == 1


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(run, tmp_path):
    def save(name, colour):
        (file := tmp_path / "own" / name / "v.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), colour).save(file)
        os.utime(file, (1, 1))

    def frames_encoded():
        result = run(data=None, datasets=[tmp_path / "own"], frames=[1], runtime="onnxruntime")
        return result.work["frames_encoded"]

    save("a", "red")
    save("b", "green")
    assert frames_encoded() == 2
    save("a", "blue")
    save("b", "green")
    assert frames_encoded() == 1
