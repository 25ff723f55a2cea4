"""Only the used rows of a token table are checked, and yet no damage changes a vector."""

import shutil

import numpy as np
import pytest

from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, exports
from reelvec.runtimes.exports import OnnxSession, export_towers
from reelvec.runtimes.onnx_runtime import OnnxRuntime

REBUILT = "is damaged, and is made again"


@pytest.fixture
def model(tiny, model_cache, tmp_path, monkeypatch):
    """The tiny model, with a copy of its cache."""
    monkeypatch.setenv("REELVEC_CACHE", str(shutil.copytree(model_cache, tmp_path / "cache")))
    return EmbeddingModel(tiny, Progress())


@pytest.fixture
def table(model):
    return export_towers(model, Progress()) / "text.onnx.tokens"


@pytest.fixture
def quick_export(table, tmp_path, monkeypatch):
    """Make a new export by copying the files of the sound one, which saves many seconds."""
    sound = shutil.copytree(table.parent, tmp_path / "sound")

    def copy_tower(model, tower, inputs, path):
        for file in sound.glob(f"{path.stem}.*"):
            shutil.copy(file, path.parent)

    monkeypatch.setattr(exports, "_export_tower", copy_tower)


def open_runtime(model):
    return OnnxRuntime(Backend("onnxruntime", quick_start=True), model, 1, Progress())


def damage_row(table, token):
    rows = np.load(table, mmap_mode="r+")
    rows[token, 0] += 1
    rows.flush()


def test_looking_up_the_rows_gives_the_whole_graphs_vectors(model, table):
    ids = model.tokenize(["a dog", "a dog and a cat", ""])
    want = OnnxSession(table.with_name("text.onnx"))(ids)
    assert np.allclose(open_runtime(model).encode_tokens(ids), want, atol=1e-6)


def test_a_row_that_is_not_used_is_not_checked(model, table, caplog):
    ids = model.tokenize(["a dog"])
    damage_row(table, model.tokenize(["x"])[0, 1])
    open_runtime(model).encode_tokens(ids)
    assert REBUILT not in caplog.text


def test_a_damaged_row_changes_no_vector(model, table, quick_export):
    ids = model.tokenize(["a dog"])
    right = open_runtime(model).encode_tokens(ids)
    damage_row(table, ids[0, 1])
    assert np.array_equal(open_runtime(model).encode_tokens(ids), right)


def test_damage_under_a_running_tower_changes_no_vector(model, table, quick_export):
    ids = model.tokenize(["a dog"])
    runtime = open_runtime(model)
    right = runtime.encode_tokens(ids)
    damage_row(table, ids[0, 1])
    assert np.array_equal(runtime.encode_tokens(ids), right)


DAMAGES = {
    "missing": lambda table: table.unlink(),
    "empty": lambda table: table.write_bytes(b""),
    "cut short": lambda table: table.write_bytes(table.read_bytes()[:-1]),
    "blank header": lambda table: table.write_bytes(bytes(64) + table.read_bytes()[64:]),
    "byte order": lambda table: table.write_bytes(table.read_bytes().replace(b"<f4", b">f4", 1)),
    "no checksums": lambda table: table.with_name("text.rows.npy").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_made_again(model, table, quick_export, damage, caplog):
    DAMAGES[damage](table)
    open_runtime(model).encode_tokens(model.tokenize(["a dog"]))
    assert REBUILT in caplog.text


@pytest.mark.slow
def test_an_earlier_export_with_no_such_file_gives_the_same_vectors(model, monkeypatch):
    ids = model.tokenize(["a dog"])
    right = open_runtime(model).encode_tokens(ids)
    monkeypatch.setattr("reelvec_export.onnx._move_table", lambda *paths: None)
    folder = export_towers(model, Progress(), force=True)
    assert not (folder / "text.onnx.tokens").exists()
    assert np.array_equal(open_runtime(model).encode_tokens(ids), right)
