"""What a caller wants of a file, and what it gets. One decode can fill several orders."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling, Timeline, Window, distinct_times


@dataclass(frozen=True)
class Order:
    samplings: tuple[Sampling, ...]
    preprocess: Preprocess | None  # None for whole pictures
    known_us: Collection[int] = ()  # frames that the caller has already

    @property
    def is_fast(self) -> bool:
        return any(sampling.fast for sampling in self.samplings)

    def windows(self, timeline: Timeline) -> list[Window]:
        return [window for sampling in self.samplings for window in sampling.windows(timeline)]

    def due(self, windows: list[Window]) -> list[int]:
        return [time_us for time_us in distinct_times(windows) if time_us not in self.known_us]


class Chunk(NamedTuple):
    order: int  # its place among the orders
    times_us: list[int]
    pixels: Any  # RGB uint8 [N, H, W, 3]: a NumPy array, or DLPack memory on a GPU
