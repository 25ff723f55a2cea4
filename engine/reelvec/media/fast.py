"""For the preset fast: pass over each frame that looks like the one that was kept before it."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from reelvec.media.reader import Media
from reelvec.media.requests import FrameRequest, Windows
from reelvec.media.sampling import distinct_times

Read = Callable[[list[int], int], Iterator[Image]]  # as `Media.pictures`
_CELLS = (64, 64)
# In levels of 255. The bound on a single cell keeps a changed word, or a small figure in a wide
# scene; a cell is large enough that noise and a codec's pulse average out.
_MAX_CELL_CHANGE, _MAX_MEAN_CHANGE = 12, 1.5
_FULL_CONTRAST = 128  # in a darker or flatter picture, a smaller change is an event


class RepeatFilter:
    """Yields the times and pictures of the frames that are kept, for one request of one sampling.

    It looks at frames that the caller has already, too, so that a resumed run keeps the same ones.
    """

    def __init__(self, request: FrameRequest, windows: Windows, read: Read) -> None:
        [(self._sampling, self._windows)] = windows.items()
        size = request.preprocess
        assert size
        self._side = size.short_edge or max(size.width, size.height)
        self._read = read
        self._alike: dict[int, int] = {}

    def __iter__(self) -> Iterator[tuple[int, Image]]:
        times, kept = distinct_times(self._windows), None
        for time_us, picture in zip(times, self._read(times, self._side), strict=True):
            cells = np.asarray(picture.resize(_CELLS, Resampling.BOX), np.int16)
            if kept and _look_alike(cells, kept[1]):
                self._alike[time_us] = kept[0]
            else:
                kept = time_us, cells
                yield time_us, picture

    def windows(self) -> Windows:
        return {self._sampling: self._sampling.without_repeats(self._windows, self._alike)}


def _look_alike(cells: NDArray[np.int16], others: NDArray[np.int16]) -> bool:
    contrast = max(np.ptp(cells), np.ptp(others))
    change = np.abs(cells - others) / np.clip(contrast / _FULL_CONTRAST, 0.25, 1)
    return bool(change.max() <= _MAX_CELL_CHANGE and change.mean() <= _MAX_MEAN_CHANGE)


# MERGED: One long video's pictures from several threads, each with a decoder and GOPs of its own.

Reopen = Callable[[], AbstractContextManager[Media]]
_LANE_FRAMES = 16  # fewer do not pay for another scan of the file
_AHEAD = 16  # pictures that a lane may have ready


def read_in_parallel(
    media: Media, reopen: Reopen, times_us: Sequence[int], side: int, threads: int
) -> Iterator[Image]:
    """Yield what `media.pictures(times_us, side)` does. The caller's thread is the first lane."""
    gops = np.unique(
        media.timeline.keyframes_us.searchsorted(times_us, "right"), return_inverse=True
    )[1]
    count = max(1, min(threads, len(times_us) // _LANE_FRAMES, int(gops[-1]) + 1))
    owners = gops % count
    own, *others = (np.array(times_us)[owners == lane].tolist() for lane in range(count))

    def read(times: list[int]) -> Generator[Image, None, None]:
        with reopen() as copy:
            yield from copy.pictures(times, side)

    with ExitStack() as stack:
        lanes = [media.pictures(own, side), *(_ahead(read(times), stack) for times in others)]
        yield from (next(lanes[owner]) for owner in owners)


def _ahead(pictures: Generator[Image, None, None], stack: ExitStack) -> Iterator[Image]:
    """Start a thread on `pictures` now."""
    stack.enter_context(closing(pictures))
    pool = ThreadPoolExecutor(1)
    stack.callback(pool.shutdown, cancel_futures=True)
    waiting = deque(pool.submit(next, pictures, None) for _ in range(_AHEAD))

    def take() -> Image | None:
        waiting.append(pool.submit(next, pictures, None))
        return waiting.popleft().result()

    return iter(take, None)
