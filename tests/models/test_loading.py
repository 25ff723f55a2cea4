"""What is refused when a model is loaded, and what identifies one."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from reelvec import Engine, ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny model, which a test may change."""
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def card(name):
    return EmbeddingModel(str(name), Progress()).card


def edit_json(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data))


def test_the_space_does_not_depend_on_the_weights_file(tiny, folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert card(folder).space == card(tiny).space


def test_the_space_follows_the_weights(tiny, other_tiny):
    assert card(other_tiny).space != card(tiny).space


def test_the_space_follows_the_architecture(tiny, folder):
    edit_json(
        folder / "config.json", lambda config: config["vision_config"].update(hidden_act="gelu")
    )
    assert card(folder).space != card(tiny).space


def test_a_pickle_with_code_is_not_run(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        card(folder)
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_is_not_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=classes))
    assert card(folder).dimension == 24
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["text_projection.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks 1 weights, such as text_projection"):
        card(folder)


def test_a_missing_tokenizer_is_not_made_up(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        card(folder)


def test_preprocessing_that_cannot_be_copied_is_refused(folder):
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(do_rescale=False))
    with pytest.raises(ModelError, match="preprocessing"):
        card(folder)


def test_vectors_that_are_not_finite_never_reach_a_store(folder, videos, tmp_path):
    weights = load_file(folder / "model.safetensors")
    weights["visual_projection.weight"] *= 1e9
    save_file(weights, folder / "model.safetensors")
    with Engine(tmp_path / "store", model=folder, runtime="torch") as engine:
        report = engine.index(videos)
        assert report.added == 0
        assert report.frames_encoded == 0
        assert len(report.failed) == 3
        assert "not finite" in report.failed[0].reason
        assert engine.search("anything") == []


@pytest.mark.parametrize(
    ("name", "message"),
    [("nonsense", "unknown model"), ("./gone/model", "no such folder"), ("ViT-B-32/x", "openai")],
)
def test_unknown_models_are_named(name, message):
    with pytest.raises(ModelError, match=message):
        Engine(model=name).embed_texts("a dog")


def test_another_kind_of_model_is_named(folder):
    edit_json(folder / "config.json", lambda config: config.update(model_type="bert"))
    with pytest.raises(ModelError, match="is a model of type bert"):
        card(folder)


@pytest.mark.parametrize(
    ("config", "cause"), [({"model_type": "vit"}, "of type vit"), ({}, "another kind of model")]
)
def test_a_hub_model_of_another_kind_is_not_called_unknown(tmp_path, monkeypatch, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))

    def download(repository, file, revision):
        if file != "config.json":  # as offline, or behind a mirror
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ModelError, match=cause):
        card("some/model")
