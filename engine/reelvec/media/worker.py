"""The decoder process: requests on stdin, replies on stdout. `Decoder` is the other end."""

import hashlib
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from reelvec.errors import MediaError
from reelvec.media._pyav import Video
from reelvec.media._pyav_probe import find_route
from reelvec.media.files import Stamp, check_unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import Media, open_media
from reelvec.media.route import Abilities
from reelvec.media.sampling import Sampling, Window, distinct_times

_BEAT_SECONDS = 0.2
_BULK_FRAMES, _BULK_BYTES = 16, 4 << 20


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
        sampling: Sampling,
        preprocess: Preprocess,
        known_us: Collection[int],
        bulk: bool,
    ) -> None:
        with self._sampled(path, stamp, sampling, known_us) as (media, windows, times):
            self._send("item", windows)
            unsized = bulk and len(times) > 1
            frames = (
                np.asarray(picture)
                if unsized and _is_left_whole(picture, preprocess)
                else preprocess.apply(picture)
                for picture in media.pictures(times)
            )
            for chunk in _chunks(times, frames, bulk):
                # Frames are stored under the content's hash as they come, so none may be from a
                # later version of the file.
                check_unchanged(path, stamp)
                self._send("item", chunk)

    def probe(
        self,
        path: str,
        stamp: Stamp,
        sampling: Sampling,
        preprocess: Preprocess,
        known_us: Collection[int],
        able: Abilities,
    ) -> None:
        with self._sampled(path, stamp, sampling, known_us) as (media, windows, times):
            route = None
            if isinstance(media, Video) and times:
                route = find_route(media, times, preprocess, able)
            self._send("item", (windows, route))

    @contextmanager
    def _sampled(
        self, path: str, stamp: Stamp, sampling: Sampling, known_us: Collection[int]
    ) -> Iterator[tuple[Media, list[Window], list[int]]]:
        try:
            with open_media(path, self._beat) as media:
                windows = sampling.windows(media.timeline)
                yield media, windows, [t for t in distinct_times(windows) if t not in known_us]
        finally:
            check_unchanged(path, stamp)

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


def _chunks(
    times_us: list[int], frames: Iterable[NDArray[np.uint8]], bulk: bool
) -> Iterator[tuple[list[int], NDArray[np.uint8]]]:
    for shape, alike in groupby(zip(times_us, frames, strict=True), lambda pair: pair[1].shape):
        size = min(_BULK_FRAMES, max(1, _BULK_BYTES // math.prod(shape))) if bulk else 1
        while pairs := list(islice(alike, size)):
            yield [time_us for time_us, _ in pairs], np.stack([pixels for _, pixels in pairs])


def _is_left_whole(picture: Image, preprocess: Preprocess) -> bool:
    """A small picture costs less to send than to resize. At the tower's size it counts as done."""
    small = picture.width * picture.height <= 640 * 480 and max(picture.size) <= 1024
    return small and picture.size != (preprocess.width, preprocess.height)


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
