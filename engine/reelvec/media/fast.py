"""The shortcuts that the preset fast takes while it decodes.

`RepeatFilter` passes over each frame that looks like the last one kept, so that a still scene is
encoded once. `read_in_parallel` shares the GOPs of one long video among several threads, and skips
the loop filter where no tower would notice.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from reelvec.media.reader import Media
from reelvec.media.requests import FrameRequest, Windows
from reelvec.media.resizing import Raster
from reelvec.media.sampling import distinct_times, without_repeats
from reelvec.media.video import Video

_ReadPictures = Callable[[list[int], int], Iterator[Image]]  # as `Media.pictures`
_Reopen = Callable[[], AbstractContextManager[Media]]

# Frames are compared on a grid of RGB cells, in levels of 255. The bound on a single cell keeps a
# frame in which only a word, or a small figure in a wide scene, has changed. A cell is large enough
# that noise and compression artefacts average out.
_GRID = (64, 64)
_MAX_CELL_CHANGE = 12
_MAX_MEAN_CHANGE = 1.5
_FULL_CONTRAST = 128  # in a picture with less, a change counts for up to four times as much

# Without the loop filter, a keyframe of 720p keeps a cosine of 0.999. In a smaller one the blocks
# survive the resize, and any other frame inherits the errors of all those that it refers to.
_MIN_UNFILTERED_SIDE = 720
_MIN_KEYFRAME_SHARE = 0.9

_MIN_FRAMES_PER_THREAD = 16  # fewer do not pay for another scan of the file
_READ_AHEAD = 16  # pictures that a thread may have ready


class RepeatFilter:
    """An iterable of the times and pictures of a request's frames, less those that are repeats.

    The request must have one sampling, and `read` decodes its frames. Those in its `known_us` are
    decoded and yielded like any other, so that a resumed run keeps the same frames.
    """

    def __init__(self, request: FrameRequest, windows: Windows, read: _ReadPictures) -> None:
        [(self._sampling, self._windows)] = windows.items()
        assert request.preprocess
        self._side = request.preprocess.side
        self._read = read
        self._repeats: dict[int, int] = {}  # the time of the kept frame, by that of its repeat

    def __iter__(self) -> Iterator[tuple[int, Raster]]:
        times_us = distinct_times(self._windows)
        kept_time_us = 0
        kept_cells = None
        for time_us, picture in zip(times_us, self._read(times_us, self._side), strict=True):
            cells = np.asarray(picture.resize(_GRID, Resampling.BOX), np.int16)
            if kept_cells is not None and _look_alike(cells, kept_cells):
                self._repeats[time_us] = kept_time_us
            else:
                kept_time_us = time_us
                kept_cells = cells
                yield time_us, Raster.of(picture)

    def windows(self) -> Windows:
        """Once all frames are taken, return the request's windows in terms of the kept ones."""
        return {self._sampling: without_repeats(self._windows, self._repeats)}


def _look_alike(cells: NDArray[np.int16], other_cells: NDArray[np.int16]) -> bool:
    """Say whether two grids differ little, both in their most changed cell and on average."""
    contrast = max(np.ptp(cells), np.ptp(other_cells))
    change = np.abs(cells - other_cells) / np.clip(contrast / _FULL_CONTRAST, 0.25, 1)
    return bool(change.max() <= _MAX_CELL_CHANGE and change.mean() <= _MAX_MEAN_CHANGE)


def read_in_parallel(
    media: Media, reopen: _Reopen, times_us: Sequence[int], side: int, threads: int
) -> Iterator[Image]:
    """Yield about what `media.pictures(times_us, side)` does, decoded by up to `threads` threads.

    The GOPs that hold a wanted frame are dealt out in turn. The caller's thread takes the first
    share, and each further thread opens the file anew with `reopen`.
    """
    keyframes_before = media.timeline.keyframes_us.searchsorted(times_us, "right")
    gops, gop_of_frame = np.unique(keyframes_before, return_inverse=True)
    thread_count = max(1, min(threads, len(times_us) // _MIN_FRAMES_PER_THREAD, len(gops)))
    thread_of_frame = gop_of_frame % thread_count

    def share_of(thread: int) -> list[int]:
        return list(np.array(times_us)[thread_of_frame == thread].tolist())

    skips_loop_filter = _may_skip_loop_filter(media, times_us)

    def pictures_of(source: Media, thread: int) -> Iterator[Image]:
        if skips_loop_filter and isinstance(source, Video):
            source.skip_loop_filter()
        return source.pictures(share_of(thread), side)

    def read_share(thread: int) -> Generator[Image, None, None]:
        with reopen() as copy:
            yield from pictures_of(copy, thread)

    with ExitStack() as stack:
        shares = [pictures_of(media, 0)]
        for thread in range(1, thread_count):
            shares.append(_read_ahead(read_share(thread), stack))
        for thread in thread_of_frame:
            yield next(shares[thread])


def _may_skip_loop_filter(media: Media, times_us: Sequence[int]) -> bool:
    if not isinstance(media, Video):
        return False
    decoder = media.track.decoder
    is_large = min(decoder.width, decoder.height) >= _MIN_UNFILTERED_SIDE
    keyframe_share = np.isin(times_us, media.timeline.keyframes_us).mean()
    return bool(is_large and keyframe_share >= _MIN_KEYFRAME_SHARE)


def _read_ahead(pictures: Generator[Image, None, None], stack: ExitStack) -> Iterator[Image]:
    """Start a thread on `pictures` now, and return what it gives. Closing `stack` stops it."""
    stack.enter_context(closing(pictures))
    thread = ThreadPoolExecutor(1)
    stack.callback(thread.shutdown, cancel_futures=True)
    waiting = deque(thread.submit(next, pictures, None) for _ in range(_READ_AHEAD))

    def take_next() -> Image | None:
        waiting.append(thread.submit(next, pictures, None))
        return waiting.popleft().result()

    return iter(take_next, None)
