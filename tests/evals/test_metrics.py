import shutil
from contextlib import closing

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from reelvec.evals.statistics import share_interval
from reelvec.evals.video import caption_metrics
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.metrics import Prediction, score
from reelvec.evals.video.tasks import TASKS, TaskItem
from reelvec.io.cache import ResultCache
from support.programs import program

CAPTIONS = {
    "A man's riding a horse.": ("a man rides a horse", "someone is riding, fast", "a cowboy"),
    "Two dogs don't play": ("two dogs play in the snow", "the puppies are playing"),
    "a woman slices a well-done onion": ("a lady is cutting an onion", "a woman slices onions"),
    "": ("a cat sleeps",),
}
MADE = [
    Prediction(TaskItem(str(n), choices=texts), c) for n, (c, texts) in enumerate(CAPTIONS.items())
]


def judge(folder):
    with closing(ResultCache(folder)) as memo, closing(caption_metrics.CaptionJudge(memo)) as judge:
        return judge.score(MADE)[0]


def test_caption_metrics_equal_pycocoevalcaps_with_java_and_without(monkeypatch, tmp_path):
    program("java")
    given, wanted = (
        PTBTokenizer().tokenize(
            {n: [{"caption": t} for t in texts] for n, texts in enumerate(side)}
        )
        for side in ([[caption or "."] for caption in CAPTIONS], CAPTIONS.values())
    )
    bleus = Bleu().compute_score(wanted, given)[0]
    want = {f"bleu{n}": value for n, value in enumerate(bleus, 1)} | {"b4": np.mean(bleus)}
    want["cider"] = Cider().compute_score(wanted, given)[0]
    scores = judge(tmp_path)
    assert scores.metrics == pytest.approx(
        want | {"meteor": Meteor().compute_score(wanted, given)[0]}
    )
    tally = scores.headline
    assert tally.metric(tally.counts.sum(axis=0, keepdims=True)) == pytest.approx([want["b4"]])
    for name, value in scores.metrics.items():
        assert scores.intervals[name][0] <= value <= scores.intervals[name][1]
    monkeypatch.setattr(shutil, "which", lambda name: None)
    without = judge(tmp_path)
    assert without.metrics == pytest.approx(want)
    assert "METEOR is missing" in without.notes[0]


def test_the_simple_tokenizer_agrees_on_real_captions(real_data):
    java = program("java")
    catalogue = DatasetCatalogue(real_data, "1", "utf-8-sig")
    splits = (catalogue.find(TASKS[name]).split for name in ("msrvtt-caption", "msvd-caption"))
    texts = [" ".join(t.split()) for split in splits for item in split.items for t in item.choices]
    want = caption_metrics._by_java(java, texts)
    assert (
        np.mean([caption_metrics.simple_tokens(t) == w for t, w in zip(texts, want, strict=True)])
        > 0.999
    )


def test_the_interval_is_wilsons_for_independent_items():
    hits = [True] * 74 + [False] * 29
    assert share_interval(hits, list(map(str, range(103)))) == pytest.approx(
        (0.625, 0.796), abs=1e-3
    )
    assert share_interval([True] * 50, ["one video"] * 50)[0] < 0.25


def test_the_interval_covers_the_truth_when_a_videos_items_go_together():
    random, videos, covered = np.random.default_rng(0), np.repeat(np.arange(40), 25), 0
    for _ in range(400):
        low, high = share_interval(random.random(1000) < random.beta(0.6, 1.4, 40)[videos], videos)
        covered += low <= 0.3 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_baselines():
    items = [
        TaskItem(str(n), "", answer, ("a", "b", "b", "man"))
        for n, answer in enumerate(["man", "man", "a", "b"])
    ]
    made = [Prediction(item, "a", 1 if item.answer == "a" else None) for item in items]
    choice, qa = score("choice", made, 0), score("qa", [*made, Prediction(TaskItem("9"), None)], 10)
    assert (choice.chance, choice.majority) == ({"accuracy": 1 / 3}, {"accuracy": 0.5})
    assert qa.metrics == {"accuracy": 0.2, "accuracy_in_vocabulary": 0.25}
    assert qa.majority == {"accuracy": 0.4, "accuracy_in_vocabulary": 0.5}
    retrieval = score(
        "retrieval", [Prediction(i, "", r) for i, r in zip(items, (1, 2, 4, 4), strict=True)], 0
    )
    assert retrieval.metrics == {"r1": 0.25, "r5": 1, "r10": 1, "median_rank": 3}
    assert retrieval.chance == {"r1": 0.25, "r5": 1, "r10": 1, "median_rank": 2.5}
