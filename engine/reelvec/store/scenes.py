"""Cuts a sampled video into *scenes*: runs of samples whose vectors are alike.

A sample starts a new scene if it lies too far from the mean of the scene so far. How far vectors
lie apart depends on the model, the footage and the time between samples, so the limit is derived
from the video itself: it is twice the usual *step*, the angle from one sample to the next.
"""

import json
import math
from itertools import accumulate, pairwise
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.media.sampling import WINDOW_US, Window, sample_times
from reelvec.store.reader import StoreReader
from reelvec.store.records import WINDOW_DTYPE, WindowRow
from reelvec_kernels import pool_videos, unit_length

MAX_SCENE_US = WINDOW_US  # only a picture that stands still makes a scene longer
_STEPS_TO_A_CUT = 2
_NEIGHBOURS = 8  # the usual step at a sample is the median of so many steps on each side
# A backend may be this far off, so a smaller step says nothing about the pictures.
_MIN_STEP = math.acos(0.995)
# Where many steps are cuts, their size is no guide. This is a cosine of 0.82.
_MAX_ANGLE = math.radians(35)


def cut_scenes(windows: list[Window], vectors: NDArray[np.floating[Any]]) -> list[Window]:
    """Return a file's scenes, which cover the same time and have the same samples as its windows.

    `vectors` are raw [N, D], with a row for each sample of each window.
    """
    times_us = sample_times(windows)
    edges_us = _span_edges(windows)
    units = unit_length(vectors)
    starts = [0]  # each scene's first sample
    total = units[0]  # of the last scene
    for sample, cut_angle in enumerate(_cut_angles(units), start=1):
        unit = units[sample]
        is_same_frame = times_us[sample] == times_us[sample - 1]
        is_alike = float(unit.dot(total)) >= math.cos(cut_angle) * math.sqrt(total.dot(total))
        has_room = edges_us[sample + 1] - edges_us[starts[-1]] <= MAX_SCENE_US
        if is_same_frame or (is_alike and has_room):
            total = total + unit
        else:
            starts.append(sample)
            total = unit
    return [
        Window(edges_us[start], edges_us[end], tuple(times_us[start:end]))
        for start, end in pairwise([*starts, len(times_us)])
    ]


def pool_windows(windows: list[Window], vectors: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Return each window's unit vector. `vectors` are as for `cut_scenes`."""
    offsets = accumulate((len(window.times_us) for window in windows), initial=0)
    return pool_videos(vectors, np.array(list(offsets)))


def window_rows(windows: list[Window], vectors: NDArray[np.floating[Any]]) -> list[WindowRow]:
    """Return the windows as a store keeps them. `vectors` are as for `cut_scenes`."""
    pooled = pool_windows(windows, vectors).astype(WINDOW_DTYPE)
    return [
        WindowRow(window.start_us, window.end_us, vector.tobytes(), json.dumps(window.times_us))
        for window, vector in zip(windows, pooled, strict=True)
    ]


def sampling_scenes(store: StoreReader, sampling: int) -> list[WindowRow]:
    """Return a sampling's scenes. Those of an earlier format are cut now, from its frames."""
    rows = store.sampling_windows(sampling)
    uncut = store.connection.execute(
        """SELECT sha256, description FROM samplings
        JOIN contents ON contents.id = content JOIN recipes ON recipes.id = recipe
        WHERE samplings.id = ? AND NOT has_scenes""",
        (sampling,),
    ).fetchone()
    if uncut is None or not rows:
        return rows
    digest, recipe = uncut
    windows = [Window(*row.span, tuple(store.parse_json(row.times_us))) for row in rows]
    vectors = store.frame_vectors(digest, recipe, sample_times(windows))
    scenes = cut_scenes(windows, vectors)
    return rows if scenes == windows else window_rows(scenes, vectors)


def _cut_angles(units: NDArray[np.float32]) -> list[float]:
    """Return, for each sample but the first, the angle to a scene at which it starts another."""
    cosines: list[float] = np.vecdot(units[:-1], units[1:]).tolist()
    if not cosines:
        return []
    steps = [math.acos(max(-1, min(cosine, 1))) for cosine in cosines]
    reach = min(2 * _NEIGHBOURS + 1, len(steps))
    usual_steps = [median(steps[start : start + reach]) for start in range(len(steps) - reach + 1)]
    angles = [min(_STEPS_TO_A_CUT * max(step, _MIN_STEP), _MAX_ANGLE) for step in usual_steps]
    # Near either end, a sample takes the angle of the first or the last full stretch.
    padded = angles[:1] * _NEIGHBOURS + angles + angles[-1:] * _NEIGHBOURS
    return padded[: len(steps)]


def _span_edges(windows: list[Window]) -> list[int]:
    """Return the time at which each sample's span starts, and last the time at which they end."""
    edges_us = []
    for window in windows:
        length_us = window.end_us - window.start_us
        count = len(window.times_us)
        edges_us += [window.start_us + length_us * index // count for index in range(count)]
    return [*edges_us, windows[-1].end_us]
