"""Shared memory that carries frames from a decoder process to its parent.

The process marks a slot as lent when it hands it over, and the parent clears the mark when the last
array over it is gone. Nobody waits for a slot: with none free, frames cross the pipe. The memory
has no name, so it takes no room in /dev/shm and cannot outlive the two processes.
"""

import math
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SLOT_BYTES = 4 << 20
_SLOT_COUNT = 16  # the lowest free one is taken, so the others cost no memory until they are needed
_MARKS_START = _SLOT_COUNT * SLOT_BYTES  # a byte for each slot


class Loan(NamedTuple):
    """What crosses the pipe in place of the pixels."""

    slot: int
    shape: tuple[int, ...]


def make_shared_memory() -> int | None:
    """Return a descriptor for `Slots`, or None where the system has no such memory."""
    try:
        descriptor = os.memfd_create("reelvec-frames")
    except (AttributeError, OSError):
        return None
    try:
        os.ftruncate(descriptor, _MARKS_START + _SLOT_COUNT)
    except OSError:  # as under a limit on the size of files
        os.close(descriptor)
        return None
    return descriptor


class Slots:
    """One side's view of the shared memory."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._reserved: dict[int, int] = {}  # the slots that are being filled, by their address

    def allocate(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """In the decoder: return an array to fill, which lies in a slot if one is free."""
        if math.prod(shape) <= SLOT_BYTES:
            for slot, is_lent in enumerate(self._memory[_MARKS_START:]):
                if not is_lent and slot not in self._reserved.values():
                    pixels = self._array(Loan(slot, shape))
                    self._reserved[pixels.ctypes.data] = slot
                    return pixels
        return np.empty(shape, np.uint8)

    def lend(self, pixels: NDArray[np.uint8]) -> Loan | NDArray[np.uint8]:
        """In the decoder: return what to send for the first rows of an allocated array."""
        slot = self._reserved.pop(pixels.ctypes.data, None)
        if slot is None:
            return pixels
        self._memory[_MARKS_START + slot] = True
        return Loan(slot, pixels.shape)

    def drop_unlent(self) -> None:
        """In the decoder: free the slots that a failed request was filling."""
        self._reserved.clear()

    def borrow(self, loan: Loan) -> NDArray[np.uint8]:
        """In the parent: return the pixels in place. Views of them keep the slot, too."""
        pixels = self._array(loan)
        weakref.finalize(pixels, self._memory.__setitem__, _MARKS_START + loan.slot, False)
        return pixels

    def _array(self, loan: Loan) -> NDArray[np.uint8]:
        return np.ndarray(loan.shape, np.uint8, self._memory, loan.slot * SLOT_BYTES)
