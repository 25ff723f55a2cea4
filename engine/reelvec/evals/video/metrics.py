"""The scores of ranked predictions, each with its 95% interval and its baselines.

There are two baselines. Chance is a uniform guess. Majority always gives the answers that are most
often right in the sample. Captions have no ranks, and are scored in `caption_metrics`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reelvec.evals.statistics import (
    MIN_BOOTSTRAP_VIDEOS,
    AdditiveMetric,
    Interval,
    bootstrap,
    share_interval,
)
from reelvec.evals.video.tasks import HEADLINE_METRICS, TaskItem, TaskKind


@dataclass(frozen=True, slots=True)
class Prediction:
    """What a model said of one item."""

    item: TaskItem
    value: str | None  # None if the right answer is outside the vocabulary: nothing is then encoded
    rank: int | None = None  # the right answer's place, ties counting against it; None if far down
    loss: float = 0.0  # larger for a worse miss


@dataclass
class Scores:
    """One model's scores on one task. Each dictionary is by the metric's name."""

    kind: TaskKind
    headline: AdditiveMetric | None = None  # the headline metric item by item, to compare models
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    chance: dict[str, float] = field(default_factory=dict)
    majority: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_hit_rate(
        self, name: str, predictions: Sequence[Prediction], top: int, chance: float, majority: float
    ) -> None:
        """Add a metric: the share of the predictions whose right answer is in the first `top`."""
        hits = [each.rank is not None and each.rank <= top for each in predictions]
        recordings = [each.item.recording for each in predictions]
        self.metrics[name] = float(np.mean(hits))
        self.intervals[name] = share_interval(hits, recordings)
        self.chance[name] = min(chance, 1.0)
        self.majority[name] = majority
        if name == HEADLINE_METRICS[self.kind]:
            self.headline = AdditiveMetric.of_hits(hits, recordings)


def score_ranks(kind: TaskKind, predictions: Sequence[Prediction], answer_count: int) -> Scores:
    """Score any task but captions. `answer_count` counts the classes, or open QA's vocabulary."""
    if kind == "recognition":
        return _score_recognition(predictions, answer_count)
    if kind == "retrieval":
        return _score_retrieval(predictions)
    if kind == "choice":
        return _score_multiple_choice(predictions)
    return _score_open_qa(predictions, answer_count)


def _score_recognition(predictions: Sequence[Prediction], class_count: int) -> Scores:
    scores = Scores("recognition")
    right_classes = [each.item.answer for each in predictions]
    for name, top in (("accuracy", 1), ("top5", 5)):
        majority = _majority_share(right_classes, top)
        scores.add_hit_rate(name, predictions, top, top / class_count, majority)
    return scores


def _score_retrieval(predictions: Sequence[Prediction]) -> Scores:
    scores = Scores("retrieval")
    right_videos = [each.item.video for each in predictions]
    gallery_size = len(set(right_videos))
    for top in (1, 5, 10):
        majority = _majority_share(right_videos, top)
        scores.add_hit_rate(f"r{top}", predictions, top, top / gallery_size, majority)

    ranks = np.array([each.rank for each in predictions])
    recordings = [each.item.recording for each in predictions]
    scores.metrics["median_rank"] = float(np.median(ranks))
    scores.chance["median_rank"] = (gallery_size + 1) / 2
    if len(set(recordings)) < MIN_BOOTSTRAP_VIDEOS:
        scores.intervals["median_rank"] = (1, gallery_size)
    else:
        low, high = bootstrap(lambda indices: np.median(ranks[indices]), recordings)
        scores.intervals["median_rank"] = (float(low), float(high))
    return scores


def _score_multiple_choice(predictions: Sequence[Prediction]) -> Scores:
    scores = Scores("choice")
    items = [each.item for each in predictions]
    chance = float(np.mean([1 / len(set(item.choices)) for item in items]))
    right_places = [item.choices.index(item.answer) for item in items]
    scores.add_hit_rate("accuracy", predictions, 1, chance, _majority_share(right_places, 1))
    return scores


def _score_open_qa(predictions: Sequence[Prediction], vocabulary_size: int) -> Scores:
    """Score all the questions, and apart from that the ones whose answer is in the vocabulary."""
    scores = Scores("qa")
    answerable = [each for each in predictions if each.value is not None]
    share = len(answerable) / len(predictions)
    majority = _majority_share([each.item.answer for each in answerable], 1)
    scores.add_hit_rate("accuracy", predictions, 1, share / vocabulary_size, share * majority)
    if answerable:
        scores.add_hit_rate("accuracy_in_vocabulary", answerable, 1, 1 / vocabulary_size, majority)
    return scores


def _majority_share(right_answers: Sequence[object], top: int) -> float:
    """Return the share of the items whose right answer is among the `top` most frequent."""
    hits = sum(count for _, count in Counter(right_answers).most_common(top))
    return hits / max(len(right_answers), 1)
