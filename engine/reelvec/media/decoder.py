"""Decodes files in a child process, so that one that crashes or stalls it costs that file alone.

`Decoder` is the parent's end, and the module `worker` is the child's. A request goes down the
child's stdin as a pickled (method name, arguments) pair. Its replies come up stdout as pickled
(kind, value) pairs: any number of "item" and "beat", and at last one "done" or "error". A beat
only shows that the child is still at work. A request that has read a file also sends its "facts".

Frames lie in shared memory, and only their slots' numbers cross the pipe: see `FrameSlots`.
"""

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
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.facts import MediaFacts
from reelvec.media.files import Stamp
from reelvec.media.requests import Chunk, Decoded, FrameRequest, View, Windows

ReplyKind = Literal["item", "beat", "facts", "done", "error"]

STALL_SECONDS = 60.0  # a child that sends nothing for this long is killed
_CHECKS_PER_STALL = 20
# Not `multiprocessing`: its spawn would run the user's script again, and a fork is unsafe here.
_COMMAND = [sys.executable, "-P", "-W", "ignore", "-m", "reelvec.media.worker"]
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc hands each large frame's memory back to the system, and the next one faults it in.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

SLOT_BYTES = 4 << 20
# The lowest free slot is taken, so the others cost no memory until they are needed.
_GPU_SLOTS = 16
_CPU_SLOTS = 4  # a CPU's encoder is slower than its decoders, which would fill any number


