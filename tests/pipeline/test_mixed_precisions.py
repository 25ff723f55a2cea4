"""Which precision a file gets, and what a store then says and gives."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from reelvec import Engine
from reelvec.media.writing import write_video
from reelvec.models.probes import picture
from reelvec.runtimes import precisions
from reelvec.store.database import FILE_NAME
from reelvec_export import Fidelity
from support.clips import write_clip
from support.commands import cli_json

pytestmark = pytest.mark.slow


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A clip, a clip of two frames and a photo, for a model whose photos must have fp32."""
    monkeypatch.setattr(precisions, "_PHOTO_BOUND", Fidelity(1, 1))
    picture(0).save(tmp_path / "photo.png")
    clips = [write_clip(tmp_path / "a.mp4"), write_clip(tmp_path / "b.mp4", 1, frames=2)]
    return [*clips, tmp_path / "photo.png"]


def embed(model, files, precision, store=None):
    with Engine(store, model=model, frames=4, precision=precision) as engine:
        return engine.embed(files).vectors


def test_only_frames_that_are_pooled_with_enough_others_get_eight_bits(tiny, files):
    errors = np.linalg.norm(embed(tiny, files, "int8") - embed(tiny, files, "fp32"), axis=1)
    assert 1e-4 < errors[0] < 0.04
    assert errors[1:].max() < 1e-6


def test_a_video_of_one_picture_repeats_it_at_the_precision_of_photos(tiny, files, tmp_path):
    still = tmp_path / "still.mkv"
    write_video(still, [picture(0, 64, 48)] * 40, 10, "ffv1")
    with Engine(tmp_path / "store", model=tiny, frames=4, precision="int8") as engine:
        engine.index(still)
    with closing(sqlite3.connect(tmp_path / "store" / FILE_NAME)) as store:
        rows = store.execute("SELECT name FROM frames JOIN backends ON backends.id = backend")
        assert sum(name.endswith("fp32") for (name,) in rows) == 3


def test_index_says_that_it_keeps_vectors_of_another_precision(tiny, files, tmp_path, caplog):
    for precision in ("int8", "int8", "fp32"):
        assert "keeps" not in caplog.text
        with Engine(tmp_path / "store", model=tiny, frames=4, precision=precision) as engine:
            engine.index(files[0])
    assert "keeps its vectors from" in caplog.text


def test_texts_are_encoded_in_a_fork_and_after_the_main_thread_has_ended(tiny):
    script = f"""
import os, signal, threading, reelvec
engine = reelvec.Engine(model={tiny!r}, precision="int8")
engine.embed_texts("a dog")
if not os.fork():
    signal.alarm(30)
    os._exit(len(engine.embed_texts(["a cat", "a cow"])))
print(os.waitstatus_to_exitcode(os.wait()[1]))
threading.Timer(0.2, lambda: print(len(engine.embed_texts(["a hen"])))).start()
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script]).split() == [b"2", b"1"]


def test_a_store_names_its_backends_and_gives_fp32_only_its_own_frames(tiny, files, tmp_path):
    store = tmp_path / "store"
    with Engine(store, model=tiny, frames=4, precision="int8") as engine:
        engine.index(files)
    backends = cli_json("store", "info", "--store", store)["backends"]
    assert sorted(backend.split("/")[-1][:4] for backend in backends) == ["fp32", "int8"]
    assert np.array_equal(embed(tiny, files[0], "fp32", store), embed(tiny, files[0], "fp32"))
    from_store = embed(tiny, files[0], "auto", store)  # which keeps frames in fp16
    assert np.allclose(from_store, embed(tiny, files[0], "int8"), atol=2e-4)
    assert not np.allclose(from_store, embed(tiny, files[0], "fp32"), atol=2e-4)


def test_doctor_and_export_take_a_precision(tiny, tmp_path):
    report = cli_json("doctor", "--model", tiny, "--precision", "int8")
    assert report["plan"]["precision"]["name"].startswith("int8")
    paths = cli_json("export", "--model", tiny, "--precision", "int8", "-o", tmp_path / "out")
    assert b"QuantizeLinear" in Path(paths["image"]).read_bytes()
    assert (tmp_path / "out" / "card.json").exists()
