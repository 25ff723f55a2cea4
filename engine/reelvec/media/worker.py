"""The program that a decoder process runs. `decoder` is the other end, and describes the messages.

It opens each file with `open_media`, decodes the frames that the requests lack, resizes them and
sends them in chunks. For DALI it only probes a file, and says how DALI should decode it.

Its one argument, if it has any, is the descriptor of shared memory for frames.
"""

import hashlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np
from av import VideoFrame
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import MediaError
from reelvec.media.colour import HDR_CURVES
from reelvec.media.decoder import SLOT_BYTES, FrameSlots, ReplyKind
from reelvec.media.fast import RepeatFilter, read_in_parallel
from reelvec.media.files import Stamp, check_unchanged, unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import Media, open_media
from reelvec.media.requests import Chunk, DaliAbilities, DaliCall, DaliPlan, FrameRequest, View
from reelvec.media.video import Video, plan_runs
from reelvec.media.video.packets import PacketTable
from reelvec.media.writing import render

_Pixels = NDArray[np.uint8]
_ImageOrArray = Image.Image | _Pixels  # an array is valid only until the next frame is taken
_Allocate = Callable[[tuple[int, ...]], _Pixels]
_Call = tuple[str, tuple[Any, ...]]  # a method's name and its arguments

_BEAT_SECONDS = 0.2
_HASH_BLOCK_BYTES = 1 << 20
_BULK_FRAMES_PER_CHUNK = 16
# A frame up to this size costs less to send to a GPU than to resize here.
_SMALL_FRAME_PIXELS = 640 * 480
_SMALL_FRAME_SIDE = 1024

_FRAMES_PER_DALI_CALL = 64
_PIXELS_PER_DALI_CALL = 1 << 26  # DALI holds all the frames of a call at their full size
_BT709_MATRIX = 1
_DALI_MATRICES = (_BT709_MATRIX, 2, 5, 6)  # 2 is unspecified, and 5 and 6 are both BT.601


def main() -> None:
    """Answer the requests on stdin, one at a time, until the parent is gone."""
    # A service manager signals the whole group, and the parent may still have work to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    slots = FrameSlots(int(sys.argv[1])) if len(sys.argv) > 1 else None
    server = _DecodeServer(os.fdopen(os.dup(1), "wb"), slots)
    os.dup2(2, 1)  # a library that prints must not write into the replies
    calls = SimpleQueue[_Call]()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        method, arguments = calls.get()
        server.handle(method, arguments)


