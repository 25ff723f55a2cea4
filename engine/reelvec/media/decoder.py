"""Decoding in a child process, so that a file that crashes or stalls it costs that file alone."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from reelvec.errors import MediaError
from reelvec.machine import child_environment
from reelvec.media.files import Stamp
from reelvec.media.requests import Chunk, Decoded, FrameRequest
from reelvec.media.slots import Loan, Slots, make_shared_memory
from reelvec.media.views import View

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
