"""A file's pictures to the chunks that fill its requests."""

import hashlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np
from av import VideoFrame
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import MediaError
from reelvec.media._pyav_packets import PacketTable
from reelvec.media._pyav_picture import HDR_CURVES
from reelvec.media.decode_plan import plan_runs
from reelvec.media.decoder import SLOT_BYTES, Slots
from reelvec.media.fast import RepeatFilter, read_in_parallel
from reelvec.media.files import Stamp, check_unchanged, unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import open_media
from reelvec.media.requests import Abilities, Chunk, FrameRequest, Leg, Route, View
from reelvec.media.video import Video
from reelvec.media.writing import render

Pixels = NDArray[np.uint8]
ImageOrArray = Image.Image | Pixels  # an array is valid only until the next picture is taken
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
    pictures: Iterable[tuple[int, ImageOrArray]],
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


def _image(picture: ImageOrArray) -> Image.Image:
    return picture if isinstance(picture, Image.Image) else Image.fromarray(picture)


def _is_left_whole(picture: ImageOrArray, preprocess: Preprocess) -> bool:
    """A small picture costs less to send than to resize. At the tower's size it counts as done."""
    width, height = picture.size if isinstance(picture, Image.Image) else picture.shape[1::-1]
    is_small = width * height <= 640 * 480 and max(width, height) <= 1024
    return is_small and (width, height) != (preprocess.width, preprocess.height)


# MERGED: Decide whether DALI would read a video rightly, and if so, tell it how.

_LEG_FRAMES = 64
_LEG_PIXELS = 1 << 26  # DALI holds all the frames of a call at their full size
_BT709 = 1
_MATRICES = (_BT709, 2, 5, 6)  # then unspecified, and BT.601's two names


def find_route(
    video: Video, times_us: Sequence[int], preprocess: Preprocess, able: Abilities
) -> Route | None:
    """Return None for a file that is better left to PyAV."""
    stream, table = video.stream, video.table
    kind = video.track.demuxer, stream.codec_context.codec.canonical_name
    alone = len(stream.container.streams.video) == 1  # DALI might choose another
    # A header that counts more frames than there are packets has blank ones, which DALI counts.
    if kind not in able.formats or not alone or stream.frames not in (0, len(table.stamps)):
        return None
    if not _counts_plainly(table) or video.track.has_separate_alpha:
        return None

    indices = np.searchsorted(table.timeline.times_us, times_us).tolist()
    step = max(1, min(_LEG_FRAMES, _LEG_PIXELS // max(stream.width * stream.height, 1)))
    firsts = indices[::step]
    # Size and colour change only at keyframes, so those of the wanted frames speak for them all.
    runs = plan_runs(table.stamps, table.keyframes, table.shown[indices].tolist())
    keys = np.searchsorted(table.stamps[table.shown], table.stamps[[run.first for run in runs]])
    looked_at = sorted({*keys.tolist(), *firsts})
    stored_size, checks, kinds = (stream.width, stream.height), [], set()
    for index, frame in zip(looked_at, video.frames(table.shown[looked_at].tolist()), strict=True):
        kinds.add((frame.colorspace, frame.color_range))
        if len(kinds) > 1 or (frame.width, frame.height) != stored_size or not _fits(frame, able):
            return None
        if video.is_interlaced or not video.painter.has_look(frame):
            return None
        look = video.painter.look(frame, frame.colorspace == _BT709)
        if index in firsts:
            checks.append(preprocess.apply(video.painter.paint(frame)))
    legs = [
        Leg(list(times_us[start : start + step]), indices[start : start + step], check)
        for start, check in zip(range(0, len(indices), step), checks, strict=True)
    ]
    return Route(kind, look, legs)


def _counts_plainly(table: PacketTable) -> bool:
    """DALI finds a frame by counting from a keyframe, which edit lists and open GOPs upset."""
    if not table.plannable or len(table.shown) != len(table.stamps):
        return False
    places = np.argsort(table.shown)  # display index by packet number
    keys = table.keyframes
    return len(keys) > 0 and keys[0] == 0 and np.array_equal(places[keys], keys)


def _fits(frame: VideoFrame, able: Abilities) -> bool:
    return (
        frame.format.name in able.pixel_formats
        and frame.colorspace in _MATRICES
        and frame.color_trc not in HDR_CURVES
        and (able.odd_sizes or not (frame.width % 2 or frame.height % 2))
    )


# MERGED: The decoder process: requests on stdin, replies on stdout. `Decoder` is the other end.
# MERGED:
# MERGED: Its one argument, if it has any, is the descriptor of shared memory for frames.
# MERGED:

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
            pictures: Iterable[tuple[int, ImageOrArray]]
            if any(request.is_fast for request in requests.values()):
                [(fast_name, request)] = requests.items()  # it cannot share a decode
                reopen = partial(open_media, path, self._beat)
                read = partial(read_in_parallel, media, reopen, threads=threads)
                sifter = RepeatFilter(request, windows[fast_name], read)
                pictures = sifter
            else:
                times = sorted(set().union(*due.values()))
                # A GPU takes small video as it is, which then needs none of Pillow's copies.
                as_arrays = bulk and len(times) > 1
                painted: Iterable[ImageOrArray]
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
