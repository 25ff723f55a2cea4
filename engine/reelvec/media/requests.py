"""The messages between a `Decoder` and its process: what is asked of a file, and what comes back.

One decode serves several `FrameRequest`s, each under a name, such as those of two models. All here
is plain data, so the parent process needs no decoding library to hold it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling, Timeline, Window, distinct_times

Windows = dict[Sampling, list[Window]]


@dataclass(frozen=True)
class FrameRequest:
    """The frames that one consumer wants of a file, and the size at which it wants them."""

    samplings: tuple[Sampling, ...]
    preprocess: Preprocess | None  # None for whole pictures
    known_us: Collection[int] = ()  # the times of frames that the consumer has already
    at_full_size: bool = False  # decode no photo at a reduced size, as for a reference

    @property
    def is_fast(self) -> bool:
        return any(sampling.fast for sampling in self.samplings)

    def windows(self, timeline: Timeline) -> Windows:
        """Return the windows that each of its samplings cuts from a file."""
        return {sampling: sampling.windows(timeline) for sampling in self.samplings}

    def missing_times(self, windows: Windows) -> list[int]:
        """Return the times of the frames that must be decoded, in order."""
        every_window = [window for group in windows.values() for window in group]
        return [time_us for time_us in distinct_times(every_window) if time_us not in self.known_us]


class Chunk(NamedTuple):
    """Some decoded frames of one request."""

    request: str  # its name
    times_us: list[int]
    pixels: Any  # RGB uint8 [N, H, W, 3]: a NumPy array, or DLPack memory on a GPU

    def part(self, start: int, end: int | None) -> "Chunk":
        """Return a range of its frames, in place. They must be in a NumPy array."""
        return Chunk(self.request, self.times_us[start:end], self.pixels[start:end])


class Decoded(NamedTuple):
    """A decoder's answer. A fast request's windows are final only once all chunks are taken."""

    windows: dict[str, Windows]  # by request
    chunks: Iterator[Chunk]


class View(NamedTuple):
    """A request for one moment of a file, as a thumbnail or as a moving preview."""

    seconds: float
    side: int  # the longest, in pixels
    moving: bool = False


# The rest is for DALI. The decoder process is told what DALI can read, probes a file with PyAV,
# and answers with a `DaliPlan`.

VideoFormat = tuple[str, str]  # a demuxer and a codec, by FFmpeg's names
Turn = tuple[int, ...]  # a flip or a right angle: the signs of a display matrix's a, b, c and d
UPRIGHT = (1, 0, 0, 1)


@dataclass(frozen=True)
class DaliAbilities:
    """The kinds of video that DALI reads on one kind of device."""

    formats: frozenset[VideoFormat]
    pixel_formats: frozenset[str]
    odd_sizes: bool  # whether a frame's width or height may be an odd number


@dataclass(frozen=True)
class DisplayTransform:
    """What must be done to a stream's stored frames to show them as a player does."""

    shown_size: tuple[int, int]  # width and height, with square pixels, upright
    turn: Turn
    bt709: bool  # the colour matrix is BT.709's, and not BT.601's


@dataclass(frozen=True)
class DaliCall:
    """The frames that DALI is to decode in one call."""

    times_us: list[int]
    indices: list[int]  # their places in display order
    expected_first: NDArray[np.uint8]  # PyAV's preprocessed picture of the first, as a check


@dataclass(frozen=True)
class DaliPlan:
    """All that DALI must be told to decode a request's frames from one file."""

    format: VideoFormat
    transform: DisplayTransform
    calls: list[DaliCall]
