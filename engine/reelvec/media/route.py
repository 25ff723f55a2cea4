"""What a probe tells a hardware decoder about a file. Plain data, sent between processes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
