"""Decoding in a child process, so that a file that crashes or stalls it costs that file alone."""

import math
import mmap
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.files import Stamp
from reelvec.media.requests import Chunk, Decoded, FrameRequest, View
from reelvec.system import child_environment

STALL_SECONDS = 60.0
_WATCH_STEPS = 20
# Not `multiprocessing`: its spawn would run the user's script again, and a fork is unsafe here.
_COMMAND = [sys.executable, "-P", "-W", "ignore", "-m", "reelvec.media.worker"]


class Decoder:
    """One decoder process, started on first use and again after it dies. One caller at a time.

    Frames come one by one, resized. With `bulk`, for a GPU, they come several at a time in shared
    memory, and small video is left at its own size.
    """

    def __init__(self, bulk: bool = False) -> None:
        self._bulk = bulk
        self.threads = 1  # that a fast request may use for one long video
        self._process: subprocess.Popen[bytes] | None = None
        self._slots: Slots | None = None
        self._busy = False
        self._awaited: object | None = None  # a new token for each reply that is waited for
        self._stalled = False

    def digest(self, path: str, stamp: Stamp) -> bytes:
        """Return the SHA-256 of the whole file."""
        [digest] = self._ask("digest", path, stamp)
        return bytes(digest)

    def decode(self, path: str, stamp: Stamp, requests: Mapping[str, FrameRequest]) -> Decoded:
        """Return each request's windows, and the frames of them that it lacks."""
        replies = self._ask("decode", path, stamp, requests, self._bulk, self.threads)
        windows = next(replies)

        def chunks() -> Iterator[Chunk]:
            for reply in replies:
                if not isinstance(reply, Chunk):
                    windows.update(reply)
                elif self._slots and isinstance(reply.pixels, Loan):
                    yield reply._replace(pixels=self._slots.borrow(reply.pixels))
                else:
                    yield reply

        return Decoded(windows, chunks())

    def revision(self, path: str, stamp: Stamp) -> int:
        """Return the first revision of the readers that showed the file as today's does."""
        [revision] = self._ask("revision", path, stamp)
        return int(revision)

    def render(self, path: str, stamp: Stamp, view: View) -> bytes:
        """Return a JPEG of a moment, or an MP4 that starts there."""
        [data] = self._ask("render", path, stamp, view)
        return bytes(data)

    def abort(self) -> None:
        """End the request in progress, if any. Safe from any thread."""
        if self._busy and (process := self._process):
            process.kill()

    def close(self) -> None:
        process, self._process, self._busy = self._process, None, False
        self._slots = None
        if process:
            process.kill()
            for pipe in (process.stdin, process.stdout):
                assert pipe
                with suppress(OSError):
                    pipe.close()
            process.wait()

    def _ask(self, verb: str, path: str, *arguments: object) -> Iterator[Any]:
        if self._busy or (self._process and self._process.poll() is not None):
            self.close()  # an abandoned request's replies are still in the pipe
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        self._busy, self._stalled = True, False
        try:
            # The child's working folder is the one that this process had when it was started.
            pickle.dump((verb, (os.path.join(os.getcwd(), path), *arguments)), process.stdin)
            process.stdin.flush()
            while True:
                self._awaited = object()
                kind, value = pickle.load(process.stdout)
                self._awaited = None
                if kind == "item":
                    yield value
                elif kind != "beat":
                    break
        except (EOFError, OSError, pickle.UnpicklingError):
            self._awaited = None
            self.close()
            reason = f"the decoder crashed (exit status {process.returncode})"
            if self._stalled:
                reason = f"the decoder stalled for {STALL_SECONDS:g} s"
            raise MediaError(path, reason, lasting=False) from None
        self._busy = False
        if kind == "error":
            raise MediaError(path, value.reason, value.lasting)

    def _start(self) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            descriptors = []
            if self._bulk and (memory := make_shared_memory()) is not None:
                stack.callback(os.close, memory)
                descriptors.append(memory)
                self._slots = Slots(memory)
            process = subprocess.Popen(
                [*_COMMAND, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=descriptors,
                env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()
        return process

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Count steps, not clock time: a suspended program has not stalled."""
        awaited, steps = None, 0
        while process.poll() is None:
            time.sleep(STALL_SECONDS / _WATCH_STEPS)
            steps = steps + 1 if awaited is not None and awaited is self._awaited else 0
            awaited = self._awaited
            if steps >= _WATCH_STEPS and process is self._process:
                self._stalled = True
                process.kill()


# MERGED: Shared memory that carries frames from a decoder process to its parent.
# MERGED:
# MERGED: The process marks a slot as lent, and the parent clears the mark when the last
# MERGED: array over it is gone. With no slot free, frames cross the pipe. The memory
# MERGED: has no name, so it takes no room in /dev/shm and cannot outlive the two processes.
# MERGED:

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
