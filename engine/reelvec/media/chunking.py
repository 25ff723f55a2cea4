"""A file's pictures to the chunks that fill its requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import Chunk, FrameRequest
from reelvec.media.slots import SLOT_BYTES

Pixels = NDArray[np.uint8]
Picture = Image.Image | Pixels  # an array is valid only until the next picture is taken
Allocate = Callable[[tuple[int, ...]], Pixels]
_BULK_FRAMES = 16


class _Packer:
    """Packs the frames of one request into chunks of one size of frame."""

    def __init__(self, request: str, most_frames: int, allocate: Allocate) -> None:
        self._request = request
        self._most_frames = most_frames
        self._allocate = allocate
        self._times_us: list[int] = []
        self._pixels: Pixels = np.empty(0, np.uint8)

    def add(self, time_us: int, frame: Pixels) -> Iterator[Chunk]:
        if frame.shape != self._pixels.shape[1:]:
            yield from self.flush()
        if not self._times_us:
            count = max(1, min(self._most_frames, SLOT_BYTES // frame.size))
            self._pixels = self._allocate((count, *frame.shape))
        self._pixels[len(self._times_us)] = frame
        self._times_us.append(time_us)
        if len(self._times_us) == len(self._pixels):
            yield from self.flush()

    def flush(self) -> Iterator[Chunk]:
        if times_us := self._times_us:
            self._times_us = []
            yield Chunk(self._request, times_us, self._pixels[: len(times_us)])


def chunks(
    pictures: Iterable[tuple[int, Picture]],
    requests: Mapping[str, FrameRequest],
    due: Mapping[str, list[int]],
    bulk: bool,
    allocate: Allocate,
) -> Iterator[Chunk]:
    """Take times and their pictures, and resize each once for all requests that resize alike."""
    wanted = {name: set(times_us) for name, times_us in due.items()}
    are_several = len(set().union(*wanted.values())) > 1
    most_frames = _BULK_FRAMES if bulk else 1
    packers = {name: _Packer(name, most_frames, allocate) for name in requests}
    for time_us, picture in pictures:
        made: dict[Preprocess | None, Pixels] = {}
        for name, request in requests.items():
            if time_us not in wanted[name]:
                continue
            resize = request.preprocess and _resize_of(request.preprocess)
            if resize and bulk and are_several and _is_left_whole(picture, resize):
                resize = None
            if resize not in made:
                made[resize] = resize.apply(_image(picture)) if resize else np.asarray(picture)
            yield from packers[name].add(time_us, made[resize])
    for packer in packers.values():
        yield from packer.flush()


@cache
def _resize_of(preprocess: Preprocess) -> Preprocess:
    return replace(preprocess, mean=(), std=())


def _image(picture: Picture) -> Image.Image:
    return picture if isinstance(picture, Image.Image) else Image.fromarray(picture)


def _is_left_whole(picture: Picture, preprocess: Preprocess) -> bool:
    """A small picture costs less to send than to resize. At the tower's size it counts as done."""
    width, height = picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]
    is_small = width * height <= 640 * 480 and max(width, height) <= 1024
    return is_small and (width, height) != (preprocess.width, preprocess.height)
