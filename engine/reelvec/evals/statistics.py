"""Confidence intervals and significance tests for items that come in clusters.

The questions about one video tend to be right or wrong together, and so do the values of one
product. Counting them as independent would make an interval too narrow. So everything here counts
clusters: videos in the video suite, and products in the attribute scores. Clips that were cut from
one recording are not independent either, and their caller names them as one video.

All intervals are at 95%. Random draws have a fixed seed, so a report can be repeated exactly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]  # low, high
MIN_BOOTSTRAP_VIDEOS = 4  # with fewer, an interval is the metric's whole range
_Z = 1.959964  # the normal distribution's 97.5th percentile
_VIDEO_RESAMPLES = 200
_UNSEEN_VIDEOS = 3  # the rule of three: 1 sample in 20 lacks a kind of which 3 are expected
_HALVES = 20_000  # random halves of the videos that a paired test draws
_HALVES_PER_CALL = 500


class Shares(NamedTuple):
    """A share of hits and the ends of its interval, for each of several groups."""

    share: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def clustered_shares(
    hits: NDArray[Any], trials: NDArray[Any], groups: NDArray[np.int64], group_count: int
) -> Shares:
    """Return each group's share of hits, with Wilson's interval on its effective sample size.

    The effective size is the number of independent trials that would vary as much as the clusters
    do. It is kept between the number of clusters and the number of trials, and is not rounded.
    A group with no trials has the share 0 and the interval 0 to 1.

    Args:
        hits: Each cluster's number of hits.
        trials: Each cluster's number of trials.
        groups: Each cluster's group, from 0 to `group_count` - 1.
        group_count: How many groups there are.
    """

    def group_sums(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(groups, values, group_count)

    total_trials = group_sums(trials)
    clusters = group_sums(trials > 0)
    # One cluster, or a share of 0 or 1, gives NaN here. `fmax` and `fmin` take the other value.
    with np.errstate(all="ignore"):
        share = np.nan_to_num(group_sums(hits) / total_trials)
        squared_residuals = group_sums((hits - share[groups] * trials) ** 2)
        variance = clusters / (clusters - 1) * squared_residuals / total_trials**2
        size = np.minimum(total_trials, np.fmax(clusters, share * (1 - share) / variance))

        centre = share + _Z**2 / (2 * size)
        spread = _Z * np.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
        scale = 1 + _Z**2 / size
        low = np.fmax((centre - spread) / scale, 0)
        high = np.fmin((centre + spread) / scale, 1)
    return Shares(share, low, high)


def share_interval(hits: Sequence[bool], videos: Sequence[str]) -> Interval:
    """Return the interval of `clustered_shares` for items that each have a hit and a video."""
    video_numbers = _number_videos(videos)
    hits_by_video = np.bincount(video_numbers, np.asarray(hits, float))
    items_by_video = np.bincount(video_numbers)
    one_group = np.zeros(len(items_by_video), np.int64)
    shares = clustered_shares(hits_by_video, items_by_video, one_group, 1)
    return float(shares.low[0]), float(shares.high[0])


def bootstrap_clusters(
    statistic: Callable[[NDArray[np.int64]], Any], cluster_count: int, resamples: int
) -> Any:
    """Return a statistic's interval [2, ...] over resamples of the clusters, with replacement.

    `statistic` is given how many times each cluster was drawn, and returns a number or an array.
    """
    random = np.random.default_rng(0)
    values = []
    for _ in range(resamples):
        drawn = random.integers(cluster_count, size=cluster_count)
        values.append(statistic(np.bincount(drawn, minlength=cluster_count)))
    return np.percentile(values, [2.5, 97.5], axis=0)


def bootstrap(statistic: Callable[[NDArray[np.int64]], Any], videos: Sequence[str]) -> Any:
    """Return a statistic's interval [2, ...] over resamples of the videos.

    `videos` has each item's video. `statistic` is given the numbers of a resample's items.
    """
    video_numbers = _number_videos(videos)
    items = np.arange(len(video_numbers))

    def of_drawn_items(times_drawn: NDArray[np.int64]) -> Any:
        return statistic(np.repeat(items, times_drawn[video_numbers]))

    return bootstrap_clusters(of_drawn_items, int(video_numbers.max()) + 1, _VIDEO_RESAMPLES)


@dataclass(frozen=True)
class AdditiveMetric:
    """A metric that is a function of counts that add up over items, such as accuracy or BLEU.

    In this form it is cheap to compute again on any subset of the videos.

    Attributes:
        videos: Each item's video.
        counts: Each item's counts [items, K]. The last one is the item's weight.
        metric: A function from N sets of summed counts [N, K] to their N values.
    """

    videos: Sequence[str]
    counts: NDArray[np.float64]
    metric: Callable[[NDArray[np.float64]], NDArray[np.float64]]

    @classmethod
    def of_hits(cls, hits: Sequence[bool], videos: Sequence[str]) -> "AdditiveMetric":
        """Return the share of items that are hits."""
        counts = np.column_stack([hits, np.ones(len(hits))])
        return cls(videos, counts, lambda sums: sums[:, 0] / np.maximum(sums[:, 1], 1e-12))


class PairedDifference(NamedTuple):
    """One model's lead over another on the same items, with a two-sided p-value."""

    difference: float
    interval: Interval
    p_value: float


