"""A file's pictures to the chunks that fill its orders."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from reelvec.media.order import Chunk, Order
from reelvec.media.preprocess import Preprocess

_BULK_FRAMES, _BULK_BYTES = 16, 4 << 20


def chunks(
    pictures: Iterable[tuple[int, Image]], orders: Sequence[Order], due: list[list[int]], bulk: bool
) -> Iterator[Chunk]:
    """Take times and their pictures, and resize each once for all the orders that resize alike."""
    wanted = list(map(set, due))
    are_several = len(set().union(*wanted)) > 1
    held: list[dict[int, NDArray[np.uint8]]] = [{} for _ in orders]

    def release(number: int) -> Iterator[Chunk]:
        if frames := held[number]:
            held[number] = {}
            yield Chunk(number, list(frames), np.stack(list(frames.values())))

    for time_us, picture in pictures:
        made: dict[Preprocess | None, NDArray[np.uint8]] = {}
        for number, order in enumerate(orders):
            if time_us not in wanted[number]:
                continue
            resize = order.preprocess and _resize_of(order.preprocess)
            if resize and bulk and are_several and _is_left_whole(picture, resize):
                resize = None
            if resize not in made:
                made[resize] = resize.apply(picture) if resize else np.asarray(picture)
            pixels = made[resize]
            if next(iter(held[number].values()), pixels).shape != pixels.shape:
                yield from release(number)
            held[number][time_us] = pixels
            if len(held[number]) >= (min(_BULK_FRAMES, _BULK_BYTES // pixels.size) if bulk else 1):
                yield from release(number)
    for number in range(len(orders)):
        yield from release(number)


@cache
def _resize_of(preprocess: Preprocess) -> Preprocess:
    return replace(preprocess, mean=(), std=())


def _is_left_whole(picture: Image, preprocess: Preprocess) -> bool:
    """A small picture costs less to send than to resize. At the tower's size it counts as done."""
    small = picture.width * picture.height <= 640 * 480 and max(picture.size) <= 1024
    return small and picture.size != (preprocess.width, preprocess.height)