class Decoder:
    """One decoder process, started on first use and again after it dies. One caller at a time.

    Frames come resized, several at a time. With `for_gpu`, small video is left at its own size.
    Every request raises `MediaError` if the file cannot be read or no longer has the given stamp.
    """

    def __init__(self, for_gpu: bool = False) -> None:
        self.threads = 1  # that a fast request may use for one long video
        self._for_gpu = for_gpu
        self._open_path: str | None = None  # of the file that `digest` has left open in the child
        self._facts: dict[tuple[str, Stamp], MediaFacts] = {}  # those that the last request sent
        self._process: subprocess.Popen[bytes] | None = None
        self._slots: FrameSlots | None = None
        self._is_busy = False
        self._awaited: object | None = None  # a new token for each reply that is waited for
        self._has_stalled = False

    def decode(self, path: str, stamp: Stamp, requests: Mapping[str, FrameRequest]) -> Decoded:
        """Return each request's windows, and those of their frames that are not in `known_us`."""
        replies = self._ask("decode", path, stamp, requests, self._for_gpu, self.threads)
        windows = next(replies)
        return Decoded(windows, self._receive_chunks(replies, windows))

    def digest(self, path: str, stamp: Stamp) -> bytes:
        """Return the SHA-256 of the whole file, which may stay open until the next request."""
        [(digest, is_open)] = self._ask("digest", path, stamp)
        self._open_path = path if is_open else None
        return bytes(digest)

    def release(self) -> None:
        """Close the file that was last hashed, if it is still open."""
        if self._open_path:
            list(self._ask("release", self._open_path))

    def revision(self, path: str, stamp: Stamp) -> int:
        """Return the oldest revision of the readers that gives the file the same frames as now."""
        [revision] = self._ask("revision", path, stamp)
        return int(revision)

    def facts(self, path: str, stamp: Stamp) -> MediaFacts:
        """Return what a file says of itself. That takes no work right after its whole decode."""
        if (path, stamp) not in self._facts:
            list(self._ask("facts", path, stamp))
        return self._facts.pop((path, stamp))

    def render(self, path: str, stamp: Stamp, view: View) -> bytes:
        """Return a JPEG of a moment, or an MP4 that starts there."""
        [data] = self._ask("render", path, stamp, view)
        return bytes(data)

    def first_frame_seconds(self, path: str, stamp: Stamp) -> float:
        """Return the time of the first frame on the file's own clock, which a player may go by."""
        [seconds] = self._ask("first_frame_seconds", path, stamp)
        return float(seconds)

    def abort(self) -> None:
        """End the request in progress, if any. Safe from any thread."""
        process = self._process
        if self._is_busy and process:
            process.kill()

    def close(self) -> None:
        """End the process. The next request starts a new one."""
        process = self._process
        self._process = None
        self._is_busy = False
        self._slots = None
        if process:
            process.kill()
            for pipe in (process.stdin, process.stdout):
                assert pipe
                with suppress(OSError):
                    pipe.close()
            process.wait()

    def _receive_chunks(
        self, replies: Iterator[Any], windows: dict[str, Windows]
    ) -> Iterator[Chunk]:
        """Yield a decode's chunks. A fast request's last reply updates `windows` in place."""
        for reply in replies:
            if not isinstance(reply, Chunk):
                windows.update(reply)
            elif self._slots and isinstance(reply.pixels, SlotLoan):
                yield reply._replace(pixels=self._slots.borrow(reply.pixels))
            else:
                yield reply

    def _ask(self, method: str, path: str, *arguments: object) -> Iterator[Any]:
        """Call a method of the child's, and yield the items that it sends."""
        process = self._idle_process()
        assert process.stdin and process.stdout
        self._is_busy = True
        self._has_stalled = False
        self._open_path = None
        self._facts.clear()
        try:
            # The child's working folder is the one that this process had when it was started.
            full_path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            pickle.dump((method, (full_path, *arguments)), process.stdin)
            process.stdin.flush()
            while True:
                self._awaited = object()
                kind, value = pickle.load(process.stdout)
                self._awaited = None
                if kind == "item":
                    yield value
                elif kind == "facts":
                    stamp, facts = value
                    self._facts[path, stamp] = facts
                elif kind != "beat":
                    break
        except (EOFError, OSError, pickle.UnpicklingError):
            self._awaited = None
            self.close()
            if self._has_stalled:
                reason = f"the decoder stalled for {STALL_SECONDS:g} s"
            else:
                reason = f"the decoder crashed (exit status {process.returncode})"
            raise MediaError(path, reason, lasting=False) from None
        self._is_busy = False
        if kind == "error":
            raise MediaError(path, value.reason, value.lasting)

    def _idle_process(self) -> subprocess.Popen[bytes]:
        """Return a live process that has no replies left to send."""
        has_died = self._process is not None and self._process.poll() is not None
        if self._is_busy or has_died:  # if busy, an abandoned request's replies are in the pipe
            self.close()
        if self._process is None:
            self._process = self._start()
        return self._process

    def _start(self) -> subprocess.Popen[bytes]:
        from reelvec.system import child_environment  # here, since the child has no use for it

        with ExitStack() as stack:
            descriptors = []
            shared_memory = make_shared_memory(_GPU_SLOTS if self._for_gpu else _CPU_SLOTS)
            if shared_memory is not None:
                stack.callback(os.close, shared_memory)
                descriptors.append(shared_memory)
                self._slots = FrameSlots(shared_memory)
            process = subprocess.Popen(
                [*_COMMAND, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=descriptors,
                env=child_environment() | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        threading.Thread(target=self._kill_on_stall, args=(process,), daemon=True).start()
        return process

    def _kill_on_stall(self, process: subprocess.Popen[bytes]) -> None:
        """Kill the process once the same reply has been awaited for `STALL_SECONDS`.

        This counts its own checks, and not the clock's time: a suspended program has not stalled.
        """
        last_awaited = None
        checks = 0
        while process.poll() is None:
            time.sleep(STALL_SECONDS / _CHECKS_PER_STALL)
            awaited = self._awaited
            is_still_waiting = awaited is not None and awaited is last_awaited
            checks = checks + 1 if is_still_waiting else 0
            last_awaited = awaited
            if checks >= _CHECKS_PER_STALL and process is self._process:
                self._has_stalled = True
                process.kill()


class SlotLoan(NamedTuple):
    """What crosses the pipe in place of pixels that lie in shared memory."""

    slot: int
    shape: tuple[int, ...]


class FrameSlots:
    """One process's view of the shared memory that carries frames from the child to the parent.

    The child marks a slot as lent when it sends it, and the parent clears the mark when the last
    array over it is gone. Nobody waits for a slot: with none free, frames cross the pipe.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        # After the slots comes a byte for each, which says whether it is lent.
        self._marks_start = len(self._memory) // SLOT_BYTES * SLOT_BYTES
        self._filling: dict[int, int] = {}  # the slots that the child is filling, by their address

    def allocate(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """In the child: return an array to fill, which lies in a slot if one is free."""
        if math.prod(shape) <= SLOT_BYTES:
            for slot, is_lent in enumerate(self._memory[self._marks_start :]):
                if not is_lent and slot not in self._filling.values():
                    pixels = self._array(slot, shape)
                    self._filling[pixels.ctypes.data] = slot
                    return pixels
        return np.empty(shape, np.uint8)

    def lend(self, pixels: NDArray[np.uint8]) -> SlotLoan | NDArray[np.uint8]:
        """In the child: return what to send for an allocated array, or for its first rows."""
        slot = self._filling.pop(pixels.ctypes.data, None)
        if slot is None:
            return pixels
        self._memory[self._marks_start + slot] = True
        return SlotLoan(slot, pixels.shape)

    def drop_unlent(self) -> None:
        """In the child: free the slots that a failed request was filling."""
        self._filling.clear()

    def borrow(self, loan: SlotLoan) -> NDArray[np.uint8]:
        """In the parent: return the pixels in place. They and any views of them keep the slot."""
        pixels = self._array(loan.slot, loan.shape)
        weakref.finalize(pixels, self._give_back, loan.slot)
        return pixels

    def _give_back(self, slot: int) -> None:
        self._memory[self._marks_start + slot] = False

    def _array(self, slot: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return np.ndarray(shape, np.uint8, self._memory, slot * SLOT_BYTES)


def make_shared_memory(slot_count: int) -> int | None:
    """Return a descriptor for `FrameSlots`, or None where the system has no such memory.

    The memory has no name, so it takes no room in /dev/shm and cannot outlive the two processes.
    """
    try:
        descriptor = os.memfd_create("reelvec-frames")
    except (AttributeError, OSError):
        return None
    try:
        os.ftruncate(descriptor, slot_count * (SLOT_BYTES + 1))
    except OSError:  # as under a limit on the size of files
        os.close(descriptor)
        return None
    return descriptor
