"""The decoder process: requests on stdin, replies on stdout. `Decoder` is the other end.

Its one argument, if it has any, is the descriptor of shared memory for frames.
"""

import hashlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np

from reelvec.errors import MediaError
from reelvec.media._pyav import Video
from reelvec.media._pyav_probe import find_route
from reelvec.media.chunking import Allocate, Picture, Pixels, chunks
from reelvec.media.files import Stamp, check_unchanged, unchanged
from reelvec.media.lanes import shrunk_pictures
from reelvec.media.reader import open_media
from reelvec.media.requests import FrameRequest
from reelvec.media.route import Abilities
from reelvec.media.sifting import Sifter
from reelvec.media.slots import Slots
from reelvec.media.views import View, render

_BEAT_SECONDS = 0.2


class Worker:
    """Each reply is a (kind, value) pair. A request ends with a "done" or an "error"."""

    def __init__(self, replies: BinaryIO, slots: Slots | None) -> None:
        self._replies = replies
        self._slots = slots
        self._allocate: Allocate = slots.allocate if slots else _private_array
        self._last_reply = 0.0
        self._lock = threading.Lock()

    def handle(self, verb: str, arguments: tuple[Any, ...]) -> None:
        try:
            getattr(self, verb)(*arguments)
        except MediaError as error:
            self._send("error", error)
        else:
            self._send("done", None)
        if self._slots:
            self._slots.drop_unlent()

    def digest(self, path: str, stamp: Stamp) -> None:
        check_unchanged(path, stamp)
        digest = hashlib.sha256()
        try:
            with open(path, "rb", buffering=0) as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
                    self._beat()
        except OSError as error:
            raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
        check_unchanged(path, stamp)
        self._send("item", digest.digest())

    def decode(
        self,
        path: str,
        stamp: Stamp,
        requests: Mapping[str, FrameRequest],
        bulk: bool,
        threads: int,
    ) -> None:
        with unchanged(path, stamp), open_media(path, self._beat) as media:
            windows = {name: each.windows(media.timeline) for name, each in requests.items()}
            self._send("item", windows)
            due = {name: each.missing_times(windows[name]) for name, each in requests.items()}
            sifter = None
            pictures: Iterable[tuple[int, Picture]]
            if any(request.is_fast for request in requests.values()):
                [(fast_name, request)] = requests.items()  # it cannot share a decode
                reopen = partial(open_media, path, self._beat)
                read = partial(shrunk_pictures, media, reopen, threads=threads)
                sifter = Sifter(request, windows[fast_name], read)
                pictures = sifter
            else:
                times = sorted(set().union(*due.values()))
                # A GPU takes small video as it is, which then needs none of Pillow's copies.
                as_arrays = bulk and len(times) > 1
                painted: Iterable[Picture]
                painted = media.arrays(times) if as_arrays else media.pictures(times)
                pictures = zip(times, painted, strict=True)
            for chunk in chunks(pictures, requests, due, bulk, self._allocate):
                # Frames are stored under the content's hash as they come, so none may be from a
                # later version of the file.
                check_unchanged(path, stamp)
                pixels = self._slots.lend(chunk.pixels) if self._slots else chunk.pixels
                self._send("item", chunk._replace(pixels=pixels))
            if sifter:
                self._send("item", {fast_name: sifter.windows()})

    def revision(self, path: str, stamp: Stamp) -> None:
        with unchanged(path, stamp), open_media(path, self._beat) as media:
            revision = media.revision()
        self._send("item", revision)

    def render(self, path: str, stamp: Stamp, view: View) -> None:
        with unchanged(path, stamp), open_media(path, self._beat) as media:
            data = render(media, view)
        self._send("item", data)

    def probe(self, path: str, stamp: Stamp, request: FrameRequest, able: Abilities) -> None:
        with unchanged(path, stamp), open_media(path, self._beat) as media:
            windows = request.windows(media.timeline)
            times = request.missing_times(windows)
            route = None
            if isinstance(media, Video) and request.preprocess and times:
                route = find_route(media, times, request.preprocess, able)
            self._send("item", (windows, route))

    def _beat(self) -> None:
        if time.monotonic() - self._last_reply > _BEAT_SECONDS:
            self._send("beat", None)

    def _send(self, kind: str, value: object) -> None:
        try:
            with self._lock:
                pickle.dump((kind, value), self._replies, pickle.HIGHEST_PROTOCOL)
                self._replies.flush()
        except BrokenPipeError:
            os._exit(0)
        self._last_reply = time.monotonic()


def _private_array(shape: tuple[int, ...]) -> Pixels:
    return np.empty(shape, np.uint8)


def main() -> None:
    # A service manager signals the whole group, and the parent may still have work to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    slots = Slots(int(sys.argv[1])) if sys.argv[1:] else None
    worker = Worker(os.fdopen(os.dup(1), "wb"), slots)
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
