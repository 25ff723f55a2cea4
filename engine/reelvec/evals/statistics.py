"""Intervals and tests. A video's items are not independent, so videos are what is counted.

Clips that were cut from one recording are not independent either, and count as one video.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
MIN_BOOTSTRAP_VIDEOS = 4  # with fewer, an interval is the metric's whole range
_Z = 1.959964
_RESAMPLES = 200
_UNSEEN_VIDEOS = 3  # the rule of three: 1 sample in 20 lacks a kind of which 3 are expected
_HALVES, _HALVES_PER_CALL = 20_000, 500


@dataclass(frozen=True)
class AdditiveMetric:
    """A metric as a function of counts that add up over items."""

    videos: Sequence[str]  # of each item
    counts: NDArray[np.float64]  # [items, K]; the last is the item's weight
    metric: Callable[[NDArray[np.float64]], NDArray[np.float64]]  # from sums [N, K] to [N]

    @classmethod
    def of_hits(cls, hits: Sequence[bool], videos: Sequence[str]) -> "AdditiveMetric":
        counts = np.column_stack([hits, np.ones(len(hits))])
        return cls(videos, counts, lambda sums: sums[:, 0] / np.maximum(sums[:, 1], 1e-12))


def share_interval(hits: Sequence[bool], videos: Sequence[str]) -> Interval:
    """Return Wilson's interval, on the sample size that is left after clustering by video."""
    share, clusters = float(np.mean(hits)), np.unique(videos, return_inverse=True)[1]
    size = count = int(clusters.max()) + 1
    residuals = np.bincount(clusters, np.asarray(hits, float) - share)
    if count > 1 and 0 < share < 1:
        variance = count / (count - 1) * float(residuals @ residuals) / len(hits) ** 2
        size = round(min(len(hits), max(count, share * (1 - share) / max(variance, 1e-12))))
    centre = share + _Z**2 / (2 * size)
    spread = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def bootstrap(statistic: Callable[[NDArray[np.int64]], Any], videos: Sequence[str]) -> Any:
    """Return [2, ...]: percentiles of `statistic(item numbers)` over resamplings of the videos."""
    clusters = np.unique(videos, return_inverse=True)[1]
    count, random = int(clusters.max()) + 1, np.random.default_rng(0)
    values = []
    for _ in range(_RESAMPLES):
        draws = np.bincount(random.integers(count, size=count), minlength=count)
        values.append(statistic(np.repeat(np.arange(len(clusters)), draws[clusters])))
    return np.percentile(values, [2.5, 97.5], axis=0)


def paired_test(ours: AdditiveMetric, theirs: AdditiveMetric) -> tuple[float, Interval, float]:
    """Return the difference of a metric on the same items, its interval, and a two-sided p-value.

    Both come from the difference on random halves of the videos. For a share, that is the test
    that swaps the two models on each video at random; with one item a video, it is McNemar's.
    """
    assert ours.videos == theirs.videos
    clusters = np.unique(ours.videos, return_inverse=True)[1]
    totals = np.zeros((clusters.max() + 1, 2 * ours.counts.shape[1]))
    np.add.at(totals, clusters, np.hstack([ours.counts, theirs.counts]))
    kinds, sizes = np.unique(totals, axis=0, return_counts=True)  # recognition has four

    def differences(taken: NDArray[np.int64]) -> NDArray[np.float64]:
        one, other = np.hsplit(taken @ kinds, 2)
        return (ours.metric(one) - ours.metric(other)).round(12)  # so that a tie is one

    random, lows, highs = np.random.default_rng(0), [], []
    for _ in range(_HALVES // _HALVES_PER_CALL):
        taken = random.binomial(sizes, 0.5, (_HALVES_PER_CALL, len(sizes)))
        values, is_empty = differences(taken), ~taken.any(axis=1)
        lows += np.where(is_empty, -1, values).tolist()
        highs += np.where(is_empty, 1, values).tolist()
    against = min(sum(low <= 0 for low in lows), sum(high >= 0 for high in highs))
    p_value = min(2 * (against + 1) / (_HALVES + 1), 1.0)
    # Without this margin, models that seldom disagree would seem to be surely equal.
    weights = totals[:, -1]
    margin = _UNSEEN_VIDEOS * (weights @ weights) / weights.sum() ** 2  # Kish's effective count
    middle = float(differences(sizes[None])[0])
    low = middle - math.hypot(middle - np.percentile(lows, 2.5), margin)
    high = middle + math.hypot(np.percentile(highs, 97.5) - middle, margin)
    return middle, (max(low, -1.0), min(high, 1.0)), p_value


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust them so that a level bounds the chance of any false finding among them."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return list(map(float, np.minimum(adjusted, 1)[np.argsort(order)]))