def _read_calls(calls: SimpleQueue[_Call]) -> None:
    """Queue the parent's requests, and exit when it ends, whatever the main thread is stuck in."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


class _DecodeServer:
    """Answers the parent's requests. Each names one of the public methods, which sends replies.

    `probe` serves `DaliDecoder`. The others serve the methods of `Decoder` with the same names.
    """

    def __init__(self, replies: BinaryIO, slots: FrameSlots | None) -> None:
        self._replies = replies
        self._slots = slots
        self._last_reply_time = 0.0
        self._reply_lock = threading.Lock()  # a fast request's threads all send beats

    def handle(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Run one request, and end its replies with "done" or "error"."""
        try:
            getattr(self, method)(*arguments)
        except MediaError as error:
            self._send("error", error)
        else:
            self._send("done", None)
        if self._slots:
            self._slots.drop_unlent()

    def decode(
        self,
        path: str,
        stamp: Stamp,
        requests: Mapping[str, FrameRequest],
        bulk: bool,
        threads: int,
    ) -> None:
        """Send the requests' windows, then their chunks, and last a fast one's final windows."""
        with self._open(path, stamp) as media:
            windows = {name: request.windows(media.timeline) for name, request in requests.items()}
            self._send("item", windows)
            missing = {
                name: set(request.missing_times(windows[name]))
                for name, request in requests.items()
            }
            chunker = _Chunker(requests, missing, bulk, self._allocate)
            if any(request.is_fast for request in requests.values()):
                [(name, request)] = requests.items()  # it cannot share a decode
                reopen = partial(open_media, path, self._beat)
                read = partial(read_in_parallel, media, reopen, threads=threads)
                kept_frames = RepeatFilter(request, windows[name], read)
                self._send_chunks(path, stamp, chunker.chunks(kept_frames))
                self._send("item", {name: kept_frames.windows()})
            else:
                times_us = chunker.times_us
                # A GPU takes small video as it is, which then needs none of Pillow's copies.
                decoded = (
                    media.arrays(times_us) if chunker.sends_whole else media.pictures(times_us)
                )
                frames: Iterable[tuple[int, Any]] = zip(times_us, decoded, strict=True)
                self._send_chunks(path, stamp, chunker.chunks(frames))

    def digest(self, path: str, stamp: Stamp) -> None:
        check_unchanged(path, stamp)
        digest = hashlib.sha256()
        try:
            with open(path, "rb", buffering=0) as file:
                while block := file.read(_HASH_BLOCK_BYTES):
                    digest.update(block)
                    self._beat()
        except OSError as error:
            raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
        check_unchanged(path, stamp)
        self._send("item", digest.digest())

    def revision(self, path: str, stamp: Stamp) -> None:
        with self._open(path, stamp) as media:
            revision = media.revision()
        self._send("item", revision)

    def render(self, path: str, stamp: Stamp, view: View) -> None:
        with self._open(path, stamp) as media:
            data = render(media, view)
        self._send("item", data)

    def first_frame_seconds(self, path: str, stamp: Stamp) -> None:
        seconds = 0.0
        with self._open(path, stamp) as media:
            if isinstance(media, Video):
                media.narrow(0, 0)
                table = media.table
                first_stamp = int(table.stamps[table.shown[0]])
                seconds = float(first_stamp * table.tick)
        self._send("item", seconds)

    def probe(
        self, path: str, stamp: Stamp, request: FrameRequest, abilities: DaliAbilities
    ) -> None:
        """Send a request's windows, and a plan for DALI or else None."""
        with self._open(path, stamp) as media:
            windows = request.windows(media.timeline)
            times_us = request.missing_times(windows)
            plan = None
            if isinstance(media, Video) and request.preprocess and times_us:
                plan = plan_for_dali(media, times_us, request.preprocess, abilities)
            self._send("item", (windows, plan))

    @contextmanager
    def _open(self, path: str, stamp: Stamp) -> Iterator[Media]:
        with unchanged(path, stamp), open_media(path, self._beat) as media:
            yield media

    def _allocate(self, shape: tuple[int, ...]) -> _Pixels:
        return self._slots.allocate(shape) if self._slots else np.empty(shape, np.uint8)

    def _send_chunks(self, path: str, stamp: Stamp, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            # Frames are stored under the content's hash as they come, so none may be from a later
            # version of the file.
            check_unchanged(path, stamp)
            pixels = self._slots.lend(chunk.pixels) if self._slots else chunk.pixels
            self._send("item", chunk._replace(pixels=pixels))

    def _beat(self) -> None:
        if time.monotonic() - self._last_reply_time > _BEAT_SECONDS:
            self._send("beat", None)

    def _send(self, kind: ReplyKind, value: object) -> None:
        try:
            with self._reply_lock:
                pickle.dump((kind, value), self._replies, pickle.HIGHEST_PROTOCOL)
                self._replies.flush()
        except BrokenPipeError:
            os._exit(0)
        self._last_reply_time = time.monotonic()


class _Chunker:
    """Resizes a file's frames for the requests that lack them, and packs them into chunks.

    `missing` has the times of the frames that each request lacks, by its name.
    """

    def __init__(
        self,
        requests: Mapping[str, FrameRequest],
        missing: Mapping[str, set[int]],
        bulk: bool,
        allocate: _Allocate,
    ) -> None:
        self.times_us = sorted(set().union(*missing.values()))  # that any request lacks
        self.sends_whole = bulk and len(self.times_us) > 1  # small frames, for a GPU to resize
        self._requests = requests
        self._missing = missing
        capacity = _BULK_FRAMES_PER_CHUNK if bulk else 1
        self._buffers = {name: _ChunkBuffer(name, capacity, allocate) for name in requests}

    def chunks(self, frames: Iterable[tuple[int, _ImageOrArray]]) -> Iterator[Chunk]:
        """Yield the chunks of these timed frames. Requests that resize alike share one resize."""
        for time_us, frame in frames:
            resized: dict[Preprocess | None, _Pixels] = {}
            for name, request in self._requests.items():
                if time_us not in self._missing[name]:
                    continue
                resize = self._resize_for(frame, request.preprocess)
                if resize not in resized:
                    resized[resize] = (
                        resize.apply(_as_image(frame)) if resize else np.asarray(frame)
                    )
                yield from self._buffers[name].add(time_us, resized[resize])
        for buffer in self._buffers.values():
            yield from buffer.flush()

    def _resize_for(self, frame: _ImageOrArray, preprocess: Preprocess | None) -> Preprocess | None:
        """Return the resize to apply here, or None if the frame is sent at its own size."""
        if preprocess is None:
            return None
        if self.sends_whole:
            width, height = _size_of(frame)
            is_small = (
                width * height <= _SMALL_FRAME_PIXELS and max(width, height) <= _SMALL_FRAME_SIDE
            )
            # A frame of the tower's own size would be taken for one that is resized already.
            if is_small and (width, height) != (preprocess.width, preprocess.height):
                return None
        return _without_normalising(preprocess)


class _ChunkBuffer:
    """Collects one request's frames until a chunk is full, or the size of the frames changes."""

    def __init__(self, request: str, capacity: int, allocate: _Allocate) -> None:
        self._request = request
        self._capacity = capacity
        self._allocate = allocate
        self._times_us: list[int] = []
        self._pixels: _Pixels = np.empty(0, np.uint8)

    def add(self, time_us: int, frame: _Pixels) -> Iterator[Chunk]:
        """Copy a frame in, and yield any chunk that is then complete."""
        if frame.shape != self._pixels.shape[1:]:
            yield from self.flush()
        if not self._times_us:
            count = max(1, min(self._capacity, SLOT_BYTES // frame.size))
            self._pixels = self._allocate((count, *frame.shape))
        self._pixels[len(self._times_us)] = frame
        self._times_us.append(time_us)
        if len(self._times_us) == len(self._pixels):
            yield from self.flush()

    def flush(self) -> Iterator[Chunk]:
        """Yield the frames that are waiting, if there are any, as one chunk."""
        if times_us := self._times_us:
            self._times_us = []
            yield Chunk(self._request, times_us, self._pixels[: len(times_us)])


@cache
def _without_normalising(preprocess: Preprocess) -> Preprocess:
    """Return a value that is equal for all models that resize alike."""
    return replace(preprocess, mean=(), std=())


def _as_image(frame: _ImageOrArray) -> Image.Image:
    return frame if isinstance(frame, Image.Image) else Image.fromarray(frame)


def _size_of(frame: _ImageOrArray) -> tuple[int, int]:
    if isinstance(frame, Image.Image):
        return frame.size
    height, width, _ = frame.shape
    return width, height


def plan_for_dali(
    video: Video, times_us: Sequence[int], preprocess: Preprocess, abilities: DaliAbilities
) -> DaliPlan | None:
    """Return how DALI should decode these frames, or None if it might not give PyAV's pictures."""
    stream = video.track.stream
    table = video.table
    video_format = (video.track.demuxer, stream.codec_context.codec.canonical_name)
    if video_format not in abilities.formats or not _dali_finds_the_same_frames(video):
        return None

    indices = np.searchsorted(table.timeline.times_us, times_us).tolist()
    frames_that_fit = _PIXELS_PER_DALI_CALL // max(stream.width * stream.height, 1)
    per_call = max(1, min(_FRAMES_PER_DALI_CALL, frames_that_fit))
    first_of_calls = indices[::per_call]

    # Size and colour change only at keyframes, so those of the wanted frames speak for them all.
    inspected = sorted({*_keyframe_indices(table, indices), *first_of_calls})
    stored_size = (stream.width, stream.height)
    colour_kinds = set()
    expected_firsts = []
    for index, frame in zip(inspected, video.frames(table.shown[inspected].tolist()), strict=True):
        colour_kinds.add((frame.colorspace, frame.color_range))
        has_changed = len(colour_kinds) > 1 or (frame.width, frame.height) != stored_size
        if has_changed or not _dali_reads(frame, abilities):
            return None
        if video.is_interlaced or not video.painter.only_turns_and_stretches(frame):
            return None
        transform = video.painter.transform(frame, bt709=frame.colorspace == _BT709_MATRIX)
        if index in first_of_calls:
            expected_firsts.append(preprocess.apply(video.painter.paint(frame)))

    calls = []
    for number, expected_first in enumerate(expected_firsts):
        part = slice(number * per_call, (number + 1) * per_call)
        calls.append(DaliCall(list(times_us[part]), indices[part], expected_first))
    return DaliPlan(video_format, transform, calls)


def _dali_finds_the_same_frames(video: Video) -> bool:
    """Say whether a frame's index means the same frame to DALI, which counts from a keyframe."""
    stream = video.track.stream
    table = video.table
    if len(stream.container.streams.video) > 1:  # DALI might choose another
        return False
    # A header that counts more frames than there are packets has blank ones, which DALI counts.
    if stream.frames not in (0, len(table.stamps)) or video.track.has_separate_alpha:
        return False
    if not table.plannable or len(table.shown) != len(table.stamps):  # as with an edit list
        return False
    keyframes = table.keyframes
    if len(keyframes) == 0 or keyframes[0] != 0:
        return False
    index_by_packet = np.argsort(table.shown)
    return np.array_equal(index_by_packet[keyframes], keyframes)  # which open GOPs upset


def _keyframe_indices(table: PacketTable, indices: list[int]) -> list[int]:
    """Return the places in display order of the keyframes that these frames are decoded from."""
    runs = plan_runs(table.stamps, table.keyframes, table.shown[indices].tolist())
    keyframe_stamps = table.stamps[[run.first for run in runs]]
    return list(np.searchsorted(table.stamps[table.shown], keyframe_stamps).tolist())


def _dali_reads(frame: VideoFrame, abilities: DaliAbilities) -> bool:
    has_even_size = frame.width % 2 == 0 and frame.height % 2 == 0
    return (
        frame.format.name in abilities.pixel_formats
        and frame.colorspace in _DALI_MATRICES
        and frame.color_trc not in HDR_CURVES
        and (has_even_size or abilities.odd_sizes)
    )


if __name__ == "__main__":
    main()
