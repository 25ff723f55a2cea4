"""Resizes a file's frames for the requests that lack them, and packs them into chunks."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from reelvec.media.decoder import SLOT_BYTES
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import Chunk, FrameRequest
from reelvec.media.resizing import Raster, resize

_Pixels = NDArray[np.uint8]
_Allocate = Callable[[tuple[int, ...]], _Pixels]

_FRAMES_PER_CHUNK = 16
_CPU_PATIENCE_SECONDS = 0.05  # for which a chunk waits to fill, while a CPU's encoder may be idle
# A frame up to this size costs less to send to a GPU than to resize here.
_SMALL_FRAME_PIXELS = 640 * 480
_SMALL_FRAME_SIDE = 1024


class Chunker:
    """Makes the chunks of one file. `missing` has the times that each request lacks, by its name.

    Attributes:
        times_us: The times of the frames that any request lacks, in order.
    """

    def __init__(
        self,
        requests: Mapping[str, FrameRequest],
        missing: Mapping[str, set[int]],
        for_gpu: bool,
        allocate: _Allocate,
    ) -> None:
        self.times_us = sorted(set().union(*missing.values()))
        self._sends_small_frames = for_gpu and len(self.times_us) > 1
        self._requests = requests
        self._missing = missing
        self._resizes = {name: _resize_of(each.preprocess) for name, each in requests.items()}
        patience = math.inf if for_gpu else _CPU_PATIENCE_SECONDS
        self._buffers = {name: _ChunkBuffer(name, patience, allocate) for name in requests}

    @property
    def tower_side(self) -> int | None:
        """The largest side that a request resizes to, or None if one needs the full size."""
        sides = []
        for request in self._requests.values():
            if request.preprocess is None or request.at_full_size:
                return None
            sides.append(request.preprocess.side)
        return max(sides)

    def chunks(self, frames: Iterable[tuple[int, Raster]]) -> Iterator[Chunk]:
        """Yield the chunks of these timed frames. Requests that resize alike share one resize."""
        for time_us, raster in frames:
            made: dict[Preprocess | None, _Pixels] = {}
            for name, preprocess in self._resizes.items():
                if time_us not in self._missing[name]:
                    continue
                if preprocess and self._is_for_gpu_to_resize(raster, preprocess):
                    preprocess = None
                if preprocess not in made:
                    made[preprocess] = resize(raster, preprocess) if preprocess else raster.shown()
                yield from self._buffers[name].add(time_us, made[preprocess])
        for buffer in self._buffers.values():
            yield from buffer.flush()

    def _is_for_gpu_to_resize(self, raster: Raster, preprocess: Preprocess) -> bool:
        if not self._sends_small_frames or not raster.is_as_shown:
            return False
        width, height = raster.size
        is_small = width * height <= _SMALL_FRAME_PIXELS and max(width, height) <= _SMALL_FRAME_SIDE
        # A frame of the tower's own size would be taken for one that is resized already.
        return is_small and (width, height) != (preprocess.width, preprocess.height)


class _ChunkBuffer:
    """Collects one request's frames until a chunk is full or overdue, or their size changes."""

    def __init__(self, request: str, patience_seconds: float, allocate: _Allocate) -> None:
        self._request = request
        self._patience_seconds = patience_seconds
        self._allocate = allocate
        self._times_us: list[int] = []
        self._pixels: _Pixels = np.empty(0, np.uint8)
        self._last_flush_time = time.monotonic()

    def add(self, time_us: int, frame: _Pixels) -> Iterator[Chunk]:
        """Copy a frame in, and yield any chunk that is then complete."""
        if frame.shape != self._pixels.shape[1:]:
            yield from self.flush()
        if not self._times_us:
            count = max(1, min(_FRAMES_PER_CHUNK, SLOT_BYTES // frame.size))
            self._pixels = self._allocate((count, *frame.shape))
        self._pixels[len(self._times_us)] = frame
        self._times_us.append(time_us)
        is_overdue = time.monotonic() - self._last_flush_time > self._patience_seconds
        if len(self._times_us) == len(self._pixels) or is_overdue:
            yield from self.flush()

    def flush(self) -> Iterator[Chunk]:
        """Yield the frames that are waiting, if there are any, as one chunk."""
        if times_us := self._times_us:
            self._times_us = []
            yield Chunk(self._request, times_us, self._pixels[: len(times_us)])
            self._last_flush_time = time.monotonic()


@cache
def _resize_of(preprocess: Preprocess | None) -> Preprocess | None:
    """Return a value that is equal for all models that resize alike."""
    return replace(preprocess, mean=(), std=()) if preprocess else None
