"""Chooses the frames that stand for a file. It is all arithmetic on whole microseconds.

A file is cut into equal *windows*, and a window into equal *spans*. Its *samples* are the frames
that are on screen at the middles of those. A store groups them anew, into scenes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRAMES = 16
MICROSECONDS = 1_000_000  # in a second
WINDOW_US = 32 * MICROSECONDS  # `index` takes its count of frames for every such stretch

# For the preset fast.
EVENT_US = 3 * MICROSECONDS  # moving samples to keyframes never opens a longer gap between them
_FAST_SPAN_US = 2 * MICROSECONDS
_FAST_MIN_FRAMES = 4


@dataclass(frozen=True)
class Timeline:
    """The times at which a file's frames come on screen."""

    times_us: NDArray[np.int64]  # [N], rising from 0
    duration_us: int  # 0 for a still image
    # The keyframes' rising times, if other frames are costly to reach. Otherwise it is empty.
    keyframes_us: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def on_screen_at(self, moments_us: list[int] | NDArray[np.float64]) -> NDArray[np.int64]:
        """Return, for each moment, the time of the frame that is on screen then."""
        return self.times_us[np.searchsorted(self.times_us, moments_us, side="right") - 1]


@dataclass(frozen=True)
class Window:
    """A stretch of a file, and the times of its samples. A frame may be sampled more than once."""

    start_us: int
    end_us: int
    times_us: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """A rule that picks a file's frames."""

    frames: int  # samples in each window
    window_us: int | None = None  # the longest window. With None, the whole file is one.
    until_us: int | None = None  # the rest of the file is ignored
    fast: bool = False  # a short video gets fewer samples, and each moves to a keyframe in its span

    def windows(self, timeline: Timeline) -> list[Window]:
        """Cut a file into as few equal windows as `window_us` allows, and sample each."""
        duration_us = min(timeline.duration_us, self.until_us or timeline.duration_us)
        window_count = max(1, math.ceil(duration_us / self.window_us)) if self.window_us else 1
        frames = self.frames
        if self.fast:
            enough = math.ceil(duration_us / (window_count * _FAST_SPAN_US))
            frames = min(frames, max(enough, _FAST_MIN_FRAMES))
            moments_us = _moments_at_keyframes(duration_us, window_count * frames, timeline)
        else:
            moments_us = _middles(duration_us, window_count * frames)
        times_us = timeline.on_screen_at(moments_us).tolist()
        return [
            Window(
                start_us=duration_us * number // window_count,
                end_us=duration_us * (number + 1) // window_count,
                times_us=tuple(times_us[number * frames : (number + 1) * frames]),
            )
            for number in range(window_count)
        ]


def without_repeats(windows: list[Window], repeats: Mapping[int, int]) -> list[Window]:
    """Replace each repeated frame by the earlier one that `repeats` says it looks like."""
    replaced = []
    for window in windows:
        times_us = tuple(repeats.get(time_us, time_us) for time_us in window.times_us)
        replaced.append(replace(window, times_us=times_us))
    return replaced


def sample_times(windows: list[Window]) -> list[int]:
    """Return the time of every sample's frame, in order and with repeats."""
    return [time_us for window in windows for time_us in window.times_us]


def distinct_times(windows: list[Window]) -> list[int]:
    """Return the frames to decode, in order: a frame that is sampled twice is there once."""
    return sorted(set(sample_times(windows)))


def _middles(duration_us: int, span_count: int) -> list[int]:
    """Return the middle of each span, plus 1 µs so that rounding cannot miss a frame just there."""
    return [duration_us * (2 * span + 1) // (2 * span_count) + 1 for span in range(span_count)]


def _moments_at_keyframes(duration_us: int, span_count: int, timeline: Timeline) -> list[int]:
    """Return a moment in each span that is cheap to decode, or else the span's middle."""
    middles_us = _middles(duration_us, span_count)
    edges_us = [duration_us * span // span_count for span in range(span_count + 1)]
    # A span's start is close to the sample before, which a short video's few cannot afford.
    may_take_start = duration_us > WINDOW_US
    moments_us = [
        _cheap_moment(timeline.keyframes_us, middle_us, start_us, end_us, may_take_start)
        for middle_us, (start_us, end_us) in zip(middles_us, pairwise(edges_us), strict=True)
    ]
    if duration_us // span_count < EVENT_US:
        _close_gaps(moments_us, middles_us)
    return moments_us


def _cheap_moment(
    keyframes_us: NDArray[np.int64],
    middle_us: int,
    start_us: int,
    end_us: int,
    may_take_start: bool,
) -> int:
    """Return the span's keyframe nearest to its middle, or its start if one comes just before."""
    following = int(keyframes_us.searchsorted(middle_us))
    on_both_sides: list[int] = keyframes_us[max(following - 1, 0) : following + 1].tolist()
    if inside := [time_us for time_us in on_both_sides if start_us <= time_us < end_us]:
        return min(inside, key=lambda time_us: abs(time_us - middle_us))
    halves_the_work = following > 0 and start_us - on_both_sides[0] < middle_us - start_us
    return start_us if may_take_start and halves_the_work else middle_us


def _close_gaps(moments_us: list[int], middles_us: list[int]) -> None:
    """Put moments back in their spans' middles, until no two are further apart than an event."""
    span = 1
    while span < len(moments_us):
        if moments_us[span] - moments_us[span - 1] <= EVENT_US + 1:  # which `_middles` adds
            span += 1
        elif moments_us[span] > middles_us[span]:
            moments_us[span] = middles_us[span]
        else:
            moments_us[span - 1] = middles_us[span - 1]
            span = max(span - 1, 1)  # which may have opened a gap before it
