"""Give the memory of freed frames back to the system.

glibc keeps it, and the small blocks that come to lie between frames bar its reuse. Each video that
is read then adds about half a byte for each pixel of one frame.
"""

import ctypes
import sys

_PIXELS_BETWEEN_TRIMS = 32_000_000  # a trim makes the next video fault its pages in again


class Heap:
    """Trims the process's heap once in four 4K videos, and as much more rarely for smaller ones."""

    def __init__(self) -> None:
        self._pixels = 0

    def note_closed_video(self, frame_pixels: int) -> None:
        self._pixels += frame_pixels
        if self._pixels >= _PIXELS_BETWEEN_TRIMS:
            self._pixels = 0
            _trim()


def _trim() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


HEAP = Heap()
