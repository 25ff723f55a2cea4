"""Tiny random models of each family and library, against that library's own code."""

import io
import json
import string

import numpy as np
import open_clip
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

from reelvec import Engine, read_frames
from reelvec.models.model import EmbeddingModel
from reelvec.models.probes import picture
from reelvec.progress import Progress
from reelvec.runtimes import quantised
from reelvec.runtimes.exports import OnnxSession
from reelvec_bench.fixtures.models import TOWER, save_tiny_clip
from reelvec_export import Fidelity
from support.clips import write_clip
from support.reference import (
    RESIZED,
    SAME,
    OpenClipReference,
    TransformersReference,
    cosines,
    tokenized_otherwise,
)
from support.texts import awkward_texts

CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def save_siglip(folder):
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*awkward_texts(), string.printable]),
        model_writer=model_file,
        vocab_size=200,
        hard_vocab_limit=False,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    (folder / "spiece.model").write_bytes(model_file.getvalue())
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    config = transformers.SiglipConfig(
        text_config=TOWER | {"vocab_size": 210},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
    )
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return TransformersReference(folder)


def save_open_clip(folder, config, pixels):
    text = json.dumps({"model_cfg": config, "preprocess_cfg": pixels})
    (folder / "open_clip_config.json").write_text(text)
    weights = open_clip.create_model(f"local-dir:{folder}").state_dict()
    save_file(weights, folder / "open_clip_model.safetensors")
    return OpenClipReference(f"local-dir:{folder}")


def save_open_clip_siglip(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_clip(folder / "clip"))
    tokenizer.save_pretrained(folder)
    text = {
        "no_causal_mask": True,
        "pool_type": "last",
        "proj_bias": True,
        "context_length": 64,
        "hf_tokenizer_name": "local",
        "tokenizer_kwargs": {"clean": "canonicalize"},
    }
    config = {
        "embed_dim": 16,
        "custom_text": True,
        "vision_cfg": {"image_size": 160, "timm_model_name": "test_vit3", "timm_pool": "map"},
        "text_cfg": CLIP_CONFIG["text_cfg"] | text,
    }
    pixels = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    return save_open_clip(folder, config, pixels)


def save_open_clip_clip(folder):
    return save_open_clip(folder, CLIP_CONFIG | {"quick_gelu": True}, {"interpolation": "bilinear"})


SAVERS = {
    "siglip": save_siglip,
    "open_clip": save_open_clip_clip,
    "open_clip siglip": save_open_clip_siglip,
}


@pytest.fixture(
    scope="module",
    params=["clip", *(pytest.param(name, marks=pytest.mark.slow) for name in SAVERS)],
)
def family(request, tiny, tmp_path_factory):
    """A model's name and its reference. All but `tiny` must be exported first, which is slow."""
    if request.param == "clip":
        return tiny, TransformersReference(tiny)
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("family")
    reference = SAVERS[request.param](folder)
    return str(folder), reference


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "torch"])
def test_vectors_match_the_librarys_own(family, runtime, tmp_path):
    name, reference = family
    short_clip = write_clip(tmp_path / "short.mp4", 1, frames=3)
    paths = [short_clip, write_clip(tmp_path / "clip.mp4")]
    for width, height in ((427, 240), (101, 333), (24, 24)):
        photo = tmp_path / f"{width}.png"
        picture(2, width, height).save(photo)
        paths.append(photo)
    texts = awkward_texts(4)
    with Engine(model=name, runtime=runtime, frames=5) as engine:
        together = engine.embed(paths).vectors
        [alone] = engine.embed(short_clip).vectors
        assert cosines(engine.embed_texts(texts), reference.texts(texts)).min() > SAME
    want = [reference.video(read_frames(path, 5).pixels) for path in paths]
    assert cosines(together, want).min() > RESIZED
    assert np.allclose(alone, together[0], atol=1e-6)
    assert np.allclose(np.linalg.norm(together, axis=1), 1)


@pytest.mark.slow
def test_both_towers_keep_their_vectors_in_eight_bits(family, tmp_path, monkeypatch):
    # Towers this narrow average fewer errors away than real ones, and need a looser bound.
    monkeypatch.setitem(quantised._BOUNDS, "text", Fidelity(0.99985, 0.9996))
    name, reference = family
    model = EmbeddingModel(name, Progress())
    files = quantised.write_int8_towers(model, tmp_path, Progress())
    pictures = [picture(seed) for seed in range(4)]
    pixels = np.stack([model.card.preprocess.apply(image) for image in pictures])
    want = [reference.video(np.asarray(image)[None]) for image in pictures]
    assert cosines(OnnxSession(files["image"])(pixels), want).min() > 0.999
    texts = awkward_texts(4)
    got = OnnxSession(files["text"])(model.tokenize(texts))
    assert cosines(got, reference.texts(texts)).min() > 0.999
    assert all(b"QuantizeLinear" in file.read_bytes() for file in files.values())


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_token_ids_match_the_librarys_own(family):
    name, reference = family
    model = EmbeddingModel(name, Progress())
    assert model.card.text.kind != "own"
    assert tokenized_otherwise(model.tokenize, reference, awkward_texts()) == []


def test_a_tags_activation_overrides_its_architectures(tmp_path, monkeypatch):
    from open_clip import factory, pretrained

    torch.manual_seed(0)
    reference = save_open_clip(tmp_path, CLIP_CONFIG | {"quick_gelu": True}, {})
    release = {"file": str(tmp_path / "open_clip_model.safetensors"), "quick_gelu": True}
    monkeypatch.setitem(factory._MODEL_CONFIGS, "Tiny", CLIP_CONFIG)
    monkeypatch.setitem(pretrained._PRETRAINED, "Tiny", {"quick": release})
    monkeypatch.setattr("reelvec.models.names.is_open_clip_tag", lambda name: True)
    vectors = Engine(model="Tiny/quick", runtime="torch").embed_texts(["a dog"])
    want = reference.texts(["a dog"])
    assert np.allclose(vectors, want / np.linalg.norm(want), atol=1e-6)


def test_a_tokenizer_with_no_faithful_copy_is_used_itself(tmp_path):
    text = CLIP_CONFIG["text_cfg"] | {"tokenizer_kwargs": {"clean": "whitespace_underscore"}}
    reference = save_open_clip(tmp_path, CLIP_CONFIG | {"text_cfg": text}, {})
    model = EmbeddingModel(str(tmp_path), Progress())
    assert model.card.text.kind == "own"
    assert np.array_equal(model.tokenize(["snake_case"]), reference.ids(["snake_case"]))
