"""Which frames stand for a file. Pure functions over whole microseconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRAMES = 16
MICROSECONDS = 1_000_000
WINDOW_US = 32 * MICROSECONDS
FAST_SPAN_US, FAST_LEAST_FRAMES = 2 * MICROSECONDS, 4
EVENT_US = 3 * MICROSECONDS  # a move to a keyframe never opens a longer gap than this
_STILL_SAMPLES = 3


@dataclass(frozen=True)
class Timeline:
    """When each frame comes on screen: int64 [N], rising from 0. A still has no duration."""

    times_us: NDArray[np.int64]
    duration_us: int
    # The keyframes' rising times, if other frames are costly to reach.
    keyframes_us: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))


@dataclass(frozen=True)
class Window:
    """A stretch of a file and the frame on screen at each of its sample points, with repeats."""

    start_us: int
    end_us: int
    times_us: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """`frames` samples for the whole file or, with `window_us`, for each window of it.

    If `fast`, a short video gets fewer, and a sample moves to a keyframe in its own span.
    """

    frames: int
    window_us: int | None = None
    until_us: int | None = None  # ignore the rest of the file
    fast: bool = False

    def windows(self, timeline: Timeline) -> list[Window]:
        """Cut equal windows, and each into equal spans; take the frame at every span's middle."""
        duration = min(timeline.duration_us, self.until_us or timeline.duration_us)
        count = max(1, -(-duration // self.window_us)) if self.window_us else 1
        frames = self.frames
        if self.fast:
            frames = min(frames, max(-(-duration // (count * FAST_SPAN_US)), FAST_LEAST_FRAMES))
        halves, before, windows = 2 * count * frames, 0, []
        for index in range(count):
            points = []
            for span in range(index * frames, (index + 1) * frames):
                start, middle, end = (duration * (2 * span + half) // halves for half in range(3))
                # The extra microsecond keeps a middle that is exactly on a frame from missing it.
                point = middle + 1
                if self.fast:
                    if end - start < EVENT_US:  # keep both neighbours within an event's length
                        start, end = (
                            max(start, middle + end - start - EVENT_US),
                            min(end, before + EVENT_US),
                        )
                    point = before = _nearest(timeline.keyframes_us, point, start, end)
                points.append(point)
            shown = np.searchsorted(timeline.times_us, points, side="right") - 1
            start, end = duration * index // count, duration * (index + 1) // count
            windows.append(Window(start, end, tuple(timeline.times_us[shown].tolist())))
        return windows

    def without_repeats(self, windows: list[Window], alike: Mapping[int, int]) -> list[Window]:
        """Put in each frame's place the earlier one that it looks like.

        Where there are windows, a still stretch becomes one of its own. What happens between two
        of them is then not drowned in their mean.
        """
        windows = [
            Window(w.start_us, w.end_us, tuple(alike.get(time, time) for time in w.times_us))
            for w in windows
        ]
        return _cut_at_stills(windows) if self.window_us else windows


def _nearest(keyframes_us: NDArray[np.int64], point: int, start: int, end: int) -> int:
    """Return the key in [start, end) that is nearest to `point`, or else `point`."""
    place = int(keyframes_us.searchsorted(point))
    near: list[int] = keyframes_us[max(place - 1, 0) : place + 1].tolist()
    return min((k for k in near if start <= k < end), key=lambda k: abs(k - point), default=point)


def _cut_at_stills(windows: list[Window]) -> list[Window]:
    samples = []  # each one's frame, window and span
    for number, window in enumerate(windows):
        count, length = len(window.times_us), window.end_us - window.start_us
        edges = pairwise(window.start_us + length * edge // count for edge in range(count + 1))
        samples += [(t, number, span) for t, span in zip(window.times_us, edges, strict=True)]
    parts: list[tuple[object, int, tuple[int, int]]] = []
    for time, group in groupby(samples, lambda sample: sample[0]):
        run = list(group)
        is_still = len(run) >= _STILL_SAMPLES
        parts += [(("still", time) if is_still else number, time, span) for _, number, span in run]
    cut = []
    for _, members in groupby(parts, lambda part: part[0]):
        _, times, spans = zip(*members, strict=True)
        cut.append(Window(spans[0][0], spans[-1][1], times if len(set(times)) > 1 else times[:1]))
    return cut


def distinct_times(windows: list[Window]) -> list[int]:
    """Return the frames to decode, in order: a frame picked twice is there once."""
    return sorted({time for window in windows for time in window.times_us})
