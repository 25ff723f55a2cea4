"""The default model's real weights, against transformers' own code."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from reelvec import Engine, read_frames
from reelvec.io.lists import read_labels
from reelvec.models.model import EmbeddingModel
from reelvec.models.names import DEFAULT_MODEL
from reelvec.progress import Progress
from reelvec.runtimes.prompts import label_words
from reelvec_bench.baselines import plain
from support.commands import cli_json
from support.reference import EXACT, SAME, TransformersReference, cosines, tokenized_otherwise
from support.texts import awkward_texts, repetitive_texts

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def reference():
    return TransformersReference(DEFAULT_MODEL)


@pytest.fixture
def quick_tokenize(monkeypatch):
    """The model's tokenizer, built with the `tokenizers` library out of reach."""
    model = EmbeddingModel(DEFAULT_MODEL, Progress())
    assert model.card.text.kind == "tokenizers"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tokenizers", None)
        return model.tokenize


def test_the_demo_finds_each_of_its_clips(tmp_path):
    result = cli_json("demo", tmp_path / "demo")
    best = [Path(search["hits"][0]["path"]).stem for search in result["searches"]]
    assert best == ["ball", "boat", "moon", "snowman"]


def test_the_quick_tokenizer_gives_the_ids_of_transformers(quick_tokenize, reference):
    texts = awkward_texts(3000) + repetitive_texts(3000)
    assert tokenized_otherwise(quick_tokenize, reference, texts) == []


def test_the_quick_tokenizer_gives_those_ids_for_real_captions(
    quick_tokenize, reference, real_data
):
    table = real_data / "msrvtt/annotations/MSRVTT_JSFUSION_test.csv"
    assert tokenized_otherwise(quick_tokenize, reference, table.read_text().splitlines()) == []


@pytest.mark.parametrize(("precision", "bound"), [("fp32", SAME), ("auto", EXACT)])
def test_text_vectors_match_alone_and_in_a_batch(reference, precision, bound):
    engine = Engine(precision=precision)
    texts = ["a man surfing a wave", "Café 视频!", *awkward_texts(0)[:4]]
    want = reference.texts(texts)
    assert cosines(engine.embed_texts(texts), want).min() > bound
    assert cosines([engine.embed_texts(text)[0] for text in texts], want).min() > bound


def test_eight_bits_pass_their_trial():
    assert Engine(precision="int8").plan.backends[0].is_int8


def test_video_vectors_match_on_real_clips(reference, real_data):
    datasets = ("ucf101", "msvd", "msrvtt")
    paths = [min((real_data / name).rglob("videos/**/*.*")) for name in datasets]
    frames = [read_frames(path, 4).pixels for path in paths[:2]]
    # MSR-VTT's pixels are oblong. torchcodec leaves them as decoded, which is what a model takes.
    frames.append(plain.read_frames(str(paths[2]), 4).permute(0, 2, 3, 1).numpy())
    want = list(map(reference.video, frames))
    with Engine(frames=4) as engine:
        together = engine.embed(paths).vectors
        alone = np.concatenate([engine.embed(path).vectors for path in paths])
    assert cosines(together, want).min() > EXACT
    assert np.allclose(alone, together, atol=1e-6)


def test_real_clips_are_found_and_classified(reference, real_data, tmp_path):
    classes = ["ApplyEyeMakeup", "HorseRace", "Surfing"]
    paths = [min((real_data / "ucf101/videos" / name).iterdir()) for name in classes]
    labels = read_labels(real_data / "ucf101/annotations/classInd.txt")
    assert len(labels) == 101
    assert not any(re.match(r"\d", label) for label in labels)
    with Engine(tmp_path, frames=4) as engine:
        engine.index(paths)
        assert engine.search("a man surfing a wave")[0].path == str(paths[2])
        assert engine.search("Ein Pferderennen")[0].path == str(paths[1])
        assert engine.search("一个女人在画眼妆")[0].path == str(paths[0])
        result = engine.classify(paths, labels, templates="a video of a person doing {}")
    assert [file.labels[0].label for file in result.files[:2]] == classes[:2]
    for path, file in zip(paths, result.files, strict=True):
        prompts = [f"a video of a person doing {label_words(best.label)}" for best in file.labels]
        video = reference.video(read_frames(path, 4).pixels)
        want = cosines(reference.texts(prompts), [video] * len(prompts))
        assert [best.score for best in file.labels] == pytest.approx(want, abs=5e-3)
