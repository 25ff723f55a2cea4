"""What a caller asks of a decoder, and what it gets. One decode serves several named requests."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling, Timeline, Window, distinct_times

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
