"""What a caller asks of a decoder, and what it gets. One decode serves several named requests."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling, Timeline, Window, distinct_times

if TYPE_CHECKING:
    pass

Windows = dict[Sampling, list[Window]]


@dataclass(frozen=True)
class FrameRequest:
    """The frames that one consumer wants of a file, and the size at which it wants them."""

    samplings: tuple[Sampling, ...]
    preprocess: Preprocess | None  # None for whole pictures
    known_us: Collection[int] = ()  # the times of frames that the consumer has already

    @property
    def is_fast(self) -> bool:
        return any(sampling.fast for sampling in self.samplings)

    def windows(self, timeline: Timeline) -> Windows:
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


class Decoded(NamedTuple):
    """A decoder's answer. A fast request's windows are final only once all chunks are taken."""

    windows: dict[str, Windows]  # by request
    chunks: Iterator[Chunk]


class View(NamedTuple):
    seconds: float
    side: int  # the longest, in pixels
    moving: bool = False


# MERGED: What a probe tells a hardware decoder about a file. Plain data, sent between processes.

Turn = tuple[int, ...]  # the signs of a display matrix's a, b, c and d
UPRIGHT = (1, 0, 0, 1)


@dataclass(frozen=True)
class Abilities:
    """The (demuxer, codec) pairs and pixel formats that a decoder reads, by FFmpeg's names."""

    formats: frozenset[tuple[str, str]]
    pixel_formats: frozenset[str]
    odd_sizes: bool


@dataclass(frozen=True)
class Look:
    """What must be done to a stream's stored frames to show them as a player does."""

    shown_size: tuple[int, int]  # width and height, with square pixels, upright
    turn: Turn
    bt709: bool


@dataclass(frozen=True)
class Leg:
    """The frames of one call. `first` is PyAV's preprocessed picture of the first, as a check."""

    times_us: list[int]
    indices: list[int]  # in display order
    first: NDArray[np.uint8]


@dataclass(frozen=True)
class Route:
    format: tuple[str, str]
    look: Look
    legs: list[Leg]
