"""Predictions to scores, each with its interval and its baselines."""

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
from reelvec.evals.video.paper import HEADLINES
from reelvec.evals.video.tasks import Kind, TaskItem


@dataclass(frozen=True, slots=True)
class Prediction:
    """`rank` is the right answer's place, with ties against it; None if it is not in the top 5.

    `value` is None for a question whose answer is outside the vocabulary: it is not encoded.
    """

    item: TaskItem
    value: str | None
    rank: int | None = None
    loss: float = 0.0  # larger for a worse miss


@dataclass
class Scores:
    kind: Kind
    headline: AdditiveMetric | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    chance: dict[str, float] = field(default_factory=dict)
    majority: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_share(
        self, name: str, made: Sequence[Prediction], top: int, chance: float, majority: float
    ) -> None:
        hits = [entry.rank is not None and entry.rank <= top for entry in made]
        videos = [entry.item.recording for entry in made]
        self.metrics[name] = float(np.mean(hits))
        self.intervals[name] = share_interval(hits, videos)
        if name == HEADLINES[self.kind]:
            self.headline = AdditiveMetric.of_hits(hits, videos)
        self.chance[name], self.majority[name] = min(chance, 1.0), majority


def score(kind: Kind, made: Sequence[Prediction], answer_count: int) -> Scores:
    """The majority baseline always gives the answers that are most often right in this sample."""
    scores, items = Scores(kind), [entry.item for entry in made]
    if kind == "retrieval":
        gallery, ranks = len({item.video for item in items}), np.array([p.rank for p in made])
        for top in (1, 5, 10):
            majority = _majority([item.video for item in items], top)
            scores.add_share(f"r{top}", made, top, top / gallery, majority)
        scores.metrics["median_rank"] = float(np.median(ranks))
        videos = [item.recording for item in items]
        low, high = bootstrap(lambda rows: np.median(ranks[rows]), videos)
        scores.intervals["median_rank"] = (
            (1, gallery) if len(set(videos)) < MIN_BOOTSTRAP_VIDEOS else (float(low), float(high))
        )
        scores.chance["median_rank"] = (gallery + 1) / 2
    elif kind == "choice":
        chance = float(np.mean([1 / len(set(item.choices)) for item in items]))
        places = [item.choices.index(item.answer) for item in items]
        scores.add_share("accuracy", made, 1, chance, _majority(places, 1))
    elif kind == "recognition":
        for name, top in (("accuracy", 1), ("top5", 5)):
            majority = _majority([item.answer for item in items], top)
            scores.add_share(name, made, top, top / answer_count, majority)
    else:
        known = [entry for entry in made if entry.value is not None]
        share, majority = len(known) / len(made), _majority([p.item.answer for p in known], 1)
        scores.add_share("accuracy", made, 1, share / answer_count, share * majority)
        if known:
            scores.add_share("accuracy_in_vocabulary", known, 1, 1 / answer_count, majority)
    return scores


def _majority(answers: Sequence[object], top: int) -> float:
    return sum(count for _, count in Counter(answers).most_common(top)) / max(len(answers), 1)
