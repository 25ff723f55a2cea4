"""SigLIP2 was trained on lower case, which its tokenizer does not apply."""

import json
import string
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from reelvec import Engine
from reelvec.models import model as model_module
from reelvec.models.model import Model, cached_folder
from reelvec.models.names import find_source, fingerprint
from reelvec.progress import Progress
from reelvec_bench.fixtures.models import TOWER

SIGNS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]


def save_siglip2(folder, **tokenizer_settings):
    """As Google's checkpoints are laid out: the type siglip, with Gemma's tokenizer."""
    torch.manual_seed(0)
    text = {"vocab_size": len(SIGNS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    vision = {"image_size": 32, "patch_size": 8}
    config = transformers.SiglipConfig(text_config=TOWER | text, vision_config=TOWER | vision)
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    vocabulary = {sign: number for number, sign in enumerate(SIGNS)}
    transformers.GemmaTokenizer(vocabulary, []).save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | tokenizer_settings))
    return str(folder)


@pytest.fixture(scope="module")
def siglip2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip2")
    return save_siglip2(folder, do_lower_case=True, padding_side="right")


def spelt(tokenize, text):
    return "".join(SIGNS[number] for number in tokenize([text])[0][: len(text)])


def without_rule(card):
    return replace(card, text=replace(card.text, clean=None))


def test_capitals_do_not_change_a_vector(siglip2):
    vectors = Engine(model=siglip2, runtime="torch").embed_texts(["Cake in PARIS", "cake in paris"])
    assert np.allclose(*vectors, atol=1e-6)


def test_the_original_tokenizer_follows_the_rule_too(siglip2):
    assert spelt(Model(siglip2, Progress()).load().library_tokenize, "Cake") == "cake"


@pytest.mark.parametrize(("settings", "want"), [({}, "cake"), ({"do_lower_case": False}, "Cake")])
def test_a_fine_tuned_copy_is_lowered_unless_it_says_otherwise(tmp_path, settings, want):
    assert spelt(Model(save_siglip2(tmp_path, **settings), Progress()).tokenize, "Cake") == want


def test_a_card_that_a_store_kept_does_not_hold_the_rule_back(siglip2):
    kept = without_rule(Model(siglip2, Progress()).card)
    assert spelt(Model(siglip2, Progress(), kept).tokenize, "Cake") == "cake"


def test_the_rule_is_no_part_of_the_vector_space(siglip2):
    card = Model(siglip2, Progress()).card
    assert card.recipe == without_rule(card).recipe


def test_an_earlier_cached_card_gives_its_revision_and_not_its_rules(siglip2, monkeypatch):
    name = "some/siglip2"
    earlier = without_rule(Model(siglip2, Progress()).card)
    earlier = replace(earlier, name=name, pinned_name=f"{name}@first")
    cached_folder(
        "cards", fingerprint(name), lambda to: (to / "card.json").write_text(earlier.to_json())
    )
    asked = []
    source = find_source(siglip2)
    monkeypatch.setattr(model_module, "find_source", lambda name: asked.append(name) or source)
    assert spelt(Model(name, Progress()).tokenize, "Cake") == "cake"
    assert asked == [f"{name}@first"]
