"""Cuts a sampled video into *scenes*: runs of samples whose vectors are alike.

A sample starts a new scene if it lies too far from the mean of the scene so far. How far vectors
lie apart depends on the model, the footage and the time between samples, so the limit is derived
from the video itself: it is twice the usual *step*, the angle from one sample to the next.
"""

import json
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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


class _Sample(NamedTuple):
    """One span of a window, and the time of the frame that stands for it."""

    start_us: int
    end_us: int
    time_us: int


def cut_scenes(windows: list[Window], vectors: NDArray[np.floating[Any]]) -> list[Window]:
    """Return a file's scenes, which cover the same time and have the same samples as its windows.

    `vectors` are raw [N, D], with a row for each sample of each window.
    """
    samples = _samples_of(windows)
    units = unit_length(vectors)
    least_cosines = np.cos(_cut_angles(units))
    scenes = [[samples[0]]]
    total = units[0]  # of the last scene
    for sample, unit, least_cosine in zip(samples[1:], units[1:], least_cosines, strict=True):
        scene = scenes[-1]
        is_same_frame = sample.time_us == scene[-1].time_us
        is_alike = unit @ total >= least_cosine * np.linalg.norm(total)
        has_room = sample.end_us - scene[0].start_us <= MAX_SCENE_US
        if is_same_frame or (is_alike and has_room):
            scene.append(sample)
            total = total + unit
        else:
            scenes.append([sample])
            total = unit
    return [_window_of(scene) for scene in scenes]


def pool_windows(windows: list[Window], vectors: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    """Return each window's unit vector. `vectors` are as for `cut_scenes`."""
    offsets = np.cumsum([0, *(len(window.times_us) for window in windows)])
    return pool_videos(vectors, offsets)


def window_rows(windows: list[Window], vectors: NDArray[np.float16]) -> list[WindowRow]:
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


def _cut_angles(units: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return, for each sample but the first, the angle to a scene at which it starts another."""
    cosines = np.einsum("nd,nd->n", units[:-1], units[1:])
    steps = np.arccos(np.clip(cosines, -1, 1))
    if len(steps) == 0:
        return np.empty(0, np.float32)
    reach = min(2 * _NEIGHBOURS + 1, len(steps))
    medians = np.median(sliding_window_view(steps, reach), axis=1)
    # Near either end, a sample takes the median of the first or the last full stretch.
    nearest = np.clip(np.arange(len(steps)) - _NEIGHBOURS, 0, len(medians) - 1)
    usual_steps = np.maximum(medians[nearest], _MIN_STEP)
    angles: NDArray[np.float32] = np.minimum(_STEPS_TO_A_CUT * usual_steps, _MAX_ANGLE)
    return angles


def _samples_of(windows: list[Window]) -> list[_Sample]:
    samples = []
    for window in windows:
        length_us = window.end_us - window.start_us
        count = len(window.times_us)
        for index, time_us in enumerate(window.times_us):
            start_us = window.start_us + length_us * index // count
            end_us = window.start_us + length_us * (index + 1) // count
            samples.append(_Sample(start_us, end_us, time_us))
    return samples


def _window_of(samples: list[_Sample]) -> Window:
    times_us = tuple(sample.time_us for sample in samples)
    return Window(samples[0].start_us, samples[-1].end_us, times_us)
