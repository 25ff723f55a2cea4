"""Which precision a file gets, and what a store then says and gives."""

from pathlib import Path

import numpy as np
import pytest

from reelvec import Engine
from reelvec.models.probes import picture
from reelvec.runtimes import precisions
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
