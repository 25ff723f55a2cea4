"""95% intervals. Items that share a video are not independent, so videos are what is counted."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
MIN_BOOTSTRAP_VIDEOS = 4  # with fewer, an interval is the metric's whole range
_Z = 1.959964
_RESAMPLES = 200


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
