"""One long video's pictures from several threads, each with a decoder and GOPs of its own."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np
from PIL.Image import Image

from reelvec.media.reader import Media

Reopen = Callable[[], AbstractContextManager[Media]]
_LANE_FRAMES = 16  # fewer do not pay for another scan of the file
_AHEAD = 16  # pictures that a lane may have ready


def shrunk_pictures(
    media: Media, reopen: Reopen, times_us: Sequence[int], side: int, threads: int
) -> Iterator[Image]:
    """Yield what `media.pictures(times_us, side)` does. The caller's thread is the first lane."""
    gops = np.unique(media.timeline.keys_us.searchsorted(times_us, "right"), return_inverse=True)[1]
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
