"""Which frames stand for a file. Pure functions over whole microseconds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DEFAULT_FRAMES = 16
MICROSECONDS = 1_000_000
WINDOW_US = 32 * MICROSECONDS


@dataclass(frozen=True)
class Timeline:
    """When each frame comes on screen: int64 [N], rising from 0. A still has no duration."""

    times_us: NDArray[np.int64]
    duration_us: int


@dataclass(frozen=True)
class Window:
    """A stretch of a file and the frame on screen at each of its sample points, with repeats."""

    start_us: int
    end_us: int
    times_us: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """`frames` samples for the whole file or, with `window_us`, for each window of it."""

    frames: int
    window_us: int | None = None
    until_us: int | None = None  # ignore the rest of the file

    def windows(self, timeline: Timeline) -> list[Window]:
        """Cut equal windows, and each into equal spans; take the frame at every span's middle."""
        duration = min(timeline.duration_us, self.until_us or timeline.duration_us)
        count = max(1, -(-duration // self.window_us)) if self.window_us else 1
        halves = 2 * count * self.frames
        windows = []
        for index in range(count):
            spans = range(index * self.frames, (index + 1) * self.frames)
            # The extra microsecond keeps a middle that is exactly on a frame from missing it.
            middles = [duration * (2 * span + 1) // halves + 1 for span in spans]
            shown = np.searchsorted(timeline.times_us, middles, side="right") - 1
            start, end = duration * index // count, duration * (index + 1) // count
            windows.append(Window(start, end, tuple(timeline.times_us[shown].tolist())))
        return windows


def distinct_times(windows: list[Window]) -> list[int]:
    """Return the frames to decode, in order: a frame picked twice is there once."""
    return sorted({time for window in windows for time in window.times_us})
