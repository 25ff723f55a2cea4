"""The metrics and baselines of each kind of task."""

from contextlib import closing

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from reelvec.evals.video import caption_metrics
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.metrics import Prediction, score_ranks
from reelvec.evals.video.tasks import TASKS, TaskItem
from reelvec.io.cache import ResultCache
from support.programs import program

REFERENCES = {  # by the model's caption
    "A man's riding a horse.": ("a man rides a horse", "someone is riding, fast", "a cowboy"),
    "Two dogs don't play": ("two dogs play in the snow", "the puppies are playing"),
    "a woman slices a well-done onion": ("a lady is cutting an onion", "a woman slices onions"),
    "": ("a cat sleeps",),
}
ITEMS = [
    TaskItem(str(number), "", answer, ("a", "b", "b", "man"))
    for number, answer in enumerate(["man", "man", "a", "b"])
]
ALWAYS_A = [Prediction(item, "a", 1 if item.answer == "a" else None) for item in ITEMS]


def score_captions(folder):
    predictions = [
        Prediction(TaskItem(str(number), choices=references), caption)
        for number, (caption, references) in enumerate(REFERENCES.items())
    ]
    with (
        closing(ResultCache(folder)) as cache,
        closing(caption_metrics.CaptionScorer(cache)) as scorer,
    ):
        scores, _ = scorer.score(predictions)
    return scores


@pytest.fixture(scope="module")
def coco_texts():
    """The references and the captions, as pycocoevalcap's own tokenizer gives them."""
    program("java")

    def tokenize(texts_by_video):
        entries = {}
        for number, texts in enumerate(texts_by_video):
            entries[number] = [{"caption": text} for text in texts]
        return PTBTokenizer().tokenize(entries)

    return tokenize(REFERENCES.values()), tokenize([caption or "."] for caption in REFERENCES)


@pytest.fixture(scope="module")
def coco_bleu_and_cider(coco_texts):
    bleus, _ = Bleu().compute_score(*coco_texts)
    cider, _ = Cider().compute_score(*coco_texts)
    metrics = {f"bleu{order}": value for order, value in enumerate(bleus, 1)}
    return metrics | {"b4": np.mean(bleus), "cider": cider}


@pytest.mark.slow
def test_caption_metrics_equal_pycocoevalcaps(coco_texts, coco_bleu_and_cider, tmp_path):
    meteor, _ = Meteor().compute_score(*coco_texts)
    scores = score_captions(tmp_path)
    assert scores.metrics == pytest.approx(coco_bleu_and_cider | {"meteor": meteor})

    summed_counts = scores.headline.counts.sum(axis=0, keepdims=True)
    assert scores.headline.metric(summed_counts) == pytest.approx([coco_bleu_and_cider["b4"]])
    for name, value in scores.metrics.items():
        low, high = scores.intervals[name]
        assert low <= value <= high, name


def test_without_java_only_meteor_is_missing(coco_bleu_and_cider, without_java, tmp_path):
    scores = score_captions(tmp_path)
    assert scores.metrics == pytest.approx(coco_bleu_and_cider)
    assert "METEOR is missing" in scores.notes[0]


@pytest.mark.slow
def test_the_simple_tokenizer_agrees_with_javas_on_real_captions(real_data):
    catalogue = DatasetCatalogue(real_data, "1", "utf-8-sig")
    texts = []
    for task in ("msrvtt-caption", "msvd-caption"):
        for item in catalogue.find(TASKS[task]).split.items:
            texts += [" ".join(text.split()) for text in item.choices]
    by_java = caption_metrics._tokenize_with_java(program("java"), texts)
    simply = map(caption_metrics._tokenize_simply, texts)
    agreement = np.mean([one == other for one, other in zip(simply, by_java, strict=True)])
    assert agreement > 0.999


def test_a_tie_for_the_majority_caption_goes_to_the_first_videos_first_by_alphabet(
    without_java, tmp_path
):
    references = [[f"{letter} " * length for length, letter in enumerate("abcdefghij", 1)]]
    references += [["a b c"], ["x y"], ["z"]]
    items = [TaskItem(str(number), choices=tuple(texts)) for number, texts in enumerate(references)]
    with (
        closing(ResultCache(tmp_path)) as cache,
        closing(caption_metrics.CaptionScorer(cache)) as scorer,
    ):
        scores, _ = scorer.score([Prediction(item, "a") for item in items])
    assert scores.majority == scores.metrics


def test_multiple_choice_baselines_count_a_repeated_option_once():
    scores = score_ranks("choice", ALWAYS_A, 0)
    assert scores.chance == {"accuracy": 1 / 3}
    assert scores.majority == {"accuracy": 0.5}


def test_an_answer_outside_the_vocabulary_is_wrong_only_in_plain_accuracy():
    scores = score_ranks("qa", [*ALWAYS_A, Prediction(TaskItem("9"), None)], 10)
    assert scores.metrics == {"accuracy": 0.2, "accuracy_in_vocabulary": 0.25}
    assert scores.majority == {"accuracy": 0.4, "accuracy_in_vocabulary": 0.5}


def test_retrieval_scores_and_their_chance():
    ranks = [1, 2, 4, 4]
    predictions = [Prediction(item, "", rank) for item, rank in zip(ITEMS, ranks, strict=True)]
    scores = score_ranks("retrieval", predictions, 0)
    assert scores.metrics == {"r1": 0.25, "r5": 1, "r10": 1, "median_rank": 3}
    assert scores.chance == {"r1": 0.25, "r5": 1, "r10": 1, "median_rank": 2.5}
