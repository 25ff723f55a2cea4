"""SigLIP2 was trained on lower case, which its tokenizer does not apply."""

import json
import string
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from reelvec import Engine
from reelvec.models.model import EmbeddingModel, cached_folder
from reelvec.models.names import find_source, fingerprint
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec_bench.fixtures.models import TOWER

VOCABULARY = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]


def save_siglip2(folder, **tokenizer_settings):
    """Save a model as Google lays SigLIP2 out: the type siglip, with Gemma's tokenizer."""
    torch.manual_seed(0)
    text = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    vision = {"image_size": 32, "patch_size": 8}
    config = transformers.SiglipConfig(text_config=TOWER | text, vision_config=TOWER | vision)
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    ids = {token: number for number, token in enumerate(VOCABULARY)}
    transformers.GemmaTokenizer(ids, []).save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | tokenizer_settings))
    return str(folder)


@pytest.fixture(scope="module")
def siglip2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip2")
    return save_siglip2(folder, do_lower_case=True, padding_side="right")


def spelt(tokenize, text):
    """Return a word as the model reads it. Each token is one letter."""
    [ids] = tokenize([text])
    return "".join(VOCABULARY[number] for number in ids[: len(text)])


def without_rule(card):
    return replace(card, text=replace(card.text, clean=None))


def test_capitals_do_not_change_a_vector(siglip2):
    vectors = Engine(model=siglip2, runtime="torch").embed_texts(["Cake in PARIS", "cake in paris"])
    assert np.allclose(*vectors, atol=1e-6)


def test_the_original_tokenizer_follows_the_rule_too(siglip2):
    assert spelt(EmbeddingModel(siglip2, Progress()).load().original_tokenize, "Cake") == "cake"


@pytest.mark.parametrize(("settings", "want"), [({}, "cake"), ({"do_lower_case": False}, "Cake")])
def test_a_fine_tuned_copy_is_lowered_unless_it_says_otherwise(tmp_path, settings, want):
    model = EmbeddingModel(save_siglip2(tmp_path, **settings), Progress())
    assert spelt(model.tokenize, "Cake") == want


def test_a_card_that_a_store_kept_does_not_hold_the_rule_back(siglip2):
    kept = without_rule(EmbeddingModel(siglip2, Progress()).card)
    assert spelt(EmbeddingModel(siglip2, Progress(), kept).tokenize, "Cake") == "cake"


def test_the_rule_is_no_part_of_the_vector_space(siglip2):
    card = EmbeddingModel(siglip2, Progress()).card
    assert card.recipe == without_rule(card).recipe


def test_no_weights_are_loaded_to_learn_that_the_text_tower_is_not_causal(siglip2, monkeypatch):
    model = EmbeddingModel(siglip2, Progress())
    assert model.card
    monkeypatch.setattr(model, "load", Mock())
    Encoder(model, Request("cpu"), Progress()).text_encoder(packed=True)
    model.load.assert_not_called()


def test_an_earlier_cached_card_gives_its_revision_and_not_its_rules(siglip2, monkeypatch):
    name = "some/siglip2"
    earlier = without_rule(EmbeddingModel(siglip2, Progress()).card)
    earlier = replace(earlier, name=name, pinned_name=f"{name}@first")

    def write_earlier_card(folder):
        (folder / "card.json").write_text(earlier.to_json())

    cached_folder("cards", fingerprint(name), write_earlier_card)
    find = Mock(return_value=find_source(siglip2))
    monkeypatch.setattr("reelvec.models.model.find_source", find)
    assert spelt(EmbeddingModel(name, Progress()).tokenize, "Cake") == "cake"
    find.assert_called_once_with(f"{name}@first")
