"""The decoder process: requests on stdin, replies on stdout. `Decoder` is the other end."""

import hashlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Collection
from queue import SimpleQueue
from typing import Any, BinaryIO

from reelvec.errors import MediaError
from reelvec.media.files import Stamp, stamp_file
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import open_media
from reelvec.media.sampling import Sampling, distinct_times

_BEAT_SECONDS = 0.2


class Worker:
    """Each reply is a (kind, value) pair. A request ends with a "done" or an "error"."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._last_reply = 0.0

    def handle(self, verb: str, arguments: tuple[Any, ...]) -> None:
        try:
            getattr(self, verb)(*arguments)
        except MediaError as error:
            self._send("error", error)
        else:
            self._send("done", None)

    def digest(self, path: str, stamp: Stamp) -> None:
        _check_unchanged(path, stamp)
        digest = hashlib.sha256()
        try:
            with open(path, "rb", buffering=0) as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
                    self._beat()
        except OSError as error:
            raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
        _check_unchanged(path, stamp)
        self._send("item", digest.digest())

    def decode(
        self,
        path: str,
        stamp: Stamp,
        sampling: Sampling,
        preprocess: Preprocess,
        known_us: Collection[int],
    ) -> None:
        try:
            with open_media(path, self._beat) as media:
                windows = sampling.windows(media.timeline)
                self._send("item", windows)
                times = [time_us for time_us in distinct_times(windows) if time_us not in known_us]
                for time_us, picture in zip(times, media.pictures(times), strict=True):
                    pixels = preprocess.apply(picture)
                    # Frames are stored under the content's hash as they come, so none may be
                    # from a later version of the file.
                    _check_unchanged(path, stamp)
                    self._send("item", (time_us, pixels))
        finally:
            _check_unchanged(path, stamp)

    def _beat(self) -> None:
        if time.monotonic() - self._last_reply > _BEAT_SECONDS:
            self._send("beat", None)

    def _send(self, kind: str, value: object) -> None:
        try:
            pickle.dump((kind, value), self._replies, pickle.HIGHEST_PROTOCOL)
            self._replies.flush()
        except BrokenPipeError:
            os._exit(0)
        self._last_reply = time.monotonic()


def _check_unchanged(path: str, stamp: Stamp) -> None:
    if stamp_file(path) != stamp:
        raise MediaError(path, "the file changed while it was being read", lasting=False)


def main() -> None:
    worker = Worker(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # a library that prints must not write into the replies
    requests: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()

    def listen() -> None:
        """Leave with the parent, however it ends and whatever the decoder is stuck in."""
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        worker.handle(*requests.get())


if __name__ == "__main__":
    main()
