"""`Engine`'s answers for files and texts, and its checks of arguments."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reelvec import Engine, InputError, ModelError
from reelvec.runtimes.prompts import label_words
from support.clips import write_clip
from support.reference import SAME, cosines


def test_rows_follow_the_inputs_and_failures_are_listed(engine, videos):
    a, b, c = (str(videos / f"{name}.mp4") for name in "abc")
    by_folder = engine.embed(videos)
    result = engine.embed([c, "missing.mp4", a, c])
    assert by_folder.paths == [a, b, c]
    assert result.paths == [c, a, c]
    assert np.allclose(result.vectors, by_folder.vectors[[2, 0, 2]], atol=1e-6)
    assert [failure.path for failure in result.failed] == ["missing.mp4"]


def test_no_input_gives_no_rows(engine):
    assert engine.embed([]).vectors.shape == (0, 24)
    assert engine.embed_texts([]).shape == (0, 24)


def test_relative_paths_follow_the_working_folder(engine, videos, monkeypatch):
    want = engine.embed(videos / "a.mp4").vectors
    monkeypatch.chdir(videos)
    assert np.array_equal(engine.embed("a.mp4").vectors, want)


def test_embed_takes_frames_from_the_store(engine, videos, monkeypatch):
    fresh = engine.embed(videos).vectors
    engine.index(videos)
    monkeypatch.setattr(
        "reelvec.runtimes.encoder.open_runtime", lambda *_: pytest.fail("encoded again")
    )
    with Engine(engine.store) as again:
        assert cosines(again.embed(videos).vectors, fresh).min() > SAME


def test_a_long_video_is_still_one_vector(engine, tmp_path):
    path = write_clip(tmp_path / "long.mp4", frames=100, rate=1)
    assert engine.embed(path).vectors.shape == (1, 24)


def test_classify_ranks_cosines_to_the_mean_of_the_templates(engine, videos):
    labels = ["ApplyEyeMakeup", "brush_hair", "{odd}"]
    templates = ["a {}", "{} on {tape}"]
    result = engine.classify(videos, labels, templates=templates, k=9)
    words = ["apply eye makeup", "brush hair", "{odd}"]
    classes = [engine.embed_texts([f"a {w}", w + " on {tape}"]).mean(axis=0) for w in words]
    for file, vector in zip(result.files, engine.embed(videos).vectors, strict=True):
        want = {label: cosines(vector, mean) for label, mean in zip(labels, classes, strict=True)}
        assert [best.label for best in file.labels] == sorted(want, key=want.get, reverse=True)
        assert {best.label: best.score for best in file.labels} == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("ApplyEyeMakeup", "apply eye makeup"),
        ("YoYo", "yo yo"),
        ("BMXRiding", "bmx riding"),
        ("climb_stairs", "climb stairs"),
        ("iPhone", "iPhone"),
        ("DVDs", "DVDs"),
        ("eating at McDonald's", "eating at McDonald's"),
    ],
)
def test_identifiers_become_words(label, words):
    assert label_words(label) == words


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.search(" \n"), "the query is empty"),
        (lambda engine: engine.search("x" * 100_001), "too long"),
        (lambda engine: engine.search("caf\udce9"), "not valid Unicode"),
        (lambda engine: engine.search("dog", k=0), "at least 1"),
        (lambda engine: engine.search("dog", like="a.mp4"), "either"),
        (lambda engine: engine.index(""), "a path is empty"),
        (lambda engine: engine.classify("a.mp4", []), "no labels"),
        (lambda engine: engine.classify("a.mp4", ["dog"], templates="a dog"), "has no {}"),
        (lambda _: Engine().search("dog"), "needs a store"),
        (lambda _: Engine(frames=5000), "1 to 1024"),
        (lambda _: Engine(runtime="tpu"), "choose from auto, onnxruntime, torch"),
    ],
)
def test_bad_arguments_are_named(engine, call, message):
    with pytest.raises(InputError, match=message):
        call(engine)


def test_threads_may_share_an_engine(engine, videos):
    engine.index(videos)
    calls = [lambda: engine.search("a dog"), lambda: engine.search(like=videos / "a.mp4")] * 6
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda call: call(), calls))
    assert results == [call() for call in calls[:2]] * 6


def test_a_script_with_no_main_guard_runs_without_torch_or_telemetry(tiny, videos, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, sys, reelvec\n"
        "assert not {'numpy', 'av', 'faiss'} & set(sys.modules)\n"
        f"engine = reelvec.Engine({str(tmp_path / 'store')!r}, model={tiny!r})\n"
        f"print(engine.index({str(videos)!r}).added, len(engine.search('a dog')))\n"
        "print({'torch', 'transformers'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY'])\n"
    )
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True, env=clean)
    assert output == "3 3\nset() 1\n"


def test_a_shard_lists_its_empty_files_as_bad_content(engine, tmp_path):
    (tmp_path / "empty.mp4").touch()
    result = engine.embed(tmp_path / "empty.mp4", shard="1/1")
    assert result.bad_content == {str(tmp_path / "empty.mp4")}


def test_a_deleted_working_folder_does_not_fail_an_absolute_path(
    engine, videos, tmp_path, monkeypatch
):
    engine.embed(videos / "a.mp4")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert engine.embed(videos / "a.mp4").failed == []


def test_a_missing_ray_leaves_no_store(tiny, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("reelvec.pipeline.cluster.find_spec", lambda _: None)
    with pytest.raises(ModelError, match="Ray is not installed"):
        Engine(tmp_path / "store", model=tiny, ray="local").index(videos)
    assert not (tmp_path / "store").exists()
