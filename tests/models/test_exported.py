"""A folder from `reelvec export` is a model that needs no torch, no network and no writing."""

import os
import shutil
import sys

import numpy as np
import pytest

from reelvec import Engine, ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, quantised, selection
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.model_folder import write_model_folder
from reelvec.runtimes.selection import Request
from reelvec.runtimes.verdicts import VerdictCache
from support.clips import write_clip
from support.commands import cli, cli_json

NOT_IN_SLIM = (
    *("torch", "torchvision", "transformers", "open_clip", "safetensors"),
    *("onnx", "onnx_ir", "onnxscript", "openvino", "pyarrow", "openpyxl", "psutil"),
)


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    cli("export", "--model", tiny, "-o", folder)
    return folder


@pytest.fixture
def slim(tmp_path):
    """The variables of a process that has only the slim extra, no hub, and no cache to write to."""
    site = tmp_path / "site"
    site.mkdir()
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({NOT_IN_SLIM}))"
    (site / "sitecustomize.py").write_text(blocker)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "no-hub"),
        "REELVEC_CACHE": str(site / "sitecustomize.py/cache"),  # not even root can make this
    }


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_store_passes_between_a_model_and_its_export_without_torch(
    tiny, exported, slim, videos, tmp_path
):
    store = tmp_path / "store"
    before = stamps(exported)
    report = cli_json("index", videos, "--store", store, "--model", exported, env=slim)
    assert report["added"] == 3
    hits = cli_json("search", "a dog", "--store", store, env=slim)  # the store names the folder
    assert stamps(exported) == before

    with Engine(tmp_path / "original", model=tiny) as original:
        original.index(videos)
        expected = original.search("a dog")
    assert [hit["path"] for hit in hits] == [hit.path for hit in expected]
    scores = [hit.score for hit in expected]
    assert [hit["score"] for hit in hits] == pytest.approx(scores, abs=1e-4)

    write_clip(videos / "d.mp4", 3)
    for folder, other_model in ((store, tiny), (tmp_path / "original", exported)):
        with Engine(folder, model=other_model) as engine:
            assert engine.index(videos).added == 1
            assert len(engine.search("a dog")) == 4


def test_what_needs_torch_says_what_to_install(tiny, videos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ModelError, match=r"needs torch: install .* cpu extra.*`reelvec export`"):
        Engine(model=tiny).embed_texts("a dog")
    assert "captioning needs torch: install" in cli("caption", videos, status=1).stderr


def test_a_command_names_the_extra_of_a_missing_package(exported, slim, videos, tmp_path):
    words = ("embed", videos, "--model", exported, "-o", tmp_path / "vectors.parquet")
    assert "needs pyarrow: install reelvec with its cpu" in cli(*words, env=slim, status=1).stderr


@pytest.mark.parametrize("options", [{"runtime": "torch"}, {"device": "cuda"}])
def test_an_export_stays_on_the_cpu(options, exported, monkeypatch):
    monkeypatch.setattr(selection, "find_gpus", lambda: [Gpu(0, "H100", "9.0", 13000)])
    assert Engine(model=exported).plan.device.name == "cpu"
    with pytest.raises(ModelError, match="name the model that it came from"):
        Engine(model=exported, **options).embed_texts("a dog")


def test_many_answers_need_no_weights(exported):
    encoder = Encoder(EmbeddingModel(exported, Progress()), Request(), Progress())
    [vectors] = encoder.text_encoder(packed=True).embed_answers(["what?"], ["a dog"])
    assert np.allclose(vectors, encoder.embed_texts(["what? a dog"]))


@pytest.mark.parametrize(
    "name", ["card.json", "checksums.json", "tokenizer", "image.onnx.data", "text.onnx.tokens"]
)
def test_a_damaged_export_is_refused(name, exported, videos, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    with Engine(model=folder) as engine, pytest.raises(ModelError, match="damaged"):
        engine.classify(videos / "a.mp4", ["a dog", "a cat"])


def test_an_export_without_a_tokenizer_is_refused(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    (folder / "tokenizer").unlink()
    with pytest.raises(ModelError, match="export again"):
        Engine(model=folder).embed_texts("a dog")


def test_eight_bits_are_ruled_out_where_they_cannot_be_made(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    judge = VerdictCache(EmbeddingModel(exported, Progress()), Progress())
    assert "not exported in eight bits" in judge("encoder", Backend("onnxruntime", "int8")).detail


@pytest.mark.slow
def test_an_export_brings_its_eight_bits_for_one_kind_of_cpu(
    tiny, slim, videos, tmp_path, monkeypatch
):
    folder = tmp_path / "model"
    write_model_folder(EmbeddingModel(tiny, Progress()), folder, Progress(), with_int8=True)
    slim["REELVEC_CACHE"] = str(tmp_path / "cache")
    store = ("--store", tmp_path / "store")
    cli("index", videos, *store, "--model", folder, "--precision", "int8", env=slim)
    assert cli_json("store", "info", *store)["backends"] == ["onnxruntime/cpu/int8"]
    assert not list((tmp_path / "cache").glob("*/int8"))

    is_other_kind = not quantised.has_vnni()
    monkeypatch.setattr(quantised, "has_vnni", lambda: is_other_kind)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    assert not quantised.can_have_int8(EmbeddingModel(folder, Progress()), "image")