def paired_test(ours: AdditiveMetric, theirs: AdditiveMetric) -> PairedDifference:
    """Compare two models' values of a metric on the same items.

    The interval and the p-value both come from the difference on random halves of the videos. For
    a share, that is the test that swaps the two models on each video at random. With one item for
    each video, it is McNemar's test.
    """
    assert ours.videos == theirs.videos
    video_numbers = _number_videos(ours.videos)
    counts_by_video = np.zeros((video_numbers.max() + 1, 2 * ours.counts.shape[1]))
    np.add.at(counts_by_video, video_numbers, np.hstack([ours.counts, theirs.counts]))
    # Videos with equal counts are one kind, and are drawn together. Recognition has four kinds.
    kinds, videos_of_kind = np.unique(counts_by_video, axis=0, return_counts=True)

    def differences(taken: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the lead on N subsets, given how many videos of each kind they take [N, kinds]."""
        our_sums, their_sums = np.hsplit(taken @ kinds, 2)
        leads = ours.metric(our_sums) - ours.metric(their_sums)
        return leads.round(12)  # so that a tie is exactly 0

    leads = _leads_on_random_halves(differences, videos_of_kind)
    # An empty half says nothing, so it counts as the worst case on each side.
    lows = np.where(leads.is_empty, -1, leads.values)
    highs = np.where(leads.is_empty, 1, leads.values)
    halves_against = min(int(np.sum(lows <= 0)), int(np.sum(highs >= 0)))
    p_value = min(2 * (halves_against + 1) / (_HALVES + 1), 1.0)

    # Without this margin, models that seldom disagree would seem to be surely equal.
    weights = counts_by_video[:, -1]
    margin = _UNSEEN_VIDEOS * (weights @ weights) / weights.sum() ** 2  # Kish's effective count
    difference = float(differences(videos_of_kind[None])[0])
    low = difference - math.hypot(difference - np.percentile(lows, 2.5), margin)
    high = difference + math.hypot(np.percentile(highs, 97.5) - difference, margin)
    return PairedDifference(difference, (max(low, -1.0), min(high, 1.0)), p_value)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, so that a level bounds the chance of any false finding."""
    ascending = np.argsort(p_values)
    tests_left = np.arange(len(ascending), 0, -1)
    adjusted = np.maximum.accumulate(np.take(p_values, ascending) * tests_left)
    in_given_order = np.minimum(adjusted, 1)[np.argsort(ascending)]
    return [float(p_value) for p_value in in_given_order]


class _HalfLeads(NamedTuple):
    """The lead on each random half of the videos, and whether that half has no video."""

    values: NDArray[np.float64]
    is_empty: NDArray[np.bool_]


def _leads_on_random_halves(
    differences: Callable[[NDArray[np.int64]], NDArray[np.float64]],
    videos_of_kind: NDArray[np.int64],
) -> _HalfLeads:
    """Draw the halves. Each video is in a half with the chance 1/2."""
    random = np.random.default_rng(0)
    values = []
    is_empty = []
    for _ in range(_HALVES // _HALVES_PER_CALL):
        taken = random.binomial(videos_of_kind, 0.5, (_HALVES_PER_CALL, len(videos_of_kind)))
        values.append(differences(taken))
        is_empty.append(~taken.any(axis=1))
    return _HalfLeads(np.concatenate(values), np.concatenate(is_empty))


def _number_videos(videos: Sequence[str]) -> NDArray[np.int64]:
    """Return each item's video as a number, counting from 0."""
    _, numbers = np.unique(videos, return_inverse=True)
    return numbers
